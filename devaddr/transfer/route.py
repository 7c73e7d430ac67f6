"""`Route`: how one tensor gets into another, wherever the two lie.

Within the host, or within one device, that is one plan. Between two places, the tensor crosses in a
*wire* layout, the smallest that both ends can handle, one window of bytes at a time: the source
produces the window, it is copied, and the destination consumes it. An end that already has the
wire layout skips its step. So extra memory is a few windows, whatever the tensor's size.
"""

from __future__ import annotations

from collections.abc import Iterator

from devaddr._core import Block
from devaddr.backends.protocol import Backend
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_layout, host_layout
from devaddr.layout.plan import Plan, plan, window
from devaddr.runtime import registry
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.pipeline import Pipeline, Routine
from devaddr.runtime.state import DeviceMemory, DeviceState, Memory, block_memory, one_hop
from devaddr.runtime.storage import View

WINDOW = 4 << 20
_IN_FLIGHT = 3
_RELAY_WINDOW = 32 << 20
_WORTH_A_KERNEL = 16 << 10  # bytes saved on the bus
_NOT_WORTH_ASKING = 16 << 10  # bytes that are staged sooner than the driver says whether they are pinned
MOST_STAGED_AHEAD = 32 << 20  # by a download that is queued whole
_MOST_STAGED_AT_ONCE = 256 << 10  # by an upload that may not keep its caller
_HOST = HostMemory(0)


class Route:
    """It takes the two views' memory as it lies now, so only the operation that holds them may make one."""

    def __init__(self, dst: View, src: View, in_place: bool = False) -> None:
        """`in_place` says that `dst` holds someone's values, which a failure midway would damage."""
        if not src.storage.exposed and src.layout.same(dst.layout):  # its padding is zero, so its bytes will do
            dst, src = dst.as_bytes(), src.as_bytes()
        self.dst, self.dst_layout, self.src, self.src_layout = dst.memory, dst.layout, src.memory, src.layout
        self._in_place = in_place and not isinstance(self.dst, FileMemory)  # a file is written as a draft
        self.local = _together(self.dst, self.src) and (_verbatim(src.layout, dst.layout) or _converts(self.dst))
        self.wire = self.produce = self.consume = None
        self.bounces = not self.local and not one_hop(self.dst, self.src)
        if self.local:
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
        """Whether `run` needs nothing but a queue of `backend`, and little of the caller's time."""
        dst, src = self.dst, self.src
        if self.local:
            return _on(dst, backend) and not self._overlap()
        if not self.wire or self.bounces:
            return False
        staged = self.wire.nbytes if self.produce or self.consume else 0
        if isinstance(src, HostMemory) and self.produce:
            return _on(dst, backend) and max(staged, self.src_layout.nbytes) <= _MOST_STAGED_AT_ONCE
        runner = src if isinstance(dst, HostMemory) else dst
        return _on(runner, backend) and staged <= MOST_STAGED_AHEAD and (runner is src or not self.produce)

    def run(self, pipeline: Pipeline, saturate: bool) -> None:
        if self.local:
            self._run_local(pipeline, saturate)
        elif not self.wire:
            self._relay(pipeline, saturate)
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
        src, layout = self.src, self.src_layout
        if self._overlap():
            if _distance(self.dst, src) == 0 and _verbatim(layout, self.dst_layout):
                return
            layout = layout if layout.dense else host_layout(layout.shape, layout.element, PLAIN)
            src = block_memory(_scratch(pipeline, layout.nbytes, src, src))
            Route(View.of(src, layout), View.of(self.src, self.src_layout)).run(pipeline, saturate=False)
        pipeline.began |= self._in_place
        if _verbatim(layout, self.dst_layout):
            pipeline.copy(self.dst, src, self.dst_layout.nbytes)
        else:
            pipeline.convert(plan(layout, self.dst_layout), self.dst, src, saturate)

    def _stream(
        self, pipeline: Pipeline, produce: Plan | None, consume: Plan | None, dst: Memory, wire: Layout, saturate: bool
    ) -> None:
        whole = wire.nbytes <= WINDOW
        if consume and consume.zeros and not whole:
            pipeline.began |= self._in_place
            pipeline.convert(consume.only_zeros, dst, dst)
        for start, stop in windows(wire, WINDOW):
            first = produce if whole or not produce else window(produce, "dst", start, stop)
            last = consume if whole or not consume else window(consume, "src", start, stop)
            if not last or last.copies or last.zeros:
                pipeline.start(self._cross(pipeline, first, last, dst, start, stop - start, saturate), _IN_FLIGHT)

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
        """Take one window across."""
        src, blocks = self.src, []

        def scratch(beside: Memory, other: Memory) -> Memory:
            blocks.append(_scratch(pipeline, nbytes, beside, other))
            return block_memory(blocks[-1])

        here = scratch(src, dst) if produce else src.at(start)
        if produce:
            pipeline.convert(produce, here, src, saturate)
            if isinstance(src, DeviceMemory) and isinstance(dst, DeviceMemory):
                yield src.device  # the copy will be on the other device's queue
        there = scratch(dst, src) if consume else dst.at(start)
        via = _device_of(dst, src)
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
        layout, nbytes = self.dst_layout, self.src_layout.nbytes
        assert layout.dense and self.src_layout.dense  # a host array at either end could have converted
        whole = plan(self.src_layout, layout)
        if self._overlap():
            aside = block_memory(_scratch(pipeline, nbytes, self.src, self.src))
            pipeline.copy(aside, self.src, nbytes)
            self.src = aside
        staging = host_scratch(pipeline, min(layout.nbytes, _RELAY_WINDOW), self.dst)
        for start, stop in windows(layout, _RELAY_WINDOW):
            self._stream(pipeline, None, window(whole, "dst", start, stop), staging, self.src_layout, saturate)
            pipeline.drain()
            pipeline.began |= self._in_place
            pipeline.copy(self.dst.at(start), staging, stop - start)
            pipeline.drain()


