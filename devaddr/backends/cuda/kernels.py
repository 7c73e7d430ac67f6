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
_AXIS, _IMAGE, _LOOP = "3QI2H", "3I" * tiling.ROW_RANK + "6I", "6H4B"
_JOB = struct.Struct("<2Q" + _AXIS * tiling.GRID_RANK + _IMAGE * 2 + "2I" + _LOOP * tiling.TILE_RANK + "4I3H2x")
_HEADER = struct.Struct("<2Q" + "5i4x" * 2)
_CALL_BYTES = 32
_JOBS = (4096 - _CALL_BYTES - _HEADER.size) // _JOB.size  # what every driver accepts as parameters
_BATCH_BYTES = _HEADER.size + _JOBS * _JOB.size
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
            source = target = f"Int<u{8 * tiling.word(src)}>"
        else:
            source, target = _type(src.dtype), _type(dst.dtype)
        return Variant(source, int(src.packed), target, int(dst.packed), tiling.group(src, dst))


@cache
def build(variant: Variant, capability: int) -> bytes:
    """The compiled kernel. Needs no driver."""
    macros = {name.upper(): value for name, value in variant._asdict().items()}
    for name in ("THREADS", "SLOTS", "TILE_RANK", "ROW_RANK", "GRID_RANK"):
        macros[name] = getattr(tiling, name)
    macros |= {"JOBS": _JOBS, "JOB_BYTES": _JOB.size}
    return nvrtc.compile(_SOURCE.read_text(), {_CAST.name: _CAST.read_text()}, macros, capability)


class _Launch(NamedTuple):
    function: Any
    batch: ctypes.Array[ctypes.c_char]
    blocks: int
    shared_bytes: int
    parity: int = 0  # which half of a shared byte it writes


