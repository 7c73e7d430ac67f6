"""`Box`: a strided block of elements, the unit that every engine copies or zeroes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

Side: TypeAlias = Literal["src", "dst"]

_LONGEST_PADDED_RUN = 256  # in elements: a padded run must fit in a tile whole


class Dim(NamedTuple):
    size: int
    src: int  # stride
    dst: int


class Box(NamedTuple):
    """Offsets and strides are in the unit of each side's `Element`; a box of zeros has no source.

    Dims are canonical: none has size 1, no two could merge, and the destination strides are positive
    and ascend. The one exception: where `pad` is set, the first dim is the destination's contiguous
    one even if its size is 1.
    """

    src: int
    dst: int
    dims: tuple[Dim, ...]
    pad: int = 0  # zeros to write after each run along the first dim

    @property
    def size(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    def reach(self, side: Side) -> tuple[int, int]:
        """The lowest and the highest offset of an element."""
        spans = [(dim.size - 1) * getattr(dim, side) for dim in self.dims]
        start: int = getattr(self, side)
        return start + sum(min(span, 0) for span in spans), start + sum(max(span, 0) for span in spans)

    def clip(self, side: Side, start: int, stop: int) -> Iterator[Box]:
        """The parts whose offsets on `side` lie in [start, stop). No stride on it may be 0."""
        low, high = self.reach(side)
        if start <= low and high < stop:
            yield self
        elif start <= high and low < stop:
            outer = max(self.dims, key=lambda dim: abs(getattr(dim, side)))
            inner = [dim for dim in self.dims if dim is not outer]
            stride = abs(getattr(outer, side))
            top = high - (outer.size - 1) * stride  # the highest offset of the lowest slice

            def slices(first: int, count: int) -> Box:
                if getattr(outer, side) < 0:
                    first = outer.size - first - count
                dims = [*inner, outer._replace(size=count)]
                return canonical(self.src + first * outer.src, self.dst + first * outer.dst, dims)

            def reaching(offset: int) -> int:
                return min(max(-(-offset // stride), 0), outer.size)

            whole = range(reaching(start - low), reaching(stop - top))
            touched = range(reaching(start - top), reaching(stop - low))
            if whole:
                yield slices(whole.start, len(whole))
                edges = [*range(touched.start, whole.start), *range(whole.stop, touched.stop)]
            for index in edges if whole else touched:
                yield from slices(index, 1).clip(side, start, stop)


def canonical(src: int, dst: int, dims: Iterable[Dim]) -> Box:
    forward = []
    for dim in dims:
        if dim.size > 1 and dim.dst < 0:
            src, dst = src + (dim.size - 1) * dim.src, dst + (dim.size - 1) * dim.dst
            forward.append(Dim(dim.size, -dim.src, -dim.dst))
        elif dim.size > 1:
            forward.append(dim)
    merged: list[Dim] = []
    for dim in sorted(forward, key=lambda dim: dim.dst):
        if merged and (last := merged[-1]).size * last.src == dim.src and last.size * last.dst == dim.dst:
            merged[-1] = Dim(last.size * dim.size, last.src, last.dst)
        else:
            merged.append(dim)
    return Box(src, dst, tuple(merged))


def fuse(copies: Iterable[Box], zeros: Iterable[Box], step: int) -> tuple[list[Box], list[Box]]:
    """Fold zeros that continue a copy's runs into its `pad`, so that each line is written once."""
    remaining = {zero.dst: zero for zero in zeros}
    fused = []
    for box in copies:
        contiguous = box.dims and box.dims[0].dst == step
        run, *outer = box.dims if contiguous else (Dim(1, 0, step), *box.dims)
        if zero := remaining.get(box.dst + run.size * step):
            pad = zero.size * run.size // box.size
            dims = [Dim(pad, 0, step), *(dim._replace(src=0) for dim in outer)]
            if 0 < pad <= _LONGEST_PADDED_RUN - run.size and canonical(0, zero.dst, dims) == zero:
                del remaining[zero.dst]
                box = Box(box.src, box.dst, (run, *outer), pad)
        fused.append(box)
    return fused, list(remaining.values())
