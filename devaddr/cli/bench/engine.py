"""The host engine: `pack` and `unpack` beside NumPy, PyTorch, oneDNN and memcpy, into preallocated outputs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from devaddr import Format, dtypes, pack, unpack
from devaddr.cli.bench import onednn, peers
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_of_each, bytes_of, check, excusing
from devaddr.cli.bench.peers import BLOCK, Blocking
from devaddr.dtypes import Array


class Conversion(NamedTuple):
    shape: tuple[int, ...]
    host_dtype: str
    device_dtype: str
    format: Format
    blocking: Blocking  # the same format, for the peers


_FLAT = Format("ND"), Blocking((), (0,))
_NHWC = Format("NHWC"), Blocking((), (0, 2, 3, 1))
_5HD = Format("NC1HWC0"), Blocking((1,), (0, 1, 3, 4, 2))
_FZ = Format("FRACTAL_Z"), Blocking((0, 1), (2, 4, 5, 0, 1, 3))
_NZ = Format("FRACTAL_NZ", c0=BLOCK), Blocking((0, 1), (2, 0, 1, 3))
_BATCHED_NZ = Format("FRACTAL_NZ"), Blocking((1, 2), (0, 3, 1, 2, 4))

CONVERSIONS = {
    "flat_f64_f32": Conversion((1 << 23,), "float64", "float32", *_FLAT),
    "flat_f32_f16": Conversion((1 << 24,), "float32", "float16", *_FLAT),
    "flat_f32_bf16": Conversion((1 << 24,), "float32", "bfloat16", *_FLAT),
    "flat_f32_e4m3": Conversion((1 << 24,), "float32", "float8_e4m3fn", *_FLAT),
    "act_nhwc_f32": Conversion((32, 64, 56, 56), "float32", "float32", *_NHWC),
    "act_5hd_f16": Conversion((32, 64, 56, 56), "float32", "float16", *_5HD),
    "img_u8_nhwc_f16": Conversion((64, 3, 224, 224), "uint8", "float16", *_NHWC),
    "img_c3_5hd_f16": Conversion((32, 3, 224, 224), "float32", "float16", *_5HD),
    "conv_fz_f16": Conversion((512, 512, 3, 3), "float32", "float16", *_FZ),
    "mat_nz_f16": Conversion((4096, 4096), "float32", "float16", *_NZ),
    "mat_nz_i8": Conversion((4096, 4096), "int8", "int8", *_NZ),
    "ragged_nz_bf16": Conversion((96, 197, 197), "float32", "bfloat16", *_BATCHED_NZ),
    "small_5hd_f16": Conversion((1, 256, 14, 14), "float32", "float16", *_5HD),
}


def operands(case: Conversion, packing: bool, options: Options) -> tuple[Array, Array, Array]:
    """The logical array, the packed one, and what the destination among them must become."""
    # A quick run keeps each size's remainder, and with it the padding.
    shape = tuple(min(size, BLOCK + size % BLOCK) for size in case.shape) if options.quick else case.shape
    logical = _values(shape, case.host_dtype)
    rounded = logical.astype(dtypes.resolve(case.device_dtype).numpy)
    packed = case.blocking.packed(rounded).reshape(case.format.device_shape(shape, rounded.dtype))
    return logical, packed, packed.copy() if packing else rounded.astype(logical.dtype)


def race(case: Conversion, packing: bool, options: Options) -> Result:
    logical, packed, expected = operands(case, packing, options)
    if packing:
        out, ours = packed, partial(pack, logical, case.format, out=packed)
    else:
        out, ours = logical, partial(unpack, packed, case.format, logical.shape, out=logical)
    ways: dict[str, list[Call]] = {}
    absent: dict[str, str] = {}

    def enter(name: str, calls: list[Call]) -> None:
        for call in calls:
            bytes_of(out).fill(0xA5)
            call()
            check(name, out, expected)
        ways[name] = calls

    enter("devaddr", [ours])
    libraries = peers.libraries(options.threads)
    for name, library in libraries.items():
        enter(name, peers.strategies(library, case.blocking, logical, packed, packing))
    with ThreadPoolExecutor(options.threads) as pool, ExitStack() as stack:
        with excusing("onednn", absent):
            if dnnl := onednn.load():
                enter("onednn", [dnnl.reorder(stack, case.blocking, logical, packed, packing, options.threads)])
        ways["memcpy"] = [memcpy((logical.nbytes + packed.nbytes) // 2, pool, options.threads)]
        times = best_of_each(ways, options)
    return Result(times.pop("devaddr"), {name: times.pop(name) for name in libraries}, times, absent=absent)


def _values(shape: tuple[int, ...], dtype: str) -> Array:
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    return random.integers(256, size=shape, dtype=np.uint8).view(dtype)


def memcpy(nbytes: int, pool: ThreadPoolExecutor, threads: int) -> Call:
    dst, src = (np.array_split(np.ones(nbytes, np.uint8), threads) for _ in range(2))
    spread = map if threads == 1 else pool.map
    return lambda: list(spread(np.copyto, dst, src))


CASES: dict[str, Case] = {
    f"{name}/{direction}": partial(race, conversion, direction == "pack")
    for name, conversion in CONVERSIONS.items()
    for direction in ("pack", "unpack")
}
