"""`Conversion`: real values to and from a scaled tensor, a window at a time.

The kernels run in one place: a device that has them, or else the host. An operand that lies there as a kernel wants it
is used in place. Any other passes through a window of scratch, by an ordinary `Route`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import Array, DType
from devaddr.errors import CastOverflowError
from devaddr.layout import views
from devaddr.layout.blocks import Axis, fits_kernel, runs, whole, windows
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_element, device_layout
from devaddr.layout.pattern import Index
from devaddr.layout.plan import plan
from devaddr.layout.scaled_plan import Operand, Operands, Rule, ScaledPlan
from devaddr.layout.scaling import FLOAT32, Parts, count_blocks
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory, Memory, block_memory
from devaddr.runtime.storage import View
from devaddr.transfer import host
from devaddr.transfer import overflow as overflows
from devaddr.transfer.route import Route, aside, converts, host_scratch
from devaddr.transfer.scaled.view import ScaledView, cropped, restrided, take

Kernel: TypeAlias = Literal["quantize", "dequantize", "measure"]

WINDOW = 1 << 21  # values
_REAL = {dtypes.resolve(name) for name in ("float32", "bfloat16", "float16")}
_PER_VALUE = ("real", "values")  # the operands whose columns are contiguous
_HOST = HostMemory(0)


def has_kernels(memory: Memory) -> bool:
    return isinstance(memory, DeviceMemory) and converts(memory) and bool(memory.device.backend.convert_scaled)


def finds_scales_at_once(parts: Parts[View], block: Index, real: View) -> bool:
    """Whether quantizing where the values lie needs no separate pass to measure the blocks."""
    return fits_kernel(block) and math.prod(block) <= _most(parts.values.memory, parts, block, real)


class Conversion:
    """It takes the views' memory as it lies now, so only the operation that holds them may make one."""

    def __init__(self, pipeline: Pipeline, places: Sequence[Memory], saturate: bool) -> None:
        """The kernels run on the first device among the `places` that has them."""
        self._pipeline, self._saturate = pipeline, saturate
        self._site = next(filter(has_kernels, places), _HOST)
        self._pinned_for = next((place for place in places if isinstance(place, DeviceMemory)), _HOST)
        self._slots: dict[object, tuple[Memory, int]] = {}

    def read(self, dst: View, src: View, in_place: bool = False) -> None:
        """Write the real values of any view into a plain one. `in_place` is as for a `Route`."""
        if isinstance(src, ScaledView):
            self._dequantize(src.match(dst), src, in_place)
            return
        route = Route(dst, src, in_place)
        if not route.local:  # the other end has a queue of its own
            self._pipeline.drain()
        route.run_apart(self._pipeline, self._saturate)
        if not route.local:
            self._pipeline.drain()

    def prepare(self, dst: View) -> None:
        """Make a destination ready to be written in parts: those leave its padding alone, and may read their gaps."""
        layout, memory = dst.layout, dst.memory
        if layout.has_padding and converts(memory):
            self._pipeline.began = True
            self._pipeline.convert(plan(layout.plain, layout).only_zeros, memory, memory)
        elif layout.has_padding:
            zero = on_host(np.zeros((), layout.dtype.numpy))
            self.read(dst, restrided(zero, layout.shape, (0,) * len(layout.shape)), in_place=True)
        elif isinstance(memory, FileMemory) and layout.dense:  # a new file may end before it
            size = layout.element.step
            memory.file.write(memory.offset + layout.nbytes - size, np.zeros(size, np.uint8))

    def _dequantize(self, dst: View, src: ScaledView, in_place: bool) -> None:
        repeats = len(dst.layout.shape) - len(src.region)
        steps = dst.layout.steps[repeats:] if isinstance(dst.memory, FileMemory) else None
        is_one_piece = not (repeats or src.window.wanted)
        most = _most(self._site, src.touched_parts, src.window.block, dst) if is_one_piece else WINDOW
        for window in windows(src.region, src.block, most, steps=steps):
            target = take(dst, whole(dst.layout.shape[:repeats]) + window.part)
            parts, real = cropped(src.parts, window), target
            if repeats or window.wanted:
                real = self._scratch("hull", parts.values.layout.shape, FLOAT32)
            self._run("dequantize", window.block, real, parts, in_place=in_place and real is target)
            if real is not target:
                wanted = take(real, window.wanted) if window.wanted else real
                self.read(target, wanted.part(*views.broadcast(wanted.layout, target.layout.shape)), in_place)

    def quantize(self, parts: Parts[View], block: Index, rule: Rule | None, src: View) -> None:
        """Write all of a tensor. Its tensor scale is only read."""
        most = _most(self._site, parts, block, src)
        for window in windows(whole(src.layout.shape), block, most, whole_blocks=rule is not None):
            own, real = cropped(parts, window), take(src, window.part)
            if rule and not (fits_kernel(window.block) and math.prod(window.block) <= most):
                self._find_scales(own, rule, self.measure(real, window.block))
                self.quantize(own, window.block, None, real)
            else:
                self._run("quantize", window.block, real, own, rule, in_place=True)

    def measure(self, src: View, block: Index) -> Array:
        """For each block: its least and its greatest finite value, with 0 among them, and NaN if it has others."""
        signs = np.array([-1, 1, 1], np.float32)  # so that the greatest is wanted of each
        found = np.zeros((*count_blocks(src.layout.shape, block), 3), np.float32)
        for window in windows(whole(src.layout.shape), block, WINDOW):
            real, small = take(src, window.part), list(window.block)
            for axis in sorted(range(len(block) - 1), key=window.block.__getitem__)[:-2]:
                small[axis] = 1  # a kernel has three axes
            extents = np.empty((*count_blocks(real.layout.shape, tuple(small)), 3), np.float32)
            scratch = self._scratch("extents", extents.shape, FLOAT32)
            firsts = scratch.part(*views.select(scratch.layout, (..., 0)))
            self._launch("measure", tuple(small), {"real": self._input("measure", "real", real), "scales": firsts})
            self.read(on_host(extents), scratch)
            extents *= signs
            for axis, size in enumerate(window.block):
                if size != small[axis]:
                    extents = np.maximum.reduceat(extents, np.arange(0, extents.shape[axis], size), axis)
            own = found[tuple([slice(indices.start, indices.stop) for indices in window.scales])]
            np.maximum(own, extents, out=own)
        return found * signs

    def _find_scales(self, parts: Parts[View], rule: Rule, extents: Array) -> None:
        """A block's three extents have the same scale and zero point as its values."""
        scales, zero_points = (
            part and part.part(*views.select(part.layout, (..., None))) for part in (parts.scales, parts.zero_points)
        )
        assert scales
        values = self._scratch("discarded", extents.shape, parts.values.layout.dtype)
        block = (1,) * (extents.ndim - 1) + (3,)
        self._run("quantize", block, on_host(extents), Parts(values, scales, zero_points, *parts[3:]), rule, True)

    def aside(self, src: View) -> View:
        """The real values of any view in temporary memory, which lasts until the operation ends."""
        if not isinstance(src, ScaledView):
            return aside(self._pipeline, src)
        layout = src.layout.plain
        self.read(copy := View.of(self._allocate(layout.nbytes), layout), src)
        return copy

    def refuse_overflow(self, src: View, dtype: DType) -> None:
        """Raise if a real value of any view does not fit `dtype`."""
        if not isinstance(src, ScaledView):
            overflows.refuse(self._pipeline, src, dtype)
            return
        for origin, part in _pieces(src):
            self.read(real := self._scratch("checked", part.layout.shape, FLOAT32), part)
            self._pipeline.drain()
            overflows.refuse(self._pipeline, real, dtype, origin)

    def refuse_specials(self, src: View) -> None:
        """Raise if a value of any view is not finite in float32."""
        for origin, part in _pieces(src):
            self.read(on_host(values := np.empty(part.layout.shape, np.float32)), part)
            if not (is_finite := np.isfinite(values)).all():
                at = np.unravel_index(np.argmin(is_finite), values.shape)
                index = tuple([start + int(offset) for start, offset in zip(origin, at)])
                raise CastOverflowError(f"the value at index {index} is {values[at]} in float32, which no scale fits")

    def _run(
        self,
        kernel: Kernel,
        block: Index,
        real: View,
        parts: Parts[View],
        rule: Rule | None = None,
        in_place: bool = False,
    ) -> None:
        """One window: bring the inputs, launch, and deliver the outputs."""
        operands = {"real": real, **parts.named()}
        outputs = ("real",) if kernel == "dequantize" else ("values", "scales", "zero_points") if rule else ("values",)
        here = {
            role: (self._output if role in outputs else self._input)(kernel, role, view)
            for role, view in operands.items()
        }
        self._pipeline.began |= in_place and any(here.get(role) is operands.get(role, 0) for role in outputs)
        self._launch(kernel, block, here, rule)
        for role in outputs:
            if role in operands and here[role] is not operands[role]:
                self.read(operands[role], here[role], in_place)

    def _output(self, kernel: Kernel, role: str, view: View) -> View:
        if _is_usable(self._site, role, view):
            return view
        dtype = view.layout.dtype
        return self._scratch((kernel, role), view.layout.shape, dtype if role != "real" or dtype in _REAL else FLOAT32)

    def _input(self, kernel: Kernel, role: str, view: View) -> View:
        if (here := self._output(kernel, role, view)) is not view:
            self.read(here, view)
        return here

    def _launch(self, kernel: Kernel, block: Index, operands: dict[str, View], rule: Rule | None = None) -> None:
        layouts = tuple([(role, view.layout) for role, view in operands.items()])
        scaled_plan, starts = _plan(kernel, block, layouts, rule, self._saturate and kernel == "dequantize")
        places = {role: view.memory for role, view in operands.items()}
        factor = places.get("tensor_scale", places.get("tensor_divisor"))
        for start in starts:
            at = {role: places[role].at(offset) for role, offset in start}
            where = Operands(at["real"], at.get("values"), at["scales"], at.get("zero_points"), factor)
            self._pipeline.convert_scaled(scaled_plan, where)

    def _scratch(self, slot: object, shape: Index, dtype: DType) -> View:
        """Where the kernels run, until the next call with this `slot`. Each row starts a byte."""
        rows = _even(shape) if device_element(dtype).packed else shape
        layout = device_layout(rows, dtype, PLAIN)
        if slot not in self._slots or self._slots[slot][1] < layout.nbytes:
            self._slots[slot] = self._allocate(layout.nbytes), layout.nbytes
        view = View.of(self._slots[slot][0], layout)
        return view if rows == shape else restrided(view, shape, layout.steps[: len(shape)])

    def _allocate(self, nbytes: int) -> Memory:
        """Where the kernels run, until the operation ends."""
        if isinstance(self._site, DeviceMemory):
            return block_memory(self._pipeline.scratch(nbytes, self._site.device, on_host=False))
        return host_scratch(self._pipeline, nbytes, self._pinned_for)


