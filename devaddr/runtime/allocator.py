"""A caching allocator: blocks cut, best fit first, from segments that a driver gave.

One class serves device memory, pinned memory and scratch on every backend. It knows no streams:
an operation holds its blocks until it is done, so a block that comes back is free for anyone.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from devaddr.runtime import trace
from devaddr.runtime.memory import Memory
from devaddr.runtime.threads import LOCK, finalize, finalizer, log_failure

ALIGNMENT = 256
_PAGE = 4096
SEGMENT = 2 << 20  # blocks of up to a quarter of this share segments

_serials = itertools.count()


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


class LimitReached(MemoryError):
    pass


class Grant(NamedTuple):
    """What a driver gave."""

    memory: Memory
    buffer: object  # as the backend knows it
    free: Callable[[], object]


class _Segment:
    def __init__(self, grant: Grant, size: int) -> None:
        self.grant, self.size, self.serial = grant, size, next(_serials)
        self.holes: dict[int, int] = {}  # start -> stop
        self.hole_ends: dict[int, int] = {}  # stop -> start


class Block:
    """Memory that goes back to its allocator on `release`, or else with the last reference."""

    __slots__ = ("_allocator", "_segment", "buffer", "memory", "offset", "shared", "size")

    def __init__(self, allocator: Allocator, segment: _Segment, offset: int, size: int) -> None:
        self.offset, self.size = offset, size
        self.shared = False  # another library has had it, and may still have work queued on it
        self._allocator = allocator
        self._segment: _Segment | None = segment
        self.memory, self.buffer = segment.grant.memory.at(offset), segment.grant.buffer

    def split(self, size: int) -> Block:
        """Cut off the first `size` bytes, a multiple of the alignment, as a block of their own."""
        assert self._segment and size <= self.size
        start, self.offset, self.size = self.offset, self.offset + size, self.size - size
        self.memory = self.memory.at(size)
        return Block(self._allocator, self._segment, start, size)

    def release(self) -> None:
        segment, self._segment = self._segment, None
        if segment and self.size:  # no lock: this may be a finalizer
            self._allocator.returned.append((segment, self.offset, self.size, self.shared))
            self._allocator.note("free", self.size)
        self.buffer = None

    __del__ = finalizer(release)


class Foreign:
    """Memory from elsewhere, in the place of a `Block`."""

    offset = 0

    def __init__(self, memory: Memory, buffer: object, owner: object, deleter: Callable[[], object] | None) -> None:
        self.memory, self.buffer, self.shared = memory, buffer, False
        self._held: list[tuple[object, Callable[[], object] | None]] = [(owner, deleter)]

    def release(self) -> None:
        held, self._held = self._held, []
        if held:
            finalize(partial(_let_go, held))

    __del__ = finalizer(release)


def _let_go(held: list[tuple[object, Callable[[], object] | None]]) -> None:
    _owner, deleter = held.pop()
    try:
        if deleter:
            deleter()
    except Exception as error:
        log_failure("a deleter failed", error)


class Allocator:
    def __init__(
        self, name: str, grant: Callable[[int], Grant], settle: Callable[[], object], granule: int = _PAGE
    ) -> None:
        """`settle` waits for other libraries' work, after which shared blocks can be reused."""
        self.name, self._grant, self._settle, self._granule = name, grant, settle, granule
        self.limit: int | None = None  # on what is allocated
        self.ceiling: int | None = None  # idle segments are given back rather than reserve more
        self.peak = self.reserved = self._allocated = 0
        self.returned: deque[tuple[_Segment, int, int, bool]] = deque()
        self._unsettled: list[tuple[_Segment, int, int]] = []
        self._holes: list[tuple[int, int, int, _Segment]] = []  # (size, serial, start, segment), sorted
        self._idle: dict[_Segment, None] = {}  # the segments that are one hole, oldest first

    @property
    def allocated(self) -> int:
        with LOCK:
            self._collect()
            return self._allocated

    def allocate(self, nbytes: int) -> Block:
        """Raises `MemoryError` if the driver has no more, or the limit forbids it."""
        size = aligned(nbytes)
        block = self._reuse(size) or (self._settle_shared() and self._reuse(size)) or self._grow(size)
        self.note("allocate", size)
        return block

    def trim(self, keep: int = 0) -> None:
        """Give idle segments back, oldest first, until at most `keep` bytes are reserved."""
        self._settle_shared()
        while True:
            with LOCK:
                self._collect()
                if self.reserved <= keep or not self._idle:
                    return
                segment = next(iter(self._idle))
                self._remove_hole(segment, 0)
                self.reserved -= segment.size
            segment.grant.free()

    def note(self, what: str, nbytes: int) -> None:
        if trace.recording:
            trace.instant(self.name, what, nbytes)

    def _reuse(self, size: int) -> Block | None:
        with LOCK:
            self._collect()
            self._check_limit(size)
            index = bisect.bisect_left(self._holes, (size,))
            if index == len(self._holes):
                return None
            found, _, start, segment = self._holes[index]
            if segment in self._idle and found > max(2 * size, SEGMENT):
                return None  # a small block would keep a large segment from ever going back
            self._remove_hole(segment, start)
            return self._cut(segment, start, size, start + found)

    def _grow(self, size: int) -> Block:
        whole = aligned(size, self._granule)
        if size <= SEGMENT // 4 and (self.ceiling is None or self.ceiling >= 8 * SEGMENT):
            whole = SEGMENT
        self.trim(3 * self.peak + 16 * SEGMENT if self.ceiling is None else self.ceiling - whole)
        try:
            grant = self._grant(whole)
        except MemoryError:
            self.trim()
            grant = self._grant(whole := aligned(size, self._granule))
        with LOCK:
            self.reserved += whole
            segment = _Segment(grant, whole)
            self._add_hole(segment, 0, whole)
            self._check_limit(size)  # again: another thread may have been quicker
            self._remove_hole(segment, 0)
            return self._cut(segment, 0, size, whole)

    def _check_limit(self, size: int) -> None:
        if self.limit is not None and self._allocated + size > self.limit:
            raise LimitReached(f"the limit is {self.limit} bytes")

    def _cut(self, segment: _Segment, start: int, size: int, stop: int) -> Block:
        if start + size < stop:
            self._add_hole(segment, start + size, stop)
        self._allocated += size
        self.peak = max(self.peak, self._allocated)
        return Block(self, segment, start, size)

    def _collect(self) -> None:
        while self.returned:
            segment, start, size, shared = self.returned.popleft()
            self._allocated -= size
            if shared:
                self._unsettled.append((segment, start, start + size))
            else:
                self._add_hole(segment, start, start + size)

    def _settle_shared(self) -> bool:
        with LOCK:
            self._collect()
            waiting, self._unsettled = self._unsettled, []
        if waiting:
            self._settle()
            with LOCK:
                for hole in waiting:
                    self._add_hole(*hole)
        return bool(waiting)

    def _add_hole(self, segment: _Segment, start: int, stop: int) -> None:
        if start in segment.hole_ends:
            start = segment.hole_ends[start]
            self._remove_hole(segment, start)
        if stop in segment.holes:
            stop = self._remove_hole(segment, stop)
        segment.holes[start], segment.hole_ends[stop] = stop, start
        bisect.insort(self._holes, (stop - start, segment.serial, start, segment))
        if stop - start == segment.size:
            self._idle[segment] = None

    def _remove_hole(self, segment: _Segment, start: int) -> int:
        stop = segment.holes.pop(start)
        del segment.hole_ends[stop]
        del self._holes[bisect.bisect_left(self._holes, (stop - start, segment.serial, start))]
        self._idle.pop(segment, None)
        return stop
