import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import farside
import numpy as np
import pytest
from farside import Access, Collective, Op, Team
from numpy.testing import assert_array_equal as same
from processes import output_of, ranks

SIZE = 3


def on_all(work, arguments):
    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(work, arguments))


@pytest.fixture
def teams(transport):
    """A team's ranks, each for a thread of its own."""
    board, barrier = [b""] * SIZE, threading.Barrier(SIZE, timeout=60)

    def join(rank):
        def exchange(own):
            barrier.wait()
            board[rank] = own
            barrier.wait()
            return list(board)

        return Team.from_exchange(farside.Context(transports=transport), rank, SIZE, exchange)

    return on_all(join, range(SIZE))


def test_the_others_shrink_a_team_that_a_rank_has_left(teams):
    parts = on_all(lambda team: team.split(0), teams)
    del parts[1]

    def work(team):
        smaller, lost = team.shrink()
        data = np.array([team.rank + 1])
        smaller.allreduce(data)
        return lost, smaller.rank, data[0]

    assert on_all(work, parts) == [([1], 0, 4), ([1], 1, 4)]


def test_a_rank_leaves_when_it_closes_its_team(teams):
    teams[1].close()
    with pytest.raises(ConnectionError, match="rank 1"):
        teams[0].barrier(timeout=60)


def test_a_plan_runs_again_on_what_its_arrays_hold(teams):
    arrays = np.zeros((SIZE, 2, 1000))
    plans = [team.plan(Collective.scan("sum"), *two) for team, two in zip(teams, arrays, strict=True)]
    for step in range(3):
        arrays[:, 0] = step
        for request in [plan.start() for plan in plans]:
            request.wait()
        same(arrays[:, 1, 0], [step, 2 * step, 3 * step])
    plans[1].start()
    with pytest.raises(farside.InvalidInputError, match="still running"):
        plans[1].start()
    teams[0].abort("enough")
    with (
        Team.from_env() as alone,
        alone.plan_in_place(Collective.allreduce("max"), data := bytearray(8)),
        pytest.raises(BufferError),
    ):
        data.clear()
    data.clear()


def test_one_loop_awaits_all_ranks_collectives_and_plans(teams):
    async def work(team):
        await team.start_in_place(Collective.allreduce("sum"), data := np.ones(1 << 18))
        plan = team.plan_in_place(Collective.allreduce("sum"), data)
        for _ in range(3):
            await plan.start()
        return set(data)

    async def main():
        assert await asyncio.wait_for(asyncio.gather(*map(work, teams)), 60) == [{SIZE**4}] * SIZE
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(teams[0].start_in_place(Collective.barrier(), None), 0.01)
        with pytest.raises(farside.CancelledError, match="rank 0 aborted"):
            await teams[1].start_in_place(Collective.barrier(), None)

    asyncio.run(main())


def test_tensors_are_reduced_as_their_dtype(teams):
    torch = pytest.importorskip("torch")
    for dtype in [torch.bfloat16, torch.float16, torch.int16, torch.complex64]:
        tensors = [torch.tensor([team.rank, 3], dtype=dtype) for team in teams]
        on_all(lambda team, tensors=tensors: team.allreduce(tensors[team.rank]), teams)
        assert [tensor.tolist() for tensor in tensors] == [[3, 9]] * SIZE


def test_reductions_match_numpy(teams):
    arithmetic = {Op.SUM: np.add, Op.PRODUCT: np.multiply, Op.MIN: np.minimum, "max": np.maximum}
    bitwise = {Op.BIT_AND: np.bitwise_and, Op.BIT_OR: np.bitwise_or, Op.BIT_XOR: np.bitwise_xor}
    logical = {Op.AND: np.logical_and, Op.OR: np.logical_or, Op.XOR: np.logical_xor}
    cases = [(dtype, arithmetic) for dtype in "efd"] + [(dtype, {Op.SUM: np.add}) for dtype in "FD"]
    cases += [(dtype, arithmetic | bitwise | logical) for dtype in "bBhHiIlL?"]

    def work(team):
        for dtype, ops in cases:
            inputs = np.random.default_rng(1).integers(-3, 4, (SIZE, 50)).astype(dtype)
            for op, ufunc in ops.items():
                data = inputs[team.rank].copy()
                team.allreduce(data, op)
                is_logical = op in logical
                expected = ufunc.reduce(inputs, dtype=bool if is_logical else dtype)
                same(data != 0 if is_logical else data, expected, f"{op} of {dtype}")

    on_all(work, teams)


def test_each_collective_moves_the_right_blocks(teams):
    table = np.arange(SIZE * SIZE * 2.0).reshape(SIZE, SIZE, 2)

    def work(team):
        rank, own = team.rank, table[team.rank]
        block, row, everything = np.zeros(2), np.zeros_like(own), np.zeros_like(table)
        team.barrier()
        team.allreduce_into(own, row, Op.AVERAGE)
        same(row, table.mean(0))
        team.reduce_scatter(own, block)
        same(block, table.sum(0)[rank])
        team.alltoall(own, row)
        same(row, table[:, rank])
        team.scatter(own if rank == 1 else None, block, root=1)
        same(block, table[1, rank])
        team.gather(own, everything if rank == 2 else None, root=2)
        same(everything, table * (rank == 2))
        team.allgather(own, everything)
        same(everything, table)
        team.reduce(row := own.copy(), Op.SUM, root=0)
        same(row, own if rank else table.sum(0))
        team.broadcast(row, root=0)
        same(row, table.sum(0))

    on_all(work, teams)


