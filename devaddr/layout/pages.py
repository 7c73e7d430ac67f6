"""`Pages`: parts of memory that are alike and lie at listed offsets, as one end of an indexed copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from devaddr import _core
from devaddr.dtypes import Array
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, c_strides, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.views import Placed


class Group(NamedTuple):
    page: Layout
    offsets: Array  # int64: the byte at which each page starts


class Pages(Layout):
    """A layout of one axis: the values of its pages, one page after another. It starts at its lowest byte.

    With `whole_bytes`, a page counts for an even number of values, so that each starts a byte in a packed copy.
    """

    __slots__ = ("groups", "whole_bytes")

    is_paged = True
    has_padding = dense = False
    lead, logical_strides, steps = -1, None, ()

    def __init__(self, groups: Sequence[Group], whole_bytes: bool, nbytes: int) -> None:
        count, element = 0, groups[0].page.element
        for page, offsets in groups:
            count += _pitch(page.shape, whole_bytes) * len(offsets)
        super().__init__((count,), PLAIN, element, (), element.dtype)
        self.groups, self.whole_bytes, self.reach = groups, whole_bytes, (0, nbytes)

    @property
    def fills_range(self) -> bool:
        if self.nbytes < self.reach[1]:
            return False
        count = sum(math.prod(page.shape) * len(offsets) for page, offsets in self.groups)
        return count * self.element.step == self.reach[1] * self.element.per_byte

    def same(self, other: Layout) -> bool:
        return self is other

    def groups_of(self, flat: Layout) -> list[Group]:
        """A layout of one axis, cut into pages like these."""
        groups, start = [], 0
        for page, offsets in self.groups:
            group, start = _cut(flat, start, page.shape, len(offsets), self.whole_bytes)
            groups.append(group)
        return groups


@lru_cache(maxsize=16)
def _cut(flat: Layout, start: int, shape: Index, count: int, whole_bytes: bool) -> tuple[Group, int]:
    """Pages of a layout of one axis from the byte `start` on, and the byte after them."""
    element, (stride,) = flat.element, flat.strides
    page = host_layout(shape, element, PLAIN, None if flat.in_c_order else c_strides(shape, stride))
    nbytes = _pitch(shape, whole_bytes) * stride // element.per_byte
    return Group(page, start + nbytes * np.arange(count)), start + nbytes * count


def paged(groups: Sequence[Group], whole_bytes: bool) -> Placed:
    """The layout of these pages, and its first byte."""
    start = min(int(offsets.min()) + page.reach[0] for page, offsets in groups)
    stop = max(int(offsets.max()) + page.reach[1] for page, offsets in groups)
    page, offsets = groups[0]
    if (
        len(groups) == 1
        and (np.diff(offsets) == page.nbytes).all()
        and (flat := _joined(page, len(offsets), whole_bytes))
    ):
        return flat, start
    return Pages([Group(page, offsets - start) for page, offsets in groups], whole_bytes, stop - start), start


def along_axis(page: Layout, start: int, stride: int, index: Array | range, whole_bytes: bool) -> Placed:
    """`paged`, for the pages at `start + index * stride`. It turns an array into their offsets, in place."""
    if isinstance(index, range):
        if stride == page.nbytes and (flat := _joined(page, len(index), whole_bytes)):
            return flat, start
        index = np.arange(len(index))
    lowest, highest = _core.scale_indices(index, len(index), stride)
    return Pages([Group(page, index)], whole_bytes, highest - lowest + page.reach[1]), start + lowest


@lru_cache(maxsize=1024)
def _joined(page: Layout, count: int, whole_bytes: bool) -> Layout | None:
    """The layout of `count` consecutive pages as one contiguous tensor, or None if they do not form one."""
    if page.in_c_order and page.format is PLAIN and page.stored_size == _pitch(page.shape, whole_bytes):
        return host_layout((count * page.stored_size,), page.element, PLAIN)
    return None


def _pitch(shape: Index, whole_bytes: bool) -> int:
    """The number of values that a page counts for in `Pages`."""
    size = math.prod(shape)
    return size + size % 2 if whole_bytes else size
