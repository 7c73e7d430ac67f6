"""Quantizing a bfloat16 matrix on the host and reading it back, beside torchao and a memcpy of that matrix."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from devaddr import DeviceAddress, Scaling
from devaddr.cli.bench import quantizers
from devaddr.cli.bench.engine import memcpy
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, check, excusing
from devaddr.dtypes import Array
from devaddr.errors import Error


class Scheme(NamedTuple):
    dtype: str
    scaling: Scaling
    error: float  # the most relative RMS error that a right result has on normal data
    torchao: Callable[[tuple[int, ...]], quantizers.Quantizer]  # from the shape of a block


_FP8, _FP4 = "float8_e4m3fn", "float4_e2m1fn"
_MX = Scaling((1, 32), "float8_e8m0fnu", "floor")

SCHEMES = {
    "fp8_128x128": Scheme(_FP8, Scaling((128, 128)), 0.03, quantizers.float8),
    "fp8_by_row": Scheme(_FP8, Scaling((1, None)), 0.03, quantizers.float8),
    "fp8_by_tensor": Scheme(_FP8, Scaling((None, None)), 0.03, quantizers.float8),
    "int8_by_row": Scheme("int8", Scaling((1, None)), 0.012, partial(quantizers.integer, 8, False)),
    "int4_g128": Scheme("uint4", Scaling((1, 128), "float16", "minmax"), 0.11, partial(quantizers.integer, 4, True)),
    "mxfp8": Scheme(_FP8, _MX, 0.035, partial(quantizers.mx, _FP8)),
    "mxfp4": Scheme(_FP4, _MX, 0.12, partial(quantizers.mx, "float4_e2m1fn_x2")),
    "nvfp4": Scheme(_FP4, Scaling((1, 16), _FP8, "nvfp4"), 0.1, quantizers.nvfp4),
}


def race(scheme: Scheme, quantizing: bool, options: Options) -> Result:
    size = 256 if options.quick else 4096
    real = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(ml_dtypes.bfloat16)
    block = tuple(extent or size for extent in scheme.scaling.block)
    addr, back = DeviceAddress(real.shape, scheme.dtype, device="cpu", scaling=scheme.scaling), np.zeros_like(real)
    write, read = partial(addr.sync_host_to_device, real), partial(addr.sync_device_to_host, out=back)
    write()
    read()
    _check_bits(addr, block, real, back)
    _check_error("devaddr", back, real, scheme)

    ways: dict[str, Call] = {"devaddr": write if quantizing else read}
    absent: dict[str, str] = {}
    for name, prepare in quantizers.modes(options).items():
        with excusing(name, absent):
            quantize, dequantize = scheme.torchao(block)
            if quantizing:
                way = partial(prepare(quantize), quantizers.tensor(real))
                result = dequantize(*way())
            else:
                way = partial(prepare(dequantize), *quantize(quantizers.tensor(real)))
                result = way()
            _check_error(name, result.float().numpy(), real, scheme)
            ways[name] = way
    with ThreadPoolExecutor(options.threads) as pool:
        times = best_times(ways | {"memcpy": memcpy(real.nbytes, pool, options.threads)}, options)
    ours, copy = times.pop("devaddr"), times.pop("memcpy")
    return Result(ours, times, {"memcpy": copy}, {"memcpys": ours / copy}, absent)


def _check_bits(addr: DeviceAddress, block: tuple[int, ...], real: Array, back: Array) -> None:
    """The values, and what they read as, follow from the scales."""

    def for_each_value(part: Any) -> Array:
        floats: Array = part.sync_device_to_host(dtype="float32")
        return floats.repeat(block[0], 0).repeat(block[1], 1) if floats.ndim else floats

    scales = for_each_value(addr.scales) * (1 if addr.tensor_scale is None else for_each_value(addr.tensor_scale))
    zero_points = 0 if addr.zero_points is None else for_each_value(addr.zero_points)
    assert addr.values is not None
    values, wanted = addr.values.sync_device_to_host(), real.astype(np.float32) / scales
    limits: Any = (ml_dtypes.iinfo if "int" in values.dtype.name else ml_dtypes.finfo)(values.dtype)
    if "int" in values.dtype.name:
        wanted = np.rint(wanted) + zero_points
    check("devaddr", values, wanted.clip(float(limits.min), float(limits.max)).astype(values.dtype))
    check("devaddr", back, ((values.astype(np.float32) - zero_points) * scales).astype(back.dtype))


def _check_error(who: str, back: Array, real: Array, scheme: Scheme) -> None:
    """Libraries differ in the details of their rules, so their bits cannot be compared."""
    exact = real.astype(np.float32)
    if not np.linalg.norm(back.astype(np.float32) - exact) <= scheme.error * np.linalg.norm(exact):
        raise Error(f"{who} gave a wrong result")


CASES: dict[str, Case] = {
    f"{name}/{direction}": partial(race, scheme, direction == "quantize")
    for name, scheme in SCHEMES.items()
    for direction in ("quantize", "dequantize")
}
