"""`Route`: how one tensor gets into another, wherever the two lie.

Within the host, or within one device, that is one plan. Between two places, the tensor crosses in a
*wire* layout, the smallest that both ends can handle, one window of bytes at a time: the source
produces the window, it is copied, and the destination consumes it. An end that already has the
wire layout skips its step. So extra memory is a few windows, whatever the tensor's size.

A file, or a device with no kernel, can only copy ranges of bytes. If a view there has gaps, its own layout is the
wire, and only the ranges that it touches are copied. A range with gaps is read before it is written.
But a checkpoint that is in the page cache is converted straight from its mapping, as host memory is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from devaddr._core import Block
from devaddr.backends.protocol import Backend
from devaddr.layout.box import Side
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.pieces import Piece, Range, pieces
from devaddr.layout.plan import Plan, plan, window
from devaddr.layout.views import broadcast, without_repeats
from devaddr.runtime import registry
from devaddr.runtime.extent import SECTOR
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.pipeline import Pipeline, Routine
from devaddr.runtime.state import DeviceMemory, DeviceState, Memory, block_memory, one_hop, space_and_address
from devaddr.runtime.storage import View
from devaddr.transfer import mapped

WINDOW = 4 << 20
_IN_FLIGHT = 3
_RELAY_WINDOW = 32 << 20
_KERNEL_COST = 16 << 10  # bytes that a conversion on the device must save on the bus
_ALWAYS_STAGED = 16 << 10  # bytes; staging so few is quicker than asking the driver if they are pinned
MOST_STAGED_AHEAD = 32 << 20  # bytes of staging for a transfer that is queued all at once
_MOST_STAGED_AT_ONCE = 256 << 10  # bytes that an async upload may convert on the caller's thread
_LONGEST_GAP = 256 << 10  # bytes that cross a bus in the time that it takes to start another copy
_HOST = HostMemory(0)


class Route:
    """The steps of one copy.

    It uses the views' current memory, so only an operation that has entered their storages may make one.
    """

    def __init__(self, dst: View, src: View, in_place: bool = False) -> None:
        """`in_place` says that `dst` is the tensor's own memory, so a failure midway damages its values."""
        if not src.storage.exposed and src.layout.dense and src.layout.same(dst.layout):
            dst, src = dst.as_bytes(), src.as_bytes()  # the source's padding is zero, so a byte copy is right
        self.dst, self.dst_layout, self.src, self.src_layout = dst.memory, dst.layout, src.memory, src.layout
        if isinstance(self.src, FileMemory) and not _is_read_as_it_lies(dst, src):
            self.src = mapped.pages_of(self.src, src.layout.reach[1]) or self.src
        self._in_place = in_place and not isinstance(self.dst, FileMemory)  # a file is written as a draft
        self.local = _together(self.dst, self.src) and (_verbatim(src.layout, dst.layout) or converts(self.dst))
        self.wire = self.produce = self.consume = None
        self.bounces = not self.local and not one_hop(self.dst, self.src)
        if self.local:
            return
        if (values := without_repeats(src.layout)) is not src.layout and converts(self.src) and converts(self.dst):
            self.src_layout, self.wire = values, _narrower(dst.layout, values)  # each value crosses once
            self.produce = plan(values, self.wire)
            self.consume = plan(broadcast(self.wire, dst.layout.shape)[0], dst.layout)
            return
        stages_src, stages_dst = (
            _needs_staging(self.src, src.layout, self.dst),
            _needs_staging(self.dst, dst.layout, self.src),
        )
        if wire := choose_wire(self.dst, dst.layout, self.src, src.layout, staged=stages_src or stages_dst):
            self.wire = wire
            produces, consumes = _steps(self.dst, dst.layout, self.src, src.layout, wire)
            self.produce = plan(src.layout, wire) if produces or stages_src else None
            self.consume = plan(wire, dst.layout) if consumes or stages_dst else None

    def only_enqueues(self, backend: Backend) -> bool:
        """Whether `run` only queues work on `backend`, and so takes little of the caller's time."""
        dst, src = self.dst, self.src
        if self.local:
            return _on(dst, backend) and not self._overlap()
        if not self.wire or not self.wire.dense or self.bounces:
            return False
        staged = self.wire.nbytes if self.produce or self.consume else 0
        if isinstance(src, HostMemory) and self.produce:
            return _on(dst, backend) and max(staged, self.src_layout.nbytes) <= _MOST_STAGED_AT_ONCE
        runner = src if isinstance(dst, HostMemory) else dst
        return _on(runner, backend) and staged <= MOST_STAGED_AHEAD and (runner is src or not self.produce)

    def run(self, pipeline: Pipeline, saturate: bool) -> None:
        """A source that overlaps the destination is copied to temporary memory first, unless it is the destination."""
        if not self._overlap():
            self.run_apart(pipeline, saturate)
        elif _distance(self.dst, self.src) or not _verbatim(self.src_layout, self.dst_layout):
            copy = aside(pipeline, View.of(self.src, self.src_layout))
            Route(View.of(self.dst, self.dst_layout), copy, self._in_place).run_apart(pipeline, saturate)

    def run_apart(self, pipeline: Pipeline, saturate: bool) -> None:
        """`run`, for a source and a destination that share no element, even if their ranges interleave."""
        if self.local:
            self._run_local(pipeline, saturate)
        elif not self.wire:
            self._relay(pipeline, saturate)
        elif not self.wire.dense and self.consume:
            self._read_pieces(pipeline, self.consume, self.dst, saturate)
        elif not self.wire.dense and self.produce:
            self._write_pieces(pipeline, self.produce, saturate)
        elif not (self.produce or self.consume or self.bounces):
            pipeline.began |= self._in_place
            pipeline.copy(self.dst, self.src, self.wire.nbytes)
        else:
            self._stream(pipeline, self.produce, self.consume, self.dst, self.wire, saturate)

    def _overlap(self) -> bool:
        distance = _distance(self.dst, self.src)
        low, high = self.dst_layout.clash(self.src_layout)
        return distance is not None and low < distance < high

    def _run_local(self, pipeline: Pipeline, saturate: bool) -> None:
        pipeline.began |= self._in_place
        if _verbatim(self.src_layout, self.dst_layout):
            pipeline.copy(self.dst, self.src, self.dst_layout.nbytes)
        else:
            mapped.convert(pipeline, plan(self.src_layout, self.dst_layout), self.dst, self.src, saturate)

    def _stream(
        self, pipeline: Pipeline, produce: Plan | None, consume: Plan | None, dst: Memory, wire: Layout, saturate: bool
    ) -> None:
        """Copy a dense wire layout one window at a time, with several windows in flight."""
        whole = wire.nbytes <= WINDOW
        if consume and consume.has_zeros and not whole:
            pipeline.began |= self._in_place
            pipeline.convert(consume.only_zeros, dst, dst)
        for start, stop in windows(wire, WINDOW):
            first = produce if whole or not produce else window(produce, "dst", start, stop)
            last = consume if whole or not consume else window(consume, "src", start, stop)
            if not last or last.size or last.has_zeros:
                pipeline.start(self._cross(pipeline, first, last, dst, start, stop - start, saturate), _IN_FLIGHT)

    def _read_pieces(self, pipeline: Pipeline, consume: Plan, dst: Memory, saturate: bool) -> None:
        """Read a source with gaps that can only be copied by ranges: stage each piece, then convert it."""

        def read(piece: Piece) -> Routine:
            blocks = [_scratch(pipeline, piece.nbytes, _HOST, dst, self.src)]
            staging = block_memory(blocks[0])
            yield from gather(pipeline, staging, self.src, piece.ranges)
            source = staging
            if isinstance(dst, DeviceMemory):
                blocks.append(_scratch(pipeline, piece.nbytes, dst, staging))
                pipeline.copy(source := block_memory(blocks[-1]), staging, piece.nbytes)
            pipeline.began |= self._in_place
            pipeline.convert(piece.plan, dst, source, saturate)
            if isinstance(dst, DeviceMemory):
                yield dst.device
            for block in blocks:
                pipeline.release(block)

        if consume.has_zeros:
            pipeline.began |= self._in_place
            pipeline.convert(consume.only_zeros, dst, dst)
        for piece in pieces(consume, "src", _longest_gap(self.src), WINDOW):
            pipeline.start(read(piece), _IN_FLIGHT)

    def _write_pieces(self, pipeline: Pipeline, produce: Plan, saturate: bool) -> None:
        """Write a destination with gaps that can only be copied by ranges: read, update and write back each piece."""

        def write(piece: Piece) -> Routine:
            blocks = [_scratch(pipeline, piece.nbytes, _HOST, src, self.dst)]
            staging = block_memory(blocks[0])
            with_gaps = [each for each in piece.ranges if not each.is_full]
            yield from gather(pipeline, staging, self.dst, with_gaps)
            if isinstance(src, DeviceMemory):
                blocks.append(_scratch(pipeline, piece.nbytes, src, staging))
                target = block_memory(blocks[-1])
                if with_gaps:
                    pipeline.copy(target, staging, piece.nbytes)
                pipeline.convert(piece.plan, target, src, saturate)
                pipeline.copy(staging, target, piece.nbytes)
                yield src.device
            else:
                mapped.convert(pipeline, piece.plan, staging, src, saturate)
            yield from self._scatter(pipeline, staging, piece.ranges)
            for block in blocks:
                pipeline.release(block)

        src = self.src
        for piece in pieces(produce, "dst", _longest_gap(self.dst), WINDOW):
            pipeline.start(write(piece), in_flight=1)  # pieces may overlap

    def _scatter(self, pipeline: Pipeline, staging: Memory, ranges: Sequence[Range]) -> Routine:
        pipeline.began |= self._in_place
        for start, stop, staged_at, _ in ranges:
            pipeline.copy(self.dst.at(start), staging.at(staged_at), stop - start)
        if isinstance(self.dst, DeviceMemory):
            yield self.dst.device

    def _cross(
        self,
        pipeline: Pipeline,
        produce: Plan | None,
        consume: Plan | None,
        dst: Memory,
        start: int,
        nbytes: int,
        saturate: bool,
    ) -> Routine:
        """Produce, copy and consume one window of the wire layout."""
        src, via, blocks = self.src, _device_of(dst, self.src), []

        def scratch(beside: Memory, other: Memory) -> Memory:
            blocks.append(_scratch(pipeline, nbytes, beside, other))
            return block_memory(blocks[-1])

        here = scratch(src, dst) if produce else src.at(start)
        if produce:
            mapped.convert(pipeline, produce, here, src, saturate)
            if isinstance(src, DeviceMemory) and isinstance(dst, DeviceMemory):
                yield src.device  # the copy will be on the other device's queue
        there = scratch(dst, src) if consume else dst.at(start)
        busy = yield from pipeline.carry(there, here, nbytes, via, begins=self._in_place and not consume)
        if consume and isinstance(dst, DeviceMemory):
            pipeline.began |= self._in_place
            pipeline.convert(consume, dst, there, saturate)
            busy = dst.device
        if busy:
            yield busy
        if consume and isinstance(dst, HostMemory):
            pipeline.began |= self._in_place
            pipeline.convert(consume, dst, there, saturate)
        for block in blocks:
            pipeline.release(block)

    def _relay(self, pipeline: Pipeline, saturate: bool) -> None:
        """Neither end converts, so the host does, one large window of the destination at a time."""
        layout, whole = self.dst_layout, plan(self.src_layout, self.dst_layout)
        staging = host_scratch(pipeline, min(layout.reach[1], _RELAY_WINDOW), self.dst)
        for ranges, part in cut(whole, "dst", layout, self.dst, _RELAY_WINDOW):
            pipeline.start(gather(pipeline, staging, self.dst, [each for each in ranges if not each.is_full]))
            pipeline.drain()
            if layout.dense and self.src_layout.dense:
                self._stream(pipeline, None, part, staging, self.src_layout, saturate)
            else:
                self._read_pieces(pipeline, part, staging, saturate)
            pipeline.drain()
            pipeline.start(self._scatter(pipeline, staging, ranges))
            pipeline.drain()


