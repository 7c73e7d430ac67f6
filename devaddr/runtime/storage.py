"""`Storage`: the bytes behind one or more addresses, where they lie, and what is pending on them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from devaddr import engine
from devaddr.backends.protocol import Position
from devaddr.errors import StateError
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, host_layout
from devaddr.runtime import trace
from devaddr.runtime.allocator import Block, Foreign, aligned
from devaddr.runtime.disk import Extent
from devaddr.runtime.memory import FileMemory, HostMemory, Memory, Tensor
from devaddr.runtime.order import Access, Fault, Mode
from devaddr.runtime.pending import Pending
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work

if TYPE_CHECKING:
    from devaddr.runtime.device import Device
    from devaddr.runtime.roster import Key

Tier: TypeAlias = Literal["device", "host", "file"]
Location: TypeAlias = Literal["none", "device", "host", "file"]

_SLAB = 128 << 20
_ZERO = np.zeros(16, np.uint8)


class Storage:
    """Its fields change under the lock, or within an operation that has the storage to itself.

    `tier` says which of `block`, `host` and `file` holds the values. A copy in a slower tier is kept
    until the next write, so that data is not offloaded twice.
    """

    # The defaults of a new storage.
    tier: Tier = "device"
    block: Block | Foreign | None = None
    host: Block | None = None
    file: Extent | None = None
    file_is_stale = False
    blank = True  # never written: zeros, whatever the block holds
    exposed = False  # written by other means than a plan, so padding may not be zero
    read_only = closed = False
    users = 1  # addresses and exports that were not freed by name
    holds = 0  # calls that count on `block` for an operation that has not ended
    moves = 0  # that are pending
    exports = 0
    faults: tuple[Fault, ...] = ()
    key: Key | None = None  # in the device's rosters
    witness: set[None] | None = None  # dies with it, if a finalizer revived it
    rosters: Sequence[str] = ()  # that it is in

    def __init__(self, device: Device, nbytes: int, name: str | None, block: Block | Foreign | None = None) -> None:
        self.device, self.nbytes, self.name = device, nbytes, name
        self.pending: Pending = block.pending if isinstance(block, Foreign) else Pending()
        self.known_pointers: set[tuple[int, int]] = set()  # the spans of the addresses whose `ptr` was taken
        if isinstance(block, Foreign):
            self.block, self.blank, self.exposed = block, False, True
        elif block:
            self._install(block)

    @property
    def location(self) -> Location:
        return self.tier if self.nbytes and (self.block or not self.blank) and not self.closed else "none"

    @property
    def memory(self) -> Memory:
        with LOCK:
            if self.tier == "file" and self.file:
                return FileMemory(self.file, 0)
            block = self.block if self.tier == "device" else self.host
        if block is None:
            raise StateError("the address was freed")
        self.device._residency.refuse_inherited()
        return block.memory

    @property
    def anchor(self) -> str | None:
        """Why the data must not move behind the user's back, if it must not."""
        if isinstance(self.block, Foreign):
            return "its memory belongs to another library"
        if self.exports:
            return "it is exported to another library"
        return "its ptr was taken" if self.known_pointers else None

    @property
    def misalignment(self) -> int:
        """Of the first byte, from the largest alignment that a dtype needs."""
        if isinstance(self.block, Foreign) and self.nbytes:
            return (self.device._backend.pointer(self.block.buffer) or 0) % 16
        return 0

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
        if not self.closed or self.pending:
            return
        with LOCK:
            held = self.block, self.host, self.file, self.faults  # to be dropped outside the lock
            self.block, self.host, self.file, self.faults = None, None, None, ()
            self.tier = "device"
            self.refile()
        for block in held[:2]:
            if block:
                block.release()

    def claim(self, access: Access) -> Access:
        """What an access must exclude. A write that may find the bytes out of place takes them all."""
        self.touch()
        if access.mode != "r" and (self.blank or self.moves or self.tier == "file"):
            return access._replace(start=0, stop=self.nbytes)
        return access

    def touch(self) -> None:
        if self.key and self.key in (roster := self.device._residency.rosters.lists[self.tier]):
            roster.move_to_end(self.key)

    def hold(self, patient: bool = True) -> None:
        """Have device memory, and keep it until `unhold`, which must follow even if this raises."""
        with LOCK:
            self.holds += 1
        if self.block is None and self.nbytes:
            self._install(self.device._residency.allocate(self.device._memory, self.nbytes, patient, owner=self))

    def unhold(self) -> None:
        with LOCK:
            self.holds -= 1
            if self.tier != "device":
                self.release_device_memory()

    def _install(self, block: Block) -> None:
        if trace.recording:
            trace.instant(f"{self.device} tensors", "allocate", self.nbytes, self.name)
        with LOCK:
            self.block = self.block or block
            self.refile()

    def release_device_memory(self) -> None:
        """Unless a later call counts on it."""
        with LOCK:
            if self.block and not self.holds:
                self.block.release()
                self.block = None
                self.refile()

    def arrive(self, tier: Tier, host: Block | None, file: Extent | None) -> None:
        """Record a complete copy in `tier`, and let go of those in faster ones."""
        with LOCK:
            self.host = host or self.host
            if file:
                self.file, self.file_is_stale = file, False
                self._drop_host()
            self.tier = tier
            self.refile()
            if tier != "device":
                self.release_device_memory()

    def fall_back_on(self, file: Extent) -> None:
        """Record that `file` holds the same bytes, so that an offload need not write them."""
        with LOCK:
            self.file, self.file_is_stale = file, False

    def _drop_host(self) -> None:
        if self.host:
            self.host.release()
            self.host = None

    def drop_spare(self) -> None:
        """Under the lock: give up a copy on the host that only saves a later offload its work."""
        if self.tier == "device":
            self._drop_host()
        self.refile()

    def refile(self) -> None:
        """Under the lock, after a change of tier, of copies or of anchor."""
        names = [] if self.tier == "device" else [str(self.tier)]
        if isinstance(self.block, Block):
            names.append("anchored" if self.exports or self.known_pointers else "device")
        if self.tier == "device" and self.host:
            names.append("spare")
        self.device._residency.rosters.update(self, names)

    def before_write(self, work: Work, replaces_all: bool = False) -> None:
        """Make the memory hold the values, and the copies in other tiers count as outdated."""
        if self.blank:
            assert self.block
            work.began = True
            if not replaces_all:
                work.zero(self.block.memory, self.nbytes)
            self.blank = False
        if self.tier != "file" and (self.host or self.file):
            with LOCK:
                self.file_is_stale = True
                if replaces_all:
                    self.file = None
                self.drop_spare()


