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


class Piece(NamedTuple):
    start: int
    stop: int
    plan: Plan  # the copies that touch it, counted from `start`
    is_full: bool  # they touch every bit of it


def pieces(whole: Plan, side: Side, gap: int, most: int) -> Iterator[Piece]:
    """Cut the copies of a plan, in ascending order. Pieces may overlap, but each copy is in one.

    A piece has at most `most` bytes. It is made of runs: parts of boxes with no gap of more than `gap` bytes.
    """
    element: Element = getattr(whole, side)
    scale, half = element.per_byte, most // 2
    runs = [
        each
        for page, src, dst in whole.repeats
        for box in page.copies
        for inner, outer in _split(box, side, element.step, gap * scale, half * scale - 1)
        for each in _spread(whole, inner, outer, src, dst)
    ]
    if not runs:
        return
    # For each run: its kind, its offsets in bytes, and the units of the element that it spans.
    kinds = np.repeat(np.arange(len(runs)), [len(each.src) for each in runs])
    offsets = {"src": np.concatenate([each.src for each in runs]), "dst": np.concatenate([each.dst for each in runs])}
    lows, highs = np.array([each.page.copies[0].reach(side) for each in runs]).T
    is_solid = highs - lows + element.step == [each.page.size * element.step for each in runs]
    order = np.argsort(offsets[side] * scale + lows[kinds], kind="stable")
    kinds, offsets = kinds[order], {name: values[order] for name, values in offsets.items()}
    starts, stops = offsets[side] * scale + lows[kinds], offsets[side] * scale + highs[kinds] + element.step

    apart = (starts[1:] - np.maximum.accumulate(stops)[:-1] > gap * scale) | (np.diff(offsets[side] // half) > 0)
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(kinds)]
    for rows in map(slice, cuts, cuts[1:]):
        reached = np.maximum.accumulate(stops[rows])
        low, high = int(starts[rows.start]), int(reached[-1])
        start, stop = low // scale, -(-high // scale)
        src, dst = (offsets[name][rows] - start * (name == side) for name in ("src", "dst"))
        present = {kind: kinds[rows] == kind for kind in set(kinds[rows].tolist())}
        repeats = [Repeat(runs[kind].page, src[mask], dst[mask]) for kind, mask in present.items()]
        is_full = not (low % scale or high % scale) and is_solid[list(present)].all()
        is_full = is_full and (starts[rows][1:] <= reached[:-1]).all()
        yield Piece(start, stop, PagedPlan(whole.src, whole.dst, repeats), bool(is_full))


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
    """Every place of a run, in each of the pages at `src` and `dst`. A packed run is another box at odd offsets."""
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
