"""`Layout`: where each element of a tensor lies, counted from its first one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from devaddr.dtypes import DType
from devaddr.layout.format import Format, rounds
from devaddr.layout.pattern import Index, Round


class Element(NamedTuple):
    """How one value is stored. Offsets and strides count bytes, or nibbles if it is packed."""

    dtype: DType
    packed: bool = False  # two to a byte, low nibble first
    swapped: bool = False  # in the other byte order

    @property
    def step(self) -> int:
        """The stride between neighbours."""
        return self.dtype.itemsize

    @property
    def per_byte(self) -> int:
        return 2 if self.packed else 1


@dataclass(frozen=True, eq=False)
class Layout:
    """Made by the cached functions below, so that plans can be looked up by identity."""

    shape: Index
    format: Format
    element: Element
    rounds: tuple[Round, ...]
    strides: Index  # of `stored_shape`

    @cached_property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def stored_shape(self) -> Index:
        return self.rounds[-1].result

    @cached_property
    def nbytes(self) -> int:
        return -(-math.prod(self.stored_shape) * self.element.step // self.element.per_byte)

    @cached_property
    def dense(self) -> bool:
        """Whether the elements, in whatever order, fill the `nbytes` that start at the first one."""
        expected = self.element.step
        for stride, size in sorted(zip(self.strides, self.stored_shape)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


def c_strides(shape: Index, step: int) -> Index:
    return tuple(step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def device_layout(shape: Index, dtype: DType, format: Format) -> Layout:
    """A tensor as it lies on a device: dense, in C order, 4-bit values packed."""
    steps = rounds(format, shape, dtype)
    element = Element(dtype, packed=dtype.bits == 4)
    return Layout(shape, format, element, steps, c_strides(steps[-1].result, element.step))


@lru_cache(maxsize=4096)
def host_layout(shape: Index, element: Element, format: Format, strides: Index | None = None) -> Layout:
    """A tensor as it lies in a NumPy array of the format's device shape, by default in C order."""
    steps = rounds(format, shape, element.dtype)
    if strides is None:
        strides = c_strides(steps[-1].result, element.step)
    return Layout(shape, format, element, steps, strides)
