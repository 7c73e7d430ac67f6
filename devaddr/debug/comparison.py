"""`Diff`: how two tensors differ."""

from __future__ import annotations

import decimal
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.debug import diagnosis, tolerance
from devaddr.debug.metrics import Metrics, locate
from devaddr.debug.statistics import Stats, measure, rms
from devaddr.debug.values import Values, index_of
from devaddr.dtypes import STRING
from devaddr.errors import ArgumentError, printable
from devaddr.files.mindspore import dtype_named
from devaddr.transfer.host import both_scalars

ONLY_STATISTICS = "only statistics were compared"


@dataclass(frozen=True)
class Diff:
    """True if `|a - b| <= atol + rtol * |b|` everywhere, and NaNs and infinities are in the same places.

    The metrics are over the places where both are finite. Pairs have an entry for `a` and for `b`. It prints as
    a summary. Where it has a `noise_band`, the [verdict on its run](debugging.md#the-verdict-on-runs) decided.
    """

    passed: bool  #: the verdict, which is also its truth value
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  #: the logical shapes
    dtypes: tuple[str, str]  #: the names of the dtypes
    rtol: float = 0.0  #: as given, or the default that was used
    atol: float = 0.0  #: likewise
    count: int = 0  #: how many values were compared
    mismatches: int | None = None  #: how many differ; None if they could not be compared one by one
    first_index: tuple[int, ...] | None = None  #: the logical index of the first mismatch
    worst_index: tuple[int, ...] | None = None  #: of the worst mismatch, or else of the largest error
    #: the exact values of the worst mismatch: each a bool, int, float, complex or str, as its tensor is
    worst_values: tuple[Any, Any] | None = None
    max_abs: float | None = None  #: the largest absolute error
    mean_abs: float | None = None  #: its mean
    max_rel: float | None = None  #: the largest error relative to `b`; infinite for one where `b` is 0
    mean_rel: float | None = None  #: its mean
    rmse: float | None = None  #: the root mean square of the error
    relative_l2: float | None = None  #: the norm of the error over that of `b`
    cosine: float | None = None  #: the cosine similarity
    max_ulps: int | None = None  #: the largest error, in steps of the narrower dtype
    nan: tuple[int, int] = (0, 0)  #: how many values are NaN
    inf: tuple[int, int] = (0, 0)  #: how many are infinite
    passing_atol: float = math.inf  #: the least that passes with this `rtol`; infinite if none does
    passing_rtol: float = math.inf  #: if it fails, the least that passes with this `atol`; likewise
    diagnosis: tuple[str, ...] = ()  #: the likely causes, as sentences
    judged_l2: float | None = None  #: in a run, the error that was judged: `relative_l2` with masks left out
    noise_band: float | None = None  #: how much of that the precision and the tensors before explain

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(map(printable, diff_lines(self)))


def diff_lines(diff: Diff, advice: bool = True) -> list[str]:
    """The summary; with `advice`, also the tolerance that would pass."""
    lines = []
    if diff.judged_l2 is not None and diff.noise_band is not None:
        side = "within" if diff.judged_l2 <= diff.noise_band else "beyond"
        lines.append(f"its relative L2 error, {diff.judged_l2:.3g}, is {side} the noise band of {diff.noise_band:.3g}")
    if diff.mismatches is not None:
        verdict = f"{diff.mismatches} of {diff.count} values differ" if diff.mismatches else "all values agree"
        lines.append(f"{verdict}, at rtol {diff.rtol:.3g} and atol {diff.atol:.3g}")
    if diff.mismatches and diff.worst_values:
        a, b = map(_shown, diff.worst_values, diff.dtypes)
        lines.append(f"the first is at {diff.first_index}; the worst is at {diff.worst_index}: A {a}, B {b}")
    if diff.max_abs or (diff.max_abs is not None and not diff.mismatches):  # else only NaNs or infinities differ
        lines.append(
            f"max abs {diff.max_abs:.3g}, max rel {diff.max_rel:.3g}, relative L2 {diff.relative_l2:.3g}, "
            f"cosine {diff.cosine:.6f}" + f", {diff.max_ulps} ULPs" * (meaningful_ulps(diff) is not None)
        )
    if advice and not diff.passed and math.isfinite(diff.passing_atol):
        lines.append(f"it would pass with --rtol {diff.rtol!r} --atol {diff.passing_atol!r}")
    elif diff.mismatches and diff.max_abs is not None and not math.isfinite(diff.passing_atol):
        lines.append("no tolerance would pass: " * advice + "NaNs or infinities differ")
    return [*lines, *(f"diagnosis: {finding}" for finding in diff.diagnosis)]


