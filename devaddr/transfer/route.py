"""`Route`: how one tensor gets into another, wherever the two lie.

Within the host, or within one device, that is one plan. Between two places, the tensor crosses in a
*wire* layout, the smallest that both ends can handle, one window of bytes at a time: the source
produces the window, it is copied, and the destination consumes it. An end that already has the
wire layout skips its step. So extra memory is a few windows, whatever the tensor's size.
"""

from __future__ import annotations

from collections.abc import Iterator

from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, byte_layout, device_layout, host_layout
from devaddr.layout.plan import Plan, plan, window
from devaddr.runtime.allocator import Block
from devaddr.runtime.device import Device
from devaddr.runtime.memory import DeviceMemory, FileMemory, HostMemory, Memory, Tensor, one_hop
from devaddr.runtime.registry import device as get_device
from devaddr.runtime.work import Routine, Work

WINDOW = 4 << 20
_IN_FLIGHT = 3
_RELAY_WINDOW = 32 << 20
_WORTH_A_KERNEL = 16 << 10  # bytes saved on the bus
MOST_STAGED_AHEAD = 32 << 20  # by a download that is queued whole
_MOST_STAGED_AT_ONCE = 256 << 10  # by an upload that may not keep its caller
_HOST = HostMemory(0)


class Route:
    def __init__(self, dst: Tensor, src: Tensor, in_place: bool = False) -> None:
        """`in_place` says that `dst` holds someone's values, which a failure midway would damage."""
        if src.clean and src.layout.same(dst.layout):
            raw = byte_layout(src.layout.nbytes)
            dst, src = Tensor(dst.memory, raw), Tensor(src.memory, raw)
        self.dst, self.src = dst, src
        self._in_place = in_place and not isinstance(dst.memory, FileMemory)  # a file is written as a draft
        self.local = _together(dst.memory, src.memory) and (_verbatim(src.layout, dst.layout) or _converts(dst.memory))
        self.wire = self.produce = self.consume = None
        self.bounces = not self.local and not one_hop(dst.memory, src.memory)
        if self.local:
            return
        pageable = next((end for end, other in ((src, dst), (dst, src)) if _needs_staging(end, other.memory)), None)
        if wire := choose_wire(dst, src, pageable):
            self.wire = wire
            produces, consumes = _steps(dst, src, wire)
            self.produce = plan(src.layout, wire) if produces or src is pageable else None
            self.consume = plan(wire, dst.layout) if consumes or dst is pageable else None

    def only_enqueues(self, device: Device) -> bool:
        """Whether `run` needs nothing but the queue of `device`, and little of the caller's time."""
        dst, src = self.dst.memory, self.src.memory
        if self.local:
            return _on(dst, device) and not self._overlap()
        if not self.wire or self.bounces:
            return False
        staged = self.wire.nbytes if self.produce or self.consume else 0
        if isinstance(src, HostMemory) and self.produce:
            return _on(dst, device) and max(staged, self.src.layout.nbytes) <= _MOST_STAGED_AT_ONCE
        runner = src if isinstance(dst, HostMemory) else dst
        return _on(runner, device) and staged <= MOST_STAGED_AHEAD and (runner is src or not self.produce)

    def run(self, work: Work, saturate: bool) -> None:
        if self.local:
            self._run_local(work, saturate)
        elif not self.wire:
            self._relay(work, saturate)
        elif not (self.produce or self.consume or self.bounces):
            work.began |= self._in_place
            work.copy(self.dst.memory, self.src.memory, self.wire.nbytes)
        else:
            self._stream(work, self.produce, self.consume, self.dst.memory, self.wire, saturate)

    def _overlap(self) -> bool:
        dst, src = self.dst, self.src
        distance = _distance(dst.memory, src.memory)
        low, high = dst.layout.clash(src.layout)
        return distance is not None and low < distance < high

    def _run_local(self, work: Work, saturate: bool) -> None:
        dst, src = self.dst, self.src
        if self._overlap():
            if _distance(dst.memory, src.memory) == 0 and _verbatim(src.layout, dst.layout):
                return
            aside = src.layout if src.layout.dense else host_layout(src.layout.shape, src.layout.element, PLAIN)
            src = Tensor(_scratch(work, aside.nbytes, src.memory, src.memory).memory, aside)
            Route(src, self.src).run(work, saturate=False)
        work.began |= self._in_place
        if _verbatim(src.layout, dst.layout):
            work.copy(dst.memory, src.memory, dst.layout.nbytes)
        else:
            work.convert(plan(src.layout, dst.layout), dst.memory, src.memory, saturate)

    def _stream(
        self, work: Work, produce: Plan | None, consume: Plan | None, dst: Memory, wire: Layout, saturate: bool
    ) -> None:
        whole = wire.nbytes <= WINDOW
        if consume and consume.zeros and not whole:
            work.began |= self._in_place
            work.convert(consume.only_zeros, dst, dst)
        for start, stop in windows(wire, WINDOW):
            first = produce if whole or not produce else window(produce, "dst", start, stop)
            last = consume if whole or not consume else window(consume, "src", start, stop)
            if not last or last.copies or last.zeros:
                work.start(self._cross(work, first, last, dst, start, stop - start, saturate), _IN_FLIGHT)

    def _cross(
        self,
        work: Work,
        produce: Plan | None,
        consume: Plan | None,
        dst: Memory,
        start: int,
        nbytes: int,
        saturate: bool,
    ) -> Routine:
        """Take one window across."""
        src, blocks = self.src.memory, []

        def scratch(beside: Memory, other: Memory) -> Memory:
            blocks.append(_scratch(work, nbytes, beside, other))
            return blocks[-1].memory

        here = scratch(src, dst) if produce else src.at(start)
        if produce:
            work.convert(produce, here, src, saturate)
            if isinstance(src, DeviceMemory) and isinstance(dst, DeviceMemory):
                yield src.device  # the copy will be on the other device's queue
        there = scratch(dst, src) if consume else dst.at(start)
        via = _device_of(dst, src)
        busy = yield from work.carry(there, here, nbytes, via, begins=self._in_place and not consume)
        if consume and isinstance(dst, DeviceMemory):
            work.began |= self._in_place
            work.convert(consume, dst, there, saturate)
            busy = dst.device
        if busy:
            yield busy
        if consume and isinstance(dst, HostMemory):
            work.began |= self._in_place
            work.convert(consume, dst, there, saturate)
        for block in blocks:
            work.release(block)

    def _relay(self, work: Work, saturate: bool) -> None:
        """Neither end converts, so the host does, one large window of the destination at a time."""
        dst, src = self.dst, self.src
        assert dst.layout.dense and src.layout.dense  # a host array at either end could have converted
        whole = plan(src.layout, dst.layout)
        if self._overlap():
            aside = _scratch(work, src.layout.nbytes, src.memory, src.memory).memory
            work.copy(aside, src.memory, src.layout.nbytes)
            self.src = src = Tensor(aside, src.layout)
        staging = host_scratch(work, min(dst.layout.nbytes, _RELAY_WINDOW), dst.memory)
        for start, stop in windows(dst.layout, _RELAY_WINDOW):
            self._stream(work, None, window(whole, "dst", start, stop), staging, src.layout, saturate)
            work.drain()
            work.began |= self._in_place
            work.copy(dst.memory.at(start), staging, stop - start)
            work.drain()


