import os
import shutil
import signal
import subprocess

import pytest
from processes import PROGRAMS, need_torch, output_of, ranks, run, torchrun


@pytest.fixture(autouse=True)
def torch_is_installed():
    need_torch()


def test_farside_itself_does_not_import_torch():
    assert run("-c", "import farside, sys; print('torch' in sys.modules)") == "False\n"


@pytest.mark.parametrize("size", [2, 3])
def test_collectives_and_training_match_gloo_under_torchrun(size):
    assert torchrun(size, PROGRAMS / "beside_gloo.py").count("matches gloo") == size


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
