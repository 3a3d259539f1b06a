"""What PyTorch's libraries expect of a backend: torch_features.py FOLDER CASE...

Each case runs on gloo and then on farside, and must give the same result on both.
"""

import contextlib
import gc
import sys
import threading
import time
import traceback
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

SIZE = 2
CASES = []


def case(function):
    CASES.append(function)
    return function


def own(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 100 * dist.get_rank()


def total(*shape):
    return (own(*shape) - 100 * dist.get_rank()) * 2 + 100


def late_on_rank_1():
    time.sleep(0.1 * dist.get_rank())


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


def losses(model, seed=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(dist.get_rank() if seed is None else seed))
    history = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    assert history[-1] < history[0]
    return history


@case
def a_barrier_ends_earlier_calls_that_nobody_waits_for():
    for async_barrier in [False, True]:
        late_on_rank_1()
        dist.all_gather(parts := [torch.zeros(3) for _ in range(SIZE)], torch.ones(3), async_op=True)
        dist.all_reduce(strided := own(3, 4).T, async_op=True)
        if work := dist.barrier(async_op=async_barrier):
            work.wait()
        assert all(part.equal(torch.ones(3)) for part in parts)
        assert strided.equal(total(3, 4).T)


@case
def outputs_are_written_with_no_further_call():
    dist.all_gather(parts := [torch.zeros(3) for _ in range(SIZE)], torch.ones(3), async_op=True)
    deadline = time.monotonic() + 60
    while not all(part.all() for part in parts):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@case
def destroying_a_group_ends_its_collectives_first():
    group = dist.new_group()
    late_on_rank_1()
    work = dist.all_reduce(tensor := own(1 << 18), group=group, async_op=True)
    if dist.get_rank() == 0:
        dist.destroy_process_group(group)
    work.wait()
    assert tensor.equal(total(1 << 18))


@case
def wait_tensor_waits_for_an_eager_call():
    with functional.allow_inflight_collective_as_graph_input_ctx():
        late_on_rank_1()
        dist.all_reduce(tensor := own(5), async_op=True)
        assert functional.wait_tensor(tensor).equal(total(5))
        dist.all_reduce(own(5), async_op=True).wait()
        dist.all_reduce(own(5))
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@case
def a_callback_may_wait_for_collectives():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    late_on_rank_1()
    assert dist.all_reduce(own(5), async_op=True).get_future().then(again).wait().equal(total(5) * 2)
    late_on_rank_1()
    first, second = (dist.all_reduce(own(5), async_op=True).get_future() for _ in range(2))
    assert first.then(lambda _: second.wait()[0]).wait().equal(total(5))


@case
def the_powersgd_hook():
    model = DistributedDataParallel(perceptron())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return losses(model)


@case
def the_fp16_hook():
    model = DistributedDataParallel(perceptron())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return losses(model)


@case
def a_compiled_ddp_model():
    torch.compiler.reset()
    model = DistributedDataParallel(perceptron().append(nn.BatchNorm1d(16)))
    return losses(torch.compile(model, backend="aot_eager"))


@case
def collectives_in_a_compiled_function():
    def doubled(tensor):
        dist.all_reduce(tensor := tensor + 0)
        dist.all_reduce(tensor, async_op=True).wait()
        return tensor

    torch.compiler.reset()
    assert torch.compile(doubled, backend="aot_eager")(own(5)).equal(total(5) * 2)


@case
def fsdp():
    model, mesh = perceptron(), init_device_mesh("cpu", (SIZE,))
    for module in [model[0], model[2], model]:
        fully_shard(module, mesh=mesh)
    return losses(model)


@case
def tensor_parallelism():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return losses(parallelize_module(perceptron(), init_device_mesh("cpu", (SIZE,)), plan), seed=0)


@case
def pipelining():
    rank, model, inputs = dist.get_rank(), perceptron(), torch.randn(8, 16)
    part = model[2:] if rank else model[:2]
    schedule = ScheduleGPipe(PipelineStage(part, rank, SIZE, torch.device("cpu")), 4, nn.functional.mse_loss)
    schedule.step(target=inputs) if rank else schedule.step(inputs)
    return [parameter.grad for parameter in part.parameters()]


@case
def broadcast_from_rank0():
    model = nn.Linear(4, 4)
    state = {} if dist.get_rank() else {"weight": torch.eye(4), "bias": torch.ones(4)}
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    assert model.weight.equal(torch.eye(4))


@case
def async_save():
    folder = f"{sys.argv[1]}/checkpoint-{dist.get_backend()}"
    dcp.async_save({"weights": total(5)}, checkpoint_id=folder).result()
    dcp.load(state := {"weights": torch.zeros(5)}, checkpoint_id=folder)
    assert state["weights"].equal(total(5))


@case
def a_monitored_barrier_names_an_absent_rank():
    group = dist.new_group()
    # Before 2.14 the function takes only gloo's name.
    barrier = dist.monitored_barrier if torch.__version__ >= "2.14" else type(group).monitored_barrier
    barrier(group, timedelta(seconds=60))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
            barrier(group, timedelta(seconds=0.1))


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*torch.utils._pytree.tree_map_only(cls, lambda wrapper: wrapper.inner, args), **kwargs or {})


