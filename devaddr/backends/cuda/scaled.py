"""Scaled plans as launches of `scaled.cu`, which is compiled once for each kernel and scheme.

Here a block is the values that share a scale, and a CUDA block is a CTA.
"""

from __future__ import annotations

import ctypes
import math
import struct
from functools import cache, lru_cache
from typing import Any, NamedTuple, get_args

from devaddr.backends.cuda import regions, sources
from devaddr.backends.cuda.driver import Context, cu
from devaddr.dtypes import BYTE, resolve
from devaddr.layout.layout import Element
from devaddr.layout.scaled_plan import Operand, Rule, ScaledPlan, Triple

_JOB = struct.Struct("<" + "11Q8I" * 3 + "2Q12I")  # the struct of scaled.cu
_CALL_BYTES = 48
_Arguments = ctypes.c_uint64 * 8  # a `Call`, then the pointers to both parameters
_WARP = 32
_FLOAT32 = Element(resolve("float32"))
_EXTENT_BYTES = 12
_ABSENT = Operand(Element(BYTE), (0, 0, 0))


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    kernel: str
    real: Element
    values: Element
    scales: Element
    zero_points: Element | None
    rule: Rule | None
    tensor_factor: str | None

    @staticmethod
    def of(plan: ScaledPlan) -> Variant:
        elements = plan.real.element, (plan.values or _ABSENT).element, plan.scales.element
        zero_points = plan.zero_points.element if plan.zero_points else None
        return Variant(plan.kernel, *elements, zero_points, plan.rule, plan.tensor_factor)


@cache
def build(variant: Variant, capability: int) -> bytes:
    """The compiled kernel. Needs no driver."""
    macros: dict[str, object] = {"KERNEL": variant.kernel.upper(), "REAL_TYPE": sources.type_name(variant.real.dtype)}
    for name, element in ("VALUES", variant.values), ("SCALES", variant.scales):
        macros[f"{name}_TYPE"], macros[f"{name}_PACKED"] = sources.type_name(element.dtype), int(element.packed)
        macros[f"{name}_FIELDS"] = sources.initializer(element.dtype)
    macros["ZERO_POINTS"] = int(variant.zero_points is not None)
    macros["ZERO_POINTS_PACKED"] = int((variant.zero_points or variant.values).packed)
    macros["RULE"] = get_args(Rule).index(variant.rule) if variant.rule else -1
    macros |= {"FACTOR": (variant.tensor_factor or "no_factor").upper(), "JOB_BYTES": _JOB.size}
    return sources.compile("scaled", macros | {"CTA_SIZE": regions.THREADS, "DEPTH": regions.DEPTH}, capability)


