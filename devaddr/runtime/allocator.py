"""`Allocator`: when a native `Pool` takes a segment from its driver, and when it gives one back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from devaddr import _core
from devaddr._core import Block, Fence
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.timeline import Consumers
from devaddr.runtime.waiting import poll, wait_all

ALIGNMENT = 256
SEGMENT = 2 << 20  # blocks of up to a quarter of this share segments
_PAGE = 4096
# Memory that was exported is reused only after a wait for the whole device, so the pool first grows by this much.
_EXPORTS_AHEAD, _MOST_EXPORTED = 48, 1 << 30  # segments, and bytes
_RECLAIM_TIMEOUT = 1.0  # seconds to wait for kernels on freed memory, whose stream may be blocked forever


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


class LimitReached(MemoryError):
    pass


class Segment(NamedTuple):
    """One allocation from the driver."""

    memory: object  # a `Memory`
    pointer: int  # 0 on a device without pointers
    free: Callable[[], object]


class Allocator(_core.Pool):
    def __init__(self, name: str, new_segment: Callable[[int], Segment]) -> None:
        super().__init__(name)
        self._new_segment = new_segment
        self.ceiling: int | None = None  # bytes; idle segments are freed to keep `reserved` under it

    @uninterrupted
    def allocate(self, nbytes: int, timeline: _core.Timeline | None = None) -> Block:
        """A block of `nbytes`. Raises `MemoryError` if the driver has no more, or the limit forbids it.

        With a `timeline`, the block may still be in use there, which a storage that is given it inherits.
        """
        if block := self.reuse(nbytes, timeline):
            return block
        if not self.allows(nbytes):
            raise LimitReached(f"the limit is {self.limit} bytes")
        shared = nbytes <= SEGMENT // 4 and (self.ceiling is None or self.ceiling >= 8 * SEGMENT)
        size = SEGMENT if shared else aligned(nbytes, _PAGE)
        budget = 3 * self.peak + 16 * SEGMENT if self.ceiling is None else self.ceiling - size
        busy = self.busy()
        if self.ceiling is None and any(map(_was_exported, busy)):
            budget += min(_EXPORTS_AHEAD * size, _MOST_EXPORTED)
        self._reclaim(busy, wait=self.reserved > budget)
        if block := self.reuse(nbytes, timeline):
            return block
        self._free_idle_segments(budget)
        try:
            segment = self._new_segment(size)
        except MemoryError:
            self.trim()
            segment = self._new_segment(size := aligned(nbytes, _PAGE))
        if block := self.grow(nbytes, *segment, size, False):
            return block
        raise LimitReached(f"the limit is {self.limit} bytes")  # another thread reached the limit first

    @uninterrupted
    def trim(self, keep: int = 0) -> None:
        """Give idle segments back, oldest first, until at most `keep` bytes are reserved."""
        self._reclaim(self.busy(), wait=self.reserved > keep)
        self._free_idle_segments(keep)

    def _reclaim(self, busy: list[Fence], wait: bool) -> None:
        """Poll the fences of freed blocks, or `wait` for them, so that the blocks can merge and go to any stream."""
        wanted = (fence for fence in busy if wait or not _was_exported(fence))
        outstanding = [
            fence for fence in wanted if not (fence.timeline.would_break_capture(fence.sequence) or poll(fence))
        ]
        if wait:
            wait_all(outstanding, _RECLAIM_TIMEOUT, raises=False)

    def _free_idle_segments(self, keep: int) -> None:
        while free := self.remove_idle_segment(keep):
            free()


def _was_exported(fence: Fence) -> bool:
    return isinstance(fence.timeline, Consumers)