class Kernels:
    """The kernels loaded on one device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._capability = 10 * major + minor
        self._processors = context.attribute("MULTIPROCESSOR_COUNT")
        self._functions: dict[Variant, Any] = {}
        self._loading = threading.Lock()

    def launch(self, stream: int, plan: Plan, dst: int, src: int, saturate: bool, flag: int) -> None:
        """Queue a plan on `stream`. If `dst` is 0, nothing is written but the flag.

        If a value overflows and `flag` is not 0, a nonzero 32-bit word is stored there.
        """
        writing, checking = plan.compiled(self._program)
        for function, batch, blocks, shared_bytes, parity in writing if dst else checking:
            arguments = _Arguments(dst, src, flag, saturate | parity << 32, 0, ctypes.addressof(batch))
            arguments[4] = call = ctypes.addressof(arguments)
            shape = (blocks, 1, 1, tiling.THREADS, 1, 1)
            self._context(cu.cuLaunchKernel, function, *shape, shared_bytes, stream, call + _CALL_BYTES, 0)

    def _program(self, plan: Plan) -> tuple[list[_Launch], list[_Launch]]:
        """The launches that run a plan, and those that only look for overflow."""
        copies, zeros = tiling.schedule(plan)
        stages = [zeros, copies] if plan.layered else [copies + zeros]
        writing = [launch for jobs in stages for launch in self._launches(plan, jobs)]
        return writing, [launch for launch in self._launches(plan, copies) if not launch.parity]

    def _launches(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[_Launch]:
        header = _header(plan)
        for first in range(0, len(jobs), _JOBS):
            function, batch = self._function(Variant.of(plan.src, plan.dst)), jobs[first : first + _JOBS]
            shared = max(_nbytes(job.tile.src, plan.src) + _nbytes(job.tile.dst, plan.dst) for job in batch)
            occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            resident = self._processors * self._context(occupancy, function, tiling.THREADS, shared)
            blocks = _blocks([job.tiles for job in batch], resident)
            data = header + b"".join(_pack(plan, *each) for each in zip(batch, blocks))
            launch = _Launch(function, ctypes.create_string_buffer(data, _BATCH_BYTES), sum(blocks), shared)
            yield launch
            if plan.dst.packed and any(job.splits_bytes for job in batch):
                yield launch._replace(parity=1)

    def _function(self, variant: Variant) -> Any:
        if variant not in self._functions:
            image = build(variant, self._capability)  # slow, so other threads do not wait for it
            with self._loading:
                if variant not in self._functions:
                    module = self._context(cu.cuModuleLoadData, image)
                    self._functions[variant] = self._context(cu.cuModuleGetFunction, module, b"transform")
        return self._functions[variant]


def _blocks(tiles: Sequence[int], resident: int) -> list[int]:
    """How many blocks each job gets: as few as keep the device full, in whole waves."""
    room = max(resident - len(tiles), 1)  # each job rounds up
    waves = -(-sum(tiles) // (room * tiling.WARP))
    each = -(-sum(tiles) // (room * waves))
    return [-(-count // each) for count in tiles]


def _header(plan: Plan) -> bytes:
    lows, highs = zip(*[box.reach("src") for box in plan.copies] or [(0, 0)])
    low, high = min(lows) // plan.src.per_byte, max(highs) // plan.src.per_byte + plan.src.step
    return _HEADER.pack(low, high, *_fields(plan.src.dtype), *_fields(plan.dst.dtype))


def _pack(plan: Plan, job: Job, blocks: int) -> bytes:
    src, dst, tile = plan.src, plan.dst, job.tile
    fields = [job.src, job.dst]
    for axis in job.grid:
        fields += [-(-(2**63) // axis.tiles), axis.src, axis.dst, axis.tiles, axis.extent, axis.overlap]
    fields += [0] * 6 * (tiling.GRID_RANK - len(job.grid))
    ends = min(tile.dst.run, 2 * (tiling.SECTOR * dst.per_byte - tiling.word(dst))) // tiling.word(dst)
    fields += [*_image(tile.src or tile.dst), *_image(tile.dst), *_divisor(ends)]
    for loop in tile.loops:
        step = loop.lanes * loop.warps
        move = step if step < loop.size else 0  # a step that is never taken may not fit its field
        fields += [loop.size, _log2(step), loop.src, loop.dst, move * loop.src, move * loop.dst]
        fields += [
            _log2(loop.first_lane),
            loop.lanes - 1,
            _log2(loop.first_warp // loop.lanes),
            step - loop.lanes,
        ]
    fields += [0] * 10 * (tiling.TILE_RANK - len(tile.loops))
    fields += [tile.src.span if tile.src else 0, job.tiles, blocks, _nbytes(tile.src, src) // tiling.VECTOR]
    return _JOB.pack(*fields, len(job.grid), tile.grouped, tile.blank)


def _image(image: Image) -> list[int]:
    fields, skew = [], image.run & 0xFF
    for size, stride in (*image.rows, *[(1, 0)] * (tiling.ROW_RANK - len(image.rows))):
        fields += [*_divisor(size), stride]
        skew |= stride & 0xFF
    return [*fields, *_divisor(image.slots), image.height, image.run, image.pitch, skew]


def _divisor(size: int) -> tuple[int, int]:
    return size, -(-(2**31) // size)


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _nbytes(image: Image | None, element: Element) -> int:
    return image.height * image.pitch // element.per_byte if image else 0


def _fields(dtype: DType) -> tuple[int, ...]:
    return dtype.bits, dtype.signed, dtype.mantissa, dtype.bias, dtype.specials


def _type(dtype: DType) -> str:
    """The C++ type of a dtype, or of its parts."""
    if dtype.kind == "bool":
        return "Bool"
    if dtype.kind == "int":
        return "SmallInt" if dtype.bits < 8 else f"Int<{'i' if dtype.signed else 'u'}{dtype.bits}>"
    if dtype.bits <= 8:
        return "Float8" if dtype.signed else "UFloat8"
    return "BFloat16" if dtype.mantissa == 7 else f"Float{dtype.bits}"