def choose_wire(dst: Tensor, src: Tensor, pageable: Tensor | None) -> Layout | None:
    """The smallest layout that `src` can produce and `dst` can consume, if there is one."""

    def converters(wire: Layout) -> list[Memory]:
        """The ends that would have to convert, other than the host."""
        ends = zip((src.memory, dst.memory), _steps(dst, src, wire))
        return [memory for memory, converts in ends if converts and not isinstance(memory, HostMemory)]

    def cost(wire: Layout) -> int:
        # Staging converts for free, but pinned memory is not staged for nothing.
        kernel = _WORTH_A_KERNEL if pageable or wire.nbytes <= _WORTH_A_KERNEL else -1
        return wire.nbytes + kernel * bool(converters(wire))

    narrower = min(dst.layout.dtype, src.layout.dtype, key=lambda dtype: (dtype.itemsize, dtype.bits))
    wires = [end.layout for end in (dst, src) if end.layout.dense]
    for wire in sorted([*wires, device_layout(src.layout.shape, narrower, PLAIN)], key=cost):
        if all(not wire.element.swapped and _converts(memory) for memory in converters(wire)):
            return wire
    return None


def _steps(dst: Tensor, src: Tensor, wire: Layout) -> tuple[bool, bool]:
    """Whether the source must produce the wire layout, and whether the destination must consume it."""
    produces = not (src.layout.same(wire) or _verbatim(src.layout, wire))
    consumes = not (wire.same(dst.layout) or _verbatim(wire, dst.layout))
    if produces or consumes or _verbatim(src.layout, dst.layout):
        return produces, consumes
    at_source = isinstance(src.memory, HostMemory) or isinstance(dst.memory, FileMemory)
    return at_source, not at_source  # the same layout, but someone must zero its padding


