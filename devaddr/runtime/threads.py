"""The runtime's one lock, and its background threads."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

# Guards all bookkeeping. Its holder never waits, and calls neither a driver nor the user's code.
LOCK: Any = threading.RLock()

_IDLE_SECONDS = 2.0


def log_failure(message: str, error: BaseException) -> None:
    import logging

    logging.getLogger("devaddr").error("%s: %s", message, error, exc_info=error)


class _LaneThread(threading.Thread):
    pass


class Lane:
    """Runs calls in order on a daemon thread, which exists only while there is work."""

    every: ClassVar[weakref.WeakSet[Lane]] = weakref.WeakSet()

    def __init__(self, name: str) -> None:
        self._name = f"devaddr {name}"
        self._reset()
        with LOCK:
            Lane.every.add(self)

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._serving = False
        self.unfinished = self.finished = 0

    def put(self, call: Callable[[], object]) -> None:
        """Take a place in the order. May be called under the lock; `wake` must follow outside it."""
        with LOCK:
            self._calls.put(call)
            self.unfinished += 1

    def wake(self) -> None:
        if not self._serving:
            try:
                _LaneThread(target=self._serve, args=(_IDLE_SECONDS,), name=self._name, daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down, or has all the threads it may
                self._serve(0)

    def submit(self, call: Callable[[], object]) -> None:
        self.put(call)
        self.wake()

    def _serve(self, patience: float) -> None:
        with LOCK:  # the thread claims the lane itself, so that Ctrl-C in `wake` cannot leave it claimed
            if self._serving:
                return
            self._serving = True
        while True:
            try:
                call = self._calls.get(timeout=patience)
            except queue.Empty:
                with LOCK:
                    if self._calls.empty():
                        self._serving = False
                        return
                continue
            try:
                call()
            except BaseException as error:
                log_failure("a callback failed", error)
            del call
            with LOCK:
                self.unfinished -= 1
                self.finished += 1


def drain_lanes(patience: float) -> None:
    """Wait until every lane is idle, or none has finished a call for `patience` seconds."""
    progress, deadline = -1, 0.0
    while True:
        with LOCK:
            lanes = list(Lane.every)
        if (finished := sum(lane.finished for lane in lanes)) != progress:
            progress, deadline = finished, time.monotonic() + patience
        if not any(lane.unfinished > 0 for lane in lanes) or time.monotonic() > deadline:
            return
        time.sleep(0.001)


_finalizers = Lane("finalizers")


def finalize(call: Callable[[], object], may_wait: bool = True) -> None:
    """Run `call`, which may be the user's code, where it can wait for any operation.

    That is not under the lock, where the collector may have interrupted this thread, nor on a
    lane, which may be in the middle of the very operation that `call` would wait for. A call that
    never waits only has to stay out of the lock.
    """
    if LOCK._is_owned() or (may_wait and isinstance(threading.current_thread(), _LaneThread)):
        _finalizers.submit(call)
    else:
        call()


def finalizer(method: Callable[[Any], object]) -> Callable[[Any], None]:
    """`method` as a `__del__` that does nothing during shutdown, when a stopped thread may hold the lock."""
    shutting_down = sys.is_finalizing

    def __del__(self: object) -> None:
        if not shutting_down():
            method(self)

    return __del__


_helpers = [Lane(f"disk {number}") for number in range(3)]


def in_parallel(call: Callable[[int], None], items: range) -> None:
    """Share calls that block between this thread and a few others, and raise the first failure."""
    todo, errors = deque(partial(call, item) for item in items), list[Exception]()

    def work(busy: threading.Lock) -> None:
        with busy:
            while not errors:
                try:
                    next_call = todo.popleft()
                except IndexError:
                    return
                try:
                    next_call()
                except Exception as error:
                    errors.append(error)

    locks = [threading.Lock() for _ in _helpers[: len(items) - 1]]
    try:
        for lane, busy in zip(_helpers, locks):
            lane.submit(partial(work, busy))
        work(threading.Lock())
    finally:
        todo.clear()
        for busy in locks:  # a helper that comes later finds nothing to do
            with busy:
                pass
    if errors:
        raise errors.pop(0)


def _after_fork() -> None:
    for lane in Lane.every:
        lane._reset()
    LOCK.release()


os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)
