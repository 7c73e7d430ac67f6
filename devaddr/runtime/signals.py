"""Deferring signals, for the calls that take several steps. A call that is one step of the native core needs none.

Python runs a signal's handler between any two lines, and no arrangement of `try` blocks is safe against that. So
within an `uninterrupted` function a signal is only recorded. Its handler runs in `allow_interrupt`, at points where any
other exception could be raised too, or else when the outermost such function returns.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at several times the cost
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from devaddr import _core

P = ParamSpec("P")
T = TypeVar("T")
_Handler: TypeAlias = Callable[[int, Any], object]

# Signals whose handlers commonly raise. Each adds to the cost of a call, so the list is not all of them.
_NAMES = "INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "CHLD", "XCPU", "VTALRM", "PROF"
_SIGNALS: list[int] = [getattr(_signal, f"SIG{name}") for name in _NAMES]
GRACE = 1.0  # seconds for which the program's own handler waits for an operation to end, since it may call devaddr

_main = threading.main_thread().ident  # the only thread that Python interrupts
_pending: dict[int, tuple[_Handler, float]] = {}  # by signal: its handler, and when the grace ends

_handler_of, _set_handler = _signal.getsignal, functools.partial(_core.keeping_sigaction, _signal.signal)


class _ThisThread(threading.local):
    in_runtime = False  # True while the thread does work that other operations may wait for


this_thread = _ThisThread()


class _Deferred:
    """Replaces a signal handler during a call.

    If one is left installed it calls the handler, and the next call removes it.
    """

    __slots__ = ("handler",)

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> None:
        if this_thread.in_runtime:
            grace = 0 if self.handler is _signal.default_int_handler else GRACE
            _pending.setdefault(number, (self.handler, time.monotonic() + grace))
        else:
            self.handler(number, frame)


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that signal handlers are deferred while it runs."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        if this_thread.in_runtime:
            return function(*args, **options)
        replaced: list[int] = []
        try:
            this_thread.in_runtime = True
            if gets_signals():
                _replace_handlers(replaced)
            return function(*args, **options)
        finally:
            try:
                _restore_handlers(replaced)
            finally:  # a handler that is back in place may raise at once
                this_thread.in_runtime = False
                if _pending and gets_signals():
                    _deliver()

    return call


def _replace_handlers(replaced: list[int]) -> None:
    for number in _SIGNALS:
        if callable(handler := _handler_of(number)):
            replaced.append(number)
            if type(handler) is not _Deferred:
                try:
                    _set_handler(number, _Deferred(handler))
                except ValueError:  # an embedding program or a subinterpreter, where this thread gets no signals
                    return


def _restore_handlers(numbers: Iterable[int]) -> None:
    for number in numbers:
        if type(stand_in := _handler_of(number)) is _Deferred:  # else a handler or a deleter has set another
            _set_handler(number, stand_in.handler)


def _deliver() -> None:
    """Run the handler of every pending signal, even if one raises."""
    try:
        number, (handler, _) = _pending.popitem()
    except KeyError:
        return
    try:
        handler(number, sys._getframe(1))
    finally:
        _deliver()


def gets_signals() -> bool:
    return threading.get_ident() == _main


def allow_interrupt(within_operation: bool = False) -> None:
    """Run the handlers of pending signals now; or if `within_operation`, only once a grace period has ended."""
    if not _pending or not gets_signals():
        return
    if not within_operation or any(end <= time.monotonic() for _, end in list(_pending.values())):
        _deliver()


def reset_in_child() -> None:
    """After a fork, restore the handlers and drop the parent's pending signals.

    The child may never return from the `uninterrupted` call that it was forked in.
    """
    global _main
    _main, this_thread.in_runtime = threading.get_ident(), False
    _pending.clear()
    _restore_handlers(_SIGNALS)
