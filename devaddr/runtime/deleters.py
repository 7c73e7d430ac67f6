"""Releasing other libraries' memory. The native core queues its owner and its deleter when its last address dies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from devaddr import _core
from devaddr._core import Fence
from devaddr.runtime.signals import this_thread, uninterrupted
from devaddr.runtime.threads import Worker, log_failure
from devaddr.runtime.waiting import when_done

_worker = Worker("deleters")


def run_deleters() -> None:
    """Run the queued deleters. One may wait for any operation, so within an operation a worker runs them."""
    if this_thread.in_runtime:
        _worker.submit(_run_queued)
    else:
        _run_queued()


@uninterrupted
def _run_queued() -> None:
    while released := _core.take_deleter():
        _release(*released)


def _release(owner: object, deleter: Callable[[], object] | None, device_work: list[Fence]) -> None:
    """Call `deleter` and drop `owner`, once all the fences in `device_work` are done."""
    while device_work:
        if when_done(device_work.pop(), partial(_worker.submit, partial(_release, owner, deleter, device_work))):
            return
    try:
        if deleter:
            deleter()
    except BaseException as error:
        log_failure("a deleter failed", error)
