"""Finding the first value that a cast cannot hold, without writing anything."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from devaddr import engine
from devaddr.dtypes import DType
from devaddr.errors import CastOverflowError, CastOverflowWarning
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.plan import Plan, plan, window
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory
from devaddr.runtime.storage import View
from devaddr.transfer.route import WINDOW, cut, gather, host_scratch


def warning(src: DType, dst: DType) -> CastOverflowWarning:
    return CastOverflowWarning(f"overflow in a cast from {src} to {dst}; the copy methods take overflow=")


def in_tensors(names: list[str]) -> CastOverflowWarning:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return CastOverflowWarning(f"overflow in the cast of tensor {names[0]!r}{others}")


def refuse(pipeline: Pipeline, src: View, dtype: DType, origin: Index | None = None) -> None:
    """Raise `CastOverflowError` if a value of `src` does not fit `dtype`. A window of a tensor starts at `origin`."""
    shape = src.layout.shape
    cast = plan(src.layout, host_layout(shape, Element(dtype), PLAIN))
    if isinstance(memory := src.memory, DeviceMemory) and memory.device.backend.convert:
        pipeline.convert(cast, None, src.memory)
        pipeline.drain()
        if not pipeline.overflowed:
            return
    found = []
    for pointer, part in _on_host(pipeline, src, cast):
        if engine.run(part, None, pointer):
            found.append(_bisect(part, pointer, math.prod(shape)))
    if found:
        first, (low, high) = min(found), dtype.bounds
        raise CastOverflowError(
            f"{_value_at(pipeline, src, first)} {_place(src.layout, first, origin)} does not fit {dtype}, "
            f"which holds {low} to {high}"
        )


def _on_host(pipeline: Pipeline, src: View, whole: Plan) -> Iterator[tuple[int, Plan]]:
    """Each stretch of the source in host memory, with the part of the plan that reads it."""
    if isinstance(memory := src.memory, HostMemory):
        yield memory.pointer, whole
        return
    staging = host_scratch(pipeline, min(WINDOW, src.layout.reach[1]), memory)
    for ranges, part in cut(whole, "src", src.layout, memory, WINDOW):
        if part.size:
            pipeline.start(gather(pipeline, staging, memory, ranges))
            pipeline.drain()
            yield staging.pointer, part


def _value_at(pipeline: Pipeline, src: View, position: int) -> object:
    own = src.layout.dtype
    move = plan(src.layout, host_layout(src.layout.shape, Element(own), PLAIN))
    one, value = window(move, "dst", position * own.itemsize, (position + 1) * own.itemsize), np.empty((), own.numpy)
    for pointer, part in _on_host(pipeline, src, one):
        engine.run(part, value, pointer)
    return value.item()


def _place(layout: Layout, position: int, origin: Index | None) -> str:
    if layout.is_paged:
        return "in one of the pages"
    index = np.add(np.unravel_index(position, layout.shape), origin or 0)
    return f"at index {tuple(map(int, index))}"


def _bisect(cast: Plan, pointer: int, count: int) -> int:
    """The position, in logical order, of the first of `count` values that overflows in `cast`."""
    low, high, step = 0, count, cast.dst.step
    while high - low > 1:
        middle = (low + high) // 2
        if engine.run(window(cast, "dst", low * step, middle * step), None, pointer):
            high = middle
        else:
            low = middle
    return low
