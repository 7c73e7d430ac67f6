"""The two ends of an `index_copy`: the listed slices of two views, as `Pages`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from devaddr.dtypes import Array
from devaddr.errors import IndexingError, ShapeError
from devaddr.layout import views
from devaddr.layout.layout import Layout
from devaddr.layout.pages import Group, paged
from devaddr.layout.plan import footprint
from devaddr.runtime.storage import View


class _Slices(NamedTuple):
    layouts: list[Layout]
    kinds: Array | int  # for each slice, which of the layouts it has
    offsets: Array


def ends(dst: View, src: View, dst_index: Any, src_index: Any, axis: Any) -> tuple[View, View]:
    dst_shape, src_shape = dst.layout.shape, src.layout.shape
    axis = views.as_axis(axis, len(dst_shape))
    if len(src_shape) != len(dst_shape) or _without(src_shape, axis) != _without(dst_shape, axis):
        raise ShapeError(f"src has shape {src_shape}, which must be {dst_shape} but for axis {axis}")
    to, of = _indices("dst_index", dst_index, dst_shape[axis]), _indices("src_index", src_index, src_shape[axis])
    if len(to) != len(of):
        raise ShapeError(f"{len(of)} slices of src cannot fill {len(to)} of the destination along axis {axis}")
    if dst_index is not None and (repeated := (ordered := np.sort(to))[1:] == ordered[:-1]).any():
        raise IndexingError(f"dst_index has {ordered[repeated.argmax()]} twice, so which slice is kept is undefined")
    if not len(to) or 0 in dst_shape:
        return dst.part(*views.restride(dst.layout, (0,), (0,), 0)), src.part(
            *views.restride(src.layout, (0,), (0,), 0)
        )

    written, read = _slices(dst.layout, axis, to), _slices(src.layout, axis, of)
    paired = 4 in (dst.layout.dtype.bits, src.layout.dtype.bits)
    pairs = written.kinds * len(read.layouts) + read.kinds
    chosen: dict[int, Any] = (
        {0: ...} if isinstance(pairs, int) else {pair: pairs == pair for pair in set(pairs.tolist())}
    )
    dst_groups, src_groups = [], []
    for pair, rows in chosen.items():
        dst_kind, src_kind = divmod(pair, len(read.layouts))
        dst_groups.append(Group(written.layouts[dst_kind], written.offsets[rows]))
        src_groups.append(Group(read.layouts[src_kind], read.offsets[rows]))
    return dst.part(*paged(dst_groups, paired)), src.part(*paged(src_groups, paired))


def _without(sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return sizes[:axis] + sizes[axis + 1 :]


def _indices(name: str, given: Any, size: int) -> Array:
    """As int64, with negative ones counted from the end."""
    if given is None:
        return np.arange(size, dtype=np.int64)
    try:
        index = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise IndexingError(f"{name} must be a sequence of integers on the host: {error}") from None
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        advice = "; for a mask, pass numpy.flatnonzero(mask)" * (index.dtype.kind == "b")
        raise IndexingError(f"{name} must be a sequence of integers, not {index.dtype} of shape {index.shape}{advice}")
    low, high = (int(index.min()), int(index.max())) if index.size else (0, -1)
    if low < -size or high >= size:
        raise IndexingError(f"{name} has {low if low < -size else high}, which is out of range for size {size}")
    index = index.astype(np.int64, copy=False)
    return index % size if low < 0 else index


def _slices(layout: Layout, axis: int, index: Array) -> _Slices:
    shape, steps = _without(layout.shape, axis), _without(layout.steps, axis)
    stride, per_byte = views.axis_stride(layout, axis), layout.element.per_byte
    if stride is not None and stride % per_byte == 0:
        first, start = views.restride(layout, shape, steps, 0)
        return _Slices([first], 0, start + index * (stride // per_byte))
    # The axis is cut into blocks or runs through bytes, so each slice is placed by itself. Most are alike.
    distinct, places = np.unique(index, return_inverse=True)
    alike: dict[object, tuple[int, Layout]] = {}
    found = []
    for at in distinct.tolist():
        page, start = views.restride(layout, shape, steps, at * layout.steps[axis])
        kind, _ = alike.setdefault(footprint(page), (len(alike), page))
        found.append((kind, start))
    kinds, starts = np.array(found, np.int64)[places].T
    return _Slices([page for _, page in alike.values()], kinds, starts)
