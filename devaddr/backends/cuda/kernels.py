"""Plans as launches of `transform.cu`, which is compiled once for each pair of types."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from devaddr.backends.cuda import nvrtc
from devaddr.backends.cuda.driver import Context, cu
from devaddr.dtypes import DType
from devaddr.layout import tiling
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan
from devaddr.layout.tiling import Image, Job

_SOURCE = Path(__file__).with_name("transform.cu")
_CAST = Path(__file__).parents[2] / "engine" / "native" / "cast.h"

# The structs of transform.cu.
_IMAGE = "2IQ" * tiling.ROW_RANK + "8I"
_JOB = struct.Struct("<3Q2I" + _IMAGE * 2 + "8H" * tiling.TILE_RANK + "3QI2H" * tiling.GRID_RANK + "3H2x")
_HEADER = struct.Struct("<2Q" + "5i4x" * 2)
_CALL_BYTES = 32
_JOBS = (4096 - _CALL_BYTES - _HEADER.size) // _JOB.size  # what every driver accepts as parameters
_Arguments = ctypes.c_uint64 * 6  # a `Call`, then the pointers to both parameters


class Variant(NamedTuple):
    """All that a compiled kernel depends on, as the macros of transform.cu."""

    src_type: str
    src_packed: int
    dst_type: str
    dst_packed: int
    group: int

    @staticmethod
    def of(src: Element, dst: Element) -> Variant:
        if src.dtype is dst.dtype:
            source = target = f"Fixed<Int<u{8 * tiling.word(src)}>>"
        else:
            source, target = _type(src.dtype), _type(dst.dtype)
        return Variant(source, int(src.packed), target, int(dst.packed), tiling.group(src, dst))


@cache
def build(variant: Variant, capability: int) -> bytes:
    macros = {name.upper(): value for name, value in variant._asdict().items()}
    for name in ("THREADS", "SLOTS", "TILE_RANK", "ROW_RANK", "GRID_RANK"):
        macros[name] = getattr(tiling, name)
    macros |= {"JOBS": _JOBS, "JOB_BYTES": _JOB.size}
    return nvrtc.compile(_SOURCE.read_text(), {_CAST.name: _CAST.read_text()}, macros, capability)


class Kernels:
    """The kernels loaded on one device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._capability = 10 * major + minor
        self._functions: dict[Variant, Any] = {}
        self._loading = threading.Lock()

    def launch(self, stream: int, plan: Plan, dst: int, src: int, saturate: bool, flag: int) -> None:
        """Queue a plan on `stream`. If `dst` is 0, nothing is written but the flag.

        If a value overflows and `flag` is not 0, a nonzero 32-bit word is stored there.
        """
        variant, writing, checking = plan.compiled(_program)
        for batch, blocks, shared_bytes, parity in writing if dst else checking:
            function = self._functions.get(variant) or self._load(variant)
            arguments = _Arguments(dst, src, flag, saturate | parity << 32, 0, ctypes.addressof(batch))
            arguments[4] = call = ctypes.addressof(arguments)
            shape = (blocks, 1, 1, tiling.THREADS, 1, 1)
            self._context(cu.cuLaunchKernel, function, *shape, shared_bytes, stream, call + _CALL_BYTES, 0)

    def _load(self, variant: Variant) -> Any:
        with self._loading:
            if variant not in self._functions:
                module = self._context(cu.cuModuleLoadData, build(variant, self._capability))
                self._functions[variant] = self._context(cu.cuModuleGetFunction, module, b"transform")
            return self._functions[variant]


class _Launch(NamedTuple):
    batch: ctypes.Array[ctypes.c_char]
    blocks: int
    shared_bytes: int
    parity: int = 0  # which half of a shared byte it writes


def _program(plan: Plan) -> tuple[Variant, list[_Launch], list[_Launch]]:
    """The kernel, the launches that run the plan, and those that only look for overflow."""
    copies, zeros = tiling.schedule(plan)
    copies.sort(key=lambda job: -job.blocks)  # a block finds its job by a linear search
    stages = [zeros, copies] if plan.layered else [copies + zeros]
    writing = [launch for jobs in stages for launch in _launches(plan, jobs)]
    checking = [launch for launch in _launches(plan, copies) if not launch.parity]
    return Variant.of(plan.src, plan.dst), writing, checking


