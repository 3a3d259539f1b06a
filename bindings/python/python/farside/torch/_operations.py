"""torch's collectives and messages, on a team."""

import contextlib
import functools
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import ReduceOp, Store, Work

from .. import Collective, Endpoint, Error, Op, Tag, UnsupportedError, Worker
from . import _monitored, _sparse, _tags
from ._bootstrap import form_team
from ._compiler import never_compiled
from ._tensors import Loan, check, counts, dtype_name, plain_bytes
from ._watcher import Watcher
from ._work import Finished, Running

T = TypeVar("T")
Tensors = list[Tensor]
# torch has an options class for each call, with no common base.
Options = Any
# A collective, its input and its output. Without an input it works in place.
Step = tuple[Collective, Tensors | None, Tensors]

# By their hashes, which are their numbers. Comparing torch's enums takes longer than a small collective.
_OPS = {
    ReduceOp.SUM.value: Op.SUM,
    ReduceOp.AVG.value: Op.AVERAGE,
    ReduceOp.PRODUCT.value: Op.PRODUCT,
    ReduceOp.MIN.value: Op.MIN,
    ReduceOp.MAX.value: Op.MAX,
    ReduceOp.BAND.value: Op.BIT_AND,
    ReduceOp.BOR.value: Op.BIT_OR,
    ReduceOp.BXOR.value: Op.BIT_XOR,
}
_UNSET = timedelta(0)
_LAST_WAIT = timedelta(seconds=10)
_UNRECORDED = contextlib.nullcontext()