def _is_read_as_it_lies(dst: View, src: View) -> bool:
    """Whether a file can be read with no conversion, into the destination or into staging for a device."""
    return src.layout.dense and (isinstance(dst.memory, DeviceMemory) or _verbatim(src.layout, dst.layout))


def choose_wire(dst: Memory, dst_layout: Layout, src: Memory, src_layout: Layout, staged: bool) -> Layout | None:
    """The smallest layout that the source can produce and the destination can consume, if there is one."""

    def converters(wire: Layout) -> list[Memory]:
        """The ends that would have to convert, other than the host."""
        ends = zip((src, dst), _steps(dst, dst_layout, src, src_layout, wire))
        return [memory for memory, has_step in ends if has_step and not isinstance(memory, HostMemory)]

    def cost(wire: Layout) -> int:
        # Staging converts at no extra cost, but pinned input is not staged just to convert it.
        kernel = _KERNEL_COST if staged or wire.nbytes <= _KERNEL_COST else -1
        return wire.nbytes + kernel * bool(converters(wire))

    for memory, layout, other in (dst, dst_layout, src), (src, src_layout, dst):
        if not layout.dense and not converts(memory):
            return layout if converts(other) else None
    wires = [layout for layout in (dst_layout, src_layout) if layout.dense]
    for wire in sorted([*wires, _narrower(dst_layout, src_layout)], key=cost):
        if all(not wire.element.swapped and converts(memory) for memory in converters(wire)):
            return wire
    return None


