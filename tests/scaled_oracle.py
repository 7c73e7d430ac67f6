"""The arithmetic of docs/scaled.md, one block at a time in NumPy's float32. It shares no code with the package."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

import devaddr

F32 = np.float32


class Scheme(NamedTuple):
    values: str
    block: tuple
    scales: str = "float32"
    rule: str | None = "absmax"

    def scaling(self, **options):
        return devaddr.Scaling(self.block, self.scales, self.rule, **options)

    def sizes(self, shape):
        padded = [1] * (len(shape) - len(self.block)) + list(self.block)
        return [size or max(length, 1) for size, length in zip(padded, shape)]

    def counts(self, shape):
        return tuple(math.ceil(length / size) for length, size in zip(shape, self.sizes(shape)))

    def blocks(self, shape):
        """The index of each block's scale, and that of its values."""
        sizes = self.sizes(shape)
        for at in np.ndindex(self.counts(shape)):
            yield at, (*(slice(i * size, (i + 1) * size) for i, size in zip(at, sizes)), ...)


def _range(dtype):
    info = ml_dtypes.iinfo(dtype) if "int" in dtype else ml_dtypes.finfo(dtype)
    return F32(info.min), F32(info.max)


def _scale(scheme, block, tensor_scale):
    """A block's scale as float32, and its zero point."""
    low, high = _range(scheme.values)
    least, greatest = min(block.min(), F32(0)), max(block.max(), F32(0))
    amax = max(-least, greatest)
    if scheme.rule == "floor":
        exponent = math.frexp(amax)[1] - math.frexp(high)[1] if amax else -127
        return F32(2.0 ** max(exponent, -127)), 0
    if scheme.rule == "ceil":
        fraction, exponent = math.frexp(amax / high)
        return F32(2.0 ** max(exponent - (fraction == 0.5), -127) if fraction else 2.0**-127), 0
    if scheme.rule == "nvfp4":
        wanted = amax / (F32(6) * tensor_scale) or F32(1)
        return F32(np.clip(wanted, F32(2**-9), F32(448)).astype(scheme.scales)), 0
    wanted = (greatest - least) / (high - low) if scheme.rule == "minmax" else amax / ((high - low) / F32(2))
    scale = F32(min(wanted, _range(scheme.scales)[1]).astype(scheme.scales))
    if not scale:
        return F32(ml_dtypes.finfo(scheme.scales).eps), 0
    return scale, np.rint(np.clip(low - least / scale, low, high)) if scheme.rule == "minmax" else 0


def encode(scheme, block, scale, zero_point):
    quotient = block / scale
    shifted = np.rint(quotient) + F32(zero_point) if "int" in scheme.values else quotient
    return np.clip(shifted, *_range(scheme.values)).astype(scheme.values)


def quantize(scheme, array, tensor_scale=None):
    """The parts, by their names in `from_parts`."""
    real, counts = np.asarray(array).astype(F32), scheme.counts(np.shape(array))
    parts = {"values": np.zeros(real.shape, scheme.values), "scales": np.zeros(counts, scheme.scales)}
    if scheme.rule == "minmax":
        parts["zero_points"] = np.zeros(counts, scheme.values)
    if scheme.rule == "nvfp4":
        tensor_scale = tensor_scale or np.abs(real[np.isfinite(real)]).max(initial=0) / F32(2688) or F32(1)
        parts["tensor_scale"] = np.array(tensor_scale, F32)
    for at, where in scheme.blocks(real.shape):
        if not np.isfinite(real[where]).all():
            parts["scales"][at] = np.nan
            continue
        scale, zero_point = _scale(scheme, real[where], tensor_scale)
        parts["scales"][at] = scale
        parts["values"][where] = encode(scheme, real[where], scale * F32(tensor_scale or 1), zero_point)
        if "zero_points" in parts:
            parts["zero_points"][at] = int(zero_point)
    return parts


def dequantize(scheme, values, scales, zero_points=None, tensor_scale=1, tensor_divisor=1):
    real = np.zeros(values.shape, F32)
    for at, where in scheme.blocks(values.shape):
        scale = F32(scales[at]) * F32(tensor_scale) / F32(tensor_divisor)
        real[where] = (values[where].astype(F32) - (F32(0) if zero_points is None else F32(zero_points[at]))) * scale
    return real


def rounded(scheme, array, tensor_scale=None):
    """What a read gives after a write of `array`."""
    return dequantize(scheme, **quantize(scheme, array, tensor_scale))
