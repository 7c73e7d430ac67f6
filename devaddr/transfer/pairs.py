"""`BatchCopy`: many pairs of views as one operation. Small ones that lie in the same memory travel as `Pages`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from devaddr import dtypes
from devaddr._core import Storage
from devaddr.dtypes import DType, Overflow
from devaddr.errors import ArgumentError, naming
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, host_layout
from devaddr.layout.pages import Group, paged
from devaddr.layout.plan import footprint
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.operation import Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import Memory, base_and_offset, space_and_address
from devaddr.runtime.storage import View
from devaddr.runtime.task import PendingWarning
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import overflow as overflows
from devaddr.transfer.route import MOST_STAGED_AHEAD, Route, aside, converts
from devaddr.transfer.transfer import Drafts

Pair: TypeAlias = tuple[View, View]  # the destination and the source
_Row: TypeAlias = tuple[int, int]  # the offsets of a destination page and its source page

_LARGE = 1 << 20  # bytes; a pair of this size is copied on its own
_MOST_LAYOUTS = 16  # in one group of pairs; with more, contiguous pairs are cut into pages of common sizes


class BatchCopy(Operation):
    """All sources are read before any destination is written. A source in the caller's memory must be a snapshot."""

    def __init__(self, pairs: Sequence[Pair], overflow: Overflow, timeline: Timeline) -> None:
        dtypes.check_overflow(overflow)
        super().__init__(timeline)
        self._pairs = {number: pair for number, pair in enumerate(pairs) if pair[0].layout.nbytes}
        self._overflow, self._drafts = overflow, Drafts()
        self._overflowed: tuple[DType, DType] | None = None
        self._written = _by_storage([dst for dst, _ in self._pairs.values()])
        for views in self._written.values():
            refuse_overlaps(views)
            device = views[0].storage.device
            if len(views) > 1 and not (device.on_host or device.backend.convert):
                # A device with no kernel reads the bytes between the views and writes them back.
                self.add(*_hull(views), "patch")
            for view in views:
                self.access(view, "w")
        for views in _by_storage([src for _, src in self._pairs.values()]).values():
            self.add(*_hull(views), "r")
        for dst, _ in pairs:
            dst.storage.note_write()
        self.writes_callers_memory = any(not dst.storage.device for dst, _ in pairs)
        self.backlog = MOST_STAGED_AHEAD + sum(src.layout.nbytes for _, src in pairs if not src.storage.device)

    def prepare(self) -> None:
        for storage in self._written:
            if storage.unwritten:
                reserve(self, storage)

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        return False

    def run(self, pipeline: Pipeline) -> None:
        pipeline.reports_overflow = self._overflow in ("warn", "raise")
        for number, (dst, src) in self._pairs.items() if self._overflow == "raise" else ():
            if dtypes.can_overflow(src.layout.dtype, dst.layout.dtype):
                with naming("pair", number):
                    overflows.refuse(pipeline, src.values(), dst.layout.dtype)
        together: dict[tuple[Hashable, bool], list[Pair]] = {}
        ends = [(self._drafts.target(dst), src.values()) for dst, src in self._pairs.values()]
        are_rewritten = rewritten([dst for dst, _ in ends], [src for _, src in ends])
        for (number, (dst, src)), (target, source), is_rewritten in zip(self._pairs.items(), ends, are_rewritten):
            key = _group_key(target, dst.storage, source, src.storage) or number
            together.setdefault((key, is_rewritten), []).append((target, source))
        copies = []
        for (_, is_rewritten), pairs in together.items():
            dst, src = pairs[0] if len(pairs) == 1 else _as_pages(pairs)
            copies.append((dst, aside(pipeline, src) if is_rewritten else src))
        for storage, views in self._written.items():
            pipeline.begin_write(storage, replaces_all=views[0].is_whole and len(views) == 1)
        for dst, src in copies:
            pipeline.drain()  # earlier copies may be on another device's queue, or touch the same bytes
            Route(dst, src, in_place=True).run_apart(pipeline, self._overflow == "saturate")
            if dtypes.can_overflow(*(cast := (src.layout.dtype, dst.layout.dtype))) and not self._overflowed:
                pipeline.drain()
                self._overflowed = cast if pipeline.overflowed else None

    def conclude(self, pipeline: Pipeline) -> None:
        self._drafts.commit()
        if self._overflowed and self._overflow == "warn":
            self.outcome.warning = PendingWarning(overflows.warning(*self._overflowed))

    def close(self) -> None:
        self._pairs, self._written, self._drafts = {}, {}, Drafts()


