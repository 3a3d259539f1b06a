"""The operations as a c10d backend, for torch 2.16 and later."""

from datetime import timedelta

from torch._C import _distributed_c10d as c10d

from ._compiler import never_compiled
from ._operations import Operations, Options, Tensors


@never_compiled
class Backend(Operations, c10d.Backend):
    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: timedelta) -> None:
        c10d.Backend.__init__(self, rank, size)
        Operations.__init__(self, store, rank, size, timeout)

    def _finished(self, result: Tensors) -> c10d.Work | None:  # type: ignore[override]
        # No work means that the call has ended, as with NCCL, and saves a trip back into Python.
        return super()._finished(result) if c10d._allow_inflight_collective_as_graph_input() else None

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(opts.timeout, wait_all_ranks)
