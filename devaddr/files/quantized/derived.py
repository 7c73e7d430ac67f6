"""Tensors that a checkpoint implies but does not hold. They are regions whose bytes are computed at each read."""

from __future__ import annotations

import numpy as np

from devaddr import dtypes, engine
from devaddr.dtypes import Array, DType
from devaddr.errors import FileFormatError
from devaddr.files.checkpoints import Stored
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, device_layout, host_layout
from devaddr.layout.pieces import pieces
from devaddr.layout.plan import plan, window
from devaddr.layout.scaling import FLOAT32, Parts
from devaddr.runtime.checkpoint import Region

_GAP, _PIECE = 4 << 10, 4 << 20  # bytes that are read along between two runs, and that are read at a time


class _Translated(Region):
    is_verbatim = False

    def __init__(self, source: Region, table: Array, nbytes: int) -> None:
        super().__init__(source.checkpoint, source.offset, nbytes)
        self._table = table

    def read_unchecked(self, offset: int, into: Array) -> None:
        super().read_unchecked(offset, into)
        into[:] = self._table[into]


def translated(source: Stored, table: Array, layout: Layout) -> Stored:
    """A tensor of `layout`, whose bytes are the first of `source`, each looked up in `table`."""
    return Stored(layout, _Translated(source.region, table, layout.nbytes))


class _Gathered(Region):
    is_verbatim = False

    def __init__(self, parts: Parts[Stored], groups: Array, nbytes: int) -> None:
        super().__init__(parts.values.region.checkpoint, parts.values.region.offset, nbytes)
        self._parts, self._groups = parts, groups

    def read_unchecked(self, offset: int, into: Array) -> None:
        row = self._groups.size * FLOAT32.itemsize
        rows = range(offset // row, -(-(offset + into.size) // row))
        values, scales, zero_points = (part and _rows(part, rows, FLOAT32) for part in self._parts[:3])
        assert values is not None and scales is not None
        if zero_points is not None:
            values -= zero_points[:, self._groups]
        with np.errstate(all="ignore"):
            values *= scales[:, self._groups]
        into[:] = values.reshape(-1).view(np.uint8)[offset % row :][: into.size]


def gathered(parts: Parts[Stored], groups: Array) -> Stored:
    """The real values of a matrix, as float32. Column `k` has the scales and zero points of column `groups[k]`."""
    layout = device_layout(parts.values.layout.shape, FLOAT32, PLAIN)
    if len(layout.shape) != 2:
        raise FileFormatError(f"an index of groups is for a matrix, not for shape {layout.shape}")
    return Stored(layout, _Gathered(parts, groups, layout.nbytes))


def integers(stored: Stored) -> Array:
    """The values of a small tensor that describes others."""
    if stored.layout.dtype.kind != "int" or not stored.layout.shape:
        raise FileFormatError(f"expected a list of integers, not {stored.layout.dtype} {stored.layout.shape}")
    return _rows(stored, range(stored.layout.shape[0]), dtypes.resolve("int64"))


def _rows(stored: Stored, rows: range, dtype: DType) -> Array:
    shape = stored.layout.shape
    result, ordered = np.empty((len(rows), *shape[1:]), dtype.numpy), host_layout(shape, Element(dtype), PLAIN)
    start = rows.start * ordered.strides[0]
    wanted = window(plan(stored.layout, ordered), "dst", start, start + result.nbytes)
    for piece in pieces(wanted, "src", _GAP, _PIECE):
        data = np.empty(piece.nbytes, np.uint8)
        for first, stop, staged_at, _ in piece.ranges:
            stored.region.read_unchecked(first, data[staged_at : staged_at + stop - first])
        engine.run(piece.plan, result, data)
    stored.region.checkpoint.check()
    return result