def meaningful_ulps(diff: Diff) -> int | None:
    """`max_ulps`, for floats that differ only in the last half of their digits, and not in their NaNs.

    A larger count mostly tells how near to zero one of the values is.
    """
    if diff.max_ulps is None or not math.isfinite(diff.passing_atol):
        return None
    narrow = tolerance.narrower(*map(dtypes.resolve, diff.dtypes))
    return diff.max_ulps if narrow and diff.max_ulps <= 2 ** (narrow.mantissa // 2 + 1) else None


def check_tolerances(**given: object) -> None:
    for name, value in given.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ArgumentError(f"{name}={value!r} is not a finite number from 0 up")


class Comparison(NamedTuple):
    """A `Diff` with a lazy diagnosis, which can cost more than the comparison and is needed only on failure."""

    diff: Diff
    factor: float | None = None  # `a` is this times `b`, if one factor explains the error
    causes: Callable[[], Sequence[str]] = tuple


def compare(a: Values, b: Values, rtol: float | None, atol: float | None) -> Comparison:
    result = Diff(False, (a.shape, b.shape), (a.dtype.name, b.dtype.name))
    same_shape = a.shape == b.shape or both_scalars(a.shape, b.shape)
    if STRING in (a.dtype, b.dtype):
        comparable = same_shape and a.dtype is b.dtype
        return Comparison(
            _strings(a, b, result) if comparable else replace(result, diagnosis=(_describe_sides(result),))
        )
    relative = tolerance.default_rtol(a.dtype, b.dtype) if rtol is None else float(rtol)
    if not same_shape:
        first, second = measure(a), measure(b)
        absolute = (
            tolerance.default_atol(a.dtype, b.dtype, rtol, tolerance.size_from(second)) if atol is None else float(atol)
        )
        moved = diagnosis.rearrangement(a, b, (first.norm or 0, second.norm or 0), (), relative, absolute)
        result = replace(result, diagnosis=(_describe_sides(result), *filter(None, [moved])))
        return Comparison(_with_nonfinite_counts(result, first, second))
    metrics = Metrics(a, b, relative)
    absolute = tolerance.default_atol(a.dtype, b.dtype, rtol, metrics.scale) if atol is None else float(atol)
    found = locate(a, b, metrics, relative, absolute)
    if not found.count and rtol is None and atol is None and metrics.factor is not None:
        tighter = tolerance.systematic_rtol(a.dtype, b.dtype)
        if abs(metrics.factor - 1) > tighter:
            return compare(a, b, tighter, tolerance.underflow(a.dtype, b.dtype))
    worst = found.worst if found.count else metrics.worst

    def causes() -> list[str]:
        moved = diagnosis.rearrangement(a, b, metrics.norms, found.examples, relative, absolute)
        findings = [moved] if moved else list(diagnosis.explain(a, b, found))
        if not findings and metrics.factor and not any(metrics.nan + metrics.inf):
            return [f"A is about {metrics.factor:.6g} times B"]
        return findings

    figures = ("max_abs", "mean_abs", "max_rel", "mean_rel", "rmse", "relative_l2", "cosine", "max_ulps")
    result = replace(
        result,
        passed=not found.count,
        rtol=relative,
        atol=absolute,
        count=a.size,
        mismatches=found.count,
        first_index=index_of(found.first, a.shape) if found.count else None,
        worst_index=index_of(worst, a.shape) if found.count or metrics.max_abs else None,
        worst_values=(_value(a, worst), _value(b, worst)) if found.count else None,
        nan=(metrics.nan[0], metrics.nan[1]),
        inf=(metrics.inf[0], metrics.inf[1]),
        passing_atol=_rounded_up(max([0.0, *metrics.excess])),
        passing_rtol=_rounded_up(found.passing_rtol * (1 + 1e-9)) if found.count else relative,
        **{name: getattr(metrics, name) for name in figures},
    )
    return Comparison(result, metrics.factor, causes if found.count else tuple)


def compare_stats(a: Stats, b: Stats, rtol: float | None, atol: float | None) -> Diff:
    """Compare two tensors of which only statistics were kept."""
    result = _with_nonfinite_counts(Diff(False, (a.shape, b.shape), (a.dtype, b.dtype), count=a.count), a, b)
    if a.shape != b.shape and not both_scalars(a.shape, b.shape):
        return replace(result, diagnosis=(_describe_sides(result),))
    first, second = (dtype_named(side.dtype) or STRING for side in (a, b))
    relative = tolerance.default_rtol(first, second) if rtol is None else float(rtol)
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in ("min", "max", "mean", "nan", "inf")}
    pairs["rms"] = rms(a), rms(b)
    known = {name: pair for name, pair in pairs.items() if None not in pair}
    absolute = tolerance.default_atol(first, second, rtol, tolerance.size_from(b)) if atol is None else float(atol)

    def excess(name: str, x: float, y: float, printed: float = 0.0) -> float:
        if x == y or (math.isnan(x) and math.isnan(y)):
            return 0.0
        if name in ("nan", "inf") or not math.isfinite(x - y):
            return math.inf
        return abs(x - y) - max(relative, printed * (name in ("mean", "rms"))) * abs(y)

    printed = 1e-5 if rtol is None else 0.0  # other tools print six digits
    findings = [
        f"{name} is {x:.6g} in A and {y:.6g} in B"
        for name, (x, y) in known.items()
        if excess(name, x, y, printed) > absolute
    ]
    excesses = [excess(name, *pair) for name, pair in known.items()]
    return replace(
        result,
        passed=bool(known) and not findings,
        rtol=relative,
        atol=absolute,
        passing_atol=_rounded_up(max(0.0, max(excesses, default=math.inf))),
        diagnosis=(ONLY_STATISTICS if known else "they have no statistic in common", *findings),
    )


