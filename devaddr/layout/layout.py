"""`Layout`: where each element of a tensor lies, counted from its first one."""

from __future__ import annotations

import math
import operator
from functools import cache, lru_cache
from typing import NamedTuple

from devaddr.caching import cached_property
from devaddr.dtypes import BYTE, DType
from devaddr.layout.format import PLAIN, Format, rounds, stored_shape
from devaddr.layout.pattern import Index, Round

_SURELY_FITS = 1 << 58  # elements of any dtype, in 63 bits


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


class Layout:
    """Immutable, and made by the cached functions below, so that plans can be looked up by identity.

    A new shape pays only for what is set here. A plain tensor needs no more to be copied.
    """

    __slots__ = (
        "__dict__", "_blocked_for", "dtype", "element", "format", "in_c_order", "nbytes", "shape", "stored_shape",
        "stored_size",
    )  # fmt: skip

    def __init__(
        self, shape: Index, format: Format, element: Element, strides: Index | None, blocked_for: DType
    ) -> None:
        self.shape = shape
        self.format = format
        self.element = element
        self.dtype = dtype = element.dtype
        self._blocked_for = blocked_for
        self.stored_shape = stored = shape if format is PLAIN else self.rounds[-1].result
        self.stored_size = size = math.prod(stored)
        self.nbytes = (size + 1) // 2 if element.packed else size * dtype.itemsize
        if not 0 < size < _SURELY_FITS:
            stored_shape(format, shape, blocked_for)  # raises if it is too large
        self.in_c_order = strides is None
        if strides is not None:
            self.strides = strides

    @cached_property
    def rounds(self) -> tuple[Round, ...]:
        return rounds(self.format, self.shape, self._blocked_for)

    @cached_property
    def strides(self) -> Index:
        """Of `stored_shape`."""
        return c_strides(self.stored_shape, self.element.step)

    @cached_property
    def has_padding(self) -> bool:
        """Whether some of its bits belong to no value, the odd half of a byte included."""
        return self.nbytes * self.element.per_byte != math.prod(self.shape) * self.element.step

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
        if self.in_c_order or self.dense:
            return 0, self.nbytes
        spans = [(size - 1) * stride for size, stride in zip(self.stored_shape, self.strides)]
        return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + self.element.step

    def clash(self, other: Layout) -> tuple[int, int]:
        """The two may share bytes if this one starts after `other` by a distance strictly between these."""
        if self.in_c_order and other.in_c_order:
            return -self.nbytes, other.nbytes
        (start, stop), (other_start, other_stop) = self.reach, other.reach
        return other_start - stop, other_stop - start

    @cached_property
    def logical_strides(self) -> Index | None:
        """The strides of `shape`, if the format only reorders axes."""
        if any(len(digits) > 1 for step in self.rounds for digits in step.digits):
            return None
        strides = self.strides
        for step in reversed(self.rounds):
            strides = tuple(sum(map(operator.mul, weights, strides)) for ((_, weights),) in step.digits)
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
    strides = []
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


@cache
def device_element(dtype: DType) -> Element:
    return Element(dtype, packed=dtype.bits == 4)


@lru_cache(maxsize=4096)
def device_layout(shape: Index, dtype: DType, format: Format) -> Layout:
    """A tensor as it lies on a device: dense, in C order, 4-bit values packed."""
    return Layout(shape, format, device_element(dtype), None, dtype)


@lru_cache(maxsize=4096)
def host_layout(
    shape: Index, element: Element, format: Format, strides: Index | None = None, blocked_for: DType | None = None
) -> Layout:
    """A tensor as it lies in a NumPy array of the format's device shape, by default in C order.

    `blocked_for` is the dtype that decides C0, if it is not the array's own.
    """
    return Layout(shape, format, element, strides, blocked_for or element.dtype)


def byte_layout(nbytes: int) -> Layout:
    return device_layout((nbytes,), BYTE, PLAIN)
