import re
from pathlib import Path

import farside
from processes import need_torch, output_of, run, started

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/python.md").read_text()


def test_each_kind_of_error_has_an_exception_that_the_manual_names():
    kinds = re.findall(r"^    (\w+),$", (ROOT / "crates/farside/src/error.rs").read_text(), re.MULTILINE)
    exceptions = {type(farside.errors.of_kind(kind, "")) for kind in kinds}
    assert exceptions == set(farside.Error.__subclasses__())
    assert all(f"`{exception.__name__}`" in MANUAL for exception in exceptions)


def test_devices_are_listed():
    program = "import farside; print([(d['name'], d['ports'][0]['link_layer']) for d in farside.devices()])"
    stand_in = {"prefix": [ROOT / "tools/stand-in/run"], "env": {"STAND_IN_DEVICES": "roce0"}}
    with started("-c", program, **stand_in) as process:
        assert "[('roce0', 'Ethernet')]" in output_of(process)


def test_the_benchmark_runs():
    need_torch()
    table = run(ROOT / "bench/torch_bench.py", "--seconds=0.001", "--rounds=1", "--weights-mib=4")
    assert all(row in table for row in ["all_reduce 4 KiB", "training step", "pull 4 MiB", "put 8 B"])
