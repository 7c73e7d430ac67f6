"""The runtime's one lock, and its background threads."""

from __future__ import annotations

import os
import queue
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


class _Here(threading.local):
    operations = 0  # that cannot end unless this thread goes on


here = _Here()


class Lane:
    """Runs calls in order on a daemon thread, which exists only while there is work."""

    every: ClassVar[weakref.WeakSet[Lane]] = weakref.WeakSet()

    def __init__(self, name: str, ends_operations: bool = False) -> None:
        self._name, self._ends_operations = f"devaddr {name}", ends_operations
        self._reset()
        with LOCK:
            Lane.every.add(self)

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._serving = threading.Lock()
        self.unfinished = self.finished = 0

    def put(self, call: Callable[[], object]) -> None:
        """Take a place in the order. May be called under the lock; `wake` must follow."""
        with LOCK:
            self.unfinished += 1
            self._calls.put(call)

    def wake(self) -> None:
        if not self._serving.locked():
            try:
                threading.Thread(target=self._serve, args=(_IDLE_SECONDS,), name=self._name, daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down, or has all the threads it may
                self._serve(0)

    def submit(self, call: Callable[[], object]) -> None:
        self.put(call)
        self.wake()

    def _serve(self, patience: float) -> None:
        # A call that comes as the thread gives up has seen it serving, and so has woken no other.
        while not self._calls.empty() and self._serving.acquire(blocking=False):
            here.operations += self._ends_operations
            try:
                while True:
                    self._call(self._calls.get(timeout=patience))
            except queue.Empty:
                pass
            finally:
                here.operations -= self._ends_operations
                self._serving.release()

    def _call(self, call: Callable[[], object]) -> None:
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


_helpers = [Lane(f"disk {number}", ends_operations=True) for number in range(3)]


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
