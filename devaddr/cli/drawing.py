"""A picture, in text, of where a format puts the elements of a shape."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from devaddr import dtypes
from devaddr.debug.values import index_of
from devaddr.dtypes import DType
from devaddr.layout.format import PLAIN, Format
from devaddr.layout.layout import Element, Layout, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.plan import plan, window

_FIRST_ROWS, _LAST_ROWS, _COLUMNS = 12, 4, 16


def draw(format: Format, shape: Index, dtype: DType) -> Iterator[str]:
    """A row for each run along the last device axis."""
    if 0 in shape:
        yield f"{format} holds no elements"
        return
    units = (
        host_layout(shape, Element(dtypes.BYTE), PLAIN),
        host_layout(shape, Element(dtypes.BYTE), format, None, dtype),
    )
    *outer, length = units[1].stored_shape or (1,)
    count = math.prod(outer)
    shown = sorted({*range(min(count, _FIRST_ROWS)), *range(max(count - _LAST_ROWS, 0), count)})
    rows = {row: _positions(*units, row * length, min(length, _COLUMNS)) for row in shown}
    labels = {row: str([*index_of(row, tuple(outer)), ":"]).replace("'", "") for row in shown}
    width = max(len(str(position)) for cells in rows.values() for position in cells if position is not None)
    yield f"{format} in memory. A number is an element's position in logical order, and a dot is padding."
    for row, cells in rows.items():
        if row and row - 1 not in rows:
            yield "  ..."
        text = " ".join(("." if position is None else str(position)).rjust(width) for position in cells)
        real = [index_of(position, shape) for position in cells if position is not None]
        span = f"   {real[0]}" + (f" to {real[-1]}" if real[1:] else "") if real else ""
        yield f"  {labels[row].ljust(max(map(len, labels.values())))}  {text}{' ...' * (length > _COLUMNS)}{span}"


def _positions(plain: Layout, laid_out: Layout, start: int, count: int) -> list[int | None]:
    """With elements of one byte, a plan's source offsets are logical positions."""
    cells: list[int | None] = [None] * count
    for box in window(plan(plain, laid_out), "dst", start, start + count).copies:
        for index in np.ndindex(*(dim.size for dim in box.dims)):
            at = box.dst + sum(i * dim.dst for i, dim in zip(index, box.dims))
            cells[at] = box.src + sum(i * dim.src for i, dim in zip(index, box.dims))
    return cells
