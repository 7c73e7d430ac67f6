"""The engine suite's race on awkward shapes: odd sizes, few channels, small kernels, power-of-two strides."""

from __future__ import annotations

from functools import partial

import numpy as np

from devaddr import pack
from devaddr.cli.bench import peers
from devaddr.cli.bench.awkward import AWKWARD
from devaddr.cli.bench.engine import CONVERSIONS, Conversion, race
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, check
from devaddr.dtypes import Array

_SLICES = {"step2": np.s_[..., ::2], "step3": np.s_[..., ::3], "cropped": np.s_[..., 3:-9, 5:-7]}


def sliced(index: tuple[object, ...], options: Options) -> Result:
    shape = (2, 16, 16, 16) if options.quick else (16, 64, 112, 112)
    source = np.random.default_rng(0).standard_normal(shape, np.float32)[index]  # type: ignore[index]
    return _pack(source, CONVERSIONS["act_5hd_f16"], options)


def masked(options: Options) -> Result:
    """Half of an attention mask is infinite, and takes another kernel."""
    size = 16 if options.quick else 4096
    return _pack(np.triu(np.full((size, size), -np.inf, np.float32), 1).ravel(), CONVERSIONS["flat_f32_f16"], options)


def _pack(source: Array, case: Conversion, options: Options) -> Result:
    expected = case.blocking.packed(source.astype(np.float16))
    out = np.zeros_like(expected)
    ways: dict[str, Call] = {"devaddr": partial(pack, source, case.format, out=out)}
    for name, library in peers.libraries(options.threads).items():
        ((piece, place, _),) = case.blocking.pieces(source, out)
        ways[name] = partial(library.copy, library.share(place), library.share(piece))
    for name, way in ways.items():
        out.fill(1)
        way()
        check(name, out, expected)
    times = best_times(ways, options)
    return Result(times.pop("devaddr"), times, {})


CASES: dict[str, Case] = (
    {
        f"{name}/{direction}": partial(race, conversion, direction == "pack")
        for name, conversion in AWKWARD.items()
        for direction in ("pack", "unpack")
    }
    | {f"{name}_5hd_f16/pack": partial(sliced, index) for name, index in _SLICES.items()}
    | {"mask_f32_f16/pack": masked}
)