def windows(layout: Layout, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of bytes that cover a dense layout, cut between its largest slices that fit."""
    strides = (stride // layout.element.per_byte for stride in layout.strides)
    unit = max((stride for stride in strides if stride <= most), default=1) or 1
    size = most if layout.nbytes <= most else most - most % max(unit, layout.element.step)
    return ((start, min(start + size, layout.nbytes)) for start in range(0, layout.nbytes, size))


def _verbatim(src: Layout, dst: Layout) -> bool:
    return src.nbytes == dst.nbytes and src.element == dst.element and plan(src, dst).verbatim


def _on(memory: Memory, device: Device) -> bool:
    return isinstance(memory, DeviceMemory) and memory.device is device


def _together(a: Memory, b: Memory) -> bool:
    return _on(b, a.device) if isinstance(a, DeviceMemory) else type(a) is type(b) is HostMemory


def _device_of(*places: Memory) -> Device:
    """The first device among them, for which staging is pinned."""
    return next((place.device for place in places if isinstance(place, DeviceMemory)), None) or get_device("cpu")


def _converts(memory: Memory) -> bool:
    return bool(memory.device._backend.convert) if isinstance(memory, DeviceMemory) else type(memory) is HostMemory


def _needs_staging(end: Tensor, other: Memory) -> bool:
    if not isinstance(end.memory, HostMemory) or not isinstance(other, DeviceMemory) or not other.device._pins:
        return False
    return not (end.layout.dense and other.device._backend.is_pinned(end.memory.pointer, end.layout.nbytes))


def _distance(dst: Memory, src: Memory) -> int | None:
    """In bytes, if the two can overlap."""
    if isinstance(dst, HostMemory) and isinstance(src, HostMemory):
        return dst.pointer - src.pointer
    if not isinstance(dst, DeviceMemory) or not isinstance(src, DeviceMemory) or dst.device is not src.device:
        return None
    (to, offset), (source, start) = dst.position, src.position
    if to is source:
        return offset - start
    first, second = dst.device._backend.pointer(to), dst.device._backend.pointer(source)
    return None if first is None or second is None else first + offset - second - start


def host_scratch(work: Work, nbytes: int, other: Memory) -> HostMemory:
    memory = _scratch(work, nbytes, _HOST, other).memory
    assert isinstance(memory, HostMemory)
    return memory


def _scratch(work: Work, nbytes: int, beside: Memory, other: Memory) -> Block:
    """Memory that can be converted to or from `beside`, and copied to or from `other`."""
    if isinstance(beside, DeviceMemory):
        return work.scratch(nbytes, beside.device, on_host=False)
    assert not isinstance(beside, FileMemory)
    return work.scratch(nbytes, _device_of(other), on_host=True)
