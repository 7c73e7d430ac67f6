"""The arithmetic of a comparison: one pass for the metrics, and one over the blocks that fail."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.debug.tolerance import narrower, scale
from devaddr.debug.values import BLOCK, Values, dot
from devaddr.dtypes import Array, DType
from devaddr.engine.casts import cast
from devaddr.layout.layout import c_strides

_SAMPLE = 4096  # values from which the scale is taken
_EXAMPLES = 256
_FLOAT64 = dtypes.resolve("float64")
_LARGEST_HALF = dtypes.resolve("float16").bounds[1]


class Block(NamedTuple):
    """The same range of both tensors. Where either is NaN or infinite, `a`, `b` and `error` hold 0."""

    start: int
    a: Array
    b: Array
    error: Array
    size: Array  # the magnitudes of `b`
    spare: Array
    squares: tuple[Any, Any]
    whole: tuple[Array, Array]  # with the NaNs and infinities
    nonfinite_diffs: Array | None  # where NaNs and infinities differ; None if the block has none


def blocks(a: Values, b: Values, starts: Iterable[int]) -> Iterator[Block]:
    """Each block reuses the arrays of the last: new ones would cost as much in page faults as the arithmetic."""
    scratch = np.empty((3, min(BLOCK, a.size)))
    for start in starts:
        whole = x, y = a.wide(start), b.wide(start)
        error, size, spare = scratch[:, : x.size]
        squares, nonfinite_diffs = (dot(x, x), dot(y, y)), None
        if not np.isfinite(squares[0] + squares[1]):
            finite = np.isfinite(x) & np.isfinite(y)
            nonfinite_diffs = ~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))
            x, y = np.where(finite, x, 0), np.where(finite, y, 0)
            squares = dot(x, x), dot(y, y)
        if any(side.dtype.kind == "int" and side.dtype.bits == 64 for side in (a, b)):
            (high_a, low_a), (high_b, low_b) = _split(a, start, x), _split(b, start, y)
            signed = np.where(
                False if nonfinite_diffs is None else nonfinite_diffs, 0, (high_a - high_b) + (low_a - low_b)
            )
        else:
            signed = np.subtract(x, y, out=error if x.dtype == y.dtype == error.dtype else None)
        yield Block(start, x, y, np.abs(signed, out=error), np.abs(y, out=size), spare, squares, whole, nonfinite_diffs)


def _split(values: Values, start: int, wide: Array) -> tuple[Array, Array | float]:
    """Two float64 whose sum is exact, which one alone is not for a 64-bit integer."""
    if (values.dtype.kind, values.dtype.bits) != ("int", 64):
        return wide, 0.0
    native = values.native(start)
    low = native & 2047
    return (native - low).astype(np.float64), low.astype(np.float64)


class Metrics:
    """The first pass: all that is independent of `atol`, whose default depends on the whole tensor."""

    @np.errstate(all="ignore")
    def __init__(self, a: Values, b: Values, rtol: float) -> None:
        narrow = narrower(a.dtype, b.dtype)
        self.excess: list[float] = []  # for each block, the least atol that passes
        self.nan, self.inf = [0, 0], [0, 0]
        self.max_abs = self.max_rel = 0.0
        self.max_ulps, self.worst, count = 0, 0, 0
        sums, sample = np.zeros(6, np.longdouble), [np.zeros(0)]
        for block in blocks(a, b, a.starts):
            start, x, y, error, size, spare, squares, whole, nonfinite_diffs = block
            count += error.size if nonfinite_diffs is None else self._count_nonfinite(whole)
            sample.append(y[:: a.size // _SAMPLE | 1].copy())
            if (largest := float(error.max())) == 0:
                sums[:3] += (*squares, squares[0])
                self.excess.append(math.inf if nonfinite_diffs is not None and nonfinite_diffs.any() else 0.0)
                continue
            if largest > self.max_abs:
                self.max_abs, self.worst = largest, start + int(error.argmax())
            relative = np.divide(error, size, out=spare)
            if math.isnan(total := relative.sum()):
                total = np.fmax(relative, 0, out=relative).sum()
            sums += (*squares, dot(x, y), dot(error, error), error.sum(), total)
            self.max_rel = max(self.max_rel, float(relative.max()))
            self.max_ulps = max(self.max_ulps, _ulps(x, y, narrow) if narrow else int(largest))
            self.excess.append(float(_excess(block, rtol).max()))
        aa, bb, ab, errors, absolute, relatives = sums
        self.norms = float(np.sqrt(aa)), float(np.sqrt(bb))
        self.cosine = float(np.clip(ab / np.sqrt(aa) / np.sqrt(bb), -1, 1)) if aa and bb else float(aa == bb)
        self.relative_l2 = float(np.sqrt(errors / bb)) if errors else 0.0
        self.mean_abs, self.mean_rel = float(absolute / (count or 1)), float(relatives / (count or 1))
        self.rmse = float(np.sqrt(errors / (count or 1)))
        self.scale = scale(np.concatenate(sample))
        # `a` is `factor` times `b` if that explains nine tenths of an error that is spread over many values.
        gain, spread = (ab - bb) / bb, errors > 16 * np.square(np.longdouble(self.max_abs))
        self.factor = float(1 + gain) if spread and 0.9 * errors < gain * gain * bb < 1.1 * errors else None

    def _count_nonfinite(self, whole: tuple[Array, Array]) -> int:
        """Add up NaNs and infinities, and return at how many places both sides are finite."""
        for side, block in enumerate(whole):
            nan = np.isnan(block)
            self.nan[side] += int(np.count_nonzero(nan))
            self.inf[side] += int(np.count_nonzero(np.isinf(block) & ~nan))
        return int(np.count_nonzero(np.isfinite(whole[0]) & np.isfinite(whole[1])))


def _excess(block: Block, rtol: float) -> Array:
    """By how much each error exceeds what `rtol` allows, in the block's spare vector."""
    over = np.multiply(block.size, -rtol, out=block.spare)
    over += block.error
    if block.nonfinite_diffs is not None:
        over[block.nonfinite_diffs] = math.inf
    return over


