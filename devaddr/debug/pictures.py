"""A tensor, or the error between two, reduced to what a plot can show."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from devaddr.debug import metrics
from devaddr.debug.values import Values
from devaddr.dtypes import Array
from devaddr.layout.pattern import Index

_ROWS, _COLUMNS, _BINS = 64, 128, 48


class HeatMap(NamedTuple):
    cells: Array  # the largest magnitude in each; infinite for a NaN
    split: int  # the axes before this one run down, and the others across


class Histogram(NamedTuple):
    counts: Array
    low: float
    high: float


def real_blocks(values: Values) -> Iterator[Array]:
    """The values, or the magnitudes of complex ones."""
    for start in values.starts:
        block = values.wide(start)
        yield np.abs(block) if values.dtype.kind == "complex" else block


def error_blocks(a: Values, b: Values) -> Iterator[Array]:
    for block in metrics.blocks(a, b, a.starts):
        yield block.error if block.nonfinite_diffs is None else np.where(block.nonfinite_diffs, np.inf, block.error)


@np.errstate(all="ignore")
def heat_map(blocks: Iterable[Array], shape: Index) -> HeatMap:
    split = 2 if len(shape) > 3 and math.prod(shape[2:]) > 1 else 1 if len(shape) > 3 else max(len(shape) - 1, 0)
    height, width = math.prod(shape[:split]), math.prod(shape[split:])
    rows, columns = min(height, _ROWS), min(width, _COLUMNS)
    cells, start = np.zeros(rows * columns), 0
    for block in blocks:
        row, column = np.divmod(np.arange(start, start + block.size), width)
        sizes = np.fmin(np.abs(block), np.inf)
        np.maximum.at(cells, row * rows // height * columns + column * columns // width, sizes)
        start += block.size
    return HeatMap(cells.reshape(rows, columns), split)


@np.errstate(all="ignore")
def histogram(blocks: Iterable[Array], low: float, high: float) -> Histogram:
    """Counts only the finite values."""
    counts, span = np.zeros(_BINS, np.int64), high / 2 - low / 2 or 1.0  # halves cannot overflow
    for block in blocks:
        bins = (block[np.isfinite(block)] / 2 - low / 2) / span * _BINS
        counts += np.bincount(np.fmin(np.fmax(bins, 0), _BINS - 1).astype(np.intp), minlength=_BINS)
    return Histogram(counts, low, high)
