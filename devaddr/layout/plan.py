"""`Plan`: a transfer between two layouts, as boxes to copy and boxes to zero.

A round of a format is linear wherever adding indices carries no digit. So the logical index space
is cut into cells without carries, and then a cell's origin and steps go through the round like any
index. Cutting for both layouts gives boxes that are strided on both sides, for any two formats.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from devaddr.dtypes import can_overflow, check_cast
from devaddr.layout.box import Box, Dim, Side, canonical, fuse
from devaddr.layout.layout import Element, Layout
from devaddr.layout.pattern import Index, Round

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Plan:
    src: Element
    dst: Element
    copies: tuple[Box, ...]
    zeros: tuple[Box, ...] = ()
    layered: bool = False  # the zeros lie under the copies too, so they must be written first
    _compiled: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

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

    def fused(self) -> tuple[Sequence[Box], Sequence[Box]]:
        """The copies and the zeros that an engine should run: some zeros as the `pad` of a copy."""
        if self.layered:
            return self.copies, self.zeros
        return fuse(self.copies, self.zeros, self.dst.step)

    def compiled(self, compiler: Callable[[Plan], T]) -> T:
        """`compiler(self)`, kept for as long as the plan is."""
        try:
            result: T = self._compiled[compiler]
        except KeyError:
            result = self._compiled[compiler] = compiler(self)
        return result

    @cached_property
    def only_zeros(self) -> Plan:
        return replace(self, copies=())


@lru_cache(maxsize=2048)
def plan(src: Layout, dst: Layout) -> Plan:
    check_cast(src.dtype, dst.dtype)
    if 0 in src.shape:
        return Plan(src.element, dst.element, ())
    reading, writing = _with_offsets(src), _with_offsets(dst)
    cells = [_Cell.between((0,) * len(src.shape), src.shape)]
    # The side with fewer rounds goes first, so that dims can merge between the rounds of the other.
    for rounds, side in sorted([(reading, _SRC), (writing, _DST)], key=lambda each: len(each[0])):
        cells = _through(cells, rounds, side)
    copies = [cell.box() for cell in cells]
    layered = any(math.prod(step.result) > math.prod(step.padded) for step in dst.rounds)
    if layered:
        zeros = [canonical(0, 0, map(Dim, dst.stored_shape, itertools.repeat(0), dst.strides))]
    else:
        zeros = [cell.box() for cell in _padding(writing)]
    if dst.element.packed and (count := math.prod(dst.stored_shape)) % 2:
        zeros.append(Box(0, count, ()))
    return Plan(src.element, dst.element, tuple(copies), tuple(zeros), layered)


@lru_cache(maxsize=1024)
def window(whole: Plan, side: Side, start: int, stop: int) -> Plan:
    """The part of a plan that touches bytes [start, stop) of one dense side, counted from `start`.

    A window on the source has no zeros: see `Plan.only_zeros`.
    """
    scale = getattr(whole, side).per_byte
    start, stop = start * scale, stop * scale

    def clipped(boxes: Sequence[Box]) -> tuple[Box, ...]:
        parts = (part for box in boxes for part in box.clip(side, start, stop))
        return tuple(part._replace(**{side: getattr(part, side) - start}) for part in parts)

    return replace(whole, copies=clipped(whole.copies), zeros=clipped(whole.zeros) if side == "dst" else ())


_SRC, _DST = 0, 1


class _Cell(NamedTuple):
    """The points `origin + sum(i * step)`. Each is a pair: a source index and a destination index."""

    origin: tuple[Index, ...]
    dims: tuple[tuple[int, tuple[Index, ...]], ...]  # (size, step)

    @staticmethod
    def between(low: Index, high: Index) -> _Cell:
        axes = range(len(low))
        units = [tuple(int(i == axis) for i in axes) for axis in axes]
        dims = ((b - a, (unit, unit)) for a, b, unit in zip(low, high, units) if b - a > 1)
        return _Cell((low, low), tuple(dims))

    def part(self, dim: int, first: int, *shape: tuple[int, int]) -> _Cell:
        """From index `first` of `dim`, with that dim replaced by some (size, multiple of its step)."""
        step = self.dims[dim][1]
        origin = tuple(tuple(a + first * b for a, b in zip(*pair)) for pair in zip(self.origin, step))
        new = ((size, tuple(tuple(k * x for x in side) for side in step)) for size, k in shape if size > 1)
        return _Cell(origin, (*self.dims[:dim], *new, *self.dims[dim + 1 :]))

    def without_carry(self, side: int, axis: int, block: int) -> list[_Cell]:
        """Cut into cells over which `index % block` never wraps."""
        done, todo = [], [self]
        while todo:
            cell = todo.pop()
            moves = [(step[side][axis] % block, size, dim) for dim, (size, step) in enumerate(cell.dims)]
            room = block - 1 - cell.origin[side][axis] % block
            spare = room - sum(move * (size - 1) for move, size, _ in moves)
            if spare >= 0:
                done.append(cell)
                continue
            move, size, dim = max(moves)
            period = block // math.gcd(move, block)
            # Whole periods come back to the same remainder. Taken from mid-block, they would interleave.
            if size > period and (room + move >= block or block % move):
                taken = size - size % period
                todo.append(cell.part(dim, 0, (size // period, period), (period, 1)))
            else:
                taken = max(size + spare // move, 1)
                todo.append(cell.part(dim, 0, (taken, 1)))
            if taken < size:
                todo.append(cell.part(dim, taken, (size - taken, 1)))
        return done

    def mapped(self, side: int, function: Callable[[Index], Index]) -> _Cell:
        def apply(pair: tuple[Index, ...]) -> tuple[Index, ...]:
            return (*pair[:side], function(pair[side]), *pair[side + 1 :])

        return _Cell(apply(self.origin), tuple((size, apply(step)) for size, step in self.dims))

    def merged(self) -> _Cell:
        """With neighbouring dims joined where one continues the other, so that later rounds cut less."""
        dims: list[tuple[int, tuple[Index, ...]]] = []
        for size, step in self.dims:
            if dims and dims[-1][1] == tuple(tuple(size * x for x in side) for side in step):
                dims[-1] = dims[-1][0] * size, step
            else:
                dims.append((size, step))
        return _Cell(self.origin, tuple(dims))

    def box(self) -> Box:
        (src,), (dst,) = self.origin
        return canonical(src, dst, (Dim(size, step[_SRC][0], step[_DST][0]) for size, step in self.dims))


def _with_offsets(layout: Layout) -> list[Round]:
    return [*layout.rounds[:-1], layout.rounds[-1].strided(layout.strides)]


def _through(cells: list[_Cell], rounds: Sequence[Round], side: int) -> list[_Cell]:
    for step in rounds:
        for axis, digits in enumerate(step.digits):
            for block in itertools.accumulate((digit.size for digit in digits[:-1]), operator.mul):
                cells = [part for cell in cells for part in cell.without_carry(side, axis, block)]
        cells = [cell.mapped(side, step.apply) for cell in cells]
        if step is not rounds[-1]:
            cells = [cell.merged() for cell in cells]
    return cells


def _padding(rounds: Sequence[Round]) -> Iterator[_Cell]:
    """What each round adds at the ends of its axes, followed through the rounds after it."""
    for number, step in enumerate(rounds):
        ranges = [[(0, size), (size, end)][: 1 + (end > size)] for size, end in zip(step.shape, step.padded)]
        for corner in itertools.islice(itertools.product(*ranges), 1, None):  # the first is the data
            cell = _Cell.between(*zip(*corner)).mapped(_SRC, lambda _: (0,))
            yield from _through([cell], rounds[number:], _DST)
