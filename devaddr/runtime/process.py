"""What becomes of pending work, threads, locks and files when the process forks or exits.

A fork gives pending operations a moment to end. The child has only the forking thread, so the other threads'
operations fail there, and every `ForkAware` object resets what it owns. The exit waits for the workers' calls.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from devaddr import _core
from devaddr.backends import scope
from devaddr.errors import StateError, warn
from devaddr.runtime import deleters, registry, signals, trace, use, waiting
from devaddr.runtime.failures import Failure
from devaddr.runtime.spill import import_file_modules
from devaddr.runtime.threads import ForkAware, finish_submitted_calls

_EXIT_TIMEOUT = 10.0  # seconds without progress, after which the exit goes ahead
_FORK_TIMEOUT = 1.0

before_exit: list[Callable[[], object]] = []  # called first at exit, for work that may outlast the time-out
_until_exit = contextlib.ExitStack()


def install() -> None:
    _core.on_deleters_due(deleters.run_deleters)
    _core.on_obstacle(use.remove_obstacles)
    _core.UseBlock.__call__ = use.decorate  # type: ignore[method-assign]
    atexit.register(_AtExit())
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
    _hook_multiprocessing()
    if path := os.environ.get("DEVADDR_TRACE"):
        try:
            _until_exit.enter_context(trace.trace(path.replace("{pid}", str(os.getpid()))))
        except OSError as error:  # a bad path should not make `import devaddr` fail
            warn(RuntimeWarning(f"DEVADDR_TRACE is ignored: {error}"))


def _at_exit() -> None:
    for call in before_exit:
        call()
    finish_submitted_calls(_EXIT_TIMEOUT)
    for failure in Failure.instances:
        failure.log_if_unreported()
    _until_exit.close()


class _AtExit:
    """An `atexit` handler that runs twice: when it is called, and when it is destroyed.

    `atexit` drops it after the last handler, just before daemon threads are ended.
    """

    def __init__(self) -> None:
        self._was_called = False

    def __call__(self) -> None:
        self._was_called = True
        _at_exit()

    def __del__(self) -> None:
        if self._was_called:
            finish_submitted_calls(_EXIT_TIMEOUT)  # the calls that later handlers submitted
            for close in scope.closers:
                close()


def _hook_multiprocessing() -> None:
    """A forked child of `multiprocessing` leaves by `os._exit`, so `atexit` does not run there."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: Any = None) -> None:
            util.Finalize(None, _start_exit_thread, (os.getpid(),), exitpriority=0)

        register()
        util.register_after_fork(_hook_multiprocessing, register)  # a starting child clears its finalizers


@cache
def _start_exit_thread(process: int) -> None:
    """Run `_at_exit` in a child once its other threads have ended, since they may outlive its finalizers.

    `process` is the cache key, so that each process starts one thread.
    """

    def exit_after_other_threads() -> None:
        me = threading.current_thread()
        while others := [each for each in threading.enumerate() if each.is_alive() and not each.daemon and each != me]:
            others[0].join()
        _at_exit()

    if not sys.modules["multiprocessing"].parent_process():
        return
    if threading.main_thread().is_alive():  # newer Pythons join the threads first, and would not join this one
        with contextlib.suppress(RuntimeError):
            return threading.Thread(target=exit_after_other_threads, name="devaddr exit", daemon=False).start()
    _at_exit()


@signals.uninterrupted
def _before_fork() -> None:
    me, devices = threading.get_ident(), registry.opened()
    pending = [fence for fence, _ in _core.unfinished() if not fence.is_use and fence.thread != me]
    waiting.wait_all(pending, _FORK_TIMEOUT, raises=False)
    if devices:
        import_file_modules()
    for owner in ForkAware.instances:
        owner.before_fork()


def _in_parent() -> None:
    for owner in ForkAware.instances:
        owner.after_fork_in_parent()


def _in_child() -> None:
    signals.reset_in_child()
    waiting.waits.clear()
    for owner in ForkAware.instances:
        owner.after_fork_in_child()
    for device in registry.opened():
        device.inherited |= device.pinned_bytes() > 0
    for failure in Failure.instances:
        failure.reported = True  # the parent reports it
    forked = Failure(StateError("the process forked while this operation was pending"), reported=True)
    for operation in _core.fail_after_fork(forked):
        operation.timeline.host_writers.clear()
        operation.completion = None
        operation.close()
    _hook_multiprocessing()
