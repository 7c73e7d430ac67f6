"""Two things can break into a thread between any two lines: Ctrl-C, and a finalizer that calls devaddr.

No arrangement of `try` blocks is safe against either, so the code behind a `guarded` function does not
try to be. There, Ctrl-C is only noted. It is raised by `allow_interrupt`, at points where any other
exception could be raised too, or else when the outermost guarded function returns.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at several times the cost
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from devaddr.errors import StateError
from devaddr.runtime.threads import LOCK

P = ParamSpec("P")
T = TypeVar("T")

_main = threading.main_thread().ident  # the only thread that Python interrupts


class _Postponed:
    """Stands in for the program's handler of SIGINT."""

    __slots__ = ("_handler", "noted")

    def __init__(self, handler: Callable[[int, Any], object]) -> None:
        self._handler, self.noted = handler, False

    def __call__(self, number: int, frame: object) -> None:
        self.noted = True

    def deliver(self) -> None:
        self.noted = False
        self._handler(_signal.SIGINT, sys._getframe(1))


def guarded(function: Callable[P, T]) -> Callable[P, T]:
    """For each way into the runtime. Guarded functions may call each other, but not under the lock."""
    is_locked, thread, handler_of, sigint = LOCK._is_owned, threading.get_ident, _signal.getsignal, _signal.SIGINT

    @functools.wraps(function)
    def guard(*args: P.args, **options: P.kwargs) -> T:
        if is_locked():
            raise StateError("a finalizer interrupted devaddr's bookkeeping, and there it can only free addresses")
        if thread() != _main or type(handler := handler_of(sigint)) is _Postponed or not callable(handler):
            return function(*args, **options)
        postponed = _Postponed(handler)
        try:
            _signal.signal(sigint, postponed)
        except ValueError:  # an embedding program or a subinterpreter, where this thread gets no signals
            return function(*args, **options)
        try:
            return function(*args, **options)
        finally:
            if handler_of(sigint) is postponed:  # else a handler or a deleter has set another
                _signal.signal(sigint, handler)
            if postponed.noted:
                postponed.deliver()

    return guard


def interruptible() -> bool:
    return threading.get_ident() == _main


def allow_interrupt() -> None:
    """Let a Ctrl-C that was put off take effect."""
    handler = _signal.getsignal(_signal.SIGINT)
    if type(handler) is _Postponed and handler.noted and interruptible():
        handler.deliver()


def _after_fork() -> None:
    global _main
    handler = _signal.getsignal(_signal.SIGINT)
    if type(handler) is _Postponed and threading.get_ident() != _main:  # its thread is not in the child
        _signal.signal(_signal.SIGINT, handler._handler)
    _main = threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)
