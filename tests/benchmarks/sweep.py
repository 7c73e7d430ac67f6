"""Every pair of dtypes and every catalogue format beside NumPy, with the worst ten of each."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from devaddr import Format, FormatError, dtypes, formats, pack, unpack
from devaddr.cli.bench.measure import Call, Case, Options, Result, check
from devaddr.dtypes import Array
from devaddr.layout.box import Box, Side
from devaddr.layout.format import PLAIN, axis_letters
from devaddr.layout.layout import Element, host_layout
from devaddr.layout.plan import plan

_Entry: TypeAlias = tuple[str, Array, Call, Call]  # a name, the output, and our way and NumPy's to fill it

_ELEMENTS = 1 << 20
# Each format takes the first that fits.
_SHAPES: tuple[tuple[int, ...], ...] = ((64, 64, 28, 28), (32, 64, 4, 20, 20), (4096, 3, 7, 7))
_DTYPES = (("float32", "float16"), ("float32", "float32"), ("int8", "int8"))


def _casts(options: Options) -> Iterator[_Entry]:
    # Powers of two that every dtype but the 1- and 2-bit integers holds; those wrap, as in NumPy.
    values = np.random.default_rng(0).choice([1, 2, 4], 64 if options.quick else _ELEMENTS)
    known = [(dtype, values.astype(dtype.numpy)) for dtype in dtypes.every() if dtype is not dtypes.STRING]
    for (src, source), (dst, out) in ((pair, (dst, np.zeros_like(like))) for pair in known for dst, like in known):
        wraps = src.is_float and dst.kind == "int" and dst.bounds[1] < 4  # where we clamp
        if (
            np.can_cast(source.dtype, out.dtype, "unsafe")
            and not wraps
            and (src.kind != "complex" or dst.kind == "complex")
        ):
            ours = partial(pack, source, PLAIN, out=out, overflow="ignore")
            yield f"{src} to {dst}", out, ours, partial(np.copyto, out, source, "unsafe")


def _formats(options: Options) -> Iterator[_Entry]:
    for name in formats():
        for host, device in _DTYPES:
            format = Format(name)
            shape = next((shape for shape in _SHAPES if _fits(format, shape)), None)
            if shape is None:
                continue
            shape = tuple(min(size, 3) for size in shape) if options.quick else shape
            shape = (4, *shape[1:]) if name == "C1HWNCoC0" else shape  # which is 16 or 32 times larger
            logical = np.random.default_rng(0).integers(100, size=shape).astype(host)
            packed = pack(logical, format, dtype=device)
            own = host_layout(shape, Element(dtypes.resolve(host)), PLAIN)
            blocked = host_layout(shape, Element(dtypes.resolve(device)), format)
            for verb, out, source, steps, ours in (
                ("pack", packed, logical, plan(own, blocked), partial(pack, logical, format, out=packed)),
                ("unpack", logical, packed, plan(blocked, own), partial(unpack, packed, format, shape, out=logical)),
            ):
                copies = [(_view(out, box, "dst"), _view(source, box, "src")) for box in steps.copies]
                zeros = [(_view(out, box, "dst"), np.zeros((), out.dtype)) for box in steps.zeros]
                yield f"{verb} {name}, {host} and {device}", out, ours, partial(_copy_all, zeros + copies)


def _fits(format: Format, shape: tuple[int, ...]) -> bool:
    try:
        return len(format.device_shape(shape, "float16")) > 0 and len(axis_letters(format)) <= len(shape)
    except FormatError:
        return False


def _view(array: Array, box: Box, side: Side) -> Array:
    dims = box.dims[::-1]
    strides = [getattr(dim, side) for dim in dims]
    return np.ndarray([dim.size for dim in dims], array.dtype, array, getattr(box, side), strides)


def _copy_all(pairs: list[tuple[Array, Array]]) -> None:
    for dst, src in pairs:
        np.copyto(dst, src, "unsafe")


def _sweep(entries: Iterator[_Entry], options: Options) -> Result:
    times = {}
    for name, out, ours, theirs in entries:
        out.view(np.uint8).fill(1)
        with np.errstate(all="ignore"):
            theirs()
            expected = out.copy()
            out.view(np.uint8).fill(2)
            ours()
            check(f"devaddr, on {name},", out, expected)
            times[name] = _in_turns((ours, theirs), options)
    leads = {name: theirs / ours for name, (ours, theirs) in times.items()}
    mean = [statistics.geometric_mean(column) for column in zip(*times.values())]
    worst = [f"{leads[name]:.2f}x  {name}" for name in sorted(leads, key=leads.__getitem__)[:10]]
    figures = {"cases": len(leads), "under 0.95x": sum(lead < 0.95 for lead in leads.values())}
    return Result(mean[0], {}, {"numpy": mean[1]}, figures, notes=worst)


def _in_turns(calls: tuple[Call, Call], options: Options) -> list[float]:
    """The shortest time of each. A quick pair has more turns, since noise counts for more in it."""
    best = [timeit.timeit(call, number=1) for call in calls]
    for _ in range(0 if options.quick else max(1, min(15, int(0.004 / max(best))))):
        best = [min(before, *timeit.repeat(call, number=1, repeat=2)) for before, call in zip(best, calls)]
    return best


CASES: dict[str, Case] = {
    "dtype pairs": lambda options: _sweep(_casts(options), options),
    "formats": lambda options: _sweep(_formats(options), options),
}
