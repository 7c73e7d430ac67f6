"""Letting go of things when their last reference goes, which can be in any thread and between any two lines."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

from devaddr import _core
from devaddr.runtime.guard import guarded, raise_again
from devaddr.runtime.threads import LOCK, Lane, here, log_failure

_lane = Lane("finalizers")


def finalize(call: Callable[[], object]) -> None:
    """Run `call`, which may be the user's code, where it can take the lock and wait for any operation."""
    if LOCK._is_owned() or here.operations:
        _lane.submit(call)
    else:
        _run(call)


@guarded
def _run(call: Callable[[], object]) -> None:
    call()


class Finalizer:
    """Makes a call once: on `run`, or else when this object goes. What the call raises is logged.

    Unlike `weakref.finalize`, it lets the collector free a cycle that goes through the call.
    """

    __slots__ = ("_due",)

    def __init__(self, call: Callable[[], object]) -> None:
        self._due = [call]

    def run(self) -> None:
        if self._due:
            finalize(partial(_run_once, self._due))

    def _dropped(self, shutting_down: Callable[[], bool] = sys.is_finalizing) -> None:
        if getattr(self, "_due", None) and not shutting_down():  # then, a stopped thread may hold the lock
            self.run()

    __del__ = _core.shielded_del(_dropped, raise_again)

    @property
    def pending(self) -> bool:
        return bool(self._due)

    def cancel(self) -> None:
        self._due.clear()


def _run_once(due: list[Callable[[], object]]) -> None:
    try:
        call = due.pop()
    except IndexError:
        return
    try:
        call()
    except Exception as error:
        log_failure("a deleter failed", error)
