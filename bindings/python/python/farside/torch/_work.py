"""Operations in flight, as torch's `Work`."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import Envelope, Error, Request, TimedOutError
from . import _tags
from ._compiler import never_compiled
from ._tensors import Loan
from ._watcher import Watcher

# A receive from any rank does not fail by itself when its team does.
_CHECK_EVERY = 0.1


@never_compiled
class Finished(dist.Work):
    """The work of a call that has waited already."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self.tensors = result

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
        return self.tensors

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self.result())
        return future


@never_compiled
class Running(Finished):
    """The work of a call that has only started its operations."""

    def __init__(
        self,
        watcher: Watcher,
        requests: Sequence[Request[Envelope | None]],
        loan: Loan,
        result: list[Tensor],
        timeout: float,
        *,
        is_collective: bool,
    ) -> None:
        super().__init__(result)
        self._watcher = watcher
        self._requests = requests
        self._loan = loan
        self._timeout = timeout
        self._is_collective = is_collective
        self._has_ended = False
        self._failure: tuple[type[Error], str] | None = None
        self._lock = threading.Lock()
        self.after_wait: Callable[[], None] | None = None
        if is_collective:
            watcher.add(self)
            # The outputs get written even if nobody waits.
            if loan.has_copies:
                watcher.watch(self.finish)

    def finish(self) -> None:
        """Waits for the end. The group's timeout fails the operation, and the group."""
        if not self._ends_within(self._timeout):
            reason = f"an operation took over {self._timeout:g} s"
            remedy = "make the timeout longer, or check that every rank makes the call"
            self._fail(TimedOutError(f"{reason}, so the group is aborted ({remedy})"))
            self._watcher.abort(reason)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout:
            self.finish()
        elif not self._ends_within(timeout.total_seconds()):
            raise TimedOutError(f"the operation goes on after {timeout.total_seconds():g} s (wait again)")
        if self.after_wait:
            self.after_wait()
        if self._failure:
            # A stored exception would keep its frames, and their tensors, until a collection.
            kind, text = self._failure
            raise kind(text)
        return True

    def is_completed(self) -> bool:
        return self._ends_within(0.0)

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
            self._watcher.watch(self.finish, ended, in_order=self._is_collective)
        return future

    def _source_rank(self) -> int:
        self.wait()
        envelope = self._requests[0].wait()
        if envelope is None:
            raise ValueError("only a receive has a source rank")
        return _tags.sender(envelope.tag)

    source_rank = _source_rank

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._has_ended:
            left = max(0.0, deadline - time.monotonic())
            try:
                if self._requests_end_within(min(left, _CHECK_EVERY)):
                    self._end()
                elif left == 0:
                    break
            except Error as error:
                self._fail(error)
        return self._has_ended

    def _requests_end_within(self, seconds: float) -> bool:
        for request in self._requests:
            if not request.done_within(seconds):
                self._watcher.check()
                return False
            request.wait()
        return True

    def _end(self) -> None:
        # Collectives end in order, and whoever has seen a barrier end may read the outputs of earlier ones.
        if self._is_collective:
            for work in self._watcher.before(self):
                work.finish()
        with self._lock:
            self._loan.give_back()
            self._has_ended = True
        self._forget()

    def _fail(self, error: Error) -> None:
        self._failure = self._failure or (type(error), str(error))
        self._has_ended = True
        for request in self._requests:
            request.cancel()
        self._forget()

    def _forget(self) -> None:
        with contextlib.suppress(ValueError):
            self._watcher.unfinished.remove(self)
