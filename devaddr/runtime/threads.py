"""Background threads, and fork hooks for the objects that own a thread, a lock or a file."""

from __future__ import annotations

import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from devaddr.runtime.signals import this_thread, uninterrupted

T = TypeVar("T")

_IDLE_SECONDS = 2.0


def log_failure(message: str, error: BaseException) -> None:
    import logging

    logging.getLogger("devaddr").error("%s: %s", message, error, exc_info=error)


class WeakSet(Generic[T]):
    """Unlike `weakref.WeakSet`, it can be read while other threads add, and a member's death runs no Python code."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __iter__(self) -> Iterator[T]:
        return (member for reference in self._references.copy() if (member := reference()) is not None)


class ForkAware:
    """process.py calls these methods of every instance, in the thread that forks. Other threads go on meanwhile."""

    instances: WeakSet[ForkAware] = WeakSet()

    def __init__(self) -> None:
        ForkAware.instances.add(self)

    def before_fork(self) -> None:
        pass

    def after_fork_in_parent(self) -> None:
        pass

    def after_fork_in_child(self) -> None:
        pass


class Lock(ForkAware):
    """A reentrant lock that is free in a forked child, where its holder may not exist."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        super().__init__()

    def after_fork_in_child(self) -> None:
        self._lock = threading.RLock()

    # `with` calls the lock's own C methods, which Ctrl-C cannot cut short.
    __enter__ = property(lambda self: self._lock.__enter__)
    __exit__ = property(lambda self: self._lock.__exit__)


class _Running(threading.local):
    call = -1  # the number of the worker's call that this thread is in


_numbers, _running = itertools.count(), _Running()
_unfinished: set[int] = set()  # the numbers of the calls of all workers
_due_at_exit: set[int] = set()


class Worker(ForkAware):
    """Runs calls in order on a daemon thread, which exists only while there is work."""

    def __init__(self, name: str, runs_operations: bool = False) -> None:
        self._name, self._runs_operations = f"devaddr {name}", runs_operations
        self._reset()
        super().__init__()

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[tuple[int, Callable[[], object]]] = queue.SimpleQueue()
        self._serving = threading.Lock()
        self.thread = 0

    def after_fork_in_child(self) -> None:
        self._reset()
        _unfinished.clear()

    @uninterrupted
    def submit(self, call: Callable[[], object]) -> None:
        _unfinished.add(number := next(_numbers))
        if _running.call in _due_at_exit:
            _due_at_exit.add(number)
        self._calls.put((number, call))
        if not self._serving.locked():
            try:
                threading.Thread(target=self._serve, args=(_IDLE_SECONDS,), name=self._name, daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down, or has all the threads it may
                self._serve(0)

    def _serve(self, timeout: float) -> None:
        calls, serving, outer = self._calls, self._serving, (this_thread.in_runtime, _running.call)
        # Check again after releasing the lock: a call submitted while it was held has started no other thread.
        while not calls.empty() and serving.acquire(blocking=False):
            self.thread = threading.get_ident()
            this_thread.in_runtime |= self._runs_operations
            try:
                while True:
                    _run(list(calls.get(timeout=timeout)))
            except queue.Empty:
                pass
            finally:
                self.thread, (this_thread.in_runtime, _running.call) = 0, outer
                serving.release()


def _run(item: list) -> None:  # type: ignore[type-arg]
    """`item` is a number and a call. It is a list so that the call can be taken out, and dropped here."""
    _running.call = number = item[0]
    try:
        item.pop()()  # the call's references are dropped before it counts as finished
    except BaseException as error:
        log_failure("a callback failed", error)
    _unfinished.discard(number)


def finish_submitted_calls(timeout: float) -> None:
    """Wait for the calls submitted so far, and for the calls that they submit, but not for other later calls.

    A chain of calls may never end, so this gives up once none of the first calls has finished for `timeout` seconds.
    """
    waiting = set(_unfinished)
    _due_at_exit.update(waiting)
    deadline = time.monotonic() + timeout
    while not _due_at_exit.isdisjoint(_unfinished) and time.monotonic() < deadline:
        time.sleep(0.001)
        if not waiting <= _unfinished:
            waiting, deadline = waiting & _unfinished, time.monotonic() + timeout