def on_host(array: Array) -> View:
    return host.of_any_shape(array, FLOAT32)


def _pieces(view: View) -> Iterator[tuple[Index, View]]:
    """In logical order, each with the index at which it starts."""
    shape = view.layout.shape
    for window in windows(whole(shape), (1,) * len(shape), WINDOW):
        yield tuple([indices.start for indices in window.part]), take(view, window.part)


def _even(shape: Index) -> Index:
    return (*shape[:-1], shape[-1] + shape[-1] % 2) if shape else (2,)


def _most(site: Memory, parts: Parts[View], block: Index, real: View) -> int:
    """The values of a window. If only the scales need scratch, it has as many of those."""
    cuts_bytes = parts.values.layout.element.packed and block and block[-1] % 2
    in_place = not cuts_bytes and _is_usable(site, "real", real) and _is_usable(site, "values", parts.values)
    return WINDOW * math.prod(block) if in_place else WINDOW


def _is_usable(site: Memory, role: str, view: View) -> bool:
    """Whether a kernel at `site` can take the view as it lies."""
    if isinstance(view, ScaledView) or not _suits_kernel(role, view.layout):
        return False
    memory, alignment = view.memory, view.layout.dtype.alignment
    if isinstance(memory, DeviceMemory):
        return isinstance(site, DeviceMemory) and memory.device is site.device
    return isinstance(site, HostMemory) and isinstance(memory, HostMemory) and not memory.pointer % alignment


