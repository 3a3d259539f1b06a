"""Makes each call on a farside group and on a gloo group, and compares the results."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

# torchrun's store keeps what a first group leaves in it.
if dist.is_torchelastic_launched():
    dist.init_process_group("farside")
    dist.destroy_process_group()
dist.init_process_group("farside", timeout=timedelta(seconds=120))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
NEXT, PREVIOUS, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1
GLOO = dist.new_group(backend="gloo")


def numbers(*shape, dtype=torch.float32, rank=RANK):
    """Small whole numbers, so that no order of a reduction rounds."""
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def calls():
    """Each call as a function, its output, and its other arguments."""
    ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool]
    for dtype, op in itertools.product(floats + integers, ops):
        # gloo adds the bytes of booleans, and makes values that are neither true nor false.
        if (dtype, op) != (torch.bool, ReduceOp.SUM):
            yield dist.all_reduce, numbers(33, dtype=dtype), op
    for op in [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]:
        yield dist.all_reduce, numbers(33, dtype=torch.int64), op
    yield dist.all_reduce, numbers(33), ReduceOp.AVG
    yield dist.all_reduce, numbers(5, dtype=torch.complex64) * 1j
    for shape in [(), (0,), (300_000,)]:
        yield dist.all_reduce, numbers(*shape)
    yield dist.all_reduce, numbers(3, 5).T
    yield dist.all_reduce, numbers(9)[4:]
    yield dist.broadcast, numbers(4, 2), LAST
    yield dist.broadcast, numbers(2, 3, 4, 5).to(memory_format=torch.channels_last), 0
    yield dist.all_gather, [torch.zeros(2, 3) for _ in range(SIZE)], numbers(2, 3)
    yield dist.all_gather_single, torch.zeros(SIZE * 2, 3), numbers(2, 3)
    whole = numbers(SIZE * 2)
    yield dist.all_gather_single, whole, whole.chunk(SIZE)[RANK]
    yield dist.reduce_scatter_single, torch.zeros(5), numbers(SIZE * 5)
    yield dist.reduce_scatter, torch.zeros(5), list(numbers(SIZE, 5))
    yield dist.scatter, torch.zeros(5), list(numbers(SIZE, 5)) if RANK == LAST else None, LAST
    yield gather, list(torch.zeros(SIZE, 5)) if RANK == LAST else None, numbers(5)
    yield dist.all_to_all_single, torch.zeros(SIZE * 2, 3), numbers(SIZE * 2, 3)
    rows = list(range(SIZE))
    yield dist.all_to_all_single, torch.zeros(RANK * SIZE, 2), numbers(sum(rows), 2), [RANK] * SIZE, rows
    yield dist.all_to_all, list(torch.zeros(SIZE, 4)), list(numbers(SIZE, 4))


def gather(output, own, **options):
    return dist.gather(own, output, LAST, **options)


def results(group, async_op):
    for function, output, *arguments in calls():
        work = function(output, *arguments, group=group, async_op=async_op)
        if async_op:
            work.wait()
            assert work.is_completed()
        yield f"{function.__name__} with {arguments}", output


def check_collectives():
    expected = list(results(GLOO, async_op=False))
    for async_op in [False, True]:
        for (call, ours), (_, gloos) in zip(results(None, async_op), expected, strict=True):
            torch.testing.assert_close(ours, gloos, msg=lambda text, call=call: f"{call}: {text}")
    total = sum(numbers(7, rank=rank) for rank in range(SIZE))
    dist.reduce(reduced := numbers(7), LAST)
    assert reduced.equal(total if RANK == LAST else numbers(7))
    assert dist.all_reduce(numbers(7), async_op=True).get_future().wait()[0].equal(total)
    assert dist.group.WORLD.allreduce(numbers(7), op=ReduceOp.SUM).get_future().wait()[0].equal(total)
    dist.group.WORLD.broadcast(last := numbers(7), LAST).wait()
    assert last.equal(numbers(7, rank=LAST))
    assert functional.all_reduce(numbers(7), "sum", dist.group.WORLD).equal(total)
    dist.all_gather(uneven := [torch.zeros(rank) for rank in range(SIZE)], numbers(RANK))
    assert all(tensor.equal(numbers(rank, rank=rank)) for rank, tensor in enumerate(uneven))
    dist.all_gather_object(objects := [None] * SIZE, "x" * RANK)
    assert objects == ["x" * rank for rank in range(SIZE)]


def check_messages():
    long, strided = torch.zeros(100_000), torch.zeros(3, 2).T
    works = dist.batch_isend_irecv([
        dist.P2POp(dist.isend, numbers(100_000), NEXT, tag=1),
        dist.P2POp(dist.isend, numbers(2, 3), NEXT, tag=2),
        dist.P2POp(dist.irecv, strided, PREVIOUS, tag=2),
        dist.P2POp(dist.irecv, long, PREVIOUS, tag=1),
    ])  # fmt: skip
    with pytest.raises(RuntimeError, match="not resizable"):
        long.untyped_storage().resize_(0)
    for work in works:
        work.wait()
    assert long.flatten()[:100_000].equal(numbers(100_000, rank=PREVIOUS))
    assert strided.equal(numbers(2, 3, rank=PREVIOUS))
    # The receive goes on in the memory that the tensor had, which must not be freed.
    receiving = dist.irecv(moved := torch.zeros(1 << 24), PREVIOUS, tag=3)
    moved.share_memory_()
    dist.barrier()
    for work in [dist.isend(torch.ones(1 << 24), NEXT, tag=3), receiving]:
        work.wait()
    dist.send(torch.tensor(RANK), NEXT)
    assert dist.recv(sender := torch.tensor(-1)) == sender == PREVIOUS


def check_mistakes():
    for call, exception, text in [
        (lambda: dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX), RuntimeError, "only ReduceOp.SUM"),
        (lambda: dist.all_reduce(torch.ones(2 + RANK).to_sparse()), RuntimeError, "sparse tensors differ"),
        (lambda: dist.all_reduce(torch.ones(2), dist._make_nccl_premul_sum(2.0)), RuntimeError, "PREMUL_SUM"),
        (lambda: dist.all_reduce(torch.ones(2), ReduceOp.BOR), ValueError, "takes integers"),
        (lambda: dist.all_gather_single(torch.ones(1), torch.ones(2)), ValueError, "must have"),
        (lambda: dist.all_gather_single(torch.ones(SIZE), torch.ones(1).int()), TypeError, "dtype"),
    ]:
        with pytest.raises(exception, match=text):
            call()


def check_sub_groups_and_timeouts():
    ends = dist.new_group([0, LAST])
    if RANK in (0, LAST):
        dist.all_reduce(total := torch.tensor(RANK + 1), group=ends)
        assert total == LAST + 2
    waits = [
        lambda group: dist.barrier(group, timeout=timedelta(seconds=0.1)),
        lambda group: (group.set_timeout(timedelta(seconds=0.1)), dist.recv(torch.ones(1), 1, group)),
    ]
    for wait in waits:
        group = dist.new_group()
        if RANK == 0:
            with pytest.raises(TimeoutError):
                wait(group)
        dist.barrier()
        with pytest.raises(RuntimeError, match="rank 0 aborted"):
            # Rank 0 has begun the first, which can end before the news comes.
            dist.barrier(group)
            dist.barrier(group)
        dist.destroy_process_group(group)


def trained(group):
    torch.manual_seed(RANK)
    layers = [torch.nn.Linear(16, 64), torch.nn.BatchNorm1d(64), torch.nn.Tanh(), torch.nn.Linear(64, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group, bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    inputs, losses = torch.randn(32, 16), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    return model.state_dict()


check_collectives()
check_messages()
check_mistakes()
check_sub_groups_and_timeouts()
torch.testing.assert_close(trained(None), trained(GLOO))
dist.barrier()
dist.destroy_process_group()
print(f"rank {RANK} matches gloo")
