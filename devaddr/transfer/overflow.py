"""Finding the first value that a cast cannot hold, without writing anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from devaddr import engine
from devaddr.dtypes import DType
from devaddr.errors import CastOverflowError, CastOverflowWarning
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, byte_layout, host_layout
from devaddr.layout.plan import Plan, plan, window
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory
from devaddr.runtime.storage import View
from devaddr.transfer.route import WINDOW, Route, host_scratch, windows


def warning(src: DType, dst: DType) -> CastOverflowWarning:
    return CastOverflowWarning(f"overflow in a cast from {src} to {dst}; the copy methods take overflow=")


def refuse(pipeline: Pipeline, src: View, dtype: DType) -> None:
    """Raise `CastOverflowError` if a value of `src` does not fit `dtype`."""
    shape, own = src.layout.shape, src.layout.dtype
    cast, move = (plan(src.layout, host_layout(shape, Element(to), PLAIN)) for to in (dtype, own))
    if isinstance(memory := src.memory, DeviceMemory) and memory.device.backend.convert:
        pipeline.convert(cast, None, src.memory)
        pipeline.drain()
        if not pipeline.overflowed:
            return
    found = []
    for pointer, part in _on_host(pipeline, src):
        if engine.run(part(cast), None, pointer):
            index = _bisect(part(cast), pointer, int(np.prod(shape)))
            value = np.empty((), own.numpy)
            engine.run(window(part(move), "dst", index * own.itemsize, (index + 1) * own.itemsize), value, pointer)
            found.append((index, value.item()))
    if found:
        first, item = min(found)
        at = tuple(map(int, np.unravel_index(first, shape)))
        low, high = dtype.bounds
        raise CastOverflowError(f"{item} at index {at} does not fit {dtype}, which holds {low} to {high}")


def _on_host(pipeline: Pipeline, src: View) -> Iterator[tuple[int, Callable[[Plan], Plan]]]:
    """Each stretch of the source in host memory, with the function that cuts a plan down to it."""
    if isinstance(memory := src.memory, HostMemory):
        yield memory.pointer, lambda whole: whole
        return
    staging = host_scratch(pipeline, WINDOW, src.memory)
    for start, stop in windows(src.layout, WINDOW):
        raw = byte_layout(stop - start)
        Route(View.of(staging, raw), View.of(src.memory.at(start), raw)).run(pipeline, saturate=False)
        pipeline.drain()
        yield staging.pointer, partial(_source_window, start, stop)


def _source_window(start: int, stop: int, whole: Plan) -> Plan:
    return window(whole, "src", start, stop)


def _bisect(cast: Plan, pointer: int, count: int) -> int:
    low, high, step = 0, count, cast.dst.step
    while high - low > 1:
        middle = (low + high) // 2
        if engine.run(window(cast, "dst", low * step, middle * step), None, pointer):
            high = middle
        else:
            low = middle
    return low
