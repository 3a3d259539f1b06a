"""Times one row of one system."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import ClassVar, Protocol

# The seconds after which a run counts as failed, and how often a job may fail before it is left out.
PATIENCE = 60
MOST_FAILURES = 2

Figure = tuple[float, str]


class System(Protocol):
    @property
    def tests(self) -> Collection[str]: ...

    def measure(self, test: str, size: int) -> Figure | None: ...

    def close(self) -> None: ...


def end(processes: list[subprocess.Popen[bytes]], grace: float) -> None:
    """Launchers end their ranks when they are told to end, so killing comes last."""
    for stop, patience in [(subprocess.Popen.terminate, grace), (subprocess.Popen.kill, 5)]:
        deadline = time.monotonic() + patience
        for process in processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                stop(process)
    for process in processes:
        process.wait()
        if process.stdout:
            process.stdout.close()


class Job:
    """Ranks that stay alive from row to row. Between rows each sleeps in a read of its own pipe.

    `commands` is given the folder of the pipes. The output of its first command has the figures.
    """

    def __init__(self, ranks: int, tests: Collection[str], commands: Callable[[Path], list[list[str]]]) -> None:
        self.ranks, self.tests, self.commands = ranks, tests, commands
        self.processes: list[subprocess.Popen[bytes]] = []
        self.pipes: list[int] = []
        self.stack = contextlib.ExitStack()
        self.failures = 0

    def start(self) -> None:
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="farside-compare-")))
        for rank in range(self.ranks):
            os.mkfifo(folder / str(rank))
            self.pipes.append(os.open(folder / str(rank), os.O_RDWR))
        for command in self.commands(folder):
            self.processes.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0)
            )

    def measure(self, test: str, size: int) -> Figure | None:
        if self.failures >= MOST_FAILURES:
            return None
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            os.write(pipe, f"{test} {size}\n".encode())
        output, deadline = self.processes[0].stdout, time.monotonic() + PATIENCE
        assert output
        while select.select([output], [], [], max(0, deadline - time.monotonic()))[0] and (line := output.readline()):
            if line.startswith(b"{"):
                row = json.loads(line)
                return row["value"], row["unit"]
            sys.stderr.buffer.write(line)
        self.failures += 1
        self.close(grace=0)
        return None

    def close(self, grace: float = 10) -> None:
        while self.pipes:
            os.close(self.pipes.pop())
        end(self.processes, grace)
        self.processes = []
        self.stack.close()


@dataclasses.dataclass
class UcxPerftest:
    """UCX's own benchmark, which starts anew for each run and takes a number of iterations."""

    NAMES: ClassVar = {
        "latency": "tag_lat",
        "rate": "tag_bw",
        "bandwidth": "tag_bw",
        "put_latency": "ucp_put_lat",
        "put_rate": "ucp_put_bw",
        "put_bandwidth": "ucp_put_bw",
        "get_latency": "ucp_get",
        "get_bandwidth": "ucp_get",
        "fetch_add_latency": "ucp_fadd",
    }
    command: list[str]
    cpus: list[int]
    seconds: float
    # The iterations that fill `seconds`, by each row's last run.
    iterations: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)

    @property
    def tests(self) -> Collection[str]:
        return self.NAMES

    def measure(self, test: str, size: int) -> Figure | None:
        if (test, size) not in self.iterations and not self.run(test, size):
            return None
        return self.run(test, size)

    def run(self, test: str, size: int) -> Figure | None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        count = self.iterations.get((test, size), max(20, 10**7 // (size + 10**4)))
        options = f"-t {self.NAMES[test]} -p {port} -s {size} -n {count} -w {count // 8} -f -c".split()
        server = subprocess.Popen([*self.command, *options, str(self.cpus[0])], stdout=subprocess.DEVNULL)
        try:
            while server.poll() is None and f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                time.sleep(0.005)
            client = [*self.command, "127.0.0.1", *options, str(self.cpus[1])]
            output = subprocess.run(client, stdout=subprocess.PIPE, text=True, timeout=PATIENCE).stdout
        except subprocess.TimeoutExpired:
            return None
        finally:
            end([server], 2)
        rows = [fields for fields in map(str.split, output.splitlines()) if len(fields) == 8 and fields[0].isdigit()]
        if not rows:
            return None
        latency, rate = float(rows[-1][3]), float(rows[-1][7])
        self.iterations[test, size] = max(20, int(rate * self.seconds))
        if test.endswith("latency"):
            return latency, "us"
        return (rate / 1e6, "M/s") if test.endswith("rate") else (rate * size / 1e9, "GB/s")

    def close(self) -> None:
        """No process outlives a run."""
