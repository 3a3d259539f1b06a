"""Measures farside's torch.distributed backend beside gloo, and one-sided operations from Python.

It starts its own ranks on this host, each with one compute thread, as torchrun gives them. The
backends take turns, and each figure is the median of the rounds' means on the slowest rank.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import farside
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Call = Callable[[], object]
SIZES = {"8 B": 8, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}


def mean_seconds(call: Call, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / count


def count_for(call: Call, seconds: float) -> int:
    """How many calls fill `seconds`. Finding out warms them up."""
    count = 1
    mean_seconds(call, 2)
    while (mean := mean_seconds(call, count)) * count < seconds / 4:
        count *= 2
    return math.ceil(seconds / mean)


def report(name: str, calls: Sequence[Call], options: argparse.Namespace) -> None:
    """Prints a row for farside's call, and for gloo's if that follows."""
    counts = [count_for(call, options.seconds) for call in calls]
    rounds = [list(map(mean_seconds, calls, counts)) for _ in range(options.rounds)]
    micros = [statistics.median(column) * 1e6 for column in zip(*rounds, strict=True)]
    speed_up = f"{micros[1] / micros[0]:11.2f}x" if len(micros) > 1 else ""
    if dist.get_rank() == 0:
        print(f"{name:32}", *(f"{value:11.3f}" for value in micros), speed_up, flush=True)


def training_step(group: dist.ProcessGroup | None) -> Call:
    """SGD on batches of 32, for a perceptron of 2.1 million parameters."""
    widths = [1024, 1024, 1024, 10]
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Sequential(*layers[:-1]), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch, labels = torch.randn(32, widths[0]), torch.randint(widths[-1], (32,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()

    return step


def one_sided(options: argparse.Namespace) -> None:
    """Every rank works on the next one's region. The figures include Python's loop and call."""

    def exchange(own: bytes) -> list[bytes]:
        dist.all_gather_object(everyone := [b""] * options.ranks, own)
        return everyone

    team = farside.Team.from_exchange(farside.Context(), dist.get_rank(), options.ranks, exchange)
    region = team.context.region(4096, farside.Access.ALL)
    remote = team.share(region)[(team.rank + 1) % team.size]
    word = np.zeros(1, np.uint64)
    report("put 8 B, bytes", [partial(remote.put, 0, bytes(8))], options)
    report("put 8 B, NumPy array", [partial(remote.put, 0, word)], options)
    report("get 8 B, NumPy array", [partial(remote.get, 0, word)], options)
    report("fetch_add", [partial(remote.fetch_add, 0, 1)], options)
    team.barrier()


def run_rank(rank: int, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("farside", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    groups = [None, dist.new_group(backend="gloo")]
    if rank == 0:
        title = f"{options.ranks} ranks, torch {torch.__version__}"
        print(f"{title:32} {'farside us':>11} {'gloo us':>11} {'speed-up':>12}")
    for name, size in SIZES.items():
        # Zeros stay finite however often they are summed. Each page has been written.
        tensor = torch.ones(size // 4).zero_()
        calls = [partial(dist.all_reduce, tensor, group=group) for group in groups]
        report(f"all_reduce {name}", calls, options)
    report("training step", [training_step(group) for group in groups], options)
    one_sided(options)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each round of each figure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.ranks, options.seconds, options.rounds) <= 0:
        parser.error("ranks, seconds and rounds must be positive")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (folder, options), options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
