"""`Storage`: the bytes behind one or more addresses, and the operations pending on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from devaddr import engine
from devaddr.backends.protocol import Position
from devaddr.errors import StateError
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, host_layout
from devaddr.runtime import trace
from devaddr.runtime.allocator import Block, Foreign, aligned
from devaddr.runtime.memory import HostMemory, Tensor
from devaddr.runtime.order import Access, Fault, Mode, Op
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work

if TYPE_CHECKING:
    from devaddr.runtime.device import Device

Location: TypeAlias = Literal["none", "device", "host", "file"]

_SLAB = 128 << 20
_ZERO = np.zeros(16, np.uint8)


class Storage:
    """Its fields change under the lock, or within an operation that has the storage to itself."""

    __slots__ = (
        "__weakref__", "blank", "block", "closed", "device", "exposed", "faults", "name", "nbytes", "pending",
        "read_only", "users",
    )  # fmt: skip

    def __init__(self, device: Device, nbytes: int, name: str | None, block: Block | Foreign | None = None) -> None:
        self.device, self.nbytes, self.name, self.block = device, nbytes, name, block
        self.blank = not isinstance(block, Foreign)  # never written: zeros, whatever the block holds
        self.exposed = not self.blank  # written by other means than a plan, so padding may not be zero
        self.read_only = self.closed = False
        self.users = 1  # addresses and exports that were not freed by name
        self.pending: dict[tuple[Op, Access], None] = {}
        self.faults: list[Fault] = []

    @property
    def location(self) -> Location:
        return "device" if self.block and self.nbytes else "none"

    @property
    def misalignment(self) -> int:
        """Of the first byte, from the largest alignment that a dtype needs."""
        foreign = isinstance(self.block, Foreign) and self.nbytes
        return (self.device._backend.pointer(self.block.buffer) or 0) % 16 if foreign and self.block else 0

    def anchor(self, reason: str, holder: object = None) -> None:
        """Keep the data on the device: while `holder` lives, or else until an explicit offload."""

    def share(self) -> None:
        with LOCK:
            if self.closed:
                raise StateError("the address was freed")
            self.users += 1

    def drop(self) -> None:
        """After the last user, the memory goes back as soon as nothing is pending."""
        with LOCK:
            self.users -= 1
            self.closed = not self.users
        self.release_if_unused()

    def release_if_unused(self) -> None:
        if self.closed:
            with LOCK:
                if self.pending:
                    return
                block, self.block, faults, self.faults = self.block, None, self.faults, []
            if block:
                block.release()
            del faults

    def claim(self, access: Access) -> Access:
        """What an access must exclude. The first write settles the whole storage, so it takes all."""
        return access._replace(start=0, stop=self.nbytes) if self.blank and access.mode != "r" else access

    def allocate(self) -> None:
        if self.block is None and self.nbytes:
            block = self.device._allocate(self.device._memory, self.nbytes)
            if trace.recording:
                trace.instant(f"{self.device} tensors", "allocate", self.nbytes, self.name)
            with LOCK:
                self.block = self.block or block

    def settle(self, work: Work, replaces_all: bool = False) -> None:
        """Make the block hold the values, before a write."""
        if self.blank:
            self.allocate()
            assert self.block
            work.began = True
            if not replaces_all:
                work.zero(self.block.memory, self.nbytes)
            self.blank = False


def storages(device: Device, sizes: Mapping[str, int]) -> Iterator[Storage]:
    """A storage for each name, in order, cut from few allocations. Each is freed by itself."""
    rooms = [aligned(size) for size in sizes.values()]
    slab = None
    for place, (name, size) in enumerate(sizes.items()):
        if size and not (slab and slab.size):
            totals = itertools.accumulate(itertools.islice(rooms, place, None))
            slab = device._allocate(device._memory, max(itertools.takewhile(_SLAB.__ge__, totals), default=size))
        yield Storage(device, size, name, slab.split(rooms[place]) if slab and size else None)


class Region(NamedTuple):
    """A tensor within a storage."""

    storage: Storage
    offset: int
    layout: Layout

    def access(self, mode: Mode) -> Access:
        if mode in ("w", "rw") and self.storage.read_only:
            raise StateError("the address wraps memory that its owner marked read-only")
        return Access(self.storage, self.offset, self.offset + self.layout.nbytes, mode)

    def idle_pointer(self, writes: bool) -> int:
        """Under the lock: the host's pointer to the values, if they can be used with no more ado; else 0."""
        storage = self.storage
        if storage.pending or storage.faults or storage.blank or (writes and storage.read_only) or not storage.block:
            return 0
        memory = storage.block.memory
        return memory.pointer + self.offset if type(memory) is HostMemory else 0

    def peek(self) -> Tensor:
        """Where the values lie now."""
        storage, layout = self.storage, self.layout
        if storage.blank or not storage.block:
            strides = (0,) * len(layout.shape)
            zeros = host_layout(layout.shape, Element(layout.dtype), PLAIN, strides)
            return Tensor(HostMemory(engine.pointer(_ZERO)), zeros)
        return Tensor(storage.block.memory.at(self.offset), layout, not storage.exposed)

    def target(self) -> Tensor:
        """Where a write will go."""
        self.storage.allocate()
        assert self.storage.block
        return Tensor(self.storage.block.memory.at(self.offset), self.layout)

    def position(self) -> Position:
        """As the backend knows it. The data must be on the device."""
        block = self.storage.block
        assert block
        return Position(block.buffer, block.offset + self.offset)
