"""`Stats`: what one tensor holds, in a few numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from devaddr.debug.values import Values, dot
from devaddr.dtypes import STRING


@dataclass(frozen=True)
class Stats:
    """`min`, `max`, `mean` and `norm` are of the finite values, or of their magnitudes if they are complex.

    Padding counts only in `nonzero_padding`. A figure that is not known, or that has no meaning, is None.
    """

    shape: tuple[int, ...]  #: the logical shape
    dtype: str  #: the dtype's name
    format: str  #: the format's name, with its options
    device_shape: tuple[int, ...]  #: the shape in memory
    count: int  #: how many values it has
    min: float | None = None  #: the least; exact for integers
    max: float | None = None  #: the greatest; likewise
    mean: float | None = None  #: summed in float64
    norm: float | None = None  #: the L2 norm
    nan: int | None = None  #: how many values are NaN
    inf: int | None = None  #: how many are infinite
    zeros: int | None = None  #: how many are zero
    nonzero_padding: int | None = None  #: how many elements of padding have a bit set


def rms(stats: Stats) -> float | None:
    return stats.norm / math.sqrt(stats.count) if stats.norm is not None and stats.count else None


def measure(values: Values) -> Stats:
    layout = values.layout
    figures = {} if layout.dtype is STRING else _figures(values)
    return Stats(layout.shape, layout.dtype.name, str(layout.format), layout.stored_shape, values.size, **figures)


@np.errstate(all="ignore")
def _figures(values: Values) -> dict[str, Any]:
    low, high = math.inf, -math.inf
    total = squares = np.longdouble(0)
    nan = inf = zeros = 0
    for start in values.starts:
        block = values.wide(start)
        if not (finite := np.isfinite(block)).all():
            nans = int(np.count_nonzero(np.isnan(block)))
            nan, inf = nan + nans, inf + block.size - int(np.count_nonzero(finite)) - nans
            if not (block := block[finite]).size:
                continue
        block = np.abs(block) if values.dtype.kind == "complex" else block
        exact = values.native(start) if values.dtype.kind == "int" and values.dtype.bits >= 8 else block
        low, high = min(low, exact.min().item()), max(high, exact.max().item())
        total += block.sum(dtype=np.longdouble if max(-low, high) > 1e300 else None)
        squares += dot(block, block)
        zeros += int(np.count_nonzero(block == 0))
    figures: dict[str, Any] = {"nan": nan, "inf": inf, "zeros": zeros, "nonzero_padding": _nonzero_padding(values)}
    if count := values.size - nan - inf:
        figures |= {"min": low, "max": high, "mean": float(total / count), "norm": float(np.sqrt(squares))}
    return figures


def _nonzero_padding(values: Values) -> int | None:
    """How many elements of padding are not zero; None if the dump has no padding to read."""
    if math.prod(values.layout.stored_shape) == values.size:
        return 0
    image = values.image()
    return None if image.size == values.size else _with_a_bit_set(image) - _with_a_bit_set(values)


def _with_a_bit_set(values: Values) -> int:
    size = values.stored.dtype.itemsize
    words = (values.native(start).view(f"u{min(size, 8)}") for start in values.starts)
    return sum(int(np.count_nonzero(block if size <= 8 else block[::2] | block[1::2])) for block in words)
