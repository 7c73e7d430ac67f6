"""Plans as launches of `transform.cu`, which is compiled once for each pair of types."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from devaddr.backends.cuda import sources
from devaddr.backends.cuda.driver import Context, cu
from devaddr.backends.cuda.tiling.images import ROW_RANK, SECTOR, SLOTS, THREADS, VECTOR, Image, word
from devaddr.backends.cuda.tiling.jobs import GRID_RANK, Job, schedule
from devaddr.backends.cuda.tiling.tiles import PARTS
from devaddr.backends.cuda.tiling.warps import TILE_RANK, WARP, Loop, group
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan

# The structs of transform.cu.
_IMAGE, _LOOP, _PART = "3I" * ROW_RANK + "2I4H", "2B4H4B", f"{2 + TILE_RANK}H"
_JOB = struct.Struct("<2Q" + _IMAGE * 2 + "5I" + _LOOP * TILE_RANK + _PART * PARTS + "H6B")
_AXIS = struct.Struct("<QqQI2H")
_HEADER = struct.Struct("<2Q10i4H")
_JOBS, _AXES = 13, GRID_RANK  # with a `Call`, they fill the 4 KiB of parameters that every driver accepts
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
    group: int

    @staticmethod
    def of(src: Element, dst: Element) -> Variant:
        if src.dtype is dst.dtype:
            source = target = f"Int<u{8 * word(src)}>"
        else:
            source, target = sources.type_name(src.dtype), sources.type_name(dst.dtype)
        is_compiled_in = target == "Float8" and dst.dtype.name in ("float8_e4m3fn", "float8_e5m2")
        fields = sources.initializer(dst.dtype) if is_compiled_in else "batch.dst"
        return Variant(source, int(src.packed), target, int(dst.packed), fields, group(src, dst))


@cache
def build(variant: Variant, capability: int) -> bytes:
    """The compiled kernel. Needs no driver."""
    macros = {name.upper(): value for name, value in variant._asdict().items()}
    macros |= {"THREADS": THREADS, "SLOTS": SLOTS, "TILE_RANK": TILE_RANK, "ROW_RANK": ROW_RANK}
    macros |= {"PARTS": PARTS, "JOBS": _JOBS, "AXES": _AXES, "JOB_BYTES": _JOB.size}
    return sources.compile("transform", macros, capability)


class _Launch(NamedTuple):
    function: Any
    batch: ctypes.Array[ctypes.c_char]
    blocks: int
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
        writing, checking = plan.compiled(self._program)
        for function, batch, blocks, shared_bytes in writing if dst else checking:
            arguments = _Arguments(dst, src, flag, table, pages | saturate << 32, 0, ctypes.addressof(batch))
            arguments[5] = call = ctypes.addressof(arguments)
            along_z = -(-pages // _MOST_ALONG_Y)
            shape = (blocks, -(-pages // along_z), along_z, THREADS, 1, 1)
            self._context(cu.cuLaunchKernel, function, *shape, shared_bytes, stream, call + _CALL_BYTES, 0)

    def _program(self, plan: Plan) -> tuple[list[_Launch], list[_Launch]]:
        """The launches that run a plan, and those that only look for overflow."""
        stages = schedule(plan)
        writing = [launch for jobs in stages for launch in self._launches(plan, jobs)]
        return writing, list(self._launches(plan, [job for job in stages[-1] if job.tile.src]))

    def _launches(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[_Launch]:
        for batch in _batches(jobs):
            function = self._function(Variant.of(plan.src, plan.dst))
            shared = max(_nbytes(job.tile.src, plan.src) + _nbytes(job.tile.dst, plan.dst) for job in batch)
            occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            resident = self._processors * self._context(occupancy, function, THREADS, shared)
            blocks = _blocks([job.tiles for job in batch], resident)
            yield _Launch(function, ctypes.create_string_buffer(_pack(plan, batch, blocks)), sum(blocks), shared)

    def _function(self, variant: Variant) -> Any:
        if variant not in self._functions:
            # No lock, which a fork or a signal handler could find taken: two threads may both load it.
            image = build(variant, self._context.capability)
            self._functions[variant] = sources.load(self._context, image, "transform")
        return self._functions[variant]


def _batches(jobs: Sequence[Job]) -> list[list[Job]]:
    batches: list[list[Job]] = []
    for job in jobs:
        if not batches or len(batches[-1]) == _JOBS or sum(len(each.grid) for each in (*batches[-1], job)) > _AXES:
            batches.append([])
        batches[-1].append(job)
    return batches


def _blocks(tiles: Sequence[int], resident: int) -> list[int]:
    """How many blocks each job gets: as few as keep the device full, in whole waves."""
    room = max(resident - len(tiles), 1)  # each job rounds up
    waves = -(-sum(tiles) // (room * WARP))
    each = -(-sum(tiles) // (room * waves))
    return [-(-count // each) for count in tiles]


def _pack(plan: Plan, batch: Sequence[Job], blocks: Sequence[int]) -> bytes:
    lows, highs = zip(*[box.reach("src") for box in plan.copies] or [(0, 0)])
    low, high = min(lows) // plan.src.per_byte, max(highs) // plan.src.per_byte + plan.src.step
    header = _HEADER.pack(low, high, *sources.fields(plan.src.dtype), *sources.fields(plan.dst.dtype), *range(4))
    jobs = axes = b""
    for job, count in zip(batch, blocks):
        jobs += _job(plan, job, count, len(axes) // _AXIS.size)
        for axis in job.grid:
            axes += _AXIS.pack(-(-(2**63) // axis.tiles), axis.src, axis.dst, axis.tiles, axis.step, axis.overlap)
    return header + jobs.ljust(_JOBS * _JOB.size, b"\0") + axes.ljust(_AXES * _AXIS.size, b"\0")


def _job(plan: Plan, job: Job, blocks: int, first_axis: int) -> bytes:
    src, dst, tile = plan.src, plan.dst, job.tile
    ends = min(tile.dst.run, 2 * (SECTOR * dst.per_byte - word(dst))) // word(dst)
    fields = [job.src, job.dst, *_image(tile.src or tile.dst), *_image(tile.dst), *sources.divisor(ends)]
    fields += [tile.src.span if tile.src else 0, job.tiles, blocks]
    for loop in tile.loops:
        fields += _loop(loop)
    fields += [0] * 10 * (TILE_RANK - len(tile.loops))
    for part in tile.parts:
        fields += [part.src, part.dst, *part.sizes]
    fields += [0] * (2 + TILE_RANK) * (PARTS - len(tile.parts))
    fields += [_nbytes(tile.src, src) // VECTOR, first_axis, len(job.grid), len(tile.parts)]
    return _JOB.pack(*fields, tile.grouped, tile.blank, tile.halo)


def _loop(loop: Loop) -> list[int]:
    step = loop.lanes * loop.warps
    moves = (step * stride % 2**16 for stride in (abs(loop.src), loop.dst))  # one that does not fit is never made
    lanes = _log2(loop.first_lane), loop.lanes - 1
    strides = loop.src < 0, abs(loop.src), loop.dst
    return [_log2(step), *strides, *moves, *lanes, _log2(loop.first_warp // loop.lanes), step - loop.lanes]


def _image(image: Image) -> list[int]:
    fields, skew = [], 0
    for size, stride in (*image.rows, *[(1, 0)] * (ROW_RANK - len(image.rows))):
        fields += [*sources.divisor(size), stride]
        skew |= stride & 0xFF
    return [*fields, *sources.divisor(image.slots), image.height, image.run, image.pitch, skew]


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _nbytes(image: Image | None, element: Element) -> int:
    return image.height * image.pitch // element.per_byte if image else 0
