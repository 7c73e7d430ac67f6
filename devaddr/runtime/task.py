"""`Task`: the one handle on work that has not finished yet."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from devaddr._core import Fence
from devaddr.errors import ArgumentError, warn
from devaddr.runtime.threads import Worker
from devaddr.runtime.waiting import poll, wait, when_done

T = TypeVar("T", covariant=True)

_callbacks = Worker("callbacks")  # of the tasks that are on no stream


class Outcome:
    """The result and the warning that an operation passes to its task."""

    result: Any = None
    warning: PendingWarning | None = None


class PendingWarning:
    """A warning that is issued by the first wait for its task, or else when it is garbage-collected."""

    def __init__(self, warning: Warning) -> None:
        self._warning: Warning | None = warning

    def take(self) -> Warning | None:
        warning, self._warning = self._warning, None
        return warning

    def issue(self) -> None:
        if (warning := self.take()) and not sys.is_finalizing():
            warn(warning)

    __del__ = issue


class Task(Generic[T]):
    """An operation that runs in the background. It runs to its end whether or not the task is kept."""

    __slots__ = ("__weakref__", "_fence", "_outcome")

    def __init__(self, fence: Fence | None, outcome: Outcome) -> None:
        self._fence = fence  # None if the operation had ended when its call returned
        self._outcome = outcome

    def done(self) -> bool:
        """Whether the operation has ended, well or badly."""
        return not self._fence or poll(self._fence)

    def wait(self, timeout: float | None = None) -> T:
        """Return the result, or raise the failure. `TimeoutError` and Ctrl-C leave the task running."""
        fence, outcome = self._fence, self._outcome
        if timeout is not None:
            check_timeout(timeout)
        if fence and not wait(fence, timeout):
            raise TimeoutError(f"the task is still running after {timeout} s")
        if fence and (failure := fence.failure):
            raise failure.report()
        if outcome.warning:
            outcome.warning.issue()
        result: T = outcome.result
        return result

    def add_done_callback(self, fn: Callable[[Task[T]], object]) -> None:
        """Call `fn(task)` on a completion thread when the task ends, or here and now if it has.

        The callbacks of one stream run in order. They may call devaddr; what they raise is logged.
        """
        if not callable(fn):
            raise ArgumentError(f"a callback must be callable, not {fn!r}")
        if fence := self._fence:
            worker = fence.timeline.callbacks if fence.timeline else _callbacks
            if when_done(fence, partial(worker.submit, partial(fn, self))):
                return
        fn(self)

    def __await__(self) -> Generator[Any, None, T]:
        """`wait()` for asyncio. Cancelling leaves the task running."""
        import asyncio

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(ended.set)

        if self._fence and when_done(self._fence, wake):
            yield from ended.wait().__await__()
        return self.wait()

    def __repr__(self) -> str:
        state = "running" if not self.done() else "failed" if self._fence and self._fence.failure else "done"
        return f"<Task {state}>"


def fence_of(task: Task[Any]) -> Fence | None:
    return task._fence


def check_timeout(timeout: float | None) -> float | None:
    with contextlib.suppress(TypeError):
        if timeout is None or not math.isnan(timeout):
            return timeout
    raise ArgumentError(f"timeout={timeout!r} is not a number of seconds, or None")
