"""Starts the processes that tests need."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
EXAMPLES = Path(__file__).parents[1] / "examples"
PATIENCE = 400


@contextlib.contextmanager
def started(*arguments, env=None, prefix=()):
    """A Python process whose output is piped. It is killed if it outlives the block."""
    command = [*prefix, sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def output_of(process, status=0):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output
    return output


def run(*arguments):
    with started(*arguments) as process:
        return output_of(process)


@contextlib.contextmanager
def ranks(size, *arguments, host="127.0.0.1", prefixes=None):
    """Ranks with torchrun's variables but no torchrun, which would end all when one fails."""
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(*arguments, env=job | {"RANK": str(rank)}, prefix=prefix))
            for rank, prefix in enumerate(prefixes or [()] * size)
        ]


def torchrun(size, *arguments):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    return run(*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def need(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


def need_torch():
    need("torch")
