"""`Task`: the one handle on work that has not finished yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from devaddr.errors import ArgumentError, warn
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.order import Op
from devaddr.runtime.threads import LOCK, Lane

T = TypeVar("T", covariant=True)


class Outcome:
    """What a job leaves for its task."""

    __slots__ = ("_notice", "result", "warning")

    def __init__(self) -> None:
        self.result: Any = None
        self.warning: Warning | None = None
        self._notice: Finalizer | None = None

    def insist(self) -> None:
        """Issue the warning when the task is gone, if nobody has waited for it by then."""
        self._notice = Finalizer(partial(warn, self.warning)) if self.warning else None

    def deliver(self) -> Any:
        warning, self.warning = self.warning, None
        if self._notice:
            self._notice.cancel()
        if warning:
            warn(warning)
        return self.result


class Task(Generic[T]):
    """An operation that runs in the background. It runs to its end whether or not the task is kept."""

    __slots__ = ("__weakref__", "_callbacks", "_op", "_outcome")

    def __init__(self, op: Op, outcome: Outcome, callbacks: Lane) -> None:
        self._op, self._outcome, self._callbacks = op, outcome, callbacks

    def done(self) -> bool:
        """Whether the operation has ended, well or badly."""
        return self._op.done

    def wait(self, timeout: float | None = None) -> T:
        """Return the result, or raise the failure. `TimeoutError` and Ctrl-C leave the task running."""
        if not self._op.wait(check_timeout(timeout)):
            raise TimeoutError(f"the task is still running after {timeout} s")
        if failure := self._op.failure:
            raise failure.report()
        result: T = self._outcome.deliver()
        return result

    def add_done_callback(self, fn: Callable[[Task[T]], object]) -> None:
        """Call `fn(task)` on a completion thread when the task ends, or here and now if it has.

        The callbacks of one stream run in order. They may call devaddr; what they raise is logged.
        """
        if not callable(fn):
            raise ArgumentError(f"a callback must be callable, not {fn!r}")
        with LOCK:
            if not self._op.done:
                self._op.hooks.append(lambda: self._callbacks.submit(lambda: fn(self)))
                return
        fn(self)

    def __await__(self) -> Generator[Any, None, T]:
        """`wait()` for asyncio. Cancelling leaves the task running."""
        import asyncio
        import contextlib

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        yield from ended.wait().__await__()
        return self.wait()

    def __repr__(self) -> str:
        state = "running" if not self._op.done else "failed" if self._op.failure else "done"
        return f"<Task {state}>"


def check_timeout(timeout: float | None) -> float | None:
    try:
        if timeout is None or not math.isnan(timeout):
            return timeout
    except TypeError:
        pass
    raise ArgumentError(f"timeout={timeout!r} is not a number of seconds, or None")