def _with_nonfinite_counts(result: Diff, a: Stats, b: Stats) -> Diff:
    return replace(result, nan=(a.nan or 0, b.nan or 0), inf=(a.inf or 0, b.inf or 0))


def _describe_sides(result: Diff) -> str:
    return "A is {} {}, but B is {} {}".format(*(part for side in zip(result.dtypes, result.shapes) for part in side))


def _strings(a: Values, b: Values, result: Diff) -> Diff:
    first, second = a.array().ravel(), b.array().ravel()
    if not (at := np.flatnonzero(first != second)).size:
        return replace(result, passed=True, count=a.size, mismatches=0, passing_atol=0.0, passing_rtol=0.0)
    index, worst = index_of(at[0], a.shape), (first.item(at[0]), second.item(at[0]))
    return replace(result, count=a.size, mismatches=at.size, first_index=index, worst_index=index, worst_values=worst)


def _value(values: Values, position: int) -> Any:
    offset = position % values.starts.step
    return values.native(position - offset).item(offset)


def _shown(value: object, dtype: str) -> str:
    """Format a value in single precision, unless its dtype is a double."""
    if isinstance(value, float | complex) and dtype not in ("float64", "complex128"):
        return str(np.float32(value) if isinstance(value, float) else np.complex64(value))
    return f"{value!r:.80}"


def _rounded_up(value: float) -> float:
    """Round up to three digits, so that the printed tolerance passes too."""
    return float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(float(value))))
