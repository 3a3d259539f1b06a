"""The groups of the comparison, and the order in which their runs alternate."""

import contextlib
import dataclasses
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from . import network
from .rows import OURS, Row
from .systems import BLOCKING, PATTERNS, Placement


@dataclasses.dataclass(frozen=True)
class Group:
    title: str
    transports: list[str]
    ranks: list[int]
    # Each test's sizes in bytes.
    tests: dict[str, list[int]]
    rounds: int
    # The length of one timed run.
    seconds: float
    # With a rate, in tc's units, each rank is in a namespace of its own behind a link of that speed.
    rate: str | None = None
    with_algorithms: bool = False


def patterns(longest: int) -> dict[str, list[int]]:
    """A round of window or of request_reply is 32 messages, so those two leave out the longest size."""
    sizes = [24, 3000, 100_000]
    return {test: sizes if test in ("window", "request_reply") else [*sizes, longest] for test in PATTERNS}


PRIMITIVES = {
    "latency": [8, 4096],
    "rate": [8],
    "bandwidth": [1 << 20],
    "put_latency": [8],
    "put_rate": [8],
    "put_bandwidth": [1 << 20],
    "get_latency": [8],
    "get_bandwidth": [1 << 20],
    "fetch_add_latency": [8],
}
# The size of an allgather or an alltoall is that of one block, of which a rank receives many.
ACROSS = {test: [24, 3000, 30_000] for test in BLOCKING} | {test: [24, 3000, 30_000, 600_000] for test in BLOCKING[:2]}

GROUPS = {
    "shm": Group("Shared memory, 2 ranks", ["shm"], [2], patterns(3_000_000), 9, 0.015),
    "tcp": Group("TCP on loopback, 2 ranks", ["tcp"], [2], patterns(3_000_000), 9, 0.02),
    "crowded": Group("Shared memory, 5 and 8 ranks on 2 cores", ["shm"], [5, 8], patterns(1_000_000), 5, 0.03),
    "veth": Group("TCP at 10 Gb/s, 2 ranks", ["tcp"], [2], patterns(3_000_000), 5, 0.02, "10gbit"),
    "bridge": Group("TCP at 500 Mb/s, 8 and 16 ranks on 2 cores", ["tcp"], [8, 16], ACROSS, 5, 0.04, "500mbit", True),
    "primitives": Group("Primitives", ["shm", "tcp"], [2], PRIMITIVES, 5, 0.03),
}


def measure(group: Group, farside: Path, only: list[str] | None = None) -> Iterator[Row]:
    """The group's rows, on two CPUs. `only` names the systems to run beside farside."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        sys.exit("the comparison needs two CPUs")
    os.sched_setaffinity(0, cpus)
    for transport in group.transports:
        for ranks in group.ranks:
            with contextlib.ExitStack() as stack:
                hosts = stack.enter_context(network.hosts(ranks, group.rate)) if group.rate else []
                systems = Placement(farside, transport, ranks, group.seconds, cpus, hosts).systems(
                    group.with_algorithms
                )
                systems = {name: systems[name] for name in systems if name == OURS or not only or name in only}
                for system in systems.values():
                    stack.callback(system.close)
                rows = [Row(transport, ranks, test, size) for test, sizes in group.tests.items() for size in sizes]
                order = random.Random(0)
                # A row's rounds lie far apart in time, and the runs of one round close together.
                for _ in range(group.rounds):
                    for row in rows:
                        names = [name for name in systems if name != OURS and row.test in systems[name].tests]
                        order.shuffle(names)
                        # In the middle, farside is as near in time as it can be to all the others.
                        names.insert((len(names) + order.randrange(2)) // 2, OURS)
                        for name in names:
                            value, row.unit = systems[name].measure(row.test, row.size) or (None, row.unit)
                            row.runs.setdefault(name, []).append(value)
            yield from rows