def storages(device: Device, sizes: Mapping[str, int]) -> Iterator[Storage]:
    """A storage for each name, in order, cut from few allocations. Each is freed and offloaded by itself."""
    todo = deque(sizes.items())
    while todo:
        group, total, slab = [], 0, None
        while todo and (not total or total + todo[0][1] <= _SLAB):
            group.append(todo.popleft())
            total += aligned(group[-1][1])
        if total and device._memory.limit is None:  # under a limit, memory must be able to go back piece by piece
            with contextlib.suppress(MemoryError):
                slab = device._memory.allocate(total)
        # All at once: what is a storage can be evicted, if the device runs out before the rest are written.
        yield from [Storage(device, n, name, slab.split(aligned(n)) if slab and n else None) for name, n in group]


class Region(NamedTuple):
    """A tensor within a storage."""

    storage: Storage
    offset: int
    layout: Layout

    @property
    def is_whole(self) -> bool:
        return self.layout.nbytes == self.storage.nbytes

    @property
    def span(self) -> tuple[int, int]:
        return self.offset, self.offset + self.layout.nbytes

    def access(self, mode: Mode) -> Access:
        if mode in ("w", "rw") and self.storage.read_only:
            raise StateError("the address wraps memory that its owner marked read-only")
        return Access(self.storage, self.offset, self.offset + self.layout.nbytes, mode)

    def idle_pointer(self, writes: bool) -> int:
        """Under the lock: the host's pointer to the values, if they can be used with no more ado; else 0."""
        storage = self.storage
        block = storage.block
        if not block or storage.pending or storage.faults or storage.host or storage.file:
            return 0
        if storage.blank and not (writes and self.is_whole):
            return 0
        memory = block.memory
        if type(memory) is not HostMemory or (writes and storage.read_only):
            return 0
        storage.touch()
        return memory.pointer + self.offset

    def peek(self) -> Tensor:
        """Where the values lie now."""
        storage, layout = self.storage, self.layout
        if storage.blank:
            zeros = host_layout(layout.shape, Element(layout.dtype), PLAIN, (0,) * len(layout.shape))
            return Tensor(HostMemory(engine.pointer(_ZERO)), zeros)
        return Tensor(storage.memory.at(self.offset), layout, not storage.exposed)

    def target(self) -> Tensor:
        """Where a write will go. In the file tier that is a draft, which counts only after `commit`."""
        storage = self.storage
        memory = storage.memory
        if isinstance(memory, FileMemory) and isinstance(memory.file, Extent):
            disk = storage.device._residency.disk
            memory = FileMemory(Extent(storage.nbytes, disk) if self.is_whole else memory.file.copy(disk), 0)
        return Tensor(memory.at(self.offset), self.layout)

    def commit(self, target: Tensor) -> None:
        if isinstance(target.memory, FileMemory) and isinstance(target.memory.file, Extent):
            self.storage.arrive("file", None, target.memory.file)

    def position(self) -> Position:
        """As the backend knows it. The data must be on the device."""
        block = self.storage.block
        assert block
        return Position(block.buffer, block.offset + self.offset)
