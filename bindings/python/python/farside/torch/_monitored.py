"""A barrier that names the ranks that fail to reach it.

Every rank reports to rank 0, which answers whether all did. The errors begin as gloo's do, for tools that read logs.
"""

import contextlib
import time

from .. import Error, Team, TimedOutError


def monitor(team: Team, tag: int, seconds: float, wait_all_ranks: bool) -> None:
    deadline = time.monotonic() + seconds
    absent: dict[int, str] = {}
    for rank in range(1, team.size):
        try:
            team.endpoint(rank).recv(tag, bytearray(), timeout=max(0.0, deadline - time.monotonic()))
        except Error as error:
            absent[rank] = str(error)
            if not wait_all_ranks:
                break
    for rank in range(1, team.size):
        # A rank that is lost by now shows in the next call.
        with contextlib.suppress(Error):
            team.endpoint(rank).start_send(tag, bytes([not absent]))
    if absent:
        who = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, absent))}"
        text = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms: {next(iter(absent.values()))}"
        raise TimedOutError(
            text if seconds else f"Rank 0 timed out in monitoredBarrier, which was given no time. {text}"
        )


def report(team: Team, tag: int, seconds: float) -> None:
    try:
        root = team.endpoint(0)
        root.send(tag, b"", timeout=seconds)
        root.recv(tag, have_all_come := bytearray(1), timeout=seconds)
        if not have_all_come[0]:
            raise TimedOutError("a rank did not come in time (rank 0's error names it)")
    except Error as error:
        raise type(error)(
            f"Rank {team.rank} successfully reached monitoredBarrier, but received errors while waiting for"
            f" send/recv from rank 0: {error}"
        ) from None
