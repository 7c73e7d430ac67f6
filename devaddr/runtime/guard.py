"""Two things can break into a thread between any two lines: a signal's handler, and a finalizer that calls devaddr.

No arrangement of `try` blocks is safe against either, so the code behind a `guarded` function does not
try to be. There, a signal is only noted. Its handler is run by `allow_interrupt`, at points where any other
exception could be raised too, or else when the outermost guarded function returns.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at several times the cost
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from devaddr import _core
from devaddr.errors import StateError
from devaddr.runtime.threads import LOCK, here, log_failure

P = ParamSpec("P")
T = TypeVar("T")
_Handler: TypeAlias = Callable[[int, Any], object]

# Those that programs answer by raising. Each costs every call a look, so the list is not all of them.
_NAMES = "INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "CHLD", "XCPU", "VTALRM", "PROF"
_SIGNALS: list[int] = [getattr(_signal, f"SIG{name}") for name in _NAMES]
_GRACE = 1.0  # seconds for which the program's own handler waits for an operation to end, since it may call devaddr

_main = threading.main_thread().ident  # the only thread that Python interrupts
_guarding = False  # whether that thread is in a guarded function
_noted: dict[int, tuple[_Handler, float]] = {}  # by signal: its handler, and when the grace ends

_handler_of, _set_handler = _signal.getsignal, functools.partial(_core.keeping_sigaction, _signal.signal)


class _Postponed:
    """Stands in for a handler. One that outlasts its call does no harm, and the next call removes it."""

    __slots__ = ("handler",)

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> None:
        if _guarding:
            grace = 0 if self.handler is _signal.default_int_handler else _GRACE
            _noted.setdefault(number, (self.handler, time.monotonic() + grace))
        else:
            self.handler(number, frame)


def guarded(function: Callable[P, T]) -> Callable[P, T]:
    """For each way into the runtime. Guarded functions may call each other, but not under the lock."""
    is_locked, thread = LOCK._is_owned, threading.get_ident

    @functools.wraps(function)
    def guard(*args: P.args, **options: P.kwargs) -> T:
        global _guarding
        if is_locked():
            raise StateError(
                "a finalizer or a signal handler interrupted devaddr's bookkeeping, and there it can only free "
                "addresses; set a flag, and do the rest later"
            )
        if _guarding or thread() != _main:
            return function(*args, **options)
        handled: list[int] = []
        try:
            _guarding = True
            _stand_in(handled)
            return function(*args, **options)
        finally:
            try:
                _stand_down(handled)
            finally:  # a handler that is back in place may raise at once
                _guarding = False
                if _noted:
                    _deliver()

    return guard


def _stand_in(handled: list[int]) -> None:
    for number in _SIGNALS:
        if callable(handler := _handler_of(number)):
            handled.append(number)
            if type(handler) is not _Postponed:
                try:
                    _set_handler(number, _Postponed(handler))
                except ValueError:  # an embedding program or a subinterpreter, where this thread gets no signals
                    return


def _stand_down(numbers: Iterable[int]) -> None:
    for number in numbers:
        if type(stand_in := _handler_of(number)) is _Postponed:  # else a handler or a deleter has set another
            _set_handler(number, stand_in.handler)


def _deliver() -> None:
    """Run the handler of every noted signal, even if one raises."""
    try:
        number, (handler, _) = _noted.popitem()
    except KeyError:
        return
    try:
        handler(number, sys._getframe(1))
    finally:
        _deliver()


def interruptible() -> bool:
    return threading.get_ident() == _main


def allow_interrupt() -> None:
    """Let the signals that were put off take effect."""
    if _noted and interruptible() and (not here.operations or _grace_has_ended()):
        _deliver()


def _grace_has_ended() -> bool:
    return any(end <= time.monotonic() for _, end in list(_noted.values()))


def raise_again(error: BaseException, thread: int) -> None:
    """Called in the main thread, between any two lines, with what ended a finalizer of `thread`."""

    def handler(number: int, frame: object) -> None:
        raise error

    if thread != _main:
        log_failure("a deleter failed", error)
    elif _guarding:
        _noted[0] = handler, 0
    else:
        raise error


def _after_fork() -> None:
    """The child may never return from the call that it was forked in, and its parent's signals are not its own."""
    global _main, _guarding
    _main, _guarding = threading.get_ident(), False
    _noted.clear()
    _stand_down(_SIGNALS)


os.register_at_fork(after_in_child=_after_fork)