@case
def tensor_subclasses():
    dist.all_reduce(wrapper := Wrapper(own(5)))
    dist.all_reduce(wrapper, async_op=True).wait()
    assert wrapper.inner.equal(total(5) * 2)
    dist.all_reduce(awaited := functional.all_reduce(own(5), "sum", dist.group.WORLD))
    assert awaited.equal(total(5) * 2)
    dist.all_reduce(parameter := nn.Parameter(own(5)))
    assert parameter.equal(total(5))


@case
def the_profiler_sees_collectives():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(own(5))
        dist.broadcast(own(5), 0, async_op=True).wait()
    names = [event.name for event in profile.events()]
    assert [names.count(f"{dist.get_backend()}:{name}") for name in ["all_reduce", "broadcast"]] == [1, 1]


@case
def comm_debug_mode_counts_collectives():
    with CommDebugMode() as mode:
        dist.all_reduce(summed := own(4))
        dist.broadcast(own(4), 1, async_op=True).wait()
        dist.reduce(own(4), 1)
        dist.all_gather([own(4), own(4)], own(4))
        dist.all_gather_single(own(8), own(4))
        dist.reduce_scatter_single(own(2), own(4))
        dist.all_to_all_single(own(4), own(4))
        functional.all_reduce(own(4), "sum", dist.group.WORLD).wait()
    assert summed.equal(total(4)) and mode.get_total_counts() >= 8
    return {str(operator): count for operator, count in mode.get_comm_counts().items()}


@case
def a_wait_that_times_out_harms_nothing():
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        store.wait(["timed out"])
    work = dist.all_reduce(tensor := own(5), async_op=True)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=0.05))
        store.set("timed out", "1")
    work.wait()
    assert tensor.equal(total(5))


@case
def storage_can_be_resized_and_freed_afterwards():
    tensors = [own(5) for _ in range(3)]
    works = [dist.all_reduce(part, async_op=True) for part in tensors[0].split(3)]
    works += [dist.isend(tensors[1], 1 - dist.get_rank()), dist.irecv(tensors[2], 1 - dist.get_rank())]
    for work in works:
        work.wait()
    kept = [tensor.resize_(100_000)[:5].clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    return kept


@case
def finished_work_keeps_no_tensor_and_few_threads():
    threads, references = threading.active_count(), []
    for _ in range(50):
        dist.all_reduce(tensor := own(5), async_op=True).get_future().wait()
        references.append(weakref.ref(tensor))
    dist.barrier()
    gc.collect()
    assert not any(reference() is not None for reference in references[:25])
    assert threading.active_count() < threads + 10


@case
def sparse_all_reduce():
    rank = dist.get_rank()
    rows = torch.sparse_coo_tensor([[0, 2, 2][: 1 + 2 * rank]], own(1 + 2 * rank, 3), (4, 3), check_invariants=True)
    dist.all_reduce(rows)
    dist.all_reduce(some := (torch.eye(3) * rank).to_sparse(), async_op=True).wait()
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 2, sparse=True))
    model(torch.tensor([rank, 5])).sum().backward()
    return rows.to_dense(), some.to_dense(), model.module.weight.grad.to_dense()


@case
def uneven_reduce_scatter():
    for async_op in [False, True]:
        output = torch.zeros(2 + dist.get_rank())
        if work := dist.reduce_scatter(output, [own(2), own(3)], async_op=async_op):
            work.wait()
        assert output.equal(total(len(output)))


@case
def a_backend_string_with_devices():
    for backends in [f"cpu:{dist.get_backend()}", f"cpu:{dist.get_backend()},cuda:gloo"]:
        group = dist.new_group(backend=backends)
        dist.all_reduce(tensor := own(5), group=group)
        dist.all_gather_object(ranks := [None] * SIZE, dist.get_rank(), group)
        dist.barrier(group)
        assert tensor.equal(total(5)) and ranks == [0, 1]
        losses(DistributedDataParallel(perceptron(), process_group=group))


@contextlib.contextmanager
def job(rank, backend, name):
    store = f"file://{sys.argv[1]}/{name}-{backend}"
    dist.init_process_group(backend, store, timedelta(seconds=60), SIZE, rank)
    try:
        yield
        dist.barrier()
    finally:
        dist.destroy_process_group()


def run_rank(rank):
    for function in CASES:
        name, results = function.__name__, []
        if name not in (sys.argv[2:] or [name]):
            continue
        try:
            for backend in ["gloo", "farside"]:
                with job(rank, backend, name):
                    results.append(function())
            if isinstance(results[0], dict):
                assert results[0] == results[1], results
            else:
                torch.testing.assert_close(*results)
            print(f"passed {name}\n", end="", flush=True)
        except (Exception, pytest.fail.Exception):
            print(f"failed {name} on {backend}: {traceback.format_exc()}", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
