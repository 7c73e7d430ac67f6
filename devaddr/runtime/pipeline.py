"""`Pipeline`: the queues, temporary memory and unfinished steps of one running operation."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

import numpy as np

from devaddr import engine
from devaddr._core import Block, Storage
from devaddr.backends.protocol import Event, Queue
from devaddr.backends.scope import scope
from devaddr.layout.layout import byte_layout
from devaddr.layout.plan import PagedPlan, Plan, plan
from devaddr.layout.scaled_plan import Operands, ScaledPlan
from devaddr.runtime import trace
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.signals import allow_interrupt
from devaddr.runtime.state import DeviceMemory, DeviceState, Memory, block_memory, one_hop
from devaddr.runtime.storage import memory_of
from devaddr.runtime.timeline import Timeline

# A routine yields a device to mean "go on once the work queued there so far is done".
Routine: TypeAlias = Iterator[DeviceState]

_TABLE_ROW = 16  # bytes: the two offsets of a page


class Pipeline:
    """Routines run interleaved, which is how a conversion on the host overlaps the copy before it."""

    def __init__(self, track: str, name: str | None, on: Timeline | None = None, interruptible: bool = False) -> None:
        """With `on`, all work goes to that timeline's queue, and nothing waits on the host before `drain`.

        If it is `interruptible`, Ctrl-C stops it between routines, until it begins to write.
        """
        self.overflowed, self.reports_overflow = False, True
        self.began = False  # True once the destination is being written, so that a failure damages it
        self._track, self._name, self._timeline, self._interruptible = track, name, on, interruptible
        self._queues: dict[DeviceState, Queue] = {}  # borrowed
        self._busy: set[DeviceState] = set()  # the devices with work queued since their last event
        self._suspended: deque[tuple[DeviceState, Event, Routine]] = deque()
        self._blocks: set[Block] = set()
        self._flags: dict[DeviceState, DeviceMemory] = {}
        self._spans = 0

    @property
    def needs_host(self) -> bool:
        """Whether a routine or temporary memory is left for the end of the device's work."""
        return bool(self._suspended or self._blocks)

    def queue(self, device: DeviceState) -> Queue:
        if self._timeline:
            return self._timeline.queue
        if device not in self._queues:
            self._queues[device] = device.borrow_queue()
        self._busy.add(device)
        return self._queues[device]

    def scratch(self, nbytes: int, device: DeviceState, *, on_host: bool) -> Block:
        """Memory on `device`, or pinned for it, until `release` or the end of the operation."""
        block = device.allocate(device.staging if on_host else device.scratch, nbytes, patient=False)
        assert block
        self._blocks.add(block)
        return block

    def release(self, block: Block) -> None:
        self._blocks.discard(block)
        block.release()

    def take_scratch(self) -> set[Block]:
        """Give the temporary blocks to the caller, who must release them. `close` then does not."""
        blocks, self._blocks = self._blocks, set()
        return blocks

    def start(self, routine: Routine, in_flight: int | None = None) -> None:
        """Begin `routine`, once fewer than `in_flight` others are unfinished."""
        if in_flight and self._interruptible and not self.began:
            scope.restore()
            allow_interrupt(within_operation=True)
        while in_flight and not self._timeline and len(self._suspended) - self._spans >= in_flight:
            self._resume()
        for device in routine:
            event = device.backend.record(self.queue(device))
            self._busy.discard(device)
            if event is not None:
                self._suspended.append((device, event, routine))
                return

    def _resume(self) -> None:
        device, event, routine = self._suspended[0]
        device.backend.synchronize(event)
        self._suspended.popleft()
        self.start(routine)

    def flush(self) -> None:
        """Queue the last of the work: fetching what kernels found out about overflow."""
        while self._flags:
            self.start(self._fetch_flag(self._flags.popitem()[1]))

    def drain(self) -> None:
        """Run all routines to their end, and wait for all the work that is queued."""
        while self._suspended or self._flags or self._busy:
            if self._suspended:
                self._resume()
            elif self._flags:  # only now, since a routine may have had kernels left to queue
                self.flush()
            else:
                self.start(iter(list(self._busy)))

    def close(self) -> None:
        """Release the queues and the temporary memory.

        After a failure, first wait for the work that is still queued.
        """
        if self._suspended or self._busy:
            for device, queue in self._queues.items():
                try:
                    if (event := device.backend.record(queue)) is not None:
                        device.backend.synchronize(event)
                except Exception:  # then the queue has stopped, and the first error is the one to report
                    continue
        self._suspended.clear()
        while self._blocks:
            self._blocks.pop().release()
        while self._queues:
            device, queue = self._queues.popitem()
            device.spare_queues.append(queue)

    def begin_write(self, storage: Storage, replaces_all: bool = False) -> None:
        """Prepare a storage for a write: zero it if it needs that, and mark its copies in other tiers as outdated."""
        if storage.unwritten:
            if storage.needs_zeros and not replaces_all:
                self.zero(memory_of(storage), storage.nbytes)
            self.began = True
        storage.begin_write(replaces_all)

    def convert(self, plan: Plan, dst: Memory | None, src: Memory, saturate: bool = False) -> None:
        """Run a plan within the host, or within one device. With no `dst`, only look for overflow."""
        span = trace.recording and self._span("kernel", plan.size * plan.dst.step)
        if isinstance(src, HostMemory):
            assert dst is None or isinstance(dst, HostMemory)
            self.overflowed |= engine.run(plan, dst.pointer if dst else None, src.pointer, saturate)
        else:
            assert isinstance(src, DeviceMemory) and (dst is None or isinstance(dst, DeviceMemory))
            device, to = src.device, dst.position if dst else None
            flag = self._flag(device).position if plan.can_overflow and self.reports_overflow else None
            assert device.backend.convert
            if isinstance(plan, PagedPlan) and (convert_pages := device.backend.convert_pages):
                table = self._upload_table(plan, device)
                for page, offsets, _ in plan.repeats:
                    arguments = page, to, src.position, saturate, flag, table.position, len(offsets)
                    convert_pages(self.queue(device), *arguments)
                    table = table.at(_TABLE_ROW * len(offsets))
            else:
                device.backend.convert(self.queue(device), plan, to, src.position, saturate, flag)
        if span:
            self._end(span, src)

    def convert_scaled(self, plan: ScaledPlan, operands: Operands[Any]) -> None:
        """Run a kernel of a scaled tensor within the host, or within one device. Each operand is a `Memory`."""
        real: Memory = operands.real
        span = trace.recording and self._span("kernel", math.prod(plan.shape) * plan.real.element.step)
        if isinstance(real, DeviceMemory):
            device = real.device
            flag = self._flag(device).position if self.reports_overflow and plan.can_overflow else None
            assert device.backend.convert_scaled
            device.backend.convert_scaled(self.queue(device), plan, operands.map(lambda memory: memory.position), flag)
        else:
            self.overflowed |= engine.run_scaled(plan, operands.map(lambda memory: memory.pointer))
        if span:
            self._end(span, real)

    def copy(self, dst: Memory, src: Memory, nbytes: int) -> DeviceState | None:
        """Copy bytes in one hop. Returns the device whose queue has the copy, unless it is done."""
        span = trace.recording and self._span("copy", nbytes)
        runner = dst if isinstance(dst, DeviceMemory) else src
        match dst, src:
            case HostMemory(), HostMemory():
                engine.run(plan(byte_layout(nbytes), byte_layout(nbytes)), dst.pointer, src.pointer)
            case DeviceMemory(device, position), HostMemory():
                device.backend.upload(self.queue(device), position, src.bytes(nbytes))
            case HostMemory(), DeviceMemory(device, position):
                device.backend.download(self.queue(device), dst.bytes(nbytes), position)
            case DeviceMemory(device, position), DeviceMemory():
                device.backend.copy(self.queue(device), position, src.position, nbytes)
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
        self, dst: Memory, src: Memory, nbytes: int, via: DeviceState, begins: bool = False
    ) -> Generator[DeviceState, None, DeviceState | None]:
        """`copy` between any two places: if need be, through host memory that is pinned for `via`.

        `begins` says that the last hop begins to write the destination.
        """
        if one_hop(dst, src):
            self.began |= begins
            return self.copy(dst, src, nbytes)
        staging = self.scratch(nbytes, via, on_host=True)
        for to, source in ((block_memory(staging), src), (dst, block_memory(staging))):
            self.began |= begins and to is dst
            if busy := self.copy(to, source, nbytes):
                yield busy
        self.release(staging)
        return None

    def zero(self, dst: Memory, nbytes: int) -> None:
        if isinstance(dst, HostMemory):
            dst.bytes(nbytes).fill(0)
        else:
            assert isinstance(dst, DeviceMemory)
            dst.device.backend.zero(self.queue(dst.device), dst.position, nbytes)

    def _upload_table(self, plan: PagedPlan, device: DeviceState) -> DeviceMemory:
        rows = np.concatenate([np.stack((src, dst), axis=1) for _, src, dst in plan.repeats])
        staging, table = (block_memory(self.scratch(rows.nbytes, device, on_host=side)) for side in (True, False))
        assert isinstance(staging, HostMemory) and isinstance(table, DeviceMemory)
        staging.bytes(rows.nbytes)[:] = rows.view(np.uint8).ravel()
        device.backend.upload(self.queue(device), table.position, staging.bytes(rows.nbytes))
        return table

    def _flag(self, device: DeviceState) -> DeviceMemory:
        """The word of device memory that kernels set when a value overflows."""
        if device not in self._flags:
            flag = block_memory(self.scratch(4, device, on_host=False))
            assert isinstance(flag, DeviceMemory)
            self.zero(flag, 4)
            self._flags[device] = flag
        return self._flags[device]

    def _fetch_flag(self, flag: DeviceMemory) -> Routine:
        host_flag = block_memory(self.scratch(4, flag.device, on_host=True))
        assert isinstance(host_flag, HostMemory)
        flag.device.backend.download(self.queue(flag.device), host_flag.bytes(4), flag.position)
        yield flag.device
        self.overflowed |= bool(host_flag.bytes(4).any())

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