@lru_cache(maxsize=1024)
def _suits_kernel(role: str, layout: Layout) -> bool:
    element, shape, strides = layout.element, layout.shape, layout.logical_strides
    if strides is None or layout.offset or element != device_element(layout.dtype):
        return False
    if role == "real" and layout.dtype not in _REAL:
        return False
    moves = [stride for size, stride in zip(shape, strides) if size > 1]
    if role in _PER_VALUE or element.packed:
        columns = shape[-1] if shape else 1
        if (columns > 1 and moves.pop() != element.step) or (element.packed and columns % 2):
            return False
    return all(move >= 0 and not move % (element.step * element.per_byte) for move in moves)


@lru_cache(maxsize=1024)
def _plan(
    kernel: Kernel, block: Index, operands: tuple[tuple[str, Layout], ...], rule: Rule | None, saturate: bool
) -> tuple[ScaledPlan, list[list[tuple[str, int]]]]:
    """The plan, and the byte at which each run of it starts in each operand."""
    layouts = dict(operands)
    per_value, per_block = ([r for r in roles if r in layouts] for roles in (_PER_VALUE, ("scales", "zero_points")))
    roles, shape = per_value + per_block, layouts["real"].shape

    def strides(roles: list[str], axis: int) -> Index:
        return tuple([layouts[role].steps[axis] if layouts[role].shape[axis] > 1 else 0 for role in roles])

    axes = [Axis(*sizes, strides(per_value, at), strides(per_block, at)) for at, sizes in enumerate(zip(shape, block))]
    columns = axes.pop() if axes else Axis(1, 1, (), (0,) * len(per_block))
    found = runs([*axes, columns._replace(per_value=tuple([layouts[role].element.step for role in per_value]))])
    own = {role: Operand(layouts[role].element, each) for role, each in zip(roles, found.strides)}
    factor: Literal["scale", "divisor"] | None = (
        "scale" if "tensor_scale" in layouts else "divisor" if "tensor_divisor" in layouts else None
    )
    arguments = own["real"], own.get("values"), own["scales"], own.get("zero_points"), rule, factor, saturate
    starts = [
        [(role, offset // layouts[role].element.per_byte) for role, offset in zip(roles, each)]
        for each in found.offsets
    ]
    return ScaledPlan(kernel, found.shape, found.block, *arguments), starts
