"""The two ends of an `index_copy`: the listed slices of two views, as `Pages`."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from devaddr import _core
from devaddr.dtypes import Array
from devaddr.errors import IndexingError, ShapeError
from devaddr.layout import views
from devaddr.layout.layout import Layout
from devaddr.layout.pages import Group, along_axis, paged
from devaddr.layout.plan import footprint
from devaddr.runtime.storage import View
from devaddr.transfer.pairs import Pair
from devaddr.transfer.scaled.transfer import part_pairs


class _Axis(NamedTuple):
    """The indexed axis of the source or of the destination."""

    size: int
    page: Layout  # the layout of the first slice
    start: int
    stride: int | None  # in bytes; None if its slices are not all alike, or not evenly spaced


def ends(dst: View, src: View, dst_index: Any, src_index: Any, axis: Any) -> tuple[View, View]:
    """The destination and the source of an `index_copy`, as views of the indexed slices."""
    axis = views.as_axis(axis, len(dst.layout.shape))
    written, read, whole_bytes = _axes(dst.layout, src.layout, axis)
    to, of = _both_indices(dst_index, src_index, written.size, read.size, axis)
    if not len(to) or not written.page.nbytes:
        return _nothing(dst), _nothing(src)
    if written.stride is not None and read.stride is not None:
        return (
            dst.part(*along_axis(written.page, written.start, written.stride, to, whole_bytes)),
            src.part(*along_axis(read.page, read.start, read.stride, of, whole_bytes)),
        )
    (dst_pages, dst_kinds, dst_offsets), (src_pages, src_kinds, src_offsets) = (
        _slices(dst.layout, axis, np.asarray(to)),
        _slices(src.layout, axis, np.asarray(of)),
    )
    dst_groups, src_groups = [], []
    for both in set((dst_kinds * len(src_pages) + src_kinds).tolist()):
        dst_kind, src_kind = divmod(both, len(src_pages))
        rows = (dst_kinds == dst_kind) & (src_kinds == src_kind)
        dst_groups.append(Group(dst_pages[dst_kind], dst_offsets[rows]))
        src_groups.append(Group(src_pages[src_kind], src_offsets[rows]))
    return dst.part(*paged(dst_groups, whole_bytes)), src.part(*paged(src_groups, whole_bytes))


def scaled_pairs(dst: View, src: View, dst_index: Any, src_index: Any, axis: Any) -> list[Pair]:
    """The copies that make up an `index_copy` with a scaled source or destination.

    If both are scaled alike, each part is copied by pages. Otherwise each run of consecutive slices is one copy.
    """
    axis = views.as_axis(axis, len(dst.layout.shape))
    written, read, _ = _axes(dst.layout, src.layout, axis)
    to, of = map(np.asarray, _both_indices(dst_index, src_index, written.size, read.size, axis))
    parts = part_pairs(dst, src, is_whole=False) if len(to) else None
    if parts and all(part.layout.shape[axis] == end.layout.shape[axis] for part, end in zip(parts[1], (dst, src))):
        dst.check_writable()
        return [ends(*pair, to, of, axis) for pair in parts]
    order = np.argsort(to)
    to, of = to[order], of[order]
    starts = [0, *(np.flatnonzero((np.diff(to) != 1) | (np.diff(of) != 1)) + 1).tolist(), len(to)]

    def run(view: View, indices: Array) -> View:
        first = int(indices[0]) if len(indices) else 0
        return view.part(*views.select(view.layout, (slice(None),) * axis + (slice(first, first + len(indices)),)))

    return [(run(dst, to[start:stop]), run(src, of[start:stop])) for start, stop in pairwise(starts)]


def _both_indices(dst_index: Any, src_index: Any, dst_size: int, src_size: int, axis: int) -> tuple[Any, Any]:
    to, of = _indices("dst_index", dst_index, dst_size, True), _indices("src_index", src_index, src_size, False)
    if len(to) != len(of):
        raise ShapeError(f"{len(of)} slices of src cannot fill {len(to)} of the destination along axis {axis}")
    return to, of


def _nothing(view: View) -> View:
    return view.part(*views.restride(view.layout, (0,), (0,), 0))


@lru_cache(maxsize=1024)
def _axes(dst: Layout, src: Layout, axis: int) -> tuple[_Axis, _Axis, bool]:
    """The indexed axis of the destination and of the source, and whether their `Pages` need `whole_bytes`."""
    if len(src.shape) != len(dst.shape) or _without(src.shape, axis) != _without(dst.shape, axis):
        raise ShapeError(f"src has shape {src.shape}, which must be {dst.shape} but for axis {axis}")

    def of(layout: Layout) -> _Axis:
        stride, per_byte = views.axis_stride(layout, axis), layout.element.per_byte
        in_bytes = None if stride is None or stride % per_byte else stride // per_byte
        return _Axis(layout.shape[axis], *_slice(layout, axis, 0), in_bytes)

    return of(dst), of(src), 4 in (dst.dtype.bits, src.dtype.bits)


def _slice(layout: Layout, axis: int, at: int) -> views.Placed:
    shape = _without(layout.shape, axis) if layout.shape[axis] else (0,)
    return views.restride(layout, shape, _without(layout.steps, axis), at * layout.steps[axis])


def _without(sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return sizes[:axis] + sizes[axis + 1 :]


def _indices(name: str, given: Any, size: int, are_distinct: bool) -> Array | range:
    """The indices, checked, in a new int64 array with negative ones wrapped. None gives the whole axis."""
    if given is None:
        return range(size)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise IndexingError(f"{name} must be a sequence of integers on the host: {error}") from None
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        advice = "; for a mask, pass numpy.flatnonzero(mask)" * (array.dtype.kind == "b")
        raise IndexingError(f"{name} must be a sequence of integers, not {array.dtype} of shape {array.shape}{advice}")
    index = array.astype(np.int64)
    if (at := _core.wrap_indices(index, len(index), size, array.dtype.kind == "i")) >= 0:
        raise IndexingError(f"{name} has {array[at]}, which is out of range for size {size}")
    if are_distinct and (repeated := _core.repeated_index(index, len(index), size)) >= 0:
        raise IndexingError(f"{name} has {repeated} twice, so which slice is kept is undefined")
    return index


def _slices(layout: Layout, axis: int, index: Array) -> tuple[list[Layout], Array, Array]:
    """The layouts of the slices; and for each slice, which of those it has, and where it starts."""
    if (offsets := views.axis_offsets(layout, axis, index)) is not None:
        per_byte = layout.element.per_byte
        _, firsts, kinds = np.unique(offsets % per_byte, return_index=True, return_inverse=True)
        pages, starts = zip(*(_slice(layout, axis, int(index[first])) for first in firsts))
        return list(pages), kinds, np.array(starts)[kinds] + (offsets - offsets[firsts][kinds]) // per_byte
    distinct, places = np.unique(index, return_inverse=True)
    alike: dict[Hashable, tuple[int, Layout]] = {}
    found = []
    for at in distinct.tolist():
        page, start = _slice(layout, axis, at)
        kind, _ = alike.setdefault(footprint(page), (len(alike), page))
        found.append((kind, start))
    table = np.array(found, np.int64)[places]
    return [page for _, page in alike.values()], table[:, 0], table[:, 1]
