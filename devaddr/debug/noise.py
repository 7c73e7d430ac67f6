"""`Noise`: how much error the precision of a run explains, tensor after tensor.

The constants come from tests/calibration. docs/debugging.md gives the rules, and what they miss.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from devaddr import dtypes
from devaddr.debug import tolerance
from devaddr.debug.comparison import Diff
from devaddr.debug.deviation import Deviation, deviation
from devaddr.debug.diagnosis import slice_name
from devaddr.debug.statistics import Stats, rms
from devaddr.debug.values import Values
from devaddr.dtypes import DType
from devaddr.files.found import Place
from devaddr.files.mindspore import dtype_named

_GROWTH = 1.5  # of the error, from the tensors before to this one
_CEILING = 6  # times the default rtol, however slowly the error grew
_SLICE_GROWTH = 3
_CHANNEL = 4  # times the error of its own tensor, with the floor added
_PEAK = 5  # times the band, for a single value
_SOFTMAX = 6  # times the band, for attention weights
_KINKS = 2  # times the square root of the forward error, for gradients
_FEW_KINKS = 4  # values

_GRADIENT = re.compile(r"(?<![a-z])(grads?|gradients?|backward)(?![a-z])", re.IGNORECASE)
_PARAMETER = re.compile(r"\.grad(#\d+)?$|parameters_grad|weight|bias")


@dataclass
class _Level:
    """The largest errors of the tensors that passed."""

    error: float = 0.0
    slice_error: float = 0.0

    def raised(self, other: _Level) -> _Level:
        return _Level(max(self.error, other.error), max(self.slice_error, other.slice_error))


class Noise:
    """Is given the tensors of a run in execution order. Only those that pass widen the band."""

    def __init__(self) -> None:
        self._step = 0
        self._forward = self._backward = self._last = _Level()
        self._earlier: dict[Place, _Level] = {}  # of each tensor, in the step before
        self._passed: Place | None = None  # the last tensor that did
        self._narrowest = dtypes.resolve("float64")
        self._terms: dict[int, float] = {}  # the norm of the latest gradient that has an axis of this size

    def judge(self, place: Place, a: Values | Stats, b: Values | Stats, diff: Diff, factor: float | None) -> Diff:
        """`diff` is by the default tolerances, and `a` is `factor` times `b` if that explains the error."""
        first, second = (dtype_named(name) for name in diff.dtypes)
        own = first and second and tolerance.hold_sums(first, second) and tolerance.narrower(first, second)
        if not own or not math.isfinite(diff.passing_atol):  # integers, other shapes and NaN are never noise
            return diff
        if place.step != self._step:  # it may be fed the result of the step before
            self._step, self._forward, self._backward = place.step, self._last, _Level()
        self._narrowest = min(self._narrowest, own, key=lambda dtype: dtype.mantissa)
        key, gradient = place._replace(step=0), bool(_GRADIENT.search(place.name))
        level = self._forward.raised(self._earlier.get(key, _Level()))
        level = level.raised(self._backward) if gradient else level
        # In 16 bits the tolerance for each value is so wide that a tensor of small wrong values meets it.
        agrees = diff.passed and (own.bits != 16 or isinstance(a, Stats))
        found = _measured(a, b, diff, tolerance.default_rtol(own, own))
        floor, ceiling = self._floor(own, level), _CEILING * tolerance.default_rtol(self._narrowest, self._narrowest)
        most = 1.8 * math.sqrt(ceiling)  # below 1 in 16 bits, which is the error of a tensor of zeros
        band, findings = min(floor + _GROWTH * level.error, ceiling), []
        # A softmax magnifies the rounding of large scores. If that mattered, the layer's own output would show it.
        aside = place.slot > 0 and self._passed == place._replace(slot=0) and isinstance(b, Values) and _is_softmax(b)
        if aside:
            band = min(_SOFTMAX * band, most)
        elif gradient:
            # Noise moves inputs across the kink of a ReLU, and each such value has a wholly different gradient.
            band = min(floor + _GROWTH * level.error + _KINKS * math.sqrt(self._forward.error), most)
            found = self._against_terms(place.name, diff.shapes[1], found)
            agrees |= 0 < (diff.mismatches or 0) <= min(_FEW_KINKS, diff.count // 256) and found.error < ceiling**0.5
        elif found.error <= band:
            findings += _local_fault(found, diff.shapes[1], floor, band, level)
        gain = min(abs(factor - 1), 2 * found.error) if factor else 0.0  # the factor may be that between two masks
        if gain > max(tolerance.systematic_rtol(own, own), 2 * level.error):
            findings.append(f"A is about {factor:.6g} times B")
        judged = replace(diff, judged_l2=found.error, noise_band=band)
        if not agrees and (findings or found.error > band):
            return replace(judged, passed=False, diagnosis=diff.diagnosis or tuple(findings))
        if not aside:
            self._accept(place, gradient, _Level(found.error, found.slice.error))
        return replace(judged, passed=True, diagnosis=diff.diagnosis[:1] if isinstance(a, Stats) else ())

    def _floor(self, own: DType, level: _Level) -> float:
        """What one layer may add. A wide tensor can come from narrow ones, as far as those have shown any error."""
        return min(_floor(self._narrowest), _floor(own) + 8 * level.error)

    def _against_terms(self, name: str, shape: tuple[int, ...], found: Deviation) -> Deviation:
        """The gradient of a bias sums that of the output. It may cancel to nothing but noise, as for a key."""
        if len(shape) > 1 and not _PARAMETER.search(name):
            self._terms.update(dict.fromkeys(shape, found.norm))
        elif len(shape) == 1 and 0 < found.norm < (terms := self._terms.get(shape[0], 0)):
            return found._replace(error=found.error * found.norm / terms)
        return found

    def _accept(self, place: Place, gradient: bool, level: _Level) -> None:
        self._passed, self._earlier[place._replace(step=0)] = place, level
        if not gradient:
            self._forward, self._last = self._forward.raised(level), level
        elif not _PARAMETER.search(place.name):  # nothing is computed from those
            self._backward = self._backward.raised(level)


def _floor(dtype: DType) -> float:
    return tolerance.default_rtol(dtype, dtype) * (1.5 if dtype.bits == 16 else 0.2)


def _is_softmax(values: Values) -> bool:
    """As far as its first row tells."""
    if len(values.shape) < 3 or not values.size or values.dtype.kind != "float":
        return False
    row = values.wide(0)[: values.shape[-1]]
    return bool(row.min() >= 0 and abs(row.sum() - 1) < 0.02)


def _local_fault(found: Deviation, shape: tuple[int, ...], floor: float, band: float, level: _Level) -> list[str]:
    """An error in too small a part of the tensor to show in the whole."""
    for part, limit in (
        (found.channel, max(_CHANNEL * (floor + found.error), _GROWTH * level.slice_error)),
        (found.slice, _SLICE_GROWTH * (floor + max(level.slice_error, level.error))),
    ):
        if part.error > limit:
            return [f"{slice_name(shape, part.axis, part.at)} has a relative L2 error of {part.error:.3g}"]
    return [f"one value is off by {found.peak:.3g} times the largest of B"] * (found.peak > _PEAK * band)


def _measured(a: Values | Stats, b: Values | Stats, diff: Diff, rtol: float) -> Deviation:
    if isinstance(a, Stats) and isinstance(b, Stats):
        size = tolerance.size_from(b)
        pairs = [(a.min, b.min), (a.max, b.max), (a.mean, b.mean), (rms(a), rms(b))]
        gaps = [(abs(x - y), abs(y) + size) for x, y in pairs if x is not None and y is not None and abs(x - y) > 0]
        return Deviation(max((gap / of if of else math.inf for gap, of in gaps), default=0.0), b.norm or 0.0)
    assert isinstance(a, Values) and isinstance(b, Values)
    return deviation(a, b, rtol) if diff.max_abs else Deviation(0.0, 0.0)