def choose_wire(dst: Memory, dst_layout: Layout, src: Memory, src_layout: Layout, staged: bool) -> Layout | None:
    """The smallest layout that the source can produce and the destination can consume, if there is one."""

    def converters(wire: Layout) -> list[Memory]:
        """The ends that would have to convert, other than the host."""
        ends = zip((src, dst), _steps(dst, dst_layout, src, src_layout, wire))
        return [memory for memory, converts in ends if converts and not isinstance(memory, HostMemory)]

    def cost(wire: Layout) -> int:
        # Staging converts at no extra cost, but pinned input is not staged just to convert it.
        kernel = _WORTH_A_KERNEL if staged or wire.nbytes <= _WORTH_A_KERNEL else -1
        return wire.nbytes + kernel * bool(converters(wire))

    narrower = min(dst_layout.dtype, src_layout.dtype, key=lambda dtype: (dtype.itemsize, dtype.bits))
    wires = [layout for layout in (dst_layout, src_layout) if layout.dense]
    for wire in sorted([*wires, device_layout(src_layout.shape, narrower, PLAIN)], key=cost):
        if all(not wire.element.swapped and _converts(memory) for memory in converters(wire)):
            return wire
    return None


def _steps(dst: Memory, dst_layout: Layout, src: Memory, src_layout: Layout, wire: Layout) -> tuple[bool, bool]:
    """Whether the source must produce the wire layout, and whether the destination must consume it."""
    produces = not (src_layout.same(wire) or _verbatim(src_layout, wire))
    consumes = not (wire.same(dst_layout) or _verbatim(wire, dst_layout))
    if produces or consumes or _verbatim(src_layout, dst_layout):
        return produces, consumes
    at_source = isinstance(src, HostMemory) or isinstance(dst, FileMemory)
    return at_source, not at_source  # the same layout, but someone must zero its padding


def windows(layout: Layout, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of bytes that cover a dense layout, cut between its largest slices that fit."""
    strides = (stride // layout.element.per_byte for stride in layout.strides)
    unit = max((stride for stride in strides if stride <= most), default=1) or 1
    size = most if layout.nbytes <= most else most - most % max(unit, layout.element.step)
    return ((start, min(start + size, layout.nbytes)) for start in range(0, layout.nbytes, size))


def _verbatim(src: Layout, dst: Layout) -> bool:
    return src.nbytes == dst.nbytes and src.element == dst.element and plan(src, dst).verbatim


def _on(memory: Memory, backend: Backend) -> bool:
    return isinstance(memory, DeviceMemory) and memory.device.backend is backend


def _together(a: Memory, b: Memory) -> bool:
    return _on(b, a.device.backend) if isinstance(a, DeviceMemory) else type(a) is type(b) is HostMemory


def _device_of(*places: Memory) -> DeviceState:
    """The first device among them, for which staging is pinned."""
    return next((place.device for place in places if isinstance(place, DeviceMemory)), None) or registry.state("cpu")


def _converts(memory: Memory) -> bool:
    return bool(memory.device.backend.convert) if isinstance(memory, DeviceMemory) else type(memory) is HostMemory


def _needs_staging(memory: Memory, layout: Layout, other: Memory) -> bool:
    if not isinstance(memory, HostMemory) or not isinstance(other, DeviceMemory) or not other.device.pins:
        return False
    if not layout.dense or (layout.nbytes <= _NOT_WORTH_ASKING and not memory.pooled):
        return True
    return not other.device.backend.is_pinned(memory.pointer, layout.nbytes)


def _distance(dst: Memory, src: Memory) -> int | None:
    """In bytes, if the two can overlap."""
    if isinstance(dst, HostMemory) and isinstance(src, HostMemory):
        return dst.pointer - src.pointer
    if not isinstance(dst, DeviceMemory) or not isinstance(src, DeviceMemory) or dst.device is not src.device:
        return None
    (to, offset), (source, start) = dst.position, src.position
    if to is source:
        return offset - start
    first, second = dst.device.backend.pointer(to), dst.device.backend.pointer(source)
    return None if first is None or second is None else first + offset - second - start


def host_scratch(pipeline: Pipeline, nbytes: int, other: Memory) -> HostMemory:
    memory = block_memory(_scratch(pipeline, nbytes, _HOST, other))
    assert isinstance(memory, HostMemory)
    return memory


def _scratch(pipeline: Pipeline, nbytes: int, beside: Memory, other: Memory) -> Block:
    """Memory that can be converted to or from `beside`, and copied to or from `other`."""
    if isinstance(beside, DeviceMemory):
        return pipeline.scratch(nbytes, beside.device, on_host=False)
    assert not isinstance(beside, FileMemory)
    return pipeline.scratch(nbytes, _device_of(other), on_host=True)
