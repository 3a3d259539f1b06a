"""Measures farside's torch.distributed backend beside gloo, and one-sided operations from Python.

It starts its own ranks on this host, each with one compute thread, as torchrun gives them. The
backends take turns, and each figure is the median of the rounds' means on the slowest rank.
"""

import argparse
import importlib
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
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

Call = Callable[[], object]
SIZES = {"8 B": 8, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}
LAYERS = 64
PARTS = ["all_reduce", "training", "weights", "one_sided"]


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
    """Prints a row for farside's call, and for gloo's and NIXL's if those follow."""
    counts = [count_for(call, options.seconds) for call in calls]
    rounds = [list(map(mean_seconds, calls, counts)) for _ in range(options.rounds)]
    micros = [statistics.median(column) * 1e6 for column in zip(*rounds, strict=True)]
    peers = (f"{peer:12.3f} {peer / micros[0]:8.2f}x" for peer in micros[1:])
    if dist.get_rank() == 0:
        print(f"{name:32} {micros[0]:12.3f}", *peers, flush=True)


def training_step(group: dist.ProcessGroup | None, *, communicates: bool = True) -> Call:
    """SGD on batches of 32, for a perceptron of 2.1 million parameters."""
    widths = [1024, 1024, 1024, 10]
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Sequential(*layers[:-1]), process_group=group)
    if not communicates:
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch, labels = torch.randn(32, widths[0]), torch.randint(widths[-1], (32,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()

    return step


def exchange(own: bytes) -> list[bytes]:
    dist.all_gather_object(everyone := [b""] * dist.get_world_size(), own)
    return everyone


def pull_weights(team: farside.Team, gloo: dist.ProcessGroup | None, options: argparse.Namespace) -> None:
    """Rank 0 has the weights in one block of its own memory, as a file's are. The others fill a tensor for each layer."""
    size = options.weights_mib << 20
    step = size // LAYERS
    torch.manual_seed(0)
    pattern = torch.randn(step // 2).bfloat16()
    if team.rank == 0:
        block = torch.cat([pattern + layer for layer in range(LAYERS)])
        layers = list(block.chunk(LAYERS))
    else:
        block, layers = pattern, [torch.zeros_like(pattern) for _ in range(LAYERS)]

    def broadcast() -> None:
        for work in [dist.broadcast(layer, 0, gloo, async_op=True) for layer in layers]:
            work.wait()

    with team.context.expose_read_only(block) as region:
        remote = team.endpoint(0).unpack(exchange(region.key())[0])
        parts = [(number * step, layer) for number, layer in enumerate(layers)]
        calls: list[Call] = [partial(remote.get_many, parts if team.rank else []), broadcast]
        if options.nixl:
            calls.append(nixl_read(block, layers))
        for call in calls:
            for layer in layers if team.rank else []:
                layer.zero_()
            mean_seconds(call, 1)
            assert all(layer.equal(pattern + number) for number, layer in enumerate(layers))
        report(f"pull {options.weights_mib} MiB of weights", calls, options)


def nixl_read(block: torch.Tensor, layers: list[torch.Tensor]) -> Call:
    """NIXL's default agent. It registers the memory and prepares the transfer outside the timing."""
    rank, nixl = dist.get_rank(), importlib.import_module("nixl")
    agent = nixl.nixl_agent(str(rank))
    agent.register_memory(layers if rank else block)
    metadata = exchange(agent.get_agent_metadata())[0]
    sources = exchange(agent.get_serialized_descs(agent.get_xfer_descs(layers)))[0]
    if rank == 0:
        # The agent must live on.
        return lambda: agent
    owner = agent.add_remote_agent(metadata)
    transfer = agent.initialize_xfer("READ", agent.get_xfer_descs(layers), agent.deserialize_descs(sources), owner)

    def read() -> None:
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"

    return read


def one_sided(team: farside.Team, options: argparse.Namespace) -> None:
    """Every rank works on the next one's region. The figures include Python's loop and call."""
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
        peers = (f"{peer + ' us':>12} {'speed-up':>9}" for peer in ["gloo", "NIXL"][: 1 + options.nixl])
        print(f"{title:32} {'farside us':>12}", *peers)
    for name, size in SIZES.items() if "all_reduce" in options.only else []:
        # Zeros stay finite however often they are summed. Each page has been written.
        tensor = torch.ones(size // 4).zero_()
        calls = [partial(dist.all_reduce, tensor, group=group) for group in groups]
        report(f"all_reduce {name}", calls, options)
    if "training" in options.only:
        report("training step", [training_step(group) for group in groups], options)
        report("the step without its all_reduce", [training_step(None, communicates=False)], options)
    with farside.Team.from_exchange(farside.Context(), rank, options.ranks, exchange) as team:
        if "weights" in options.only:
            pull_weights(team, groups[1], options)
        if "one_sided" in options.only:
            one_sided(team, options)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each round of each figure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--weights-mib", type=int, default=1024, help=f"in {LAYERS} tensors of bfloat16")
    parser.add_argument("--nixl", action="store_true", help="pull the weights with the nixl package too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    if min(options.ranks, options.seconds, options.rounds, options.weights_mib) <= 0:
        parser.error("ranks, seconds, rounds and sizes must be positive")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (folder, options), options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
