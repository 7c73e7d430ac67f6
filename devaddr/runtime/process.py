"""What becomes of pending work when the process forks or exits."""

from __future__ import annotations

import atexit
import contextlib
import os

from devaddr.errors import StateError, warn
from devaddr.runtime import order, registry, trace
from devaddr.runtime.disk import SpillFile
from devaddr.runtime.threads import LOCK, drain_lanes

_EXIT_PATIENCE = 10.0  # seconds without progress, after which the exit goes ahead
_FORK_PATIENCE = 1.0

_until_exit = contextlib.ExitStack()


def install() -> None:
    atexit.register(_at_exit)
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    if path := os.environ.get("DEVADDR_TRACE"):
        try:
            _until_exit.enter_context(trace.trace(path.replace("{pid}", str(os.getpid()))))
        except OSError as error:  # not worth a failed import
            warn(RuntimeWarning(f"DEVADDR_TRACE is ignored: {error}"))


def _at_exit() -> None:
    drain_lanes(_EXIT_PATIENCE)
    for failure in list(order.Failure.unreported):
        failure.log.run()
    _until_exit.close()


def _before_fork() -> None:
    """The child has no threads, so it can use only what was finished."""
    with LOCK:
        pending = [op for op in order.live if op.holder is None]
    order.wait_all(pending, _FORK_PATIENCE)
    SpillFile.generation += 1


def _in_child() -> None:
    for device in registry.opened():
        device._residency.inherited |= device.memory_stats().pinned > 0
    for failure in list(order.Failure.unreported):
        failure.report()  # the parent will
    for op in list(order.live):
        failure = order.Failure(StateError("the process forked while this operation was pending"), reported=True)
        op.hooks, op.after = [], []
        for access in op.accesses:  # the jobs that counted on these will never be closed
            access.storage.holds = access.storage.moves = 0
        op.finish(failure, damaged=True)
