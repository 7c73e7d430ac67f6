"""`ScaledView`: the real values of a scaled tensor, or a slice of them, as an end of a transfer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Self

from devaddr._core import Storage
from devaddr.caching import cached_property
from devaddr.errors import DeviceError, ShapeError, SharingError
from devaddr.layout import views
from devaddr.layout.blocks import Region, Window, cover, whole
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, c_strides, device_layout
from devaddr.layout.pattern import Index
from devaddr.layout.scaling import FLOAT32, Parts, Scaling, block_of, check_parts, count_blocks, in_format
from devaddr.runtime.storage import View

NO_BYTES = "a scaled address has no bytes of its own; its .values and .scales have, and to(dtype=) gives real values"


class _Positions(Layout):
    """Of float32 values that lie nowhere. Its strides count in a C-order tensor of the whole shape."""

    __slots__ = ()

    has_padding = dense = False
    lead = -1


@lru_cache(maxsize=1024)
def _positions(shape: Index, steps: Index) -> Layout:
    return _Positions(shape, PLAIN, Element(FLOAT32), steps, FLOAT32)


class _Tensor(NamedTuple):
    """What all views of a scaled tensor share."""

    scaling: Scaling
    parts: Parts[View]
    block: Index
    storage: Storage
    owned: list[View]  # the parts that it has not let go of


class ScaledView(View):
    """Its layout is that of the real values, so it is sliced and permuted as any view is.

    Its own storage is empty, and only counts the addresses on it. The bytes are those of its `parts`, which are the
    whole tensor's. What needs the memory of a view is refused.
    """

    on_host = False

    def __init__(self, tensor: _Tensor, layout: Layout, first: int) -> None:
        super().__init__(tensor.storage, 0, layout)
        self._tensor, self._first = tensor, first
        self.scaling, self.parts, self.block = tensor[:3]
        self.handles: dict[str, Any] = {}  # the addresses that were given or made for its parts, by name
        self.region, self._axes = _decode(layout, first, self.parts.values.layout.shape)

    @classmethod
    def join(cls, scaling: Scaling, parts: Parts[View]) -> Self:
        """The whole tensor with these parts, which an address on it then owns."""
        check_parts(scaling, parts.map(lambda part: part.layout))
        values = parts.values.storage
        for name, part in parts.named().items():
            if (device := part.storage.device) is not values.device:
                raise DeviceError(f"values is on {values.device.name} and {name} on {device.name}; to() moves one")
        shape = parts.values.layout.shape
        counts = count_blocks(shape, block := block_of(scaling, shape))
        scales, zero_points = (part and _reshaped(part, counts) for part in (parts.scales, parts.zero_points))
        assert scales
        storage = Storage(values.device, 0, values.name) if values.device else Storage.wrap(0, None, None)
        own = parts._replace(scales=scales, zero_points=zero_points)
        tensor = _Tensor(scaling, own, block, storage, list(parts.named().values()))
        return cls(tensor, _positions(shape, c_strides(shape, FLOAT32.itemsize)), 0)

    def release(self) -> None:
        """Let go of the parts, if the last address on them was freed. Two threads may find that at once."""
        with contextlib.suppress(IndexError):
            while self.storage.freed:
                part = self._tensor.owned.pop()
                part.storage.drop(part)

    def part(self, layout: Any, offset: int, /) -> Self:
        if layout.dtype is not FLOAT32 or layout.is_paged:
            raise SharingError(NO_BYTES)
        if 0 in layout.shape:
            view = self._empty(layout.shape)
        else:
            positions, first = _positions(layout.shape, layout.steps), self._first + offset + layout.offset
            view = type(self)(self._tensor, positions, first)
        view.read_only = self.read_only
        return view

    def _empty(self, shape: Index) -> Self:
        own = self.scaling
        scaling = Scaling(own.block[-len(shape) :], own.dtype, own.rule)
        counts = count_blocks(shape, block := block_of(scaling, shape))
        values, scales, zero_points = (
            part and restrided(part, sizes, (0,) * len(shape))
            for part, sizes in zip(self.parts, (shape, counts, counts))
        )
        assert values and scales
        parts = Parts(values, scales, zero_points, *self.parts[3:])
        tensor = self._tensor._replace(scaling=scaling, parts=parts, block=block)
        return type(self)(tensor, _positions(shape, (0,) * len(shape)), 0)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise SharingError(NO_BYTES)

    check_contiguous = check_usable = as_bytes = _refuse

    @property
    def memory(self) -> NoReturn:
        self._refuse()

    def values(self) -> View:
        if not any(part.storage.unwritten for part in stored(self)):
            return self
        return ScaledView(self._tensor._replace(parts=self.parts.map(View.values)), self.layout, self._first)

    @property
    def stored_layout(self) -> Layout:
        """What an address on it is: its shape, in the dtype of the stored values."""
        values = self.parts.values.layout
        is_laid_out = self.is_tensor and values.in_c_order
        return values if is_laid_out else device_layout(self.layout.shape, values.dtype, PLAIN)

    @property
    def nbytes(self) -> int:
        """Of all parts; for a slice, of its stored values."""
        return sum(part.layout.nbytes for part in stored(self)) if self.is_tensor else self.stored_layout.nbytes

    @property
    def is_whole(self) -> bool:
        """Whether it has every value of the tensor, in whatever order."""
        return self.region == whole(self.parts.values.layout.shape)

    @property
    def is_tensor(self) -> bool:
        """Whether it is the tensor as its parts have it."""
        shape = self.layout.shape
        in_order = all(each == (axis, 1) for axis, each in enumerate(self._axes) if shape[axis] > 1)
        return shape == self.parts.values.layout.shape and (0 in shape or in_order)

    def check_writable(self) -> None:
        """With no rule, a write leaves the scales alone, so it may also take part of a block."""
        super().check_writable()
        if (cut := self.cut_block()) and (self.scaling.rule or self.window.wanted):
            raise ShapeError(f"a write to a scaled address covers whole blocks, but {cut}, which share a scale")

    def cut_block(self) -> str | None:
        """Where it has only some values of a block, if it does."""
        for axis, (indices, size, length) in enumerate(zip(self.region, self.block, self.parts.values.layout.shape)):
            if size == 1 or not self.layout.nbytes:
                continue
            stop = indices[-1] + 1
            if len(indices) != stop - indices.start or indices.start % size or (stop % size and stop != length):
                step = f":{indices.step}" * (indices.step > 1)
                return f"{indices.start}:{stop}{step} on axis {axis} cuts blocks of {size} values"
        return None

    @cached_property
    def window(self) -> Window:
        return cover(self.region, self.block)

    @cached_property
    def touched_parts(self) -> Parts[View]:
        """What it needs of each part, with the tensor's own axes."""
        return cropped(self.parts, self.window) if self.layout.nbytes else self.parts

    @cached_property
    def standalone(self) -> tuple[Scaling, Parts[View]] | None:
        """Its own scaling and parts, with its own axes; None if it cuts blocks so that there are none."""
        if self.is_tensor:
            return self.scaling, self.parts
        window, shape = self.window, self.layout.shape
        block = tuple([1 if axis is None else window.block[axis] for axis, _ in self._axes])
        if window.wanted or any(sign < 0 and n % size for (_, sign), n, size in zip(self._axes, shape, block)):
            return None
        own, counts = self.scaling, count_blocks(shape, block)
        is_alike = len(own.block) <= len(shape) and block_of(own, shape) == block
        values, scales, zero_points = (
            part and self._with_own_axes(part, sizes)
            for part, sizes in zip(self.touched_parts, (shape, counts, counts))
        )
        assert values and scales
        scaling = in_format(own, PLAIN) if is_alike else Scaling(block, own.dtype, own.rule)
        return scaling, Parts(values, scales, zero_points, *self.parts[3:])

    def part_named(self, name: str) -> View | None:
        """One of its own parts."""
        whole_part: View | None = getattr(self.parts, name)
        if self.standalone:
            return self.standalone[1].named().get(name)
        if whole_part and name in ("scales", "zero_points"):
            raise ShapeError(
                f"this view cuts blocks of {self.block}, so it has no {name} of its own; slice along blocks"
            )
        if whole_part and name == "values":
            return self._with_own_axes(take(whole_part, self.region), self.layout.shape)
        return whole_part

    def _with_own_axes(self, part: View, shape: Index) -> View:
        steps = [0 if axis is None else part.layout.steps[axis] * sign for axis, sign in self._axes]
        first = sum(-step * (size - 1) for step, size, (_, sign) in zip(steps, shape, self._axes) if sign < 0)
        view = restrided(part, shape, tuple(steps), first)
        view.read_only |= self.read_only
        return view

    def match(self, other: View) -> View:
        """`other`, which has this view's shape, with the axes of `region`. Those that are broadcast come first."""
        if self.is_tensor:
            return other
        repeats, steps, first = [], [0] * len(self.region), 0
        for (axis, sign), size, step in zip(self._axes, self.layout.shape, other.layout.steps):
            if axis is not None:
                steps[axis] = step * sign
                first += step * (size - 1) * (sign < 0)
            elif size > 1:
                repeats.append((size, step))
        shape = (*(size for size, _ in repeats), *map(len, self.region))
        return restrided(other, shape, (*(step for _, step in repeats), *steps), first)


