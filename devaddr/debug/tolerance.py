"""The tolerances that a comparison uses when it is given none."""

from __future__ import annotations

import math

import numpy as np

from devaddr import dtypes
from devaddr.debug.statistics import Stats, rms
from devaddr.dtypes import Array, DType

MASKED = -9984.0  # attention masks use -10,000 or less, which is this in bfloat16


def narrower(a: DType, b: DType) -> DType | None:
    """The float type with less precision, if either is one."""
    floats = [dtypes.part(dtype) for dtype in (a, b) if dtype.is_float]
    return min(floats, key=lambda dtype: dtype.mantissa, default=None)


def default_rtol(a: DType, b: DType) -> float:
    """The last third of the digits may differ; for 8 bits and fewer, or against integers, the last bit."""
    if (narrow := narrower(a, b)) is None:
        return 0.0
    epsilon = 2.0**-narrow.mantissa
    return float(f"{epsilon ** (2 / 3):.0e}") if narrow.bits > 8 and accumulate_error(a, b) else min(epsilon, 0.25)


def systematic_rtol(a: DType, b: DType) -> float:
    """The tighter rtol for a uniform scale error, which rounding noise cannot cause."""
    narrow, usual = narrower(a, b), default_rtol(a, b)
    return min(usual, max(float(f"{usual / 5:.0e}"), 2.0**-narrow.mantissa)) if narrow else 0.0


def default_atol(a: DType, b: DType, rtol: float | None, size: float) -> float:
    """`size` is the `scale` of the reference."""
    if rtol is not None:
        return rtol * size
    return max(default_rtol(a, b) * size if accumulate_error(a, b) else 0.0, underflow(a, b))


def accumulate_error(*types: DType) -> bool:
    """Whether rounding error builds up in all these types. It does not in integers or bare exponents."""
    return all(dtype.is_float and dtypes.part(dtype).mantissa for dtype in types)


def underflow(a: DType, b: DType) -> float:
    """The most that rounding to either type changes a value near zero."""
    return max((2.0 ** (-dtype.bias - dtype.mantissa) for dtype in (a, b) if dtype.is_float), default=0.0)


def scale(sample: Array) -> float:
    """The size of the large values: a sum's error follows its terms, however small the result is.

    Outliers count little. Masks, and values over 1,000 times the lower quartile, are left out.
    """
    sizes = np.sort(np.abs(sample[(sample != 0) & (sample.real > MASKED)]))
    if not sizes.size:
        return 0.0
    quartile = sizes[(sizes.size - 1) // 4]
    kept = sizes[sizes / 1000 <= quartile] / quartile
    return float(quartile * min(kept[-1], 8 * math.sqrt(np.square(kept[: max(kept.size - 1, 1)]).mean())))


def size_from(stats: Stats) -> float:
    """Estimate `scale` from statistics. The mean and the norm are not used if a mask dominates them."""
    unmasked = (stats.min or 0) > MASKED
    if (size := rms(stats)) and math.isfinite(size) and unmasked:
        return size
    figures = np.array([stats.min, stats.max, stats.mean if unmasked else None], np.float64)
    return scale(figures[np.isfinite(figures)])
