"""The ranges of bytes that a plan touches on one side, for memory that can only be copied by ranges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from devaddr.dtypes import Array
from devaddr.layout.box import Box, Dim, Side, canonical
from devaddr.layout.layout import Element
from devaddr.layout.plan import PagedPlan, Plan, Repeat


class Range(NamedTuple):
    start: int
    stop: int
    staged_at: int  # its offset in the piece's staging buffer
    is_full: bool  # the plan touches every bit of it


class Piece(NamedTuple):
    """Ranges that do not overlap, packed one after another into a buffer, and the part of a plan for that buffer."""

    ranges: Sequence[Range]
    plan: Plan

    @property
    def nbytes(self) -> int:
        last = self.ranges[-1]
        return last.staged_at + last.stop - last.start


def pieces(whole: Plan, side: Side, gap: int, most: int) -> Iterator[Piece]:
    """Cut the copies of a plan into pieces of at most `most` bytes. Two pieces may overlap, but each copy is in one.

    The boxes are first cut into runs, which have no gap of more than `gap` bytes. Runs that close share a range.
    """
    element: Element = getattr(whole, side)
    scale, half = element.per_byte, most // 2
    kinds = [
        kind
        for page, src, dst in whole.repeats
        for box in page.copies
        for run, outer in _split(box, side, element.step, gap * scale, (half - 1) * scale)
        for kind in _spread(whole, run, outer, src, dst)
    ]
    if not kinds:
        return
    runs = _table(kinds, side, element)
    starts, stops = runs[side], -(-runs["high"] // scale)

    # With the long gaps taken out, a piece has the runs that start within one half of `most`.
    gaps = np.append(0, starts[1:] - np.maximum.accumulate(stops)[:-1])
    packed = starts - np.cumsum(gaps * (gaps > gap))
    cuts = np.flatnonzero(np.diff((packed - packed[0]) // half)) + 1
    for own in np.split(runs, cuts):
        ranges, own[side] = _pack(own, side, scale, gap)
        groups = (own[own["kind"] == kind] for kind in np.flatnonzero(np.bincount(own["kind"])))
        repeats = [Repeat(kinds[each["kind"][0]].page, each["src"].copy(), each["dst"].copy()) for each in groups]
        yield Piece(ranges, PagedPlan(whole.src, whole.dst, repeats))


def _table(kinds: Sequence[Repeat], side: Side, element: Element) -> Array:
    """A row for each run, in ascending order. It spans [low, high) on `side`, in the element's unit."""
    fields = [(name, np.int64) for name in ("kind", "src", "dst", "low", "high")]
    tables = []
    for number, kind in enumerate(kinds):
        (low, high), rows = kind.page.copies[0].reach(side), np.empty(len(kind.src), [*fields, ("is_solid", bool)])
        rows["kind"], rows["src"], rows["dst"] = number, kind.src, kind.dst
        start = rows[side] * element.per_byte
        rows["low"], rows["high"] = start + low, start + high + element.step
        rows["is_solid"] = high + element.step - low == kind.page.size * element.step
        tables.append(rows)
    runs: Array = np.concatenate(tables)
    return runs.take(np.argsort(runs["low"], kind="stable"))


def _pack(runs: Array, side: Side, scale: int, gap: int) -> tuple[list[Range], Array]:
    """The ranges of some runs, and where each run then lies in the buffer."""
    lows, reached = runs["low"], np.maximum.accumulate(runs["high"])
    opens_range = np.append(True, lows[1:] // scale + reached[:-1] // -scale > gap)
    firsts = np.flatnonzero(opens_range)
    low, high = lows[firsts], reached[np.append(firsts[1:], len(runs)) - 1]
    starts, stops = low // scale, -(-high // scale)
    staged_at = np.cumsum(stops - starts) - (stops - starts)
    leaves_no_gap = runs["is_solid"] & (opens_range | np.append(True, lows[1:] <= reached[:-1]))
    is_full = np.logical_and.reduceat(leaves_no_gap, firsts) & (low % scale == 0) & (high % scale == 0)
    ranges = list(map(Range, starts.tolist(), stops.tolist(), staged_at.tolist(), is_full.tolist()))
    return ranges, runs[side] + (staged_at - starts)[np.cumsum(opens_range) - 1]


def _split(box: Box, side: Side, length: int, gap: int, most: int) -> Iterator[tuple[Box, Sequence[Dim]]]:
    """A box as its first run, and the dims along which that repeats. A dim that is too long for a run is cut."""
    dims = sorted(box.dims, key=lambda dim: abs(getattr(dim, side)))
    for at, dim in enumerate(dims):
        stride = abs(getattr(dim, side))
        if stride - length > gap:
            yield canonical(box.src, box.dst, dims[:at]), dims[at:]
            return
        if length + (dim.size - 1) * stride > most:
            size = (most - length) // stride + 1
            count, rest = divmod(dim.size, size)
            outer = [Dim(count, size * dim.src, size * dim.dst), *dims[at + 1 :]]
            yield canonical(box.src, box.dst, [*dims[:at], dim._replace(size=size)]), outer
            if rest:
                src, dst = box.src + count * size * dim.src, box.dst + count * size * dim.dst
                yield canonical(src, dst, [*dims[:at], dim._replace(size=rest)]), outer[1:]
            return
        length += (dim.size - 1) * stride
    yield box, ()


def _spread(whole: Plan, run: Box, outer: Sequence[Dim], src: Array, dst: Array) -> Iterator[Repeat]:
    """The offsets at which a run repeats, in each of the pages at `src` and `dst`.

    A packed run that starts at a high nibble needs a different box, so it gets a `Repeat` of its own.
    """
    src_scale, dst_scale = whole.src.per_byte, whole.dst.per_byte
    (src_low, _), (dst_low, _) = run.reach("src"), run.reach("dst")
    src, dst = src * src_scale + src_low, dst * dst_scale + dst_low
    for size, src_stride, dst_stride in outer:
        src, dst = (np.add.outer(at, np.arange(size) * by).ravel() for at, by in ((src, src_stride), (dst, dst_stride)))
    for src_odd, dst_odd in np.ndindex(src_scale, dst_scale):
        if (chosen := (src % src_scale == src_odd) & (dst % dst_scale == dst_odd)).any():
            box = Box(run.src - src_low + src_odd, run.dst - dst_low + dst_odd, run.dims)
            yield Repeat(_of_one_box(whole.src, whole.dst, box), src[chosen] // src_scale, dst[chosen] // dst_scale)


@lru_cache(maxsize=1024)
def _of_one_box(src: Element, dst: Element, box: Box) -> Plan:
    return Plan(src, dst, (box,))
