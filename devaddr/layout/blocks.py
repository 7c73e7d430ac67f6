"""Cutting a region of a scaled tensor into windows along its blocks, and a window into runs of a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from devaddr.layout.pattern import Index
from devaddr.layout.scaled_plan import Triple

Region: TypeAlias = tuple[range, ...]  # the indices on each axis, ascending

_KERNEL_AXES = 3


class Window(NamedTuple):
    """One part of a region. Its `values` start at a block boundary, or lie within one block."""

    part: Region  # the window's place in the region, counted from the region's first element
    values: Region
    scales: Region
    block: Index  # of `values`
    wanted: Region | None  # the part of `values` that lies in the region; None if all of it does


def blocks_along(indices: range, size: int) -> tuple[range, int] | None:
    """The blocks that `indices` lie in, and how many indices share each. None if the indices cut across blocks."""
    first, last = indices[0] // size, indices[-1] // size
    if first == last:
        return range(first, first + 1), len(indices)
    if not indices.step % size:
        return range(first, last + 1, indices.step // size), 1
    if indices.step == 1 and not indices.start % size:
        return range(first, last + 1), size
    return None


def whole(shape: Index) -> Region:
    return tuple(map(range, shape))


def cover(region: Region, block: Index) -> Window:
    """One window for all of a region. Where it has to, it takes the values from the start of a block on."""
    return _window([_cut(indices, range(len(indices)), size) for indices, size in zip(region, block)])


def windows(
    region: Region, block: Index, most: int, whole_blocks: bool = False, steps: Index | None = None
) -> Iterator[Window]:
    """Windows of at most `most` values; with `whole_blocks`, of at least one block.

    They are longest on the last axes, or on those whose `steps` are the shortest.
    """
    return map(_window, itertools.product(*_cuts(region, block, most, whole_blocks, steps)))


@lru_cache(maxsize=64)
def _cuts(region: Region, block: Index, most: int, whole_blocks: bool, steps: Index | None) -> list[list[_Cut]]:
    spans = [_span(indices, size) for indices, size in zip(region, block)]
    extents = list(block) if whole_blocks else [1] * len(block)
    order = range(len(block) - 1, -1, -1)
    for axis in sorted(order, key=lambda axis: abs(steps[axis])) if steps else order:
        extents[axis] *= max(most // math.prod(extents), 1)
        extents[axis] = min(extents[axis], spans[axis])
    cuts = []
    for axis, (indices, size, extent) in enumerate(zip(region, block, extents)):
        is_sparse = axis < len(block) - 1 and indices.step > 2 * size and indices.step % size
        parts = _parts(indices, size, 1 if is_sparse else None if extent == spans[axis] else extent)
        cuts.append([_cut(indices, part, size) for part in parts])
    return cuts


def _span(indices: range, size: int) -> int:
    """How many values a kernel has to read along an axis."""
    if indices.step == 1 or blocks_along(indices, size):
        return len(indices)
    return indices[-1] + 1 - indices.start + indices.start % size


def _parts(indices: range, size: int, extent: int | None) -> Iterator[range]:
    """Stretches of `indices`, for each of which a kernel reads at most `extent` values."""
    done, step = 0, indices.step
    while done < len(indices):
        start, count = indices[done], len(indices) - done
        to_next_block = size - start % size
        if not step % size:
            count = min(count, extent or count)
        elif (step == 1 and start % size) or (extent and extent < size):
            count = min(count, extent or count, -(-to_next_block // step))
        elif extent:
            count = min(count, -(-(extent - extent % size - start % size) // step))
        yield range(done, done + count)
        done += count


_Cut: TypeAlias = tuple[range, range, range, int, range]  # a window's fields on one axis


def _cut(indices: range, part: range, size: int) -> _Cut:
    own = indices[part.start : part.stop]
    if found := blocks_along(own, size):
        return part, own, *found, range(len(own))
    first, stop = own.start - own.start % size, own[-1] + 1
    scales = range(first // size, own[-1] // size + 1)
    return part, range(first, stop), scales, size, range(own.start - first, stop - first, own.step)


def _window(cuts: Sequence[_Cut]) -> Window:
    part, values, scales, block, wanted = zip(*cuts) if cuts else [()] * 5
    return Window(part, values, scales, block, None if all(len(a) == len(b) for a, b in zip(part, values)) else wanted)


class Axis(NamedTuple):
    size: int
    block: int
    per_value: Index  # the strides of the operands that have an element for each value
    per_block: Index  # and of those that have one for each block


class Runs(NamedTuple):
    """A kernel's three axes, and where each run of it starts in each operand."""

    shape: Triple
    block: Triple
    strides: list[Triple]
    offsets: list[Index]


def fits_kernel(block: Index) -> bool:
    """Whether one run of a kernel can see a whole block, whatever the strides."""
    return sum(size > 1 for size in block[:-1]) < _KERNEL_AXES


def runs(axes: Sequence[Axis]) -> Runs:
    """Map any number of axes to a kernel's three.

    Axes are merged where the strides allow, and each index of the axes that are left over gets a run of its own.
    """
    axes = [*(axis for axis in axes[:-1] if axis.size > 1), axes[-1]]
    for at in range(len(axes) - 1, 0, -1) if len(axes) > _KERNEL_AXES else ():
        if merged := _merged(axes[at - 1], axes[at]):
            axes[at - 1 : at + 1] = [merged]
    *outer, columns = axes
    ranked = sorted(range(len(outer)), key=lambda at: (outer[at].block > 1, outer[at].size))
    offsets = [(0,) * (len(columns.per_value) + len(columns.per_block))]
    for axis in (outer[at] for at in ranked[:-2]):
        moves = [
            (*(at * step for step in axis.per_value), *(at // axis.block * step for step in axis.per_block))
            for at in range(axis.size)
        ]
        offsets = [tuple(map(sum, zip(offset, move))) for offset in offsets for move in moves]
    unit = Axis(1, 1, (0,) * len(columns.per_value), (0,) * len(columns.per_block))
    a, b, c = [unit, unit, *(outer[at] for at in sorted(ranked[-2:])), columns][-_KERNEL_AXES:]
    strides = list(zip(a.per_value + a.per_block, b.per_value + b.per_block, c.per_value + c.per_block))
    return Runs((a.size, b.size, c.size), (a.block, b.block, c.block), strides, offsets)


def _merged(outer: Axis, inner: Axis) -> Axis | None:
    size, (count, ragged) = outer.size * inner.size, divmod(inner.size, inner.block)
    if ragged or outer.per_value != tuple([inner.size * step for step in inner.per_value]):
        return None
    if count == 1:
        return Axis(size, outer.block * inner.size, inner.per_value, outer.per_block)
    if outer.block == 1 and outer.per_block == tuple([count * step for step in inner.per_block]):
        return inner._replace(size=size)
    return None
