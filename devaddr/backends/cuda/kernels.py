"""Plans as launches of `transform.cu`, which is compiled once for each pair of types."""

from __future__ import annotations

import ctypes
from functools import cache, partial
from typing import Any, NamedTuple

from devaddr import _core
from devaddr.backends.cuda import sources
from devaddr.backends.cuda.driver import Context, cu
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan

_CALL_BYTES = 40
_MOST_ALONG_Y = 65535  # blocks
_Arguments = ctypes.c_uint64 * 7  # a `Call`, then the pointers to both parameters


class Variant(NamedTuple):
    """All that a compiled kernel depends on, as the macros of transform.cu."""

    src_type: str
    src_packed: int
    dst_type: str
    dst_packed: int
    dst_fields: str
    group: int  # as in warps.h

    @staticmethod
    @cache
    def of(src: Element, dst: Element) -> Variant:
        if src.dtype is dst.dtype:
            source = target = f"Int<u{8 * _word(src)}>"
        else:
            source, target = sources.type_name(src.dtype), sources.type_name(dst.dtype)
        is_compiled_in = target == "Float8" and dst.dtype.name in ("float8_e4m3fn", "float8_e5m2")
        fields = sources.initializer(dst.dtype) if is_compiled_in else "batch.dst"
        group = min(4, sources.VECTOR // max(_word(src), _word(dst)))
        return Variant(source, int(src.packed), target, int(dst.packed), fields, group)


@cache
def build(variant: Variant, capability: int) -> bytes:
    """The compiled kernel. Needs no driver."""
    macros = {name.upper(): value for name, value in variant._asdict().items()}
    return sources.compile("transform", macros, capability)


def schedule(plan: Plan) -> _core.CudaSchedule:
    """The tiles of a plan. Needs no driver."""
    src, dst = ((side.step, _word(side), side.per_byte, *sources.fields(side.dtype)) for side in (plan.src, plan.dst))
    return _core.CudaSchedule(src, dst, plan.copies, plan.zeros, plan.layered)


class _Launch(NamedTuple):
    function: Any
    batch: ctypes.Array[ctypes.c_char]
    blocks: int
    threads: int
    shared_bytes: int


class Kernels:
    """The kernels loaded on one device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._processors = context.attribute("MULTIPROCESSOR_COUNT")
        self._functions: dict[Variant, Any] = {}

    def launch(
        self, stream: int, plan: Plan, dst: int, src: int, saturate: bool, flag: int, table: int = 0, pages: int = 1
    ) -> None:
        """Queue a plan on `stream`. If `dst` is 0, nothing is written but the flag.

        If a value overflows and `flag` is not 0, a nonzero 32-bit word is stored there. If `table` is not 0, the
        plan runs at each of the `pages` pairs of offsets there.
        """
        for function, batch, blocks, threads, shared_bytes in plan.compiled(self._writing if dst else self._checking):
            arguments = _Arguments(dst, src, flag, table, pages | saturate << 32, 0, ctypes.addressof(batch))
            arguments[5] = call = ctypes.addressof(arguments)
            along_z = -(-pages // _MOST_ALONG_Y)
            shape = (blocks, -(-pages // along_z), along_z, threads, 1, 1)
            self._context(cu.cuLaunchKernel, function, *shape, shared_bytes, stream, call + _CALL_BYTES, 0)

    def _writing(self, plan: Plan) -> list[_Launch]:
        return self._launches(plan, writes=True)

    def _checking(self, plan: Plan) -> list[_Launch]:
        return self._launches(plan, writes=False)

    def _launches(self, plan: Plan, writes: bool) -> list[_Launch]:
        variant = Variant.of(plan.src, plan.dst)
        launches = schedule(plan).launches(partial(self._resident, variant), writes)
        return [
            _Launch(self._function(variant), ctypes.create_string_buffer(batch), *rest) for batch, *rest in launches
        ]

    def _resident(self, variant: Variant, threads: int, shared_bytes: int) -> int:
        """How many blocks the device runs at once."""
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return self._processors * int(self._context(occupancy, self._function(variant), threads, shared_bytes))

    def _function(self, variant: Variant) -> Any:
        if variant not in self._functions:
            # No lock, which a fork or a signal handler could find taken: two threads may both load it.
            image = build(variant, self._context.capability)
            self._functions[variant] = sources.load(self._context, image, "transform")
        return self._functions[variant]


def _word(element: Element) -> int:
    """The size of what is cast at once, in the element's unit: complex numbers go part by part."""
    return element.step // (2 if element.dtype.kind == "complex" else 1)
