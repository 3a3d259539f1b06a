"""Operations in flight, as torch's `Work`."""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import ClosedError, Envelope, Error, Request, Team, TimedOutError
from ._tensors import Loan

# A receive from any rank does not fail by itself when its team does.
_CHECK_EVERY = 0.1
RANK_SHIFT = 32


class Finished(dist.Work):
    """The work of a call that has waited already."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        return None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self.result())
        return future


class Running(Finished):
    """The work of a call that has only started its operations."""

    def __init__(
        self,
        watcher: "Watcher",
        requests: Sequence[Request[Envelope | None]],
        loan: Loan,
        result: list[Tensor],
        timeout: float,
    ) -> None:
        super().__init__(result)
        self._watcher = watcher
        self._requests = requests
        self._loan = loan
        self._timeout = timeout
        self._failure: tuple[type[Error], str] | None = None
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._timeout
        deadline = time.monotonic() + seconds
        while not self._done_within(min(_CHECK_EVERY, max(0.0, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                reason = f"an operation took over {seconds:g} s"
                remedy = "allow more time, or check that every rank makes the call"
                self._fail(TimedOutError(f"{reason}, so the group is aborted ({remedy})"))
                self._watcher.abort(reason)
        if self._failure:
            # A stored exception would keep its frames, and their tensors, until a collection.
            kind, text = self._failure
            raise kind(text)
        return True

    def is_completed(self) -> bool:
        return self._done_within(0.0)

    def exception(self) -> Error | None:
        if self.is_completed() and self._failure:
            kind, text = self._failure
            return kind(text)
        return None

    def get_future(self) -> Future[list[Tensor]]:
        ended: Future[None] = Future()
        # Only a callback that raises gives a future an error that torch's C++ side can see.
        future = ended.then(lambda _: self.result())
        if self.is_completed():
            ended.set_result(None)
        else:
            self._watcher.watch(self, ended)
        return future

    def _source_rank(self) -> int:
        self.wait()
        envelope = self._requests[0].wait()
        if envelope is None:
            raise ValueError("only a receive has a source rank")
        return envelope.tag >> RANK_SHIFT

    source_rank = _source_rank

    def _done_within(self, seconds: float) -> bool:
        if self._failure:
            return True
        try:
            for request in self._requests:
                if not request.done_within(seconds):
                    self._watcher.check()
                    return False
                request.wait()
        except Error as error:
            self._fail(error)
            return True
        with self._lock:
            self._loan.give_back()
        return True

    def _fail(self, error: Error) -> None:
        self._failure = self._failure or (type(error), str(error))
        for request in self._requests:
            request.cancel()


class Watcher:
    """A group's hold on its team, and the thread that completes its futures."""

    def __init__(self, team: Team) -> None:
        self._team: Team | None = team
        self._watched: queue.SimpleQueue[tuple[Running, Future[None]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def team(self) -> Team:
        if self._team is None:
            raise ClosedError("the process group was destroyed")
        return self._team

    def abort(self, reason: str) -> None:
        if self._team is not None:
            self._team.abort(reason)

    def check(self) -> None:
        """Raises if the team has failed, but not just because a rank has finished and left."""
        team = self.team
        with contextlib.suppress(ClosedError):
            team.check()

    def watch(self, work: Running, ended: Future[None]) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="farside", daemon=True)
                self._thread.start()
            self._watched.put((work, ended))

    def close(self) -> None:
        """Leaves the team. What has not ended by now fails."""
        with self._lock:
            self._team, thread, self._thread = None, self._thread, None
            if thread is not None:
                self._watched.put(None)
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while watched := self._watched.get():
            work, ended = watched
            # The future's callback raises it again.
            with contextlib.suppress(Error):
                work.wait()
            ended.set_result(None)
            del watched, work, ended
