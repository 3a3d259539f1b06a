"""Forms a team through torch's store."""

import functools
import itertools
import os
import secrets
import time
from datetime import timedelta

from torch.distributed import Store

from .. import Context, Team, TimedOutError


@functools.cache
def _context() -> Context:
    return Context()


os.register_at_fork(after_in_child=_context.cache_clear)


def form_team(store: Store, rank: int, size: int, timeout: timedelta) -> Team:
    session = _join(store, rank, timeout) if rank else _host(store, size, timeout)
    rounds = itertools.count()

    def exchange(own: bytes) -> list[bytes]:
        prefix = f"farside/{session}/{next(rounds)}"
        keys = [f"{prefix}/{other}" for other in range(size)]
        store.set(keys[rank], own)  # type: ignore[arg-type]
        store.wait(keys, timeout)
        return store.multi_get(keys)

    team = Team.from_exchange(_context(), rank, size, exchange)
    # The store may live in a rank, which must not exit while another is still reading.
    team.barrier(timeout=timeout.total_seconds())
    return team


# torchrun's store outlives groups and restarts, with whatever dead ranks left in it, and torch uses the groups'
# names again. So the ranks first agree on a random prefix for their keys: each publishes a new nonce, and rank 0
# answers every nonce that it finds, until all ranks have confirmed.
def _join(store: Store, rank: int, timeout: timedelta) -> str:
    nonce = secrets.token_hex(8)
    store.set(f"farside/nonce/{rank}", nonce)
    store.wait([f"farside/answer/{nonce}"], timeout)
    session = store.get(f"farside/answer/{nonce}").decode()
    store.set(f"farside/{session}/joined/{rank}", "1")
    return session


def _host(store: Store, size: int, timeout: timedelta) -> str:
    session, start = secrets.token_hex(8), time.monotonic()
    answered: set[bytes] = set()
    missing = list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"farside/{session}/joined/{rank}"])]:
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimedOutError(
                f"ranks {missing} did not join the group within {timeout.total_seconds():g} s"
                " (check that they run, and make their groups in the same order)"
            )
        for key in (f"farside/nonce/{rank}" for rank in missing):
            if store.check([key]) and (nonce := store.get(key)) not in answered:
                store.set(f"farside/answer/{nonce.decode()}", session)
                answered.add(nonce)
        time.sleep(min(0.001 + waited / 8, 0.1))
    return session
