"""`Noise`: how much error the precision of a run explains, tensor after tensor.

The constants come from tests/calibration. docs/debugging.md gives the rules, and what they miss.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from devaddr import dtypes
from devaddr.debug import tolerance
from devaddr.debug.comparison import ONLY_STATISTICS, Diff
from devaddr.debug.deviation import Deviation, deviation
from devaddr.debug.diagnosis import slice_name
from devaddr.debug.statistics import Stats, rms
from devaddr.debug.values import Values
from devaddr.dtypes import DType
from devaddr.files.found import Place
from devaddr.files.mindspore import dtype_named

_GROWTH = 1.5  # the factor by which the error may exceed that of the tensors before
_CEILING = 6  # the widest band, in default rtols, however slowly the error grew
_WIDENED = 8  # a wide tensor's floor rises by this many times the error of the narrow tensors before it
_SLICE_GROWTH = 3  # as _GROWTH, for one index of an axis
_CHANNEL = 4  # the most error of a channel that stands out, as a multiple of the floor plus its tensor's error
_PEAK = 5  # the most error of one value, in bands
_PEAK_CEILING = 0.9  # and as a share of the largest value: a flipped entry of a mask of 0 and 1 is never noise
_SOFTMAX = 6  # the band of attention weights, in bands
_KINKS = 2  # what the band of gradients gains, in square roots of the forward error
_FEW_KINKS = 4  # how many values of a gradient may always cross a kink
_KINK_SHARE = 10  # and which share of them, as a multiple of the forward error
_MAGNIFIED = 1.8  # the widest band of those two kinds, in square roots of the ceiling; in 16 bits zeros still fail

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
    """Judges the tensors of a run, which it must be given in execution order. Only those that pass widen the band."""

    def __init__(self) -> None:
        self._step = 0
        self._forward = self._backward = _Level()  # in this step, of the values and of the gradients
        self._last = _Level()  # of the latest value that passed
        self._earlier: dict[Place, _Level] = {}  # of each tensor, in the step before
        self._last_passed: Place | None = None
        self._narrowest = dtypes.resolve("float64")
        self._magnified = False  # whether a kink or a softmax was seen to magnify noise; gradients inherit that
        self._gradient_norms: dict[int, float] = {}  # by the size of an axis: of the latest gradient that has one

    def judge(self, place: Place, a: Values | Stats, b: Values | Stats, diff: Diff, factor: float | None) -> Diff:
        """Return `diff`, which the default tolerances gave, with the verdict of the noise band.

        `a` is `factor` times `b`, if one factor explains the error.
        """
        first, second = (dtype_named(name) for name in diff.dtypes)
        dtype = first and second and tolerance.accumulate_error(first, second) and tolerance.narrower(first, second)
        if not dtype or not math.isfinite(diff.passing_atol):  # integers, other shapes and NaN are never noise
            return diff
        if place.step != self._step:  # it may be fed the result of the step before
            self._step, self._forward, self._backward = place.step, self._last, _Level()
        self._narrowest = min(self._narrowest, dtype, key=lambda each: each.mantissa)
        gradient = bool(_GRADIENT.search(place.name))
        level = self._forward.raised(self._earlier.get(place._replace(step=0), _Level()))
        level = level.raised(self._backward) if gradient else level
        found = _measured(a, b, diff, tolerance.default_rtol(dtype, dtype))
        floor = min(_floor(dtype) + _WIDENED * level.error, _floor(self._narrowest))
        band, findings = min(floor + _GROWTH * level.error, self._ceiling), []
        # In 16 bits the tolerance for each value is so wide that a tensor of small wrong values meets it.
        passes_anyway = diff.passed and (dtype.bits != 16 or isinstance(a, Stats))
        if attention := self._is_attention(place, b):
            # A softmax magnifies the rounding of large scores. If that mattered, the layer's output would show it.
            self._magnified |= found.error > band
            band = min(max(_SOFTMAX * band, self._ceiling), self._magnified_ceiling)
        elif gradient:
            found = self._against_summed_gradient(place.name, diff.shapes[1], found)
            if self._shows_kinks(diff, found):
                passes_anyway = self._magnified = True
            if self._magnified or self._narrowest.bits <= 16:  # in 16 bits, too many values cross kinks to count
                band = floor + _GROWTH * level.error + _KINKS * math.sqrt(self._forward.error)
                band = min(band, self._magnified_ceiling)
        elif found.error <= band:
            findings += _local_fault(found, diff.shapes[1], floor, band, level)
        gain = min(abs(factor - 1), 2 * found.error) if factor else 0.0  # the factor may be that between two masks
        if gain > max(tolerance.systematic_rtol(dtype, dtype), 2 * level.error):
            findings.append(f"A is about {factor:.6g} times B")
        judged = replace(diff, judged_l2=found.error, noise_band=band)
        if not passes_anyway and (findings or found.error > band):
            return replace(judged, passed=False, diagnosis=diff.diagnosis or tuple(findings))
        if not attention:
            self._accept(place, gradient, _Level(found.error, found.slice.error))
        return replace(judged, passed=True, diagnosis=(ONLY_STATISTICS,) * (ONLY_STATISTICS in diff.diagnosis))

    @property
    def _ceiling(self) -> float:
        return _CEILING * tolerance.default_rtol(self._narrowest, self._narrowest)

    @property
    def _magnified_ceiling(self) -> float:
        return _MAGNIFIED * math.sqrt(self._ceiling)

    def _is_attention(self, place: Place, b: Values | Stats) -> bool:
        """Whether these are the weights that a layer returns after an output that passed."""
        follows_output = place.slot > 0 and self._last_passed == place._replace(slot=0)
        return follows_output and isinstance(b, Values) and _is_softmax(b)

    def _shows_kinks(self, diff: Diff, found: Deviation) -> bool:
        """Whether a gradient differs only as it does when noise moves a few inputs across the kink of a ReLU.

        Each of those gets a wholly different gradient, which is 0 in one of the runs.
        """
        most = min(_FEW_KINKS + _KINK_SHARE * self._forward.error * diff.count, diff.count // 256)
        few = 0 < (diff.mismatches or 0) <= most and found.error < math.sqrt(self._ceiling)
        return few and 0 in (diff.worst_values or ())

    def _against_summed_gradient(self, name: str, shape: tuple[int, ...], found: Deviation) -> Deviation:
        """Measure the gradient of a bias against the gradient that it sums, if that is the larger.

        The sum may cancel to nothing but noise, as it does for the keys of attention.
        """
        if len(shape) > 1 and not _PARAMETER.search(name):
            self._gradient_norms.update(dict.fromkeys(shape, found.norm))
        elif len(shape) == 1 and 0 < found.norm < (summed := self._gradient_norms.get(shape[0], 0)):
            return found._replace(error=found.error * found.norm / summed)
        return found

    def _accept(self, place: Place, gradient: bool, level: _Level) -> None:
        self._last_passed, self._earlier[place._replace(step=0)] = place, level
        if not gradient:
            self._forward, self._last = self._forward.raised(level), level
        elif not _PARAMETER.search(place.name):  # no later gradient is computed from a parameter's
            self._backward = self._backward.raised(level)


def _floor(dtype: DType) -> float:
    """The error that one layer may add."""
    return tolerance.default_rtol(dtype, dtype) * (1.5 if dtype.bits == 16 else 0.2)


def _is_softmax(values: Values) -> bool:
    """Whether its first row is positive and sums to 1."""
    if len(values.shape) < 3 or not values.size or values.dtype.kind != "float":
        return False
    row = values.wide(0)[: values.shape[-1]]
    return bool(row.min() >= 0 and abs(row.sum() - 1) < 0.02)


def _local_fault(found: Deviation, shape: tuple[int, ...], floor: float, band: float, level: _Level) -> list[str]:
    """Describe an error in a part of the tensor that is too small to show in the whole."""
    for part, limit in (
        (found.channel, max(_CHANNEL * (floor + found.error), _GROWTH * level.slice_error)),
        (found.slice, _SLICE_GROWTH * (floor + max(level.slice_error, level.error))),
    ):
        if part.error > limit:
            return [f"{slice_name(shape, part.axis, part.at)} has a relative L2 error of {part.error:.3g}"]
    if found.peak > min(_PEAK * band, _PEAK_CEILING):
        return [f"one value is off by {found.peak:.3g} times the largest of B"]
    return []


def _measured(a: Values | Stats, b: Values | Stats, diff: Diff, rtol: float) -> Deviation:
    """Of statistics, the error is the largest relative difference between them."""
    if isinstance(a, Stats) and isinstance(b, Stats):
        size = tolerance.size_from(b)
        pairs = [(a.min, b.min), (a.max, b.max), (a.mean, b.mean), (rms(a), rms(b))]
        gaps = [(abs(x - y), abs(y) + size) for x, y in pairs if x is not None and y is not None and abs(x - y) > 0]
        return Deviation(max((gap / of if of else math.inf for gap, of in gaps), default=0.0), b.norm or 0.0)
    assert isinstance(a, Values) and isinstance(b, Values)
    return deviation(a, b, rtol) if diff.max_abs else Deviation(0.0, 0.0)
