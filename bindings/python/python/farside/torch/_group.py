"""The operations as a whole process group, for torch before 2.16.

It also does what torch's own process group does on the way to a backend.
"""

# torch's stubs name the parameters otherwise, and callers pass them by position.
# mypy: disable-error-code="override, assignment, misc"

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack

from .. import Error
from ._compiler import never_compiled
from ._dispatch import through_dispatcher
from ._operations import Operations
from ._tensors import WrapperError
from ._work import Running

Method = Callable[..., dist.Work]


def _has_bare_tensor(arguments: tuple[object, ...]) -> bool:
    return len(arguments) > 1 and isinstance(arguments[1], Tensor)


def _entry(method: Method, *, has_short_forms: bool = False) -> Method:
    """A short form is one such as `group.allreduce(tensor)`."""

    @functools.wraps(method)
    def enter(group: "Group", *arguments: Any, **keywords: Any) -> dist.Work:  # noqa: ANN401
        if has_short_forms and (keywords or type(arguments[0]) is not list or _has_bare_tensor(arguments)):
            # The base class turns it into the long one.
            work: dist.Work = getattr(dist.ProcessGroup, method.__name__)(group, *arguments, **keywords)
            return work
        try:
            if _len_torch_dispatch_stack():
                work = through_dispatcher(method, group, arguments, keywords)
            else:
                work = method(group, *arguments, **keywords)
        except WrapperError:
            work = through_dispatcher(method, group, arguments, keywords)
        if type(work) is Running and c10d._allow_inflight_collective_as_graph_input():
            group._register(work)
        return work

    return enter


@never_compiled
class Group(Operations, dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]  # Only this form allows overriding.
        Operations.__init__(self, store, rank, size, timeout)
        self._name = self._description = ""
        self._store = store
        self._registered: list[Running] = []

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout, wait_all_ranks)

    broadcast = _entry(Operations.broadcast, has_short_forms=True)
    allreduce = _entry(Operations.allreduce, has_short_forms=True)
    allreduce_coalesced = _entry(Operations.allreduce_coalesced)
    reduce = _entry(Operations.reduce, has_short_forms=True)
    allgather = _entry(Operations.allgather, has_short_forms=True)
    allgather_coalesced = _entry(Operations.allgather_coalesced)
    all_gather_single = _entry(Operations.all_gather_single)
    all_gather_single_coalesced = _entry(Operations.all_gather_single_coalesced)
    gather = _entry(Operations.gather, has_short_forms=True)
    scatter = _entry(Operations.scatter, has_short_forms=True)
    reduce_scatter = _entry(Operations.reduce_scatter, has_short_forms=True)
    reduce_scatter_single = _entry(Operations.reduce_scatter_single)
    reduce_scatter_single_coalesced = _entry(Operations.reduce_scatter_single_coalesced)
    alltoall = _entry(Operations.alltoall)
    all_to_all_single = _entry(Operations.all_to_all_single)
    send = _entry(Operations.send)
    recv = _entry(Operations.recv)
    recv_anysource = _entry(Operations.recv_anysource)

    # Earlier names, which torch's libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _register(self, work: Running) -> None:
        """Lets `wait_tensor` find the work."""
        for tensor in work.tensors:
            c10d._register_work(tensor, work)
        self._registered.append(work)
        work.after_wait = self._unregister

    def _unregister(self) -> None:
        # Only `wait_tensor` takes work out of torch's registry, and it waits for all work on a storage.
        if all(work.is_completed() for work in self._registered):
            ended, self._registered = self._registered, []
            for tensor in (tensor for work in ended for tensor in work.tensors):
                with contextlib.suppress(Error):
                    torch.ops._c10d_functional.wait_tensor(tensor)