def _narrower(dst: Layout, src: Layout) -> Layout:
    """The default format, in the smaller of the two dtypes."""
    return device_layout(src.shape, min(dst.dtype, src.dtype, key=lambda dtype: (dtype.itemsize, dtype.bits)), PLAIN)


def _steps(dst: Memory, dst_layout: Layout, src: Memory, src_layout: Layout, wire: Layout) -> tuple[bool, bool]:
    """Whether the source must produce the wire layout, and whether the destination must consume it."""
    if not wire.dense:
        return converts(src), converts(dst)
    produces = not (src_layout.same(wire) or _verbatim(src_layout, wire))
    consumes = not (wire.same(dst_layout) or _verbatim(wire, dst_layout))
    if produces or consumes or _verbatim(src_layout, dst_layout):
        return produces, consumes
    at_source = isinstance(src, HostMemory) or isinstance(dst, FileMemory)
    return at_source, not at_source  # the same layout, but someone must zero its padding


def aside(pipeline: Pipeline, view: View) -> View:
    """A copy of `view` in temporary memory, which lasts until the operation ends."""
    values, memory = without_repeats(view.layout), view.memory
    layout = values if values.dense else values.plain
    beside = memory if converts(memory) or (isinstance(memory, DeviceMemory) and layout is view.layout) else _HOST
    copy = View.of(block_memory(_scratch(pipeline, layout.nbytes, beside, memory)), layout)
    Route(copy, view.part(values, 0)).run_apart(pipeline, saturate=False)
    pipeline.drain()
    return copy if values is view.layout else copy.part(*broadcast(layout, view.layout.shape))