def test_counts_are_in_items_of_any_dtype(teams):
    counts = [2, 0, 1]
    whole = np.array([(1, b"one"), (2, b"two"), (3, b"six")], "i2,S3")
    parts = np.split(whole, [2, 2])

    def work(team):
        own, got = parts[team.rank], np.zeros_like(whole)
        team.start(Collective.allgatherv(counts), own, got).wait()
        same(got, whole)
        team.run(Collective.gatherv(counts, 1), own, got := np.zeros_like(whole))
        assert (got == whole).all() == (team.rank == 1)
        team.run(Collective.scatterv(counts, 0), whole, got := np.zeros_like(own))
        same(got, own)
        got = np.zeros(len(own) * SIZE, whole.dtype)
        team.run(Collective.alltoallv(counts, [len(own)] * SIZE), whole, got)
        same(got, np.tile(own, SIZE))

    on_all(work, teams)


def test_one_thread_can_start_a_collective_on_every_rank(teams):
    one_and_a_half = 0x3FC0
    arrays = [np.full(100_000, one_and_a_half, np.uint16) for _ in teams]
    allreduce = Collective.allreduce(Op.SUM).elements("bfloat16")
    started = [team.start_in_place(allreduce, a) for team, a in zip(teams, arrays, strict=True)]
    for request, array in zip(started, arrays, strict=True):
        request.wait()
        same((array.astype(np.uint32) << 16).view(np.float32), 4.5)


def test_ranks_split_share_regions_and_send(teams):
    def work(team):
        part = team.split(team.rank % 2, key=-team.rank)
        assert (part.rank, part.size) == [(1, 2), (0, 1), (0, 2)][team.rank]
        region = team.context.region(SIZE, Access.WRITE)
        for remote in team.share(region):
            remote.put(team.rank, bytes([team.rank + 1]))
            remote.flush()
        team.endpoint((team.rank + 1) % SIZE).send(team.rank, b"")
        assert team.worker.recv(farside.Tag.ANY, bytearray()).tag == (team.rank - 1) % SIZE
        team.barrier()
        assert bytes(region) == b"\1\2\3"

    on_all(work, teams)


@pytest.mark.parametrize(
    ("call", "exception", "text"),
    [
        (lambda t: t.allreduce(b"fixed"), ValueError, "read-only"),
        (lambda t: t.allreduce(np.zeros(4)[::2]), ValueError, "not C-contiguous"),
        (lambda t: t.allreduce(np.zeros(4), "mean"), ValueError, "average"),
        (lambda t: t.allreduce(np.zeros(4), Op.XOR), ValueError, "takes integers"),
        (lambda t: t.allreduce(np.zeros(4, "S3")), TypeError, "cannot reduce"),
        (lambda t: t.allreduce(np.zeros(4).view(np.dtype("d").newbyteorder())), TypeError, "order"),
        (lambda t: t.allreduce(np.zeros(4, complex), Op.MAX), TypeError, "complex"),
        (lambda t: t.allgather(np.zeros(2, "f"), np.zeros(2, "i")), TypeError, "float32.*int32"),
        (lambda t: t.allgather(np.zeros(2), np.zeros(3)), ValueError, "must have 2"),
        (lambda t: t.allgather(both := np.zeros(2), both), ValueError, "overlap"),
        (lambda t: t.endpoint(1), ValueError, "no rank 1"),
    ],
)
def test_a_bad_call_fails_alone(call, exception, text):
    team = Team.from_env()
    with pytest.raises(exception, match=text):
        call(team)
    team.barrier()


def test_a_timeout_fails_the_team_and_frees_the_array(teams):
    data = bytearray(8)
    with pytest.raises(TimeoutError, match=r"took over.*waiting for rank [12]"):
        teams[0].allreduce(data, timeout=0.05)
    data.clear()
    with pytest.raises(farside.CancelledError, match=r"rank 0 aborted.*took over"):
        teams[1].barrier()


@pytest.mark.parametrize("call", [Team.barrier, lambda team: team.split(0)])
def test_ctrl_c_in_a_collective_tells_the_other_ranks(teams, call):
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call(teams[0])
    with pytest.raises(farside.CancelledError, match="interrupted"):
        call(teams[1])


def test_an_exchange_passes_on_its_exception():
    with pytest.raises(ZeroDivisionError):
        Team.from_exchange(farside.Context(), 0, 2, lambda _: 1 / 0)


def test_processes_find_each_other_from_the_environment():
    program = "import farside; t = farside.Team.from_env(); t.allreduce(b := bytearray([2])); print(b[0])"
    with ranks(SIZE, "-c", program) as processes:
        assert [output_of(process) for process in processes] == ["6\n"] * SIZE
