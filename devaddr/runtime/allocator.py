"""A caching allocator: blocks cut, best fit first, from segments that a driver gave.

One class serves device memory, pinned memory and scratch on every backend. It knows no streams:
an operation holds its blocks until it is done, so a block that comes back is free for anyone.
"""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from devaddr.errors import StateError
from devaddr.runtime import trace
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.guard import guarded
from devaddr.runtime.memory import Memory
from devaddr.runtime.pending import Pending
from devaddr.runtime.threads import LOCK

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


class _Lease(weakref.ref):  # type: ignore[type-arg]
    """The allocator's record of a block. It refers to the block's token."""

    __slots__ = ("noted", "offset", "segment", "shared", "size")

    segment: _Segment
    offset: int
    size: int
    shared: bool
    noted: bool  # its end is in the trace


class Block:
    """Memory that goes back to its allocator on `release`, or else with the last reference.

    It has no `__del__`, which Ctrl-C could cut short, and which the collector could call while another
    finalizer of the same cycle has yet to read the memory. Its token is an object that the collector does
    not track, so it goes only when the block really does, and its lease is then handed in by C code alone.
    """

    __slots__ = ("_allocator", "_lease", "_token", "buffer", "memory", "offset", "size")

    def __init__(self, allocator: Allocator, segment: _Segment, offset: int, size: int) -> None:
        self._allocator, self.offset, self.size = allocator, offset, size
        self.memory, self.buffer = segment.grant.memory.at(offset), segment.grant.buffer
        self._token: object = np.empty(0)
        self._lease = lease = _Lease(self._token, allocator.returned.append)
        lease.segment, lease.offset, lease.size, lease.shared, lease.noted = segment, offset, size, False, False
        allocator.leases[id(lease)] = lease

    @property
    def shared(self) -> bool:
        """Whether another library has had it, and may still have work queued on it."""
        return self._lease.shared

    @shared.setter
    def shared(self, shared: bool) -> None:
        self._lease.shared = shared

    def split(self, size: int) -> Block:
        """Cut off the first `size` bytes, a multiple of the alignment, as a block of their own."""
        assert self._token is not None and size <= self.size
        first = Block(self._allocator, self._lease.segment, self.offset, size)
        self.offset, self.size, self.memory = self.offset + size, self.size - size, self.memory.at(size)
        self._lease.offset, self._lease.size = self.offset, self.size
        return first

    def release(self) -> None:
        if trace.recording and self._token is not None:
            self._allocator.note_end(self._lease)
        self._token = self.buffer = None


class Foreign:
    """Memory from elsewhere, in the place of a `Block`."""

    offset = 0

    def __init__(self, memory: Memory, buffer: object, owner: object, deleter: Callable[[], object] | None) -> None:
        self._memory, self.buffer, self.shared = memory, buffer, False
        self.pending = Pending()  # its storage's
        self._end = Finalizer(partial(_let_go, self.pending, owner, deleter))

    @property
    def memory(self) -> Memory:
        if not self._end.pending:  # the collector calls the finalizers of a cycle in any order
            raise StateError("the address was freed")
        return self._memory

    def release(self) -> None:
        self._end.run()


def _let_go(pending: Pending, owner: object, deleter: Callable[[], object] | None) -> None:
    with LOCK:
        late = [claim.op for claims in pending.values() for claim in claims]  # started by another finalizer
    for op in late:
        op.wait()
    if deleter:
        deleter()


class Allocator:
    def __init__(
        self, name: str, grant: Callable[[int], Grant], settle: Callable[[], object], granule: int = _PAGE
    ) -> None:
        """`settle` waits for other libraries' work, after which shared blocks can be reused."""
        self.name, self._grant, self._settle, self._granule = name, grant, settle, granule
        self.limit: int | None = None  # on what is allocated
        self.ceiling: int | None = None  # idle segments are given back rather than reserve more
        self.peak = self.reserved = self._allocated = 0
        self.leases: dict[int, _Lease] = {}  # by id: a weak reference must be alive to be called back
        self.returned: deque[_Lease] = deque()
        self._unsettled: list[tuple[_Segment, int, int]] = []
        self._holes: list[tuple[int, int, int, _Segment]] = []  # (size, serial, start, segment), sorted
        self._idle: dict[_Segment, None] = {}  # the segments that are one hole, oldest first

    @property
    def allocated(self) -> int:
        with LOCK:
            self._collect()
            return self._allocated

    @guarded
    def allocate(self, nbytes: int) -> Block:
        """Raises `MemoryError` if the driver has no more, or the limit forbids it."""
        size = aligned(nbytes)
        block = self._reuse(size) or (self._settle_shared() and self._reuse(size)) or self._grow(size)
        if trace.recording:
            trace.instant(self.name, "allocate", size)
        return block

    @guarded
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

    def note_end(self, lease: _Lease) -> None:
        if lease.size and not lease.noted:
            lease.noted = True
            trace.instant(self.name, "free", lease.size)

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
            lease = self.leases.pop(id(self.returned.popleft()))
            self._allocated -= lease.size
            if trace.recording:
                self.note_end(lease)
            hole = lease.segment, lease.offset, lease.offset + lease.size
            if lease.shared:
                self._unsettled.append(hole)
            elif lease.size:
                self._add_hole(*hole)

    def _settle_shared(self) -> bool:
        with LOCK:
            self._collect()
            waiting, self._unsettled = self._unsettled, []
        if not waiting:
            return False
        try:
            self._settle()
        except BaseException:
            with LOCK:
                self._unsettled += waiting
            raise
        with LOCK:
            for hole in waiting:
                self._add_hole(*hole)
        return True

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
