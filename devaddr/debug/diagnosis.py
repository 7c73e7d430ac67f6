"""Why two tensors differ: another layout or axis order, an overflow, one channel, or the tail block."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from devaddr import dtypes
from devaddr.debug.metrics import Mismatches
from devaddr.debug.values import IN_MEMORY, Values, new_memory, offsets
from devaddr.dtypes import Array, DType
from devaddr.errors import Error
from devaddr.layout.catalogue import formats
from devaddr.layout.format import PLAIN, Format
from devaddr.layout.layout import Element, Layout, c_strides, host_layout
from devaddr.layout.pattern import Index
from devaddr.runtime.storage import View
from devaddr.transfer.copying import copy_now

_SAMPLE = 1024
_MAX_PERMUTED = 5  # axes
_BLOCKS = (4, 8, 16, 32, 64)
_UNIT = Element(dtypes.BYTE)  # so that offsets count elements


def explain(a: Values, b: Values, found: Mismatches) -> Iterator[str]:
    for side, (name, other, values) in enumerate((("A", "B", a), ("B", "A", b))):
        if count := found.too_large[side]:
            low, high = values.dtype.bounds
            yield (
                f"{name} overflowed {values.dtype}: at {count} of the {found.count} mismatches, "
                f"{other} is outside {low:g} to {high:g}"
            )
        elif found.beyond_float16[side] == found.count:
            yield f"{name} overflowed, as if it had been float16: it is infinite where {other} passes 65504"
    if found.count > 1:
        yield from _localize(a.shape, found)


def slice_name(shape: Index, axis: int, index: int) -> str:
    return f"channel {index} (axis 1)" if axis == 1 and len(shape) in (2, 4, 5) else f"index {index} of axis {axis}"


def _localize(shape: Index, found: Mismatches) -> Iterator[str]:
    for axis, (low, high) in found.extents.items():
        size = shape[axis]
        block = next((block for block in _BLOCKS if size % block and 0 < size - size % block <= low), None)
        block = 16 if block and size % 16 and 0 < size - size % 16 <= low else block
        if low == high:
            yield f"only {slice_name(shape, axis, low)} differs"
        if block and (low < high or low == size - size % block):
            yield f"only the tail block differs: axis {axis} from {size - size % block} on, past its blocks of {block}"


def rearrangement(
    a: Values, b: Values, norms: tuple[float, float], examples: Sequence[int], rtol: float, atol: float
) -> str | None:
    """Whether one holds the other's values in another order, judged on a sample that includes `examples`."""
    if not a.size or not b.size or not 0 < min(norms) >= max(norms) * (1 - max(2 * rtol, 1e-6)) - atol:
        return None  # moving values does not change their norm
    searches = [("A", a, "B", b), ("B", b, "A", a)]
    found = []
    for name, moved, origin, source in searches:
        spread = np.random.default_rng(0).integers(source.size, size=_SAMPLE)
        groups = [group for group in (spread[:16], np.array(examples, np.int64), spread) if group.size]
        expected = [source.take(group) for group in groups]
        for image, label in _images(moved):
            for rank, (description, layout) in enumerate(_arrangements(source.shape, image, moved.dtype)):
                pairs = zip(groups, expected)
                if all(_agree(image.take(offsets(layout, group)), values, rtol, atol) for group, values in pairs):
                    if not rank and not label and a.shape == b.shape:
                        break  # they agree in logical order too, so the tolerance is too wide to tell
                    exact = layout.stored_shape == moved.shape
                    found.append((not exact, rank, f"{name}{label} holds the values of {origin} {description}"))
                    break
    return min(found)[2] if found else None


@np.errstate(all="ignore")
def _agree(got: Array, expected: Array, rtol: float, atol: float) -> bool:
    wrong = np.count_nonzero(~np.isclose(got, expected, rtol, atol, equal_nan=True))
    return bool(wrong <= (got.size + 84) // 100)  # about 1% may differ, but none of fewer than 16


def _images(values: Values) -> Iterator[tuple[Values, str]]:
    """Its values in logical order; and in device order, in case its bytes were given the wrong format."""
    yield values, ""
    layout = values.layout
    if layout.rounds == host_layout(layout.shape, layout.element, PLAIN).rounds:
        return
    if values.stored.rounds != layout.rounds:
        if layout.nbytes > IN_MEMORY:
            return
        memory = new_memory(layout.nbytes)
        copy_now(View.of(memory, layout), View.of(values.memory, values.stored), "ignore")
        values = Values(layout, layout, memory)
    yield values.image(), f" is labelled {layout.format}, but"


def _arrangements(shape: Index, image: Values, dtype: DType) -> Iterator[tuple[str, Layout]]:
    """The ways to lay `shape` out in as many elements as `image` has, the likeliest first."""
    named = [
        layout for layout in _layouts(shape, dtype, tuple(formats())) if math.prod(layout.stored_shape) == image.size
    ]
    named.sort(key=lambda layout: (layout.stored_shape != image.shape, layout.logical_strides is None))
    plain = host_layout(shape, _UNIT, PLAIN)
    if math.prod(shape) == image.size:
        yield "in logical order", plain
    yield from ((f"in the layout {layout.format}", layout) for layout in named if len(shape) >= 4)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if math.prod(shape) == image.size and len(axes) <= _MAX_PERMUTED:
        for moved in itertools.islice(itertools.permutations(axes), 1, None):
            order = [dict(zip(axes, moved)).get(axis, axis) for axis in range(len(shape))]
            strides = dict(zip(order, c_strides(tuple(shape[axis] for axis in order), 1)))
            layout = host_layout(shape, _UNIT, PLAIN, tuple(strides[axis] for axis in range(len(shape))))
            yield f"transposed to the axis order {tuple(order)}", layout
    yield from ((f"in the layout {layout.format}", layout) for layout in named if len(shape) < 4)


@functools.lru_cache(maxsize=64)  # the tensors of a run have few shapes
def _layouts(shape: Index, dtype: DType, names: tuple[str, ...]) -> list[Layout]:
    layouts = []
    for c0, name in itertools.product((None, *_BLOCKS), names):
        with contextlib.suppress(Error):
            layouts.append(host_layout(shape, _UNIT, Format(name, c0=c0), None, dtype))
    return layouts
