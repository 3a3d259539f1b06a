"""A group's hold on its team, and the threads that complete its futures."""

import atexit
import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.futures import Future

from .. import ClosedError, Team

if TYPE_CHECKING:
    from ._work import Running

# What waits for an operation, and the future to complete then.
Watched = tuple[Callable[[], None], Future[None] | None]

_watchers: weakref.WeakSet["Watcher"] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    for watcher in list(_watchers):
        watcher.close()


class Watcher:
    """One thread at a time waits for the oldest watched collective.

    It then lets another thread take over before it runs the future's callbacks, since those may wait for later ones.
    """

    def __init__(self, team: Team) -> None:
        self._team: Team | None = team
        # Collectives that were started and have not been seen to end, oldest first.
        self.unfinished: list[Running] = []
        self._watched: queue.SimpleQueue[Watched | None] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # Threads that serve `_watched`, and are in no callback.
        self._ready = 0
        _watchers.add(self)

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

    def add(self, work: "Running") -> None:
        # Work that nobody waits for would otherwise pile up.
        while (oldest := self.unfinished[:1]) and oldest[0].is_completed():
            pass
        self.unfinished.append(work)

    def before(self, work: "Running") -> list["Running"]:
        unfinished = self.unfinished[:]
        return list(itertools.takewhile(lambda other: other is not work, unfinished)) if work in unfinished else []

    def watch(self, wait: Callable[[], None], ended: Future[None] | None = None, *, in_order: bool = True) -> None:
        """Calls `wait` on another thread, and then completes `ended`. A message has no place in the order."""

        def alone() -> None:
            wait()
            if ended is not None:
                ended.set_result(None)

        with self._lock:
            if self._team is not None:
                if in_order:
                    self._watched.put((wait, ended))
                    self._keep_one_ready()
                else:
                    self._start(alone)
                return
        alone()

    def close(self) -> None:
        """Leaves the team. What has not ended by now fails."""
        with self._lock:
            self._team = None
            self._watched.put(None)
        me = threading.current_thread()
        while others := [thread for thread in self._threads if thread.is_alive() and thread is not me]:
            others[0].join()
        for work in self.unfinished[:]:
            work.is_completed()

    def _keep_one_ready(self) -> None:
        if not self._ready:
            self._ready += 1
            self._start(self._serve)

    def _start(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="farside", daemon=True)
        thread.start()
        self._threads = [thread, *filter(threading.Thread.is_alive, self._threads)]

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._turn:
            watched = self._watched.get()
            if watched is None:
                self._watched.put(None)
                return False
            wait, ended = watched
            wait()
        if ended is not None:
            with self._lock:
                self._ready -= 1
                if not self._watched.empty():
                    self._keep_one_ready()
            ended.set_result(None)
            with self._lock:
                self._ready += 1
        return True
