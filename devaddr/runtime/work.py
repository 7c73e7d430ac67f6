"""`Work`: the queues, temporary memory and unfinished steps of one running operation."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, TypeAlias

from devaddr import engine
from devaddr.backends.protocol import Event, Queue
from devaddr.layout.layout import byte_layout
from devaddr.layout.plan import Plan, plan
from devaddr.runtime import trace
from devaddr.runtime.allocator import Block
from devaddr.runtime.guard import allow_interrupt
from devaddr.runtime.memory import DeviceMemory, FileMemory, HostMemory, Memory, one_hop

if TYPE_CHECKING:
    from devaddr.runtime.device import Device

# A routine yields a device to mean "go on once the work queued there so far is done".
Routine: TypeAlias = Iterator["Device"]


class Work:
    """Routines run interleaved, which is how a conversion on the host overlaps the copy before it."""

    def __init__(
        self, track: str, name: str | None, on: tuple[Device, Queue] | None = None, interruptible: bool = False
    ) -> None:
        """With `on`, work goes to that queue, and nothing waits before `drain`.

        If it is `interruptible`, Ctrl-C stops it between routines, until it begins to write.
        """
        self._interruptible = interruptible
        self.overflowed, self.reports_overflow = False, True
        self.began = False  # to write the destination
        self._track, self._name, self._given = track, name, on
        self._queues: dict[Device, Queue] = dict([on] if on else [])
        self._busy: set[Device] = set()  # queued on since its last event
        self._parked: deque[tuple[Device, Event, Routine]] = deque()
        self._blocks: set[Block] = set()
        self._flags: dict[Device, Block] = {}
        self._spans = 0

    def queue(self, device: Device) -> Queue:
        if device not in self._queues:
            self._queues[device] = device._borrow_queue()
        self._busy.add(device)
        return self._queues[device]

    def scratch(self, nbytes: int, device: Device, *, on_host: bool) -> Block:
        """Memory on `device`, or pinned for it, until `release` or the end of the operation."""
        block = device._residency.allocate(device._staging if on_host else device._scratch, nbytes, patient=False)
        self._blocks.add(block)
        return block

    def release(self, block: Block) -> None:
        self._blocks.discard(block)
        block.release()

    def take_scratch(self) -> set[Block]:
        """Hand over the temporary memory, which the end of the operation then leaves alone."""
        blocks, self._blocks = self._blocks, set()
        return blocks

    def start(self, routine: Routine, in_flight: int | None = None) -> None:
        """Begin `routine`, once fewer than `in_flight` others are unfinished."""
        if in_flight and self._interruptible and not self.began:
            allow_interrupt()
        while in_flight and not self._given and len(self._parked) - self._spans >= in_flight:
            self._resume()
        for device in routine:
            event = device._backend.record(self.queue(device))
            self._busy.discard(device)
            if event is not None:
                self._parked.append((device, event, routine))
                return

    def mark(self, device: Device) -> Event:
        """The event after everything queued so far, on a device with real queues."""
        if device in self._busy or not self._parked:
            self.start(iter([device]))
        return self._parked[-1][1]

    def _resume(self) -> None:
        device, event, routine = self._parked[0]
        device._backend.synchronize(event)
        self._parked.popleft()
        self.start(routine)

    def flush(self) -> None:
        """Queue the last of the work: fetching what kernels found out about overflow."""
        while self._flags:
            self.start(self._fetch_flag(*self._flags.popitem()))

    def drain(self) -> None:
        self.flush()
        while self._parked or self._busy:
            if self._parked:
                self._resume()
            else:
                self.start(iter(list(self._busy)))

    def close(self) -> None:
        """Let go of everything. After a failure, first wait for whatever is still queued."""
        if self._parked or self._busy:
            for device, queue in self._queues.items():
                try:
                    if (event := device._backend.record(queue)) is not None:
                        device._backend.synchronize(event)
                except Exception:  # then the queue has stopped, and the first error is the one to report
                    continue
        self._parked.clear()
        while self._blocks:
            self._blocks.pop().release()
        while self._queues:
            device, queue = self._queues.popitem()
            if not self._given or device is not self._given[0]:
                device._spare_queues.append(queue)

    def convert(self, plan: Plan, dst: Memory | None, src: Memory, saturate: bool = False) -> None:
        """Run a plan within the host, or within one device. With no `dst`, only look for overflow."""
        span = trace.recording and self._span("kernel", sum(box.size for box in plan.copies) * plan.dst.step)
        if isinstance(src, HostMemory):
            assert dst is None or isinstance(dst, HostMemory)
            self.overflowed |= engine.run(plan, dst.pointer if dst else None, src.pointer, saturate)
        else:
            assert isinstance(src, DeviceMemory) and (dst is None or isinstance(dst, DeviceMemory))
            device, to = src.device, dst.position if dst else None
            flag = self._flag(device).position if plan.can_overflow and self.reports_overflow else None
            assert device._backend.convert
            device._backend.convert(self.queue(device), plan, to, src.position, saturate, flag)
        if span:
            self._end(span, src)

    def copy(self, dst: Memory, src: Memory, nbytes: int) -> Device | None:
        """Copy bytes in one hop. Returns the device whose queue has the copy, unless it is done."""
        span = trace.recording and self._span("copy", nbytes)
        runner = dst if isinstance(dst, DeviceMemory) else src
        match dst, src:
            case HostMemory(), HostMemory():
                engine.run(plan(byte_layout(nbytes), byte_layout(nbytes)), dst.pointer, src.pointer)
            case DeviceMemory(device, position), HostMemory():
                device._backend.upload(self.queue(device), position, src.bytes(nbytes))
            case HostMemory(), DeviceMemory(device, position):
                device._backend.download(self.queue(device), dst.bytes(nbytes), position)
            case DeviceMemory(device, position), DeviceMemory():
                device._backend.copy(self.queue(device), position, src.position, nbytes)
            case HostMemory(), FileMemory(file, offset):
                file.read(offset, dst.bytes(nbytes))
            case FileMemory(file, offset), HostMemory():
                file.write(offset, src.bytes(nbytes))
            case _:
                raise AssertionError("no single hop leads from a file to anything but the host")
        if span:
            self._end(span, runner)
        return runner.device if isinstance(runner, DeviceMemory) else None

    def carry(
        self, dst: Memory, src: Memory, nbytes: int, via: Device, begins: bool = False
    ) -> Generator[Device, None, Device | None]:
        """`copy` between any two places: if need be, through host memory that is pinned for `via`.

        `begins` says that the last hop begins to write the destination.
        """
        if one_hop(dst, src):
            self.began |= begins
            return self.copy(dst, src, nbytes)
        staging = self.scratch(nbytes, via, on_host=True)
        for hop in ((staging.memory, src), (dst, staging.memory)):
            self.began |= begins and hop[0] is dst
            if busy := self.copy(*hop, nbytes):
                yield busy
        self.release(staging)
        return None

    def zero(self, dst: Memory, nbytes: int) -> None:
        if isinstance(dst, HostMemory):
            dst.bytes(nbytes).fill(0)
        else:
            assert isinstance(dst, DeviceMemory)
            dst.device._backend.zero(self.queue(dst.device), dst.position, nbytes)

    def _flag(self, device: Device) -> DeviceMemory:
        if device not in self._flags:
            self._flags[device] = self.scratch(4, device, on_host=False)
            self.zero(self._flags[device].memory, 4)
        memory = self._flags[device].memory
        assert isinstance(memory, DeviceMemory)
        return memory

    def _fetch_flag(self, device: Device, flag: Block) -> Routine:
        landing = self.scratch(4, device, on_host=True).memory
        assert isinstance(landing, HostMemory) and isinstance(flag.memory, DeviceMemory)
        device._backend.download(self.queue(device), landing.bytes(4), flag.memory.position)
        yield device
        self.overflowed |= bool(landing.bytes(4).any())

    def _span(self, kind: str, nbytes: int) -> trace.Span:
        return trace.Span(self._track, kind, nbytes, self._name)

    def _end(self, span: trace.Span, where: Memory) -> None:
        def when_done() -> Routine:
            self._spans += 1
            if isinstance(where, DeviceMemory):
                yield where.device
            self._spans -= 1
            span.end()

        self.start(when_done())