@never_compiled
class Operations:
    """Its methods have the names under which torch's Python and C++ sides look for them."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size = rank, size
        self._timeout = timeout.total_seconds()
        self._watcher = Watcher(form_team(store, rank, size, timeout))
        self._collectives = self._monitored_barriers = 0

    def getBackendName(self) -> str:
        return "farside"

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._watcher.abort("its process group was aborted")

    def shutdown(self) -> None:
        # Other ranks may still need this one for a collective that nobody here has waited for.
        for work in self._watcher.unfinished[-1:]:
            with contextlib.suppress(Error):
                work.wait(_LAST_WAIT)
        self._watcher.close()

    def barrier(self, opts: Options = None) -> Work:
        return self._submit("barrier", opts, [(Collective.barrier(), None, [])])

    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        return self._in_place("broadcast", opts, Collective.broadcast(opts.rootRank), _one(tensors))

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor = _one(tensors)[0]
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._in_place("all_reduce", opts, _allreduce(_op(opts), tensor.dtype), tensors)

    def allreduce_sparse(self, tensors: Tensors, opts: Options = None) -> Work:
        if _op(opts) != Op.SUM:
            raise UnsupportedError("sparse tensors have only ReduceOp.SUM (use .to_dense())")
        timeout = self._seconds(opts)

        def gather(collective: Collective, own: Tensor, all: Tensor) -> None:
            check([own])
            self._run([(collective, [own], [all])], [], timeout)

        _sparse.add_up(_one(tensors)[0], self._size, gather)
        return Finished(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        op = _op(opts)
        return self._submit("all_reduce", opts, [(_allreduce(op, each.dtype), None, [each]) for each in tensors])

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        reduce = Collective.reduce(_op(opts), opts.rootRank).elements(dtype_name(tensors[0].dtype))
        return self._in_place("reduce", opts, reduce, _one(tensors))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        sizes = _sizes(self._each_rank(_one(outputs)[0]))
        gather = Collective.allgather() if len(set(sizes)) == 1 else Collective.allgatherv(sizes)
        return self._submit("all_gather", opts, [(gather, _one(inputs), outputs[0])])

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        joined = [tensor for tensors in self._each_rank(outputs) for tensor in tensors]
        return self._submit("all_gather", opts, [(Collective.allgather(), inputs, joined)])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._submit("all_gather", opts, [(Collective.allgather(), [input], [output])])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        return self._submit("all_gather", opts, [(Collective.allgather(), [own], [all]) for own, all in pairs])

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        blocks = self._equal_blocks(outputs) if opts.rootRank == self._rank else []
        return self._submit("gather", opts, [(Collective.gather(opts.rootRank), _one(inputs), blocks)])

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        outputs = [output] if opts.rootRank == self._rank else []
        return self._submit("gather", opts, [(Collective.gather(opts.rootRank), [input], outputs)])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        blocks = self._equal_blocks(inputs) if opts.rootRank == self._rank else []
        return self._submit("scatter", opts, [(Collective.scatter(opts.rootRank), blocks, _one(outputs))])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        blocks = self._each_rank(_one(inputs)[0])
        if len(set(counts(blocks))) == 1:
            return self._submit("reduce_scatter", opts, [_reduce_scatter(opts, blocks, _one(outputs))])
        check(blocks + _one(outputs))
        if (size := outputs[0].numel()) != blocks[self._rank].numel():
            raise ValueError(f"the output has {size} elements, and must match this rank's of {counts(blocks)}")
        op, dtype = _op(opts), dtype_name(outputs[0].dtype)
        steps: list[Step] = [
            (Collective.reduce(op, root).elements(dtype), [block], outputs if root == self._rank else [])
            for root, block in enumerate(blocks)
        ]
        return self._submit("reduce_scatter", opts, steps)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._submit("reduce_scatter", opts, [_reduce_scatter(opts, [input], [output])])

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        return self._submit("reduce_scatter", opts, [_reduce_scatter(opts, [all], [own]) for all, own in pairs])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        exchange = Collective.alltoallv(_sizes(inputs), _sizes(outputs))
        return self._submit("all_to_all", opts, [(exchange, inputs, outputs)])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = None
    ) -> Work:
        # Ranks that give no splits may meet ranks that do, so all use the form with counts.
        sent, received = self._split(input, input_rows), self._split(output, output_rows)
        return self._submit("all_to_all", opts, [(Collective.alltoallv(sent, received), [input], [output])])

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        check(_one(tensors))
        with profiler.record_function("farside:send") if profiler._is_profiler_enabled else _UNRECORDED:
            loan, endpoint = Loan(lasts=True), self._watcher.team.endpoint(rank)
            request = endpoint.start_send(_tags.message(self._rank, tag), loan.read(tensors))
        return Running(self._watcher, [request], loan, tensors, self._timeout, is_collective=False)

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        team = self._watcher.team
        source = team.worker if rank == self._rank else team.endpoint(rank)
        return self._receive(source, _tags.message(rank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(self._watcher.team.worker, _tags.from_anyone(tag), tensors)

    def _receive(self, source: Endpoint | Worker, tag: int | Tag, tensors: Tensors) -> Work:
        check(_one(tensors))
        with profiler.record_function("farside:recv") if profiler._is_profiler_enabled else _UNRECORDED:
            loan = Loan(lasts=True)
            # A shorter message leaves the rest of the tensor as it was.
            request = source.start_recv(tag, loan.write(tensors, is_read=True))
        return Running(self._watcher, [request], loan, tensors, self._timeout, is_collective=False)

    def _monitored_barrier(self, timeout: timedelta | None, wait_all_ranks: bool) -> None:
        seconds = self._timeout if timeout is None or timeout < _UNSET else timeout.total_seconds()
        self._monitored_barriers += 1
        tag = _tags.monitored_barrier(self._monitored_barriers)
        if self._rank == 0:
            _monitored.monitor(self._watcher.team, tag, seconds, wait_all_ranks)
        else:
            _monitored.report(self._watcher.team, tag, max(seconds, self._timeout))

    def _in_place(self, name: str, opts: Options, collective: Collective, tensors: Tensors) -> Work:
        """A short cut for the commonest call, a blocking one on a plain tensor, whose time is mostly Python's."""
        is_busy = self._watcher.unfinished or profiler._is_profiler_enabled
        if is_busy or getattr(opts, "asyncOp", True) or (memory := plain_bytes(tensors[0])) is None:
            return self._submit(name, opts, [(collective, None, tensors)])
        self._collectives += 1
        self._watcher.team.run_in_place(collective, memory, timeout=self._seconds(opts))
        return self._finished(tensors)

    def _finished(self, result: Tensors) -> Work:
        """What a blocking call returns."""
        return Finished(result)

    def _submit(self, name: str, opts: Options, steps: Sequence[Step]) -> Work:
        result: Tensors = []
        for _, inputs, outputs in steps:
            check(outputs + inputs if inputs else outputs)
            result += outputs
        self._collectives += 1
        perform = self._start if getattr(opts, "asyncOp", True) else self._run
        if not profiler._is_profiler_enabled:
            return perform(steps, result, self._seconds(opts))
        with profiler.record_function(f"farside:{name}"):
            return perform(steps, result, self._seconds(opts))

    def _start(self, steps: Sequence[Step], result: Tensors, timeout: float) -> Work:
        team, loan, requests = self._watcher.team, Loan(lasts=True), []
        for collective, inputs, outputs in steps:
            output = loan.write(outputs, is_read=inputs is None) if outputs else None
            if inputs is None:
                requests.append(team.start_in_place(collective, output))
            else:
                requests.append(team.start(collective, loan.read(inputs) if inputs else None, output))
        return Running(self._watcher, requests, loan, result, timeout, is_collective=True)

    def _run(self, steps: Sequence[Step], result: Tensors, timeout: float) -> Work:
        team, loan = self._watcher.team, Loan(lasts=False)
        earlier = self._watcher.unfinished[:]
        for collective, inputs, outputs in steps:
            output = loan.write(outputs, is_read=inputs is None) if outputs else None
            if inputs is None:
                team.run_in_place(collective, output, timeout=timeout)
            else:
                team.run(collective, loan.read(inputs) if inputs else None, output, timeout=timeout)
        for work in earlier:
            work.finish()
        loan.give_back()
        return self._finished(result)

    def _seconds(self, opts: Options) -> float:
        # torch's own unset timeout is negative.
        timeout: timedelta = getattr(opts, "timeout", _UNSET)
        return timeout.total_seconds() if timeout > _UNSET else self._timeout

    def _each_rank(self, blocks: list[T]) -> list[T]:
        if len(blocks) != self._size:
            raise ValueError(f"the list has {len(blocks)} entries, and needs one for each of {self._size} ranks")
        return blocks

    def _equal_blocks(self, lists: list[Tensors]) -> Tensors:
        blocks = self._each_rank(_one(lists)[0])
        if len(set(counts(blocks))) != 1:
            raise ValueError(f"the list's tensors must have one size, but have {counts(blocks)} elements")
        return blocks

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The bytes of each rank's block."""
        total = len(tensor)
        rows = self._each_rank(rows or [total // self._size] * self._size)
        if sum(rows) != total or min(rows) < 0:
            raise ValueError(f"cannot split {total} rows as {rows} (give split sizes that add up)")
        return [count * math.prod(tensor.shape[1:]) * tensor.itemsize for count in rows]


def _one(entries: list[T]) -> list[T]:
    if len(entries) != 1:
        raise ValueError(f"a rank gives one tensor to a call, not {len(entries)}")
    return entries


def _sizes(tensors: Tensors) -> list[int]:
    return [tensor.nbytes for tensor in tensors]


def _op(opts: Options) -> Op:
    """`opts` may also be a bare operator, as torch's own groups allow."""
    given = getattr(opts, "reduceOp", opts)
    if ours := Op.SUM if given is None else _OPS.get(hash(given)):
        return ours
    raise UnsupportedError(f"farside has no {getattr(given, 'op', given)} (scale the tensor, and use ReduceOp.SUM)")


@functools.cache
def _allreduce(op: Op, dtype: torch.dtype) -> Collective:
    return Collective.allreduce(op).elements(dtype_name(dtype))


def _reduce_scatter(opts: Options, inputs: Tensors, outputs: Tensors) -> Step:
    return Collective.reduce_scatter(_op(opts)).elements(dtype_name(outputs[0].dtype)), inputs, outputs