class ScaledKernels:
    """The kernels of scaled tensors that are loaded on one device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._processors = context.attribute("MULTIPROCESSOR_COUNT")
        self._functions: dict[Variant, Any] = {}

    def launch(
        self, stream: int, plan: ScaledPlan, real: int, values: int, scales: int, zeros: int, factor: int, flag: int
    ) -> None:
        """Queue a plan on `stream`. A pointer that is absent is 0. With no `values`, "quantize" only finds scales."""
        pointers = real, values, scales, zeros, factor, flag
        tiling, parts, job = _prepare(plan, _width(plan, real, values), self._processors)
        if parts > 1 and plan.kernel == "measure":  # they merge into extents that must start empty
            self._launch(stream, plan, _pack(plan, tiling._replace(tiles=0), 1), tiling, 1, pointers)
        elif parts > 1 and plan.rule:
            if values and _has_room_for_extents(plan):
                return self._quantize_in_steps(stream, plan, *pointers)
            parts = 1
        return self._launch(stream, plan, job, tiling, parts, pointers)

    def _quantize_in_steps(
        self, stream: int, plan: ScaledPlan, real: int, values: int, scales: int, zeros: int, factor: int, flag: int
    ) -> None:
        """For blocks that several CTAs share. The extents lie where the values will, so nothing is allocated."""
        planes, rows, columns = _blocks(plan)
        strides = rows * columns * _EXTENT_BYTES, columns * _EXTENT_BYTES
        extents, at = Operand(_FLOAT32, (*strides, _EXTENT_BYTES)), values + -values % _FLOAT32.step
        self.launch(
            stream, ScaledPlan("measure", plan.shape, plan.block, plan.real, None, extents), real, 0, at, 0, 0, 0
        )
        as_real = Operand(_FLOAT32, (*strides, _FLOAT32.step))
        finding = plan._replace(shape=(planes, rows, 3 * columns), block=(1, 1, 3), real=as_real)
        self.launch(stream, finding, at, 0, scales, zeros, factor, 0)
        self.launch(stream, plan._replace(rule=None), real, values, scales, zeros, factor, flag)

    def _launch(
        self, stream: int, plan: ScaledPlan, job: Any, tiling: regions.Tiling, parts: int, pointers: tuple[int, ...]
    ) -> None:
        if (variant := Variant.of(plan)) not in self._functions:
            image = build(variant, self._context.capability)
            self._functions[variant] = sources.load(self._context, image, "convert_scaled")
        arguments = _Arguments(*pointers, 0, ctypes.addressof(job))
        arguments[6] = call = ctypes.addressof(arguments)
        shape = tiling.regions, parts, 1, regions.THREADS, 1, 1
        self._context(
            cu.cuLaunchKernel, self._functions[variant], *shape, tiling.shared_bytes, stream, call + _CALL_BYTES, 0
        )


def _width(plan: ScaledPlan, real: int, values: int) -> int:
    """The columns in a chunk: a vector of real values if all such chunks are whole and aligned, or else one."""
    width = sources.VECTOR // plan.real.element.step
    if plan.shape[2] % width or (plan.block[2] > 1 and plan.block[2] % width):
        return 1
    for operand, pointer in (plan.real, real), (plan.values or _ABSENT, values):
        strides = (stride for stride, size in zip(operand.strides[:2], plan.shape) if size > 1)
        if math.gcd(pointer * operand.element.per_byte, *strides) % (width * operand.element.step):
            return 1
    return width


def _blocks(plan: ScaledPlan) -> Triple:
    planes, rows, columns = (-(-size // block) for size, block in zip(plan.shape, plan.block))
    return planes, rows, columns


def _has_room_for_extents(plan: ScaledPlan) -> bool:
    """Whether the values start with enough contiguous bytes."""
    values, run = plan.values or _ABSENT, plan.shape[2]
    for axis in 1, 0:
        if values.strides[axis] == run:
            run *= plan.shape[axis]
    return run // values.element.per_byte >= math.prod(_blocks(plan)) * _EXTENT_BYTES + _FLOAT32.step


@lru_cache(maxsize=1024)
def _prepare(plan: ScaledPlan, width: int, processors: int) -> tuple[regions.Tiling, int, ctypes.Array[ctypes.c_char]]:
    measures = plan.kernel == "measure" or plan.rule is not None
    tiling, parts = regions.best(plan.shape, plan.block, width, measures, processors)
    return tiling, parts, _pack(plan, tiling, width)


def _pack(plan: ScaledPlan, tiling: regions.Tiling, width: int) -> ctypes.Array[ctypes.c_char]:
    cuts, values = tiling.cuts, plan.values or _ABSENT
    real_strides, values_strides = ((*each.strides[:2], each.element.step) for each in (plan.real, values))
    strides = zip(real_strides, values_strides, plan.scales.strides, (plan.zero_points or _ABSENT).strides)
    blocks = [sources.divisor(block) if cut.entries > 1 else (0, 0) for block, cut in zip(plan.block, cuts)]
    entry_strides = cuts[1].entries * cuts[2].entries, cuts[2].entries, 1
    first_threads = cuts[1].threads * cuts[2].threads, cuts[2].threads, 1
    fields: list[int] = []
    for axis, (cut, count, own_strides) in enumerate(zip(cuts, _blocks(plan), strides)):
        fields += [*sources.divisor(cut.regions, 63), *sources.divisor(cut.tiles, 63)]
        fields += [plan.shape[axis], cut.entries * plan.block[axis], count, *own_strides]
        fields += [*sources.divisor(cut.entries), *blocks[axis], entry_strides[axis], cut.tile]
        fields += [first_threads[axis].bit_length() - 1, cut.threads - 1]
    axis, by_column = tiling.axis, plan.block[2] < width
    step = cuts[axis].tile // tiling.depth
    fields += [step * real_strides[axis], step * values_strides[axis], *blocks[axis], entry_strides[axis], axis]
    lanes = math.gcd(_WARP, cuts[2].threads, -(-plan.block[2] // width) if cuts[2].entries > 1 else 0)
    fields += [step.bit_length() - 1, tiling.depth, tiling.tiles, tiling.entries, width, by_column, lanes]
    return ctypes.create_string_buffer(_JOB.pack(*fields, plan.saturate))
