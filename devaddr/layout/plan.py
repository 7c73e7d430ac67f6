"""`Plan`: a transfer between two layouts, as boxes to copy and boxes to zero. native/boxes.cpp finds them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from devaddr import _core
from devaddr.caching import cached_property
from devaddr.dtypes import Array, can_overflow, check_cast
from devaddr.layout.box import Box, Dim, Side, canonical
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout
from devaddr.layout.pages import Pages
from devaddr.layout.views import Selection

T = TypeVar("T")

_AT_THE_START = np.zeros(1, np.int64)


class Plan:
    """Boxes to copy and boxes to zero. Immutable. If `layered`, the zeros overlap the copies, and must go first."""

    __slots__ = ("__dict__", "_compiled", "copies", "dst", "layered", "src", "zeros")

    def __init__(
        self, src: Element, dst: Element, copies: tuple[Box, ...], zeros: tuple[Box, ...] = (), layered: bool = False
    ) -> None:
        self.src, self.dst, self.copies, self.zeros, self.layered = src, dst, copies, zeros, layered
        self._compiled: dict[object, Any] = {}

    @cached_property
    def can_overflow(self) -> bool:
        return can_overflow(self.src.dtype, self.dst.dtype)

    @cached_property
    def verbatim(self) -> bool:
        """Whether this copies one run of bytes to the same offsets, and does nothing else."""
        if self.src != self.dst or self.zeros or len(self.copies) != 1:
            return False
        box, step = self.copies[0], self.src.step
        return box.src == box.dst == 0 and all(dim.src == dim.dst == step for dim in box.dims)

    @property
    def size(self) -> int:
        """The number of elements that it copies."""
        return sum(box.size for box in self.copies)

    @property
    def has_zeros(self) -> bool:
        return bool(self.zeros)

    @property
    def repeats(self) -> Sequence[Repeat]:
        return (Repeat(self, _AT_THE_START, _AT_THE_START),)

    def compiled(self, compiler: Callable[[Plan], T]) -> T:
        """`compiler(self)`, kept for as long as the plan is."""
        if compiler not in self._compiled:
            self._compiled[compiler] = compiler(self)
        result: T = self._compiled[compiler]
        return result

    @cached_property
    def source_range(self) -> tuple[int, int]:
        """The bytes [start, stop) that it reads within."""
        spans = [(box.reach("src"), src) for page, src, _ in self.repeats for box in page.copies]
        start = min(low // self.src.per_byte + int(src.min()) for (low, _), src in spans)
        return start, max(high // self.src.per_byte + int(src.max()) for (_, high), src in spans) + self.src.step

    @property
    def repeats_source(self) -> bool:
        """Whether it broadcasts. Such a plan has no `window` on its source."""
        return any(not dim.src for page, _, _ in self.repeats for box in page.copies for dim in box.dims)

    @cached_property
    def only_zeros(self) -> Plan:
        return Plan(self.src, self.dst, (), self.zeros, self.layered)


class Repeat(NamedTuple):
    """The plan of a page, and the byte at which each page starts on either side, as int64."""

    page: Plan
    src: Array
    dst: Array

    def placed(self, side: Side, offsets: Array) -> Repeat:
        return Repeat(self.page, offsets, self.dst) if side == "src" else Repeat(self.page, self.src, offsets)


class PagedPlan(Plan):
    """The cached plans of pages, each run at many offsets. `copies` and `zeros` list the boxes of every page."""

    __slots__ = ("_repeats",)

    verbatim = False

    def __init__(self, src: Element, dst: Element, repeats: Sequence[Repeat]) -> None:
        self.src, self.dst, self._repeats, self._compiled = src, dst, repeats, {}

    @property
    def layered(self) -> bool:  # type: ignore[override]
        return any(page.layered for page, _, _ in self._repeats)

    @property
    def repeats(self) -> Sequence[Repeat]:
        return self._repeats

    @property
    def size(self) -> int:
        return sum(page.size * len(src) for page, src, _ in self._repeats)

    @property
    def has_zeros(self) -> bool:
        return any(page.zeros for page, _, _ in self._repeats)

    @cached_property
    def only_zeros(self) -> Plan:
        repeats = [each._replace(page=each.page.only_zeros) for each in self._repeats if each.page.zeros]
        return PagedPlan(self.src, self.dst, repeats)

    @cached_property
    def copies(self) -> tuple[Box, ...]:  # type: ignore[override]
        return self._boxes("copies", self.src.per_byte)

    @cached_property
    def zeros(self) -> tuple[Box, ...]:  # type: ignore[override]
        return self._boxes("zeros", 0)

    def _boxes(self, kind: str, src_scale: int) -> tuple[Box, ...]:
        return tuple(
            Box(box.src + src * src_scale, box.dst + dst * self.dst.per_byte, box.dims)
            for page, *offsets in self._repeats
            for src, dst in zip(*(each.tolist() for each in offsets))
            for box in getattr(page, kind)
        )


def plan(src: Layout, dst: Layout) -> Plan:
    """Cached, so that what an engine compiles from a plan is made once."""
    if isinstance(src, Pages) or isinstance(dst, Pages):
        return _of_pages(src, dst)
    if (src.format is dst.format is PLAIN and src.in_c_order and dst.in_c_order) or not src.stored_size:
        return _one_run(src.stored_size, src.element, dst.element)
    return _plan(src, dst)


@lru_cache(maxsize=2048)
def _one_run(count: int, src: Element, dst: Element) -> Plan:
    check_cast(src.dtype, dst.dtype)
    dims = (Dim(count, src.dtype.itemsize, dst.dtype.itemsize),) if count > 1 else ()
    return Plan(src, dst, (Box(0, 0, dims),) if count else (), _last_nibble(count, dst))


@lru_cache(maxsize=2048)
def _plan(src: Layout, dst: Layout) -> Plan:
    check_cast(src.dtype, dst.dtype)
    copies, padding = _core.plan_boxes((Box, Dim), src.shape, _side(src), _side(dst), not isinstance(dst, Selection))
    zeros = padding
    if zeros is None:  # padding lies between the values, so the whole destination is cleared first
        zeros = (canonical(0, 0, zip(dst.stored_shape, itertools.repeat(0), dst.strides)),)
    if dst.element.packed and dst.dense:
        zeros += _last_nibble(dst.stored_size, dst.element)
    return Plan(src.element, dst.element, copies, zeros, padding is None)


def footprint(layout: Layout) -> Hashable:
    """A key that is equal for layouts whose values lie at the same offsets, as those of two slices often do.

    It is meant for layouts of one element type.
    """
    return (layout.shape, plan(layout, layout.plain).copies) if isinstance(layout, Selection) else layout


def _side(layout: Layout) -> tuple[Any, Any, int]:
    is_strided = layout.format is PLAIN and not isinstance(layout, Selection)
    return None if is_strided else layout.rounds, layout.strides, layout.offset


def _of_pages(src: Layout, dst: Layout) -> Plan:
    """The plan between two layouts of which at least one is `Pages`. The other must have one axis."""
    reading = src.groups if isinstance(src, Pages) else cast(Pages, dst).groups_of(src)
    writing = dst.groups if isinstance(dst, Pages) else cast(Pages, src).groups_of(dst)
    repeats = [Repeat(plan(a.page, b.page), a.offsets, b.offsets) for a, b in zip(reading, writing)]
    return PagedPlan(src.element, dst.element, repeats)


def _last_nibble(count: int, element: Element) -> tuple[Box, ...]:
    """The box that zeroes the unused half of the last byte, if an odd number of values are packed."""
    return (Box(0, count, ()),) if element.packed and count % 2 else ()


def window(whole: Plan, side: Side, start: int, stop: int) -> Plan:
    """The part of a plan that touches bytes [start, stop) of one dense side, counted from `start`.

    A window on the source has no zeros: see `Plan.only_zeros`.
    """
    if not isinstance(whole, PagedPlan):
        return _window(whole, side, start, stop)
    repeats = []
    for each in whole.repeats:
        page, offsets = each.page, getattr(each, side) - start
        boxes = page.copies + page.zeros * (side == "dst")
        nbytes = max(box.reach(side)[1] for box in boxes) // getattr(page, side).per_byte + getattr(page, side).step
        touched = (offsets < stop - start) & (offsets + nbytes > 0)
        within = (offsets >= 0) & (offsets + nbytes <= stop - start)
        if within.any():
            part = Repeat(_window(page, side, 0, nbytes), each.src[within], each.dst[within])
            repeats.append(part.placed(side, offsets[within]))
        for at in np.flatnonzero(touched & ~within).tolist():
            cut = _window(page, side, -int(offsets[at]), stop - start - int(offsets[at]))
            if cut.copies or cut.zeros:
                repeats.append(Repeat(cut, each.src[at : at + 1], each.dst[at : at + 1]).placed(side, _AT_THE_START))
    return PagedPlan(whole.src, whole.dst, repeats)


@lru_cache(maxsize=1024)
def _window(whole: Plan, side: Side, start: int, stop: int) -> Plan:
    scale = getattr(whole, side).per_byte
    start, stop = start * scale, stop * scale

    def clipped(boxes: Sequence[Box]) -> tuple[Box, ...]:
        parts = (part for box in boxes for part in box.clip(side, start, stop))
        return tuple(part._replace(**{side: getattr(part, side) - start}) for part in parts)

    return Plan(
        whole.src, whole.dst, clipped(whole.copies), clipped(whole.zeros) if side == "dst" else (), whole.layered
    )
