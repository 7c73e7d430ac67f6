"""`Layout`: where each element of a tensor lies. views.py and pages.py add those of parts of tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from devaddr.caching import cached_property
from devaddr.dtypes import BYTE, DType
from devaddr.layout.format import PLAIN, Format, rounds, stored_shape
from devaddr.layout.pattern import Digit, Index, Round

_SURELY_FITS = 1 << 58  # with fewer elements than this, the size in bytes fits 63 bits in any dtype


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
    """Where each element lies. Immutable, and made by cached functions, so that plans can be looked up by identity.

    `__init__` computes only what a copy of a plain tensor needs, so that a new shape is cheap. The rest is lazy.
    """

    __slots__ = (
        "__dict__", "_blocked_for", "dtype", "element", "format", "in_c_order", "nbytes", "shape", "stored_shape",
        "stored_size",
    )  # fmt: skip

    offset = 0  # of the first element, from where the layout starts
    lead = 0  # the same in bytes, for a kernel that is given a pointer and strides; -1 if those cannot describe it
    is_paged = False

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
        """The strides of `stored_shape`."""
        return c_strides(self.stored_shape, self.element.step)

    @cached_property
    def has_padding(self) -> bool:
        """Whether some of its bits belong to no value, the odd half of a byte included."""
        return self.nbytes * self.element.per_byte != math.prod(self.shape) * self.element.step

    def same(self, other: Layout) -> bool:
        """Whether the two put every element in the same place, whatever their formats are called."""
        return self is other or (self._places == other._places and not other.is_paged)

    @property
    def _places(self) -> tuple[object, ...]:
        return self.element, self.strides, self.offset, self.dense, self.rounds

    @cached_property
    def plain(self) -> Layout:
        """The layout of a new address with the same shape and dtype, in the default format."""
        return device_layout(self.shape, self.dtype, PLAIN)

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The bytes [start, stop) that the elements lie within."""
        if self.in_c_order or self.dense:
            return 0, self.nbytes
        spans = [(size - 1) * stride for size, stride in zip(self.stored_shape, self.strides)]
        return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + self.element.step

    def clash(self, other: Layout) -> tuple[int, int]:
        """(low, high): the two may overlap if low < d < high, where this layout starts d bytes after `other`."""
        if self.in_c_order and other.in_c_order:
            return -self.nbytes, other.nbytes
        (start, stop), (other_start, other_stop) = self.reach, other.reach
        return other_start - stop, other_stop - start

    @cached_property
    def axis_strides(self) -> tuple[int | None, ...]:
        """The stride of each axis of `shape`, or None for an axis that the format cuts into blocks."""
        strides: tuple[Any, ...] = self.strides
        for step in () if self.format is PLAIN else reversed(self.rounds):
            strides = tuple(_stride(digits, strides) for digits in step.digits)
        return strides

    @cached_property
    def logical_strides(self) -> Index | None:
        """The strides of `shape`, if the format only reorders axes."""
        strides: tuple[Any, ...] = self.axis_strides
        return None if None in strides else strides

    @cached_property
    def steps(self) -> Index:
        """What views.py works on: `logical_strides`, or else the strides of logical positions.

        Positions are in C order, but an axis counts for twice its size unless memory continues evenly into the axis
        before it. NumPy's rule for reshaping then merges only the axes that do.
        """
        if self.logical_strides is not None:
            return self.logical_strides
        steps, strides = [1], self.axis_strides
        for axis in range(len(self.shape) - 1, 0, -1):
            size, stride = max(self.shape[axis], 1), strides[axis]
            merges = stride is not None and strides[axis - 1] == size * stride
            steps.append(steps[-1] * size * (1 if merges else 2))
        return tuple(reversed(steps))

    def locate(self, index: Sequence[Any]) -> Any:
        """The offset of the element at a logical index, whose items may be arrays."""
        for step in self.rounds:
            result = list(step.origin or [0] * len(step.result))
            for rest, digits in zip(index, step.digits):
                for size, weights in digits:
                    rest, digit = divmod(rest, size)
                    result = [at + digit * weight if weight else at for at, weight in zip(result, weights)]
            index = result
        return sum(map(operator.mul, index, self.strides), self.offset)

    @cached_property
    def fills_range(self) -> bool:
        """Whether a write to the layout replaces every byte in its `reach`."""
        return self.dense or math.prod(self.shape) * self.element.step == self.reach[1] * self.element.per_byte

    @cached_property
    def dense(self) -> bool:
        """Whether the elements, in whatever order, fill the `nbytes` that start at the first one."""
        if self.in_c_order:
            return True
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


def is_c_order(shape: Index, strides: Index, step: int) -> bool:
    return all(size == 1 or given == own for size, given, own in zip(shape, strides, c_strides(shape, step)))


def may_overlap_itself(shape: Index, strides: Index, step: int) -> bool:
    """False if each axis steps past all that the axes with shorter strides reach."""
    reach = step
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape) if size > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _stride(digits: Sequence[Digit], strides: Sequence[Any]) -> int | None:
    """The stride of an axis, from the strides of the axes that a round turns it into. None if it is split."""
    terms = [(weight, stride) for weight, stride in zip(digits[0][1], strides) if weight]
    if len(digits) > 1 or any(stride is None for _, stride in terms):
        return None
    return int(sum(weight * stride for weight, stride in terms))


@cache
def device_element(dtype: DType) -> Element:
    return Element(dtype, packed=dtype.bits == 4)


@lru_cache(maxsize=4096, typed=True)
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
