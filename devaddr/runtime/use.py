"""The slow path of `use()`. The native `UseBlock` calls here only when it cannot enter by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from devaddr._core import Fence, UseBlock, use_one
from devaddr.errors import DeviceError, StateError
from devaddr.runtime.offload import Move
from devaddr.runtime.operation import check_alive, check_faults, reserve, run_now
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import View, check_writable
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.waiting import wait


@uninterrupted
def remove_obstacles(block: UseBlock) -> None:
    """Enter `block`, with what the native core cannot do: take a segment, evict, prefetch, wait and clear memory."""
    if block.fence:
        raise StateError("a use() block can be entered once; call use() again")
    if block.timeline:
        block.timeline.refuse_capture()
    accesses = block.accesses()
    for storage, _, _, mode in accesses:
        check_alive(storage)
        if mode != "r":
            check_writable(storage)
    check_faults(block)
    for storage, *_ in accesses:
        reserve(block, storage)
    while away := block.enter("resident"):
        check_alive(away)
        run_now(Move(away, "device"))
    timeline: Timeline | None = block.timeline if block.timeline and block.timeline.queue is not None else None
    for earlier in block.fence.after:
        _follow(block, earlier, timeline)
    check_faults(block)
    pipeline = Pipeline("", None, on=timeline)
    try:
        for storage, start, stop, mode in accesses:
            storage.exposed |= mode != "r"
            if start < stop and (mode != "r" or storage.unwritten):
                pipeline.begin_write(storage)
        pipeline.drain()
    finally:
        pipeline.close()


def _follow(block: UseBlock, earlier: Fence, timeline: Timeline | None) -> None:
    """Wait for `earlier`: on the device queue if possible, or else on the host.

    After a failed write the host waits, since it must then check whether the bytes were repaired.
    """
    if not earlier.sequence:
        wait(earlier, own=block.fence, host_only=True)
    on_device = timeline and earlier.sequence and timeline.backend.reaches(earlier.timeline.backend)
    if timeline and on_device and not block.accesses(faulty_only=True):
        timeline.follow(earlier)
    else:
        wait(earlier, own=block.fence)


def decorate(block: UseBlock, function: Callable[..., Any]) -> Callable[..., Any]:
    """`UseBlock.__call__`: as a decorator, it is a block around each call."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        with block.twin():
            return function(*args, **options)

    return call


def lend(view: View, timeline: Timeline | None = None) -> UseBlock:
    """A `use()` block for handing the memory to other code. It is ordered as a write, unless the view is read-only."""
    return use_one(timeline, view, "lend" if view.is_writable else "r")


def pointer_now(view: View) -> int:
    """The view's pointer, after waiting for pending work. From then on only an explicit `offload()` moves the data."""
    storage = view.storage
    if not storage.device.has_pointers:
        raise DeviceError(f"{storage.device.name} has no pointers; use() yields its buffer")
    with lend(view) as pointer:
        storage.note_pointer(view)
        return int(pointer)
