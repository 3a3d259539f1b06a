"""Forms a team through torch's store."""

import functools
import itertools
import os
from datetime import timedelta

from torch.distributed import Store

from .. import Context, Team


@functools.cache
def _context() -> Context:
    return Context()


os.register_at_fork(after_in_child=_context.cache_clear)


def form_team(store: Store, rank: int, size: int, timeout: timedelta) -> Team:
    # torchrun's store outlives groups, and torch uses their names again.
    generation = (store.add(f"farside/{size}/arrivals", 1) - 1) // size
    rounds = itertools.count()

    def exchange(own: bytes) -> list[bytes]:
        prefix = f"farside/{size}/{generation}/{next(rounds)}"
        keys = [f"{prefix}/{other}" for other in range(size)]
        store.set(keys[rank], own)  # type: ignore[arg-type]
        store.wait(keys, timeout)
        return store.multi_get(keys)

    team = Team.from_exchange(_context(), rank, size, exchange)
    # The store may live in a rank, which must not exit while another is still reading.
    team.barrier(timeout=timeout.total_seconds())
    return team
