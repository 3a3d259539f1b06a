"""Runs the installed torch's own `distributed_test` suite on a backend: torch_suite.py BACKEND [TEST...]

The suite skips much for any backend whose name it does not know. Here the backend takes gloo's place in those lists,
and also runs the tests of all-to-all that are kept for MPI. Prints each test's outcome as a line of JSON.
"""

import functools
import importlib.util
import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BACKEND = sys.argv[1]
FORK = multiprocessing.get_context("fork")
# Most of a test's time is sleep.
AT_ONCE = 6


@functools.cache
def load_suite(size):
    """The suite decides what to skip as it loads, by the number of ranks too."""
    from torch.testing._internal.common_distributed import DistTestCases

    os.environ["WORLD_SIZE"] = str(size)
    for backends in DistTestCases.backend_feature.values():
        if "gloo" in backends or not backends:
            backends.add(BACKEND)
    spec = importlib.util.find_spec("torch.testing._internal.distributed.distributed_test")
    suite = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = Path(spec.origin).read_text().replace('"gloo"', f'"{BACKEND}"')
    source = source.replace('BACKEND != "mpi", "Only MPI', 'False, "Only MPI')
    exec(compile(source, spec.origin, "exec"), vars(suite))

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            os.environ["WORLD_SIZE"], sys.modules[spec.name] = str(size), suite
            super().setUp()
            suite.INIT_METHOD = os.environ["INIT_METHOD"]
            self._start_processes(FORK.Process)

    return Tests


def outcome_of(name, size=4):
    result = unittest.TestResult()
    load_suite(size)(name).run(result)
    if size < 8 and any("small world size" in text for _, text in result.skipped):
        return outcome_of(name, 8)
    problems = [text for _, text in result.errors + result.failures]
    outcome = "failed" if problems else "skipped" if result.skipped else "passed"
    return {"test": name, "outcome": outcome, "why": "".join(problems + [text for _, text in result.skipped])}


with tempfile.TemporaryDirectory() as folder:
    os.environ.update(BACKEND=BACKEND, MASTER_ADDR="127.0.0.1", INIT_METHOD=f"file://{folder}/store")
    # Each process would otherwise load these anew.
    importlib.import_module("torch._dynamo")
    load_suite(4)
    names = sys.argv[2:] or unittest.TestLoader().getTestCaseNames(load_suite(8))
    with ProcessPoolExecutor(AT_ONCE, FORK) as pool:
        for outcome in list(pool.map(outcome_of, names)):
            # Some give their ranks only a second to meet, which the others' load can spoil.
            if outcome["outcome"] == "failed" and re.search("timeout|monitored", outcome["test"]):
                outcome = pool.submit(outcome_of, outcome["test"]).result()
            print(json.dumps(outcome), flush=True)