def _by_storage(views: Sequence[View]) -> dict[Storage, list[View]]:
    found: dict[Storage, list[View]] = {}
    for view in views:
        if view.storage.device:
            found.setdefault(view.storage, []).append(view)
    return found


def _hull(views: Sequence[View]) -> tuple[Storage, int, int]:
    """The storage of these views, and the smallest range of bytes that contains them all."""
    return views[0].storage, min([view.start for view in views]), max([view.stop for view in views])


def refuse_overlaps(views: Sequence[View]) -> None:
    """Raise if two destinations are sure to overlap. Views with gaps may interleave, and are let through."""
    for a, b in pairwise(sorted(views, key=lambda view: (id(view.storage), view.start))):
        is_certain = (a.layout.dense and b.layout.dense) or (a.start == b.start and a.layout is b.layout)
        if a.storage is b.storage and b.start < a.stop and is_certain:
            raise ArgumentError("two destinations overlap, so which values are kept is undefined")


def rewritten(destinations: Sequence[View], sources: Sequence[View]) -> Iterator[bool]:
    """For each source, whether a destination lies within its range. Two storages may be the same memory."""
    written: dict[Hashable, list[tuple[int, int]]] = {}
    for space, start, stop in map(_range, destinations):
        written.setdefault(space, []).append((start, stop))
    for ranges in written.values():
        ranges.sort()
    reached = {space: list(accumulate((stop for _, stop in ranges), max)) for space, ranges in written.items()}
    for space, start, stop in map(_range, sources):
        before = bisect_left(written.get(space, []), (stop,))
        yield before > 0 and reached[space][before - 1] > start


def _range(view: View) -> tuple[Hashable, int, int]:
    """The address space of a view, and its bytes there."""
    (space, start), (low, high) = space_and_address(view.memory), view.layout.reach
    return space, start + low, start + high


def _group_key(dst: View, written: Storage, src: View, read: Storage) -> Hashable | None:
    """A key that is equal for pairs that can be copied as one, or None for a pair that is copied on its own."""
    to, source = dst.memory, src.memory
    if dst.layout.nbytes >= _LARGE or type(to) is type(source) is HostMemory:
        return None
    if dst.layout.has_padding and not converts(to):  # a write by pieces would not zero the padding
        return None

    def key(memory: Memory, storage: Storage, layout: Layout) -> Hashable:
        # With no kernel, the bytes between pages are copied too, so they must be the same storage's.
        return base_and_offset(memory)[0], None if converts(memory) else storage, layout.element

    return key(to, written, dst.layout), key(source, read, src.layout)


def _as_pages(pairs: Sequence[Pair]) -> Pair:
    """Many pairs as a single pair, whose two layouts are `Pages`."""
    whole_bytes = 4 in (pairs[0][0].layout.dtype.bits, pairs[0][1].layout.dtype.bits)
    alike: dict[Hashable, Layout] = {}
    kinds = [
        [alike.setdefault((view.layout.element, footprint(view.layout)), view.layout) for view in pair]
        for pair in pairs
    ]
    many = not whole_bytes and len(set(map(tuple, kinds))) > _MOST_LAYOUTS
    rows: dict[tuple[Layout, Layout], list[_Row]] = {}
    for (dst, src), (written, read) in zip(pairs, kinds):
        to, source = base_and_offset(dst.memory)[1], base_and_offset(src.memory)[1]
        for layouts, (to_offset, source_offset) in _cut(written, read, many):
            rows.setdefault(layouts, []).append((to + to_offset, source + source_offset))
    tables = {layouts: np.array(each, np.int64).T for layouts, each in rows.items()}

    def end(side: int) -> View:
        layout, start = paged([Group(layouts[side], table[side]) for layouts, table in tables.items()], whole_bytes)
        memory = pairs[0][side].memory
        return View.of(memory.at(start - base_and_offset(memory)[1]), layout)

    return end(0), end(1)


def _cut(dst: Layout, src: Layout, by_powers_of_two: bool) -> Iterator[tuple[tuple[Layout, Layout], _Row]]:
    """The layouts and offsets of a pair's pages: the whole pair, or for a contiguous one, runs of 2**n elements."""
    if not (by_powers_of_two and all(end.in_c_order and end.format is PLAIN for end in (dst, src))):
        yield (dst, src), (0, 0)
        return
    count = dst.stored_size
    while count:
        length = count & -count
        count -= length
        layouts = host_layout((length,), dst.element, PLAIN), host_layout((length,), src.element, PLAIN)
        yield layouts, (count * dst.element.step, count * src.element.step)