def _ulps(x: Array, y: Array, narrow: DType) -> int:
    """The most steps from one value to the other, when both are rounded to `narrow`."""
    if x.dtype != y.dtype:
        x, y = x.astype(np.complex128), y.astype(np.complex128)
    first, second = (_ordinals(side.view(np.float64), narrow) for side in (x, y))
    steps = np.maximum(first, second)
    steps -= np.minimum(first, second, out=first)
    return int(steps.view(f"u{steps.itemsize}").max())


def _ordinals(values: Array, narrow: DType) -> Array:
    """Consecutive integers for consecutive floats."""
    codes = cast(values, _FLOAT64, narrow, saturate=True).view(f"i{narrow.itemsize}")
    if not narrow.signed:
        return codes.view(np.uint8).astype(np.int16)
    spare = 8 * narrow.itemsize - narrow.bits
    sign = (codes << spare if spare else codes) >> (8 * narrow.itemsize - 1)
    codes &= (1 << (narrow.bits - 1)) - 1
    codes ^= sign
    codes -= sign
    return codes


@dataclass
class Mismatches:
    """Where the tensors differ by more than the tolerance. Pairs have an entry for each side."""

    count: int = 0
    first: int = 0
    worst: int = 0
    passing_rtol: float = 0.0
    examples: list[int] = field(default_factory=list)
    extents: dict[int, tuple[int, int]] = field(default_factory=dict)  # first and last bad index, on axes with few
    too_large: list[int] = field(default_factory=lambda: [0, 0])  # the other side's value does not fit this dtype
    beyond_float16: list[int] = field(default_factory=lambda: [0, 0])  # infinite where the other is beyond float16


@np.errstate(all="ignore")
def locate(a: Values, b: Values, metrics: Metrics, rtol: float, atol: float) -> Mismatches:
    found, worst = Mismatches(), -math.inf
    failing = [start for start, excess in zip(a.starts, metrics.excess) if excess > atol]
    if not failing:
        return found
    found.extents = {axis: (size, -1) for axis, size in enumerate(a.shape) if size > 1}
    for number, block in enumerate(blocks(a, b, failing)):
        start, over = block.start, _excess(block, rtol)
        at = np.flatnonzero(over > atol)
        if (most := over.max()) > worst:
            worst, found.worst = most, start + int(over.argmax())
        found.first = found.first if found.count else start + int(at[0])
        found.count += at.size
        needed = np.divide(np.subtract(block.error, atol, out=over), block.size, out=over)
        found.passing_rtol = max(found.passing_rtol, math.inf if most == math.inf else float(np.fmax.reduce(needed)))
        if not number % (len(failing) // _EXAMPLES + 1):
            found.examples += (start + at[:: at.size * len(failing) // _EXAMPLES + 1]).tolist()
        found.extents = dict(_extents(found.extents, start + at, a.shape)) if found.extents else {}
        _count_overflows(found, block, at, (a.dtype, b.dtype))
    return found


def _extents(
    known: dict[int, tuple[int, int]], positions: Array, shape: tuple[int, ...]
) -> Iterator[tuple[int, tuple[int, int]]]:
    """An axis is dropped once the mismatches are neither at one index of it nor near its end."""
    strides = c_strides(shape, 1)
    for axis, (low, high) in known.items():
        indices = positions // strides[axis] % shape[axis]
        low, high = min(low, int(indices.min())), max(high, int(indices.max()))
        if low == high or low >= max(shape[axis] - 64, 1):
            yield axis, (low, high)


def _count_overflows(found: Mismatches, block: Block, at: Array, types: tuple[DType, DType]) -> None:
    for side, dtype in enumerate(types):
        if block.nonfinite_diffs is None and not dtypes.can_overflow(types[1 - side], dtype):
            continue
        own, other = block.whole[side][at].real, block.whole[1 - side][at].real
        low, high = dtype.bounds
        finite = np.isfinite(other)
        found.too_large[side] += int(np.count_nonzero(finite & ((other < low) | (other > high))))
        found.beyond_float16[side] += int(np.count_nonzero(finite & np.isinf(own) & (np.abs(other) > _LARGEST_HALF)))
