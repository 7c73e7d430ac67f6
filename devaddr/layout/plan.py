"""`Plan`: a transfer between two layouts, as boxes to copy and boxes to zero. native/boxes.cpp finds them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from devaddr import _core
from devaddr.caching import cached_property
from devaddr.dtypes import can_overflow, check_cast
from devaddr.layout.box import Box, Dim, Side, canonical
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout

T = TypeVar("T")


class Plan:
    """Immutable. If it is `layered`, the zeros lie under the copies too, so they must be written first."""

    __slots__ = ("__dict__", "_compiled", "copies", "dst", "layered", "src", "zeros")

    def __init__(
        self, src: Element, dst: Element, copies: tuple[Box, ...], zeros: tuple[Box, ...] = (), layered: bool = False
    ) -> None:
        self.src, self.dst, self.copies, self.zeros, self.layered = src, dst, copies, zeros, layered
        self._compiled: dict[object, Any] = {}

    @cached_property
    def can_overflow(self) -> bool:
        return can_overflow(self.src.dtype, self.dst.dtype)

    @cached_property
    def verbatim(self) -> bool:
        """Whether this copies one run of bytes to the same offsets, and does nothing else."""
        if self.src != self.dst or self.zeros or len(self.copies) != 1:
            return False
        box, step = self.copies[0], self.src.step
        return box.src == box.dst == 0 and all(dim.src == dim.dst == step for dim in box.dims)

    def compiled(self, compiler: Callable[[Plan], T]) -> T:
        """`compiler(self)`, kept for as long as the plan is."""
        if compiler not in self._compiled:
            self._compiled[compiler] = compiler(self)
        result: T = self._compiled[compiler]
        return result

    @cached_property
    def only_zeros(self) -> Plan:
        return Plan(self.src, self.dst, (), self.zeros, self.layered)


def plan(src: Layout, dst: Layout) -> Plan:
    """Cached, so that what an engine compiles from a plan is made once."""
    if (src.format is dst.format is PLAIN and src.in_c_order and dst.in_c_order) or not src.stored_size:
        return _one_run(src.stored_size, src.element, dst.element)
    return _plan(src, dst)


@lru_cache(maxsize=2048)
def _one_run(count: int, src: Element, dst: Element) -> Plan:
    check_cast(src.dtype, dst.dtype)
    dims = (Dim(count, src.dtype.itemsize, dst.dtype.itemsize),) if count > 1 else ()
    return Plan(src, dst, (Box(0, 0, dims),) if count else (), _last_nibble(count, dst))


@lru_cache(maxsize=2048)
def _plan(src: Layout, dst: Layout) -> Plan:
    check_cast(src.dtype, dst.dtype)
    reading, writing = src.format is not PLAIN and src.rounds, dst.format is not PLAIN and dst.rounds
    copies, padding = _core.plan_boxes(
        (Box, Dim), src.shape, reading or None, src.strides, writing or None, dst.strides
    )
    zeros = padding
    if zeros is None:  # some lie between the data, so all is cleared first
        zeros = (canonical(0, 0, zip(dst.stored_shape, itertools.repeat(0), dst.strides)),)
    return Plan(src.element, dst.element, copies, zeros + _last_nibble(dst.stored_size, dst.element), padding is None)


def _last_nibble(count: int, element: Element) -> tuple[Box, ...]:
    return (Box(0, count, ()),) if element.packed and count % 2 else ()


@lru_cache(maxsize=1024)
def window(whole: Plan, side: Side, start: int, stop: int) -> Plan:
    """The part of a plan that touches bytes [start, stop) of one dense side, counted from `start`.

    A window on the source has no zeros: see `Plan.only_zeros`.
    """
    scale = getattr(whole, side).per_byte
    start, stop = start * scale, stop * scale

    def clipped(boxes: Sequence[Box]) -> tuple[Box, ...]:
        parts = (part for box in boxes for part in box.clip(side, start, stop))
        return tuple(part._replace(**{side: getattr(part, side) - start}) for part in parts)

    return Plan(
        whole.src, whole.dst, clipped(whole.copies), clipped(whole.zeros) if side == "dst" else (), whole.layered
    )
