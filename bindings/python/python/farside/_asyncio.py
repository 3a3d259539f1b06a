"""Awaiting requests. The library's threads wake a loop through one descriptor, and never run Python."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable, Coroutine
from typing import TypeVar

from ._native import Request, Worker, _Notifier

T = TypeVar("T")
_tokens = itertools.count()
# A loop keeps only weak references to its tasks.
_handlers: set[asyncio.Task[object]] = set()


class _Sleepers:
    """The tasks of one loop that wait for the library."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._notifier = _Notifier()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._notifier.fileno(), self._wake_posted)

    async def until(self, poll: Callable[[_Notifier, int], bool], token: int) -> None:
        """`poll` returns true, or has the token posted when it is worth calling again."""
        while not poll(self._notifier, token):
            self._futures[token] = future = asyncio.get_running_loop().create_future()
            try:
                await future
            finally:
                del self._futures[token]

    def wake(self, token: int) -> None:
        if (future := self._futures.get(token)) and not future.done():
            future.set_result(None)

    def _wake_posted(self) -> None:
        for token in self._notifier.take():
            self.wake(token)


_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = weakref.WeakKeyDictionary()


def _sleepers() -> _Sleepers:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        _by_loop[loop] = _Sleepers(loop)
    return _by_loop[loop]


async def outcome(request: Request[T]) -> T:
    try:
        await _sleepers().until(request._poll, next(_tokens))
    except asyncio.CancelledError:
        request.cancel()
        raise
    return request.wait()


async def serve(worker: Worker) -> None:
    loop, sleepers, token = asyncio.get_running_loop(), _sleepers(), next(_tokens)
    descriptor = worker._descriptor()
    try:
        loop.add_reader(descriptor, sleepers.wake, token)
        while not worker._is_closed:
            await sleepers.until(lambda *where: worker._is_closed or worker._poll(*where), token)
            # A busy worker must not starve the other tasks.
            await asyncio.sleep(0)
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


def spawn(handler: Coroutine[object, object, object]) -> None:
    task = asyncio.get_running_loop().create_task(handler)
    _handlers.add(task)
    task.add_done_callback(_handlers.discard)
