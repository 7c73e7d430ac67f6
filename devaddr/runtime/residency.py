"""`Residency`: which of a device's storages lie in which tier, and who must go when memory is short."""

from __future__ import annotations

import contextlib
import heapq
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from devaddr.errors import DeviceError, Error, OutOfMemoryError, StateError
from devaddr.runtime import order
from devaddr.runtime.allocator import Allocator, Block, Foreign, LimitReached, aligned
from devaddr.runtime.disk import Disk, Extent
from devaddr.runtime.guard import allow_interrupt, guarded
from devaddr.runtime.job import Job, run_now
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.offload import Move
from devaddr.runtime.order import Access, Op
from devaddr.runtime.roster import Rosters
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Task
from devaddr.runtime.threads import LOCK

if TYPE_CHECKING:
    from devaddr.runtime.device import Device
    from devaddr.runtime.storage import Region, Storage, Tier

_PATIENCE = 2.0  # seconds to wait for memory that others may be about to let go of
_POLL = 0.001  # seconds between looks at it
_MOST_STREAMS = 4  # for moves that can start at once
_MOST_WAITING_STREAMS = 64
_HOLDERS_LISTED = 5


class Residency:
    def __init__(self, device: Device, host: Allocator) -> None:
        self._device, self.host = device, host
        self.spills, self.disk = True, Disk(None)
        self.rosters = Rosters()
        self.inherited = False  # this is a forked child, and the parent had pinned memory
        self._ready_streams: list[Stream] = []
        self._waiting_streams: list[Stream] = []

    @guarded
    def offload(self, region: Region, to: Tier) -> Task[Any]:
        storage, (start, stop) = region.storage, region.span
        with LOCK:
            if storage.exports or isinstance(storage.block, Foreign):
                raise StateError(f"the address cannot be offloaded: {storage.anchor}")
            if any(first < last and (last <= start or stop <= first) for first, last in storage.known_pointers):
                raise StateError("the address cannot be offloaded: it shares its storage with one whose ptr was taken")
            storage.known_pointers.clear()
            storage.refile()
        return self.move(storage, to)

    @guarded
    def move(self, storage: Storage, to: Tier) -> Task[Any]:
        """A move that can start now never shares a stream with one that waits for the user's work."""
        with LOCK:
            storage.touch()
            in_place = to == storage.tier == "device" and not storage.moves
            streams = self._waiting_streams if storage.pending and not in_place else self._ready_streams
            stream = min(streams, key=lambda stream: len(stream._unfinished), default=None)
        most = _MOST_STREAMS if streams is self._ready_streams else _MOST_WAITING_STREAMS
        if stream is None or (stream._unfinished and len(streams) < most):
            streams.append(stream := self._device.stream())
        stream._make_room(0)
        return stream._submit(Job() if in_place else Move(storage, to))

    def start_in(self, tier: Tier, storage: Storage) -> None:
        """Give a new storage its zeros in `tier`, so that its first write takes no device memory."""
        if tier == "device" or not storage.nbytes:
            return
        if host := self.host_block(storage.nbytes) if tier == "host" else None:
            assert isinstance(host.memory, HostMemory)
            host.memory.bytes(storage.nbytes).fill(0)
        storage.blank = False
        storage.arrive("host" if host else "file", host, None if host else Extent(storage.nbytes, self.disk))

    @guarded
    def set_limits(self, device: int | None, host: int | None, spill: bool, directory: str | None) -> None:
        memory = self._device._memory
        before = memory.limit, self.host.limit, self.spills, self.disk
        memory.limit, self.host.limit, self.spills = device, host, spill
        if directory != self.disk.directory:
            self.disk = Disk(directory)
        try:
            if directory is not None:
                self.disk.space()  # a bad directory fails now, not at the first spill
            self._enforce(self.host, "host")
            self._enforce(memory, "device")
        except BaseException:
            memory.limit, self.host.limit, self.spills, self.disk = before
            raise
        for allocator in (memory, self.host):
            allocator.ceiling, allocator.peak = allocator.limit, allocator.allocated
            if allocator.limit is not None:
                allocator.trim(allocator.limit)

    def _enforce(self, allocator: Allocator, tier: Tier) -> None:
        reliefs = self._reliefs(tier, patient=True)
        while allocator.limit is not None and allocator.allocated > allocator.limit:
            if not next(reliefs, False):
                raise self._out_of_memory(f"cannot limit {allocator.name} to {allocator.limit} bytes", tier)

    @guarded
    def allocate(self, allocator: Allocator, nbytes: int, patient: bool = True, owner: Storage | None = None) -> Block:
        """Drop caches, spill and wait, as needed. A running operation must not be `patient`: the
        operations that it would wait for may be waiting for it.

        If another thread gives `owner` a block meanwhile, that one is returned.
        """
        self.refuse_inherited()
        device, reliefs, trimmed = self._device, None, False
        on_device = allocator is device._memory or allocator is device._scratch
        while True:
            if owner and isinstance(owner.block, Block):
                return owner.block
            try:
                return allocator.allocate(nbytes)
            except MemoryError as error:
                cause, limited = str(error) or "the driver has no more", isinstance(error, LimitReached)
            host_is_full = not limited and (device._shares_host or not on_device)
            if not limited and not trimmed:
                while host_is_full and self.drop_spare():
                    pass
                device._trim()
                trimmed = True
                continue
            trimmed = False
            if allocator is device._scratch:  # evictions leave holes in segments that cannot go back to the driver
                with contextlib.suppress(MemoryError):
                    return device._memory.allocate(nbytes)
            most = allocator.limit if limited else device._backend.capacity
            problem = f"cannot allocate {nbytes} bytes ({nbytes / 2**20:.1f} MiB) of {allocator.name} ({cause})"
            if not on_device or (most is not None and aligned(nbytes) > most):
                raise self._out_of_memory(problem)
            reliefs = reliefs or self._reliefs("device", patient, to_file=host_is_full)
            try:
                relieved = next(reliefs, False)
            except (Error, OSError) as error:
                raise self._out_of_memory(f"{problem}, and spilling failed ({error})") from error
            if not relieved:
                raise self._out_of_memory(problem)

    def host_block(self, nbytes: int) -> Block | None:
        """Room in the host tier; or None, if the data should go on to a file."""
        self.refuse_inherited()
        while True:
            try:
                return self.host.allocate(nbytes)
            except MemoryError as error:
                cause, limited = str(error) or "the driver has no more", isinstance(error, LimitReached)
            if limited:
                relieved = aligned(nbytes) <= (self.host.limit or 0) and self._relieve("host", to_file=True)
            else:
                relieved = self.drop_spare()
            if not relieved:
                if self.spills:
                    return None
                raise OutOfMemoryError(f"cannot offload {nbytes} bytes to the host: {cause}")

    def refuse_inherited(self) -> None:
        """A fork does not copy pinned memory, so the child would write into its parent's."""
        if self.inherited:
            raise DeviceError(
                f"{self._device} cannot be used in a child forked after its first use; use the 'spawn' method"
            )

    def drop_spare(self) -> bool:
        with LOCK:
            storage = next(self.rosters.rotate("spare"), None)
            if storage:
                storage.drop_spare()
        return storage is not None

    def _reliefs(self, tier: Tier, patient: bool, to_file: bool = False) -> Iterator[bool]:
        """Yield after each thing that may have freed memory in `tier`, until there is no hope."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            if patient:
                allow_interrupt()
            if (
                (patient and self._await_offload())
                or self._relieve(tier, to_file or tier == "host")
                or (patient and self.spills and self._await_work())
            ):
                deadline = time.monotonic() + _PATIENCE
            elif time.monotonic() < deadline and self._in_flux(tier):
                time.sleep(_POLL)
            else:
                break
            yield True
        yield True  # memory may have come back since the caller last looked

    def _relieve(self, tier: Tier, to_file: bool) -> bool:
        return (tier == "host" and self.drop_spare()) or (self.spills and self._evict(tier, to_file))

    def _accesses(self) -> list[tuple[Op, Access]]:
        """Under the lock: what is pending on this device's storages, oldest first."""
        return [(op, access) for op in order.live for access in op.accesses if access.storage.device is self._device]

    def _await_offload(self) -> bool:
        """One that is under way waits for nothing, and may be about to free what is needed."""
        with LOCK:
            moves = (op for op, storage in order.moving.items() if storage.device is self._device and not storage.holds)
            leaving = next((op for op in moves if all(earlier.done for earlier in op.after)), None)
        return leaving is not None and leaving.wait()

    def _await_work(self) -> bool:
        """Give pending operations time to end, after which their storages can move."""
        with LOCK:
            behind_use: set[Op] = set()
            for op in order.live:
                if op.holder is not None or not behind_use.isdisjoint(op.after):
                    behind_use.add(op)
            busy = [op for op, access in self._accesses() if op.holder is None and not access.storage.anchor]
        if running := next((op for op in busy if op not in behind_use), None):
            running.wait(10 * _POLL)  # not to its end: any other may end first
            return True
        for op in busy:
            with contextlib.suppress(StateError):  # it waits for this thread's own use() block
                return op.wait()
        return False

    def _in_flux(self, tier: Tier) -> bool:
        """Whether another thread may be about to let go of memory, or has just made some movable."""
        me = threading.get_ident()
        with LOCK:
            return any(op.holder != me for op, _ in self._accesses()) or any(
                storage.closed or storage.holds or (self.spills and _movable(storage))
                for storage in self.rosters.members(tier)
            )

    def _evict(self, tier: Tier, to_file: bool) -> bool:
        """Move out the least recently used storage that is idle, if there is one."""
        with LOCK:
            if not (storage := next(filter(_movable, self.rosters.rotate(tier)), None)):
                return False
            job = Move(storage, "file" if to_file or self._belongs_in_file(storage) else "host")
        with contextlib.suppress(StateError):  # another thread may have used it first, or freed it
            run_now(job, if_idle=True)
        return True

    def _belongs_in_file(self, storage: Storage) -> bool:
        """A weight goes back to its checkpoint; nor does one that has a file push others off the host."""
        if not storage.file or storage.host:
            return False
        room = self.host.limit is None or self.host.allocated + aligned(storage.nbytes) <= self.host.limit
        return storage.file.checkpoint is not None or not room

    def _out_of_memory(self, problem: str, tier: Tier = "device") -> OutOfMemoryError:
        with LOCK:
            present = self.rosters.members(*((tier, "anchored") if tier == "device" else (tier,)))
        holders = [
            f"{storage.name or 'unnamed'} ({storage.nbytes} bytes{_why_it_stays(storage)})"
            for storage in heapq.nlargest(_HOLDERS_LISTED, present, key=lambda storage: storage.nbytes)
        ]
        allocator = self.host if tier == "host" else self._device._memory
        message = f"{problem}: {allocator.allocated} bytes are allocated and {allocator.reserved} reserved"
        if holders:
            message += f"; the largest holders are {', '.join(holders)}"
        return OutOfMemoryError(message + ("" if self.spills else "; spill=False keeps them there"))


def _movable(storage: Storage) -> bool:
    return not (storage.pending or storage.holds or storage.anchor or storage.closed)


def _why_it_stays(storage: Storage) -> str:
    if storage.anchor:
        return f"; {storage.anchor}"
    return "; in use" if storage.pending or storage.holds else ""
