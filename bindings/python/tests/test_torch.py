import collections
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from processes import EXAMPLES, PROGRAMS, need, need_torch, output_of, ranks, run, torchrun


@pytest.fixture(autouse=True)
def torch_is_installed():
    need_torch()


def test_farside_itself_does_not_import_torch():
    assert run("-c", "import farside, sys; print('torch' in sys.modules)") == "False\n"


@pytest.mark.parametrize("size", [2, 3])
def test_collectives_and_training_match_gloo_under_torchrun(size):
    assert torchrun(size, PROGRAMS / "beside_gloo.py").count("matches gloo") == size


FEATURES = re.findall(r"^@case\ndef (\w+)", (PROGRAMS / "torch_features.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """The output of one job that runs them all, since importing torch takes seconds."""
    need_torch()
    return run(PROGRAMS / "torch_features.py", tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize("feature", FEATURES)
def test_works_as_on_gloo(features, feature):
    assert features.count(f"passed {feature}\n") == 2, features


def test_torchrun_recovers_from_a_rank_that_died_before_it_joined(tmp_path):
    output = torchrun(2, "--max-restarts=2", PROGRAMS / "restarted.py", tmp_path)
    assert output.count("2 ranks in attempt 2") == 2


def test_torchs_own_suite_passes():
    need("expecttest")
    output = run(PROGRAMS / "torch_suite.py", "farside")
    outcomes = [json.loads(line) for line in output.splitlines() if line.startswith('{"test"')]
    failed = {each["test"]: each["why"] for each in outcomes if each["outcome"] == "failed"}
    # torch itself asks for gloo's name here: to log the backend and its settings, and to allow the barrier.
    by_name = "ddp_logging_data_cpu" + ("|monitored_barrier" if importlib.metadata.version("torch") < "2.14" else "")
    assert not {test: why for test, why in failed.items() if not re.search(by_name, test)}
    print(counts := collections.Counter(each["outcome"] for each in outcomes))
    assert counts["passed"] >= 110


def test_a_hugging_face_trainer_has_gloos_losses():
    need("transformers", "accelerate")
    losses = {}
    for backend in ["farside", "gloo"]:
        output = torchrun(2, EXAMPLES / "trainer.py", f"--backend={backend}")
        losses[backend] = json.loads(re.search(f"losses on {backend}: (.*)", output)[1])
    print(losses)
    assert losses["farside"] == pytest.approx(losses["gloo"], rel=1e-5)
    assert losses["farside"][-1] < losses["farside"][0]


@pytest.fixture
def two_hosts():
    """The command prefixes that enter two network namespaces, at 10.77.0.1 and 10.77.0.2."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"farside-python-{os.getpid()}-{number}" for number in (1, 2)]
    commands = [f"netns add {name}" for name in names]
    commands += [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} address add 10.77.0.{number}/24 dev wire"]
        commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=wire"] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_collectives_and_training_match_gloo_across_network_namespaces(two_hosts):
    with ranks(2, PROGRAMS / "beside_gloo.py", host="10.77.0.1", prefixes=two_hosts) as processes:
        assert all("matches gloo" in output_of(process) for process in processes)


def test_killing_a_rank_raises_in_the_others():
    with ranks(3, PROGRAMS / "killed_rank.py") as processes:
        for process, status in zip(processes, [0, -signal.SIGKILL, 0], strict=True):
            output_of(process, status)
