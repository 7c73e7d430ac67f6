"""`Layout`: where each element of a tensor lies, counted from its first one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from devaddr.dtypes import BYTE, DType
from devaddr.layout.format import PLAIN, Format, rounds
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

    def same(self, other: Layout) -> bool:
        """Whether the two put every element in the same place, whatever their formats are called."""
        return self is other or (self.element, self.strides, self.rounds) == (
            other.element,
            other.strides,
            other.rounds,
        )

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The bytes [start, stop) that the elements lie within."""
        if self.dense:
            return 0, self.nbytes
        spans = [(size - 1) * stride for size, stride in zip(self.stored_shape, self.strides)]
        return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + self.element.step

    def clash(self, other: Layout) -> tuple[int, int]:
        """The two may share bytes if this one starts after `other` by a distance strictly between these."""
        (start, stop), (other_start, other_stop) = self.reach, other.reach
        return other_start - stop, other_stop - start

    @cached_property
    def logical_strides(self) -> Index | None:
        """The strides of `shape`, if the format only reorders axes."""
        if any(len(digits) > 1 for step in self.rounds for digits in step.digits):
            return None
        strides = self.strides
        for step in reversed(self.rounds):
            strides = tuple(digit.weights[0] for (digit,) in step.strided(strides).digits)
        return strides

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
def host_layout(
    shape: Index, element: Element, format: Format, strides: Index | None = None, blocked_for: DType | None = None
) -> Layout:
    """A tensor as it lies in a NumPy array of the format's device shape, by default in C order.

    `blocked_for` is the dtype that decides C0, if it is not the array's own.
    """
    steps = rounds(format, shape, blocked_for or element.dtype)
    if strides is None:
        strides = c_strides(steps[-1].result, element.step)
    return Layout(shape, format, element, steps, strides)


def byte_layout(nbytes: int) -> Layout:
    return device_layout((nbytes,), BYTE, PLAIN)
