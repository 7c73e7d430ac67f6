"""`Box`: a strided block of elements, the unit that every engine copies or zeroes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from devaddr import _core

Side: TypeAlias = Literal["src", "dst"]


class Dim(NamedTuple):
    size: int
    src: int  # stride
    dst: int


class Box(NamedTuple):
    """Offsets and strides are in the unit of each side's `Element`; a box of zeros has no source.

    Dims are canonical: none has size 1, no two could merge, and the destination strides are positive
    and ascend.
    """

    src: int
    dst: int
    dims: tuple[Dim, ...]

    @property
    def size(self) -> int:
        return math.prod([dim.size for dim in self.dims])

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


def canonical(src: int, dst: int, dims: Iterable[tuple[int, int, int]]) -> Box:
    """The same elements, with the dims in canonical form."""
    return _core.canonical((Box, Dim), src, dst, tuple(dims))