def _launches(plan: Plan, jobs: Sequence[Job]) -> Iterator[_Launch]:
    reaches = [box.reach("src") for box in plan.copies] or [(0, 0)]
    low = min(low for low, _ in reaches) // plan.src.per_byte
    high = max(high for _, high in reaches) // plan.src.per_byte + plan.src.step
    header = _HEADER.pack(low, high, *_fields(plan.src.dtype), *_fields(plan.dst.dtype))
    for batch in _batches(jobs):
        data = header + b"".join(_pack(job, plan.src, plan.dst) for job in batch)
        launch = _Launch(
            ctypes.create_string_buffer(data, _HEADER.size + _JOBS * _JOB.size),
            sum(job.blocks for job in batch),
            max(_nbytes(job.tile.src, plan.src) + _nbytes(job.tile.dst, plan.dst) for job in batch),
        )
        yield launch
        if plan.dst.packed and any(job.splits_bytes for job in batch):
            yield launch._replace(parity=1)


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    for job in jobs:
        if len(batch) == _JOBS or job.blocks + sum(other.blocks for other in batch) > tiling.MAX_BLOCKS:
            yield batch
            batch = []
        batch.append(job)
    if batch:
        yield batch


def _pack(job: Job, src: Element, dst: Element) -> bytes:
    tile = job.tile
    span = tile.src.run + sum((size - 1) * stride for size, stride in tile.src.rows) if tile.src else 0
    fields = [job.src, job.dst, span, job.blocks, _nbytes(tile.src, src)]
    reading = tile.src or tile.dst
    fields += _image(reading, -(-reading.run // (tiling.word(src) * src.per_byte)))
    ends = 2 * (tiling.SECTOR * dst.per_byte - tiling.word(dst))
    fields += _image(tile.dst, min(tile.dst.run, ends) // tiling.word(dst))
    for loop in tile.loops:
        fields += [loop.size, loop.lanes * loop.warps, loop.src, loop.dst]
        fields += [loop.first_lane.bit_length() - 1, loop.lanes - 1]
        fields += [(loop.first_warp // loop.lanes).bit_length() - 1, (loop.warps - 1) * loop.lanes]
    fields += [0] * 8 * (tiling.TILE_RANK - len(tile.loops))
    for axis in job.grid:
        fields += [-(-(2**63) // axis.tiles), axis.src, axis.dst, axis.tiles, axis.extent, axis.overlap]
    fields += [0] * 6 * (tiling.GRID_RANK - len(job.grid))
    return _JOB.pack(*fields, len(job.grid), tile.grouped, tile.blank)


def _image(image: Image, words: int) -> list[int]:
    fields, skew = [], 0
    for size, stride in (*image.rows, *[(1, 0)] * (tiling.ROW_RANK - len(image.rows))):
        fields += [*_divisor(size), stride]
        skew |= stride & 0xFF
    return [*fields, *_divisor(image.slots), *_divisor(words), image.height, image.run, image.pitch, skew]


def _divisor(size: int) -> tuple[int, int]:
    return size, -(-(2**31) // size)


def _nbytes(image: Image | None, element: Element) -> int:
    return image.height * image.pitch // element.per_byte if image else 0


def _fields(dtype: DType) -> tuple[int, ...]:
    return dtype.bits, dtype.signed, dtype.mantissa, dtype.bias, dtype.specials


def _type(dtype: DType) -> str:
    """The C++ type of a dtype, or of its parts."""
    if dtype.kind == "bool":
        return "Fixed<Bool>"
    if dtype.kind == "int":
        return "NarrowInt" if dtype.bits < 8 else f"Fixed<Int<{'i' if dtype.signed else 'u'}{dtype.bits}>>"
    if dtype.bits <= 8:
        return "Quick<NarrowFloat<true>>" if dtype.signed else "NarrowFloat<false>"
    if dtype.bits == 16:
        return "Fixed<Half>" if dtype.mantissa == 10 else "Quick<Fixed<BFloat16>>"
    return f"Fixed<Float{dtype.bits}>"