def _longest_gap(memory: Memory) -> int:
    """The longest gap between two runs, in bytes, that is cheaper to copy than to skip."""
    return SECTOR if isinstance(memory, FileMemory) else _LONGEST_GAP


def cut(whole: Plan, side: Side, layout: Layout, memory: Memory, most: int) -> Iterator[Piece]:
    """A plan in parts, each of which touches at most `most` bytes of the `layout` on one side."""
    if not layout.dense:
        return pieces(whole, side, _longest_gap(memory), most)
    return (Piece([Range(*ends, 0, True)], window(whole, side, *ends)) for ends in windows(layout, most))


def gather(pipeline: Pipeline, staging: Memory, src: Memory, ranges: Sequence[Range]) -> Routine:
    """Copy the ranges of a piece to its buffer on the host."""
    for start, stop, staged_at, _ in ranges:
        pipeline.copy(staging.at(staged_at), src.at(start), stop - start)
    if ranges and isinstance(src, DeviceMemory):
        yield src.device


def windows(layout: Layout, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of bytes that cover a dense layout, cut between its largest slices that fit."""
    strides = (stride // layout.element.per_byte for stride in layout.strides)
    unit = max((stride for stride in strides if stride <= most), default=1) or 1
    size = most if layout.nbytes <= most else most - most % max(unit, layout.element.step)
    return ((start, min(start + size, layout.nbytes)) for start in range(0, layout.nbytes, size))


def _verbatim(src: Layout, dst: Layout) -> bool:
    """Whether a copy between these layouts is a plain copy of bytes."""
    alike = src.nbytes == dst.nbytes and src.element == dst.element and src.dense and dst.dense
    return alike and plan(src, dst).verbatim


def _on(memory: Memory, backend: Backend) -> bool:
    return isinstance(memory, DeviceMemory) and memory.device.backend is backend


def _together(a: Memory, b: Memory) -> bool:
    """Whether both are in host memory, or both on one device."""
    return _on(b, a.device.backend) if isinstance(a, DeviceMemory) else type(a) is type(b) is HostMemory


def _device_of(*places: Memory) -> DeviceState:
    """The first device among them, for which staging is pinned."""
    return next((place.device for place in places if isinstance(place, DeviceMemory)), None) or registry.state("cpu")


def converts(memory: Memory) -> bool:
    """Whether a plan can run on this memory: on the host, or on a device that has a kernel."""
    return bool(memory.device.backend.convert) if isinstance(memory, DeviceMemory) else type(memory) is HostMemory


def _needs_staging(memory: Memory, layout: Layout, other: Memory) -> bool:
    """Whether `memory` is host memory that must pass through pinned memory to or from the device of `other`."""
    if not isinstance(memory, HostMemory) or not isinstance(other, DeviceMemory) or not other.device.has_pinned_memory:
        return False
    if not layout.dense or (layout.nbytes <= _ALWAYS_STAGED and not memory.pooled):
        return True
    return not other.device.backend.is_pinned(memory.pointer, layout.nbytes)


def _distance(dst: Memory, src: Memory) -> int | None:
    """How many bytes after `src` the destination starts, or None if the two cannot overlap."""
    if type(dst) is not type(src) or isinstance(dst, FileMemory):
        return None
    (dst_space, dst_address), (src_space, src_address) = space_and_address(dst), space_and_address(src)
    return dst_address - src_address if dst_space == src_space else None


def host_scratch(pipeline: Pipeline, nbytes: int, other: Memory) -> HostMemory:
    """Temporary host memory, pinned for the device of `other` if that is on one."""
    memory = block_memory(_scratch(pipeline, nbytes, _HOST, other))
    assert isinstance(memory, HostMemory)
    return memory


def _scratch(pipeline: Pipeline, nbytes: int, beside: Memory, *others: Memory) -> Block:
    """Temporary memory on the device of `beside`; or if that is the host, pinned for the device of `others`."""
    if isinstance(beside, DeviceMemory):
        return pipeline.scratch(nbytes, beside.device, on_host=False)
    assert not isinstance(beside, FileMemory)
    return pipeline.scratch(nbytes, _device_of(*others), on_host=True)
