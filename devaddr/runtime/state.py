"""`DeviceState`: the runtime's side of a `Device`, with its backend, pools and streams."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from devaddr import _core, engine
from devaddr._core import Block, Storage
from devaddr.backends.protocol import HOST, Backend, Buffer, Position, Queue
from devaddr.caching import cached_property
from devaddr.engine.memory import map_pages
from devaddr.errors import DeviceError
from devaddr.runtime.allocator import Allocator, Segment
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.spill import Disk
from devaddr.runtime.timeline import Consumers, Timeline

STAGING_LIMIT = 256 << 20


class DeviceState(_core.DeviceState):
    """A device's backend, pools and timelines. The subclass in residency.py adds limits and eviction."""

    def __init__(self, name: str, backend: Backend, handle: Any) -> None:
        self.name, self.backend, self.handle = name, backend, handle  # the handle is the public `Device`
        self.on_host = backend.dlpack_type == HOST  # the host engine works on its memory in place
        # Which optional methods the backend overrides.
        self.has_pinned_memory, self.has_pointers, self.adopts_streams, waits_for_consumers = (
            getattr(type(backend), method) is not getattr(Backend, method)
            for method in ("allocate_pinned", "pointer", "adopt_queue", "synchronize_all")
        )
        self.memory, self.scratch = (Allocator(f"{name} {use}", self._device_segment) for use in ("memory", "scratch"))
        self.staging, self.pinned, self.offload = (
            Allocator(f"{name} {use}", self._host_segment) for use in ("staging", "pinned", "offload")
        )
        self.staging.ceiling = STAGING_LIMIT
        self.disk = Disk(None)
        self.inherited = False  # this is a forked child, and the parent had pinned memory
        # Blocking calls have queues of their own, so that they never wait behind a user's work on a stream.
        self.spare_queues: deque[Queue] = deque()
        self.timelines: list[Timeline] = []  # of our own streams, which are reused and never destroyed
        self._foreign_timelines: weakref.WeakValueDictionary[Queue, Timeline] = weakref.WeakValueDictionary()
        # Keeps recent foreign timelines alive, so that each call on such a stream does not start new threads.
        self._recent_foreign: deque[Timeline] = deque(maxlen=256)
        super().__init__(
            self.memory,
            Consumers(name, backend, self.timelines) if waits_for_consumers else None,
            f"{name} tensors",
            self.on_host,
        )

    def allocate(
        self,
        pool: Allocator,
        nbytes: int,
        patient: bool = True,
        storage: Storage | None = None,
        timeline: Timeline | None = None,
    ) -> Block | None:
        """A block from `pool`; or None if another thread gave `storage` its memory meanwhile.

        This drops caches and evicts as needed, and if `patient` it waits for memory that is in use. A running
        operation must not be `patient`: the operations that it would wait for may be waiting for it.
        """
        raise NotImplementedError

    def offload_block(self, nbytes: int) -> Block | None:
        """A block in the host tier; or None if the data should go to a file instead."""
        raise NotImplementedError

    @cached_property
    def default_timeline(self) -> Timeline:
        return self.new_timeline()

    def new_timeline(self) -> Timeline:
        self.timelines.append(timeline := Timeline(self.name, self.backend, self.backend.create_queue()))
        return timeline

    def adopt(self, stream: object) -> Timeline:
        """The timeline of another library's stream object, or of a raw handle, which may be one of ours."""
        queue = self.backend.adopt_queue(stream)
        known = self._foreign_timelines.get(queue) or next((own for own in self.timelines if own.queue == queue), None)
        if not known:
            known = self._foreign_timelines.setdefault(queue, Timeline(self.name, self.backend, queue, is_foreign=True))
            self._recent_foreign.append(known)
        return known

    def foreign_timelines(self) -> list[Timeline]:
        return [timeline for reference in self._foreign_timelines.valuerefs() if (timeline := reference())]

    def borrow_queue(self) -> Queue:
        """A queue for a blocking call, which returns it to `spare_queues` afterwards."""
        try:
            return self.spare_queues.pop()
        except IndexError:
            return self.backend.create_queue()

    def trim(self) -> None:
        for pool in (self.memory, self.scratch, self.staging, self.pinned, self.offload):
            pool.trim()

    def pinned_bytes(self) -> int:
        return sum(pool.reserved for pool in (self.staging, self.pinned, self.offload)) * self.has_pinned_memory

    def refuse_inherited(self) -> None:
        """Raise in a forked child whose parent had pinned memory: the two share it, so the child would overwrite it."""
        if self.inherited:
            raise DeviceError(
                f"{self.name} cannot be used in a child forked after its first use; use the 'spawn' method"
            )

    def memory_of(self, buffer: Buffer) -> HostMemory | DeviceMemory:
        return (
            HostMemory(self.backend.pointer(buffer) or 0) if self.on_host else DeviceMemory(self, Position(buffer, 0))
        )

    def _device_segment(self, nbytes: int) -> Segment:
        buffer = self.backend.allocate(nbytes)
        return Segment(self.memory_of(buffer), self.backend.pointer(buffer) or 0, partial(self.backend.free, buffer))

    def _host_segment(self, nbytes: int) -> Segment:
        pages, free = self.backend.allocate_pinned(nbytes) or (map_pages(nbytes), lambda: None)
        return Segment(HostMemory(engine.pointer(pages), pages, pooled=True), engine.pointer(pages), free)


class DeviceMemory(NamedTuple):
    device: DeviceState
    position: Position

    def at(self, offset: int) -> DeviceMemory:
        buffer, start = self.position
        return DeviceMemory(self.device, Position(buffer, start + offset)) if offset else self


Memory: TypeAlias = HostMemory | DeviceMemory | FileMemory


def block_memory(block: Block) -> HostMemory | DeviceMemory:
    segment: HostMemory | DeviceMemory = block.segment
    return segment.at(block.offset)


def base_and_offset(memory: Memory) -> tuple[Hashable, int]:
    """A key for the device buffer or the file that `memory` lies in, and its offset there. The host's key is None."""
    if isinstance(memory, DeviceMemory):
        return (memory.device, id(memory.position.buffer)), memory.position.offset
    return (id(memory.file), memory.offset) if isinstance(memory, FileMemory) else (None, memory.pointer)


def space_and_address(memory: Memory) -> tuple[Hashable, int]:
    """`base_and_offset`, for finding overlaps: a device with pointers is one space, since its buffers may alias."""
    if isinstance(memory, DeviceMemory):
        pointer = memory.device.backend.pointer(memory.position.buffer)
        if pointer is not None:
            return memory.device, pointer + memory.position.offset
    return base_and_offset(memory)


def one_hop(dst: Memory, src: Memory) -> bool:
    """Whether bytes can be copied with no stop on the host."""
    if isinstance(dst, DeviceMemory) and isinstance(src, DeviceMemory):
        return dst.device.backend.reaches(src.device.backend)
    return isinstance(dst, HostMemory) or isinstance(src, HostMemory)
