"""`Pages`: parts of memory that are alike and lie at listed offsets, as one end of an indexed copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from devaddr.dtypes import Array
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, c_strides, host_layout
from devaddr.layout.pattern import Index


class Group(NamedTuple):
    page: Layout
    offsets: Array  # int64: the byte at which each page starts


class Pages(Layout):
    """As a tensor it has one axis: the values of its pages, one page after another. It starts at its lowest byte.

    With `paired`, a page counts for an even number of values, so that each starts a byte in a packed copy.
    """

    __slots__ = ("groups", "paired")

    is_paged = True
    has_padding = dense = False
    lead, logical_strides, steps = -1, None, ()

    def __init__(self, groups: Sequence[Group], paired: bool, nbytes: int) -> None:
        count = sum(_pitch(page.shape, paired) * len(offsets) for page, offsets in groups)
        element = groups[0].page.element
        super().__init__((count,), PLAIN, element, (), element.dtype)
        self.groups, self.paired, self.reach = groups, paired, (0, nbytes)

    def same(self, other: Layout) -> bool:
        return self is other

    def groups_of(self, flat: Layout) -> list[Group]:
        """A layout of one axis, cut into pages like these."""
        groups, first, element, (stride,) = [], 0, flat.element, flat.strides
        for page, offsets in self.groups:
            strides = None if flat.in_c_order else c_strides(page.shape, stride)
            nbytes = _pitch(page.shape, self.paired) * stride // element.per_byte
            groups.append(
                Group(host_layout(page.shape, element, PLAIN, strides), first + nbytes * np.arange(len(offsets)))
            )
            first += nbytes * len(offsets)
        return groups


def paged(groups: Sequence[Group], paired: bool) -> tuple[Layout, int]:
    """The layout of these pages, and its first byte. Plain pages that follow one another are a plain tensor."""
    page, offsets = groups[0]
    size, count = math.prod(page.shape), len(offsets)
    if len(groups) == 1 and page.in_c_order and page.format is PLAIN and size == _pitch(page.shape, paired):
        first = int(offsets[0])
        if offsets[-1] - first == (count - 1) * page.nbytes and (np.diff(offsets) == page.nbytes).all():
            return host_layout((count * size,), page.element, PLAIN), first
    start = min(int(offsets.min()) + page.reach[0] for page, offsets in groups)
    stop = max(int(offsets.max()) + page.reach[1] for page, offsets in groups)
    return Pages([Group(page, offsets - start) for page, offsets in groups], paired, stop - start), start


def _pitch(shape: Index, paired: bool) -> int:
    size = math.prod(shape)
    return size + size % 2 if paired else size
