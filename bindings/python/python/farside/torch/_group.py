"""torch's process group, on a team."""

# torch's stubs name the parameters otherwise, and callers pass them by position.
# mypy: disable-error-code="override, assignment"

import atexit
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, Work

from .. import Collective, Endpoint, Op, Tag, UnsupportedError, Worker
from ._bootstrap import form_team
from ._tensors import Loan, check, counts, dtype_name
from ._work import RANK_SHIFT, Finished, Running, Watcher

T = TypeVar("T")
Tensors = list[Tensor]
# torch has an options class for each call, with no common base.
Options = Any
# A collective, its input and its output. Without an input it works in place.
Step = tuple[Collective, Tensors | None, Tensors]

# By number, since comparing torch's enums takes longer than a small collective.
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
_TAG_MASK = (1 << RANK_SHIFT) - 1
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    for watcher in list(_watchers):
        watcher.close()


def _with_short_forms(method: Callable[..., Work]) -> Callable[..., Work]:
    """Lets the base class turn forms such as `group.allreduce(tensor)` into the one that `method` takes."""

    @functools.wraps(method)
    def dispatch(group: "Group", *arguments: object, **keywords: object) -> Work:
        if keywords or not isinstance(arguments[0], list) or (len(arguments) > 1 and isinstance(arguments[1], Tensor)):
            work: Work = getattr(dist.ProcessGroup, method.__name__)(group, *arguments, **keywords)
            return work
        return method(group, *arguments)

    return dispatch


class Group(dist.ProcessGroup):
    """Its methods have the names under which torch's Python and C++ sides look for them."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]  # Only this form allows overriding.
        self._rank, self._size = rank, size
        self._timeout = timeout.total_seconds()
        self._name = self._description = ""
        self._watcher = Watcher(form_team(store, rank, size, timeout))
        _watchers.add(self._watcher)

    def getBackendName(self) -> str:
        return "farside"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def abort(self) -> None:
        self._watcher.abort("its process group was aborted")

    def shutdown(self) -> None:
        self._watcher.close()

    def barrier(self, opts: Options = None) -> Work:
        return self._submit(opts, [(Collective.barrier(), None, [])])

    @_with_short_forms
    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        return self._submit(opts, [(Collective.broadcast(opts.rootRank), None, _one(tensors))])

    @_with_short_forms
    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        return self._submit(opts, [(_allreduce(_op(opts), tensors[0].dtype), None, _one(tensors))])

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        op = _op(opts)
        return self._submit(opts, [(_allreduce(op, each.dtype), None, [each]) for each in tensors])

    @_with_short_forms
    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        reduce = Collective.reduce(_op(opts), opts.rootRank).elements(dtype_name(tensors[0].dtype))
        return self._submit(opts, [(reduce, None, _one(tensors))])

    @_with_short_forms
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        sizes = _sizes(self._each_rank(_one(outputs)[0]))
        gather = Collective.allgather() if len(set(sizes)) == 1 else Collective.allgatherv(sizes)
        return self._submit(opts, [(gather, _one(inputs), outputs[0])])

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        joined = [tensor for tensors in self._each_rank(outputs) for tensor in tensors]
        return self._submit(opts, [(Collective.allgather(), inputs, joined)])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        return self._submit(opts, [(Collective.allgather(), [own], [all]) for own, all in pairs])

    @_with_short_forms
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        blocks = self._equal_blocks(outputs) if opts.rootRank == self._rank else []
        return self._submit(opts, [(Collective.gather(opts.rootRank), _one(inputs), blocks)])

    @_with_short_forms
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        blocks = self._equal_blocks(inputs) if opts.rootRank == self._rank else []
        return self._submit(opts, [(Collective.scatter(opts.rootRank), blocks, _one(outputs))])

    @_with_short_forms
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        return self._submit(opts, [_reduce_scatter(opts, self._equal_blocks(inputs), _one(outputs))])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        return self._submit(opts, [_reduce_scatter(opts, [all], [own]) for all, own in pairs])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        exchange = Collective.alltoallv(_sizes(inputs), _sizes(outputs))
        return self._submit(opts, [(exchange, inputs, outputs)])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = None
    ) -> Work:
        # Ranks that give no splits may meet ranks that do, so all use the form with counts.
        sent, received = self._split(input, input_rows), self._split(output, output_rows)
        return self._submit(opts, [(Collective.alltoallv(sent, received), [input], [output])])

    # Earlier names, which torch's libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        check(_one(tensors))
        loan, endpoint = Loan(lasts=True), self._watcher.team.endpoint(rank)
        request = endpoint.start_send(_label(self._rank, tag), loan.read(tensors))
        return Running(self._watcher, [request], loan, tensors, self._timeout)

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        team = self._watcher.team
        source = team.worker if rank == self._rank else team.endpoint(rank)
        return self._receive(source, _label(rank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(self._watcher.team.worker, Tag.masked(_label(0, tag), _TAG_MASK), tensors)

    def _receive(self, source: Endpoint | Worker, tag: int | Tag, tensors: Tensors) -> Work:
        check(_one(tensors))
        loan = Loan(lasts=True)
        # A shorter message leaves the rest of the tensor as it was.
        request = source.start_recv(tag, loan.write(tensors, is_read=True))
        return Running(self._watcher, [request], loan, tensors, self._timeout)

    def _submit(self, opts: Options, steps: Sequence[Step]) -> Work:
        team, lasts = self._watcher.team, getattr(opts, "asyncOp", True)
        # torch's own unset timeout is negative.
        timeout = getattr(opts, "timeout", _UNSET).total_seconds()
        timeout = timeout if timeout > 0 else self._timeout
        loan, requests, result = Loan(lasts), [], []
        for collective, inputs, outputs in steps:
            check(outputs + (inputs or []))
            result += outputs
            output = loan.write(outputs, is_read=inputs is None) if outputs else None
            input = loan.read(inputs) if inputs else None
            if inputs is None and lasts:
                requests.append(team.start_in_place(collective, output))
            elif inputs is None:
                team.run_in_place(collective, output, timeout=timeout)
            elif lasts:
                requests.append(team.start(collective, input, output))
            else:
                team.run(collective, input, output, timeout=timeout)
        if lasts:
            return Running(self._watcher, requests, loan, result, timeout)
        loan.give_back()
        return Finished(result)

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


def _label(sender: int, tag: int) -> int:
    return sender << RANK_SHIFT | tag & _TAG_MASK


def _op(opts: Options) -> Op:
    """`opts` may also be a bare operator, as torch's own groups allow."""
    given = getattr(opts, "reduceOp", opts)
    op = ReduceOp.SUM if given is None else getattr(given, "op", given)
    if ours := _OPS.get(op.value):
        return ours
    raise UnsupportedError(f"farside has no {op} (scale the tensor, and use ReduceOp.SUM)")


@functools.cache
def _allreduce(op: Op, dtype: torch.dtype) -> Collective:
    return Collective.allreduce(op).elements(dtype_name(dtype))


def _reduce_scatter(opts: Options, inputs: Tensors, outputs: Tensors) -> Step:
    return Collective.reduce_scatter(_op(opts)).elements(dtype_name(outputs[0].dtype)), inputs, outputs