def _decode(layout: Layout, first: int, shape: Index) -> tuple[Region, list[tuple[int | None, int]]]:
    """The indices that a view has on each axis of the tensor; and for each of its own, that axis and the direction."""
    if not layout.nbytes:
        return whole(shape), []
    strides, region = c_strides(shape, FLOAT32.itemsize), []
    for stride in strides:
        index, first = divmod(first, stride)
        region.append(range(index, index + 1))
    axes: list[tuple[int | None, int]] = []
    for size, move in zip(layout.shape, layout.steps):
        if size == 1 or not move:
            axes.append((None, 1))
            continue
        axis = next(at for at, stride in enumerate(strides) if stride <= abs(move))
        step, start = move // strides[axis], region[axis].start
        indices = range(start, start + size * step, step)
        if len(region[axis]) > 1 or move % strides[axis] or not 0 <= indices[-1] < shape[axis]:
            raise ShapeError(
                "a scaled address cannot split or merge axes, which its blocks lie along; reshape its .values and "
                ".scales for from_parts, or its real values"
            )
        region[axis] = indices if step > 0 else indices[::-1]
        axes.append((axis, 1 if step > 0 else -1))
    return tuple(region), axes


def stored(view: View) -> Sequence[View]:
    """The plain views that hold the bytes of any view."""
    return list(view.parts.named().values()) if isinstance(view, ScaledView) else (view,)


def restrided(view: View, shape: Index, steps: Index, first: int = 0) -> View:
    return view.part(*views.restride(view.layout, shape, steps, first))


def take(view: View, region: Region) -> View:
    """The elements at these indices. If that is all, it is the view itself, with its format and its padding."""
    layout, shape = view.layout, tuple(map(len, region))
    if shape == layout.shape:
        return view
    steps = tuple([indices.step * step for indices, step in zip(region, layout.steps)])
    return restrided(view, shape, steps, sum([indices.start * step for indices, step in zip(region, layout.steps)]))


def cropped(parts: Parts[View], window: Window) -> Parts[View]:
    zero_points = parts.zero_points and take(parts.zero_points, window.scales)
    return Parts(take(parts.values, window.values), take(parts.scales, window.scales), zero_points, *parts[3:])


def _reshaped(part: View, shape: Index) -> View:
    if part.layout.shape == shape:
        return part
    assert math.prod(shape) == 1
    return restrided(part, shape, (0,) * len(shape))
