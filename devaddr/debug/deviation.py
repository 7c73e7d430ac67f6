"""`Deviation`: the error of a tensor as a whole, in its worst slice and in its worst value, leaving masks out."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.debug import metrics, tolerance
from devaddr.debug.values import Values
from devaddr.dtypes import Array
from devaddr.layout.layout import c_strides

_MIN_SLICE = 8  # values
_MAX_SLICES = 1 << 20


class Slice(NamedTuple):
    """All the values that have one index on one axis."""

    error: float = 0.0  # relative L2
    axis: int = 0
    at: int = 0


class Deviation(NamedTuple):
    error: float  # the norm of the error over `norm`
    norm: float  # of the reference
    peak: float = 0.0  # the largest error over the reference's largest magnitude
    slice: Slice = Slice()  # the worst on any axis
    channel: Slice = Slice()  # the worst channel, if it is much worse than the next


@np.errstate(all="ignore")
def deviation(a: Values, b: Values, rtol: float) -> Deviation:
    """Masked values are left out: those that are far below zero, and agree within `rtol`.

    So are those that are near the lowest value of their own dtype on each side, however far apart those are.
    """
    axes = [
        _Slices(axis, size, stride)
        for axis, (size, stride) in enumerate(zip(a.shape, c_strides(a.shape, 1)))
        if 1 < size <= min(a.size // _MIN_SLICE, _MAX_SLICES)
    ]
    lowest = [min(dtypes.part(side.dtype).bounds[0] / 2, tolerance.MASKED) for side in (a, b)]
    underflow = tolerance.underflow(a.dtype, b.dtype)
    errors = squares = largest_error = largest = 0.0
    for block in metrics.blocks(a, b, a.starts):
        x, y, error, size = block.a.real, block.b.real, block.error, block.size
        if y.min() <= tolerance.MASKED:
            mask = (y <= tolerance.MASKED) & ((error <= rtol * size) | ((x <= lowest[0]) & (y <= lowest[1])))
            error[mask] = size[mask] = 0
        np.maximum(np.subtract(error, underflow, out=error), 0, out=error)
        largest_error, largest = max(largest_error, error.max()), max(largest, size.max())
        error *= error
        size *= size
        errors, squares = errors + error.sum(), squares + size.sum()
        for slices in axes:
            slices.add(block.start, error, size)
    if not math.isfinite(errors + squares) or (largest_error and not errors):  # the squares left float64's range
        return Deviation(math.inf, 0.0)
    if not errors:
        return Deviation(0.0, math.sqrt(squares))
    ranked = {slices.axis: slices.worst_two() for slices in axes}
    worst = max((first for first, _ in ranked.values()), default=Slice())
    first, second = ranked.get(1 if len(a.shape) in (4, 5) else len(a.shape) - 1, (Slice(), Slice()))
    channel = first if first.error > 2 * second.error else Slice()
    return Deviation(
        float(np.sqrt(errors / squares)), math.sqrt(squares), float(largest_error / largest), worst, channel
    )


class _Slices:
    """Sums of squares for each index of an axis."""

    def __init__(self, axis: int, size: int, stride: int) -> None:
        self.axis, self._size, self._stride = axis, size, stride
        self._errors, self._largest, self._squares = np.zeros((3, size))

    def add(self, start: int, errors: Array, squares: Array) -> None:
        stride, largest = self._stride, errors
        runs = np.arange(start // stride, (start + errors.size - 1) // stride + 1)
        if stride > 1:
            starts = np.maximum(runs * stride - start, 0)
            largest = np.maximum.reduceat(errors, starts)
            errors, squares = np.add.reduceat(errors, starts), np.add.reduceat(squares, starts)
        indices = runs % self._size
        np.add.at(self._errors, indices, errors)
        np.add.at(self._squares, indices, squares)
        np.maximum.at(self._largest, indices, largest)

    def worst_two(self) -> list[Slice]:
        """The two slices with the most relative error, the worst first.

        Each leaves out its one worst value. A slice of small values is measured against a typical slice.
        """
        nonzero = self._squares[self._squares > 0]
        typical = np.quantile(nonzero, 0.75) if nonzero.size else 0.0
        ratios = np.nan_to_num((self._errors - self._largest) / np.maximum(self._squares, typical), posinf=np.inf)
        return [Slice(math.sqrt(max(ratios[at], 0)), self.axis, int(at)) for at in np.argpartition(ratios, -2)[:-3:-1]]
