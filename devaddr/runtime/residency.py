"""`ManagedDevice`: a device's memory limits, and which storages must go when memory is short."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from devaddr import _core
from devaddr._core import Block, Fence, Storage
from devaddr.backends.protocol import Backend
from devaddr.errors import ArgumentError, Error, OutOfMemoryError, StateError
from devaddr.runtime.allocator import Allocator, LimitReached, aligned
from devaddr.runtime.checkpoint import Region
from devaddr.runtime.extent import Extent
from devaddr.runtime.failures import Failure
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.offload import Move
from devaddr.runtime.operation import Operation, run_now
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.signals import allow_interrupt, uninterrupted
from devaddr.runtime.snapshot import snapshot
from devaddr.runtime.spill import Disk
from devaddr.runtime.state import DeviceState, block_memory
from devaddr.runtime.storage import Tier, View, why_immovable
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.waiting import wait, wait_all

Policy: TypeAlias = Literal["adaptive", "lru"]

_PATIENCE = 2.0  # seconds to wait for memory that others may be about to let go of
_POLL = 0.001  # seconds between looks at it
_KERNEL_PATIENCE = 0.05  # seconds to wait for the kernels on the best storage to evict, before another goes
_MOST_STREAMS = 4  # for moves that can start at once
_MOST_WAITING_STREAMS = 64
_HOLDERS_LISTED = 5


class _Eviction(Move):
    requires = "idle"

    def on_refusal(self, storage: Storage) -> None:
        raise StateError("another thread has used the storage first")


class _FetchAhead(Move):
    """Nobody asked for it, so nobody is told if it fails. The use that needs the data tries again."""

    def __init__(self, storage: Storage, block: Block, timeline: Timeline) -> None:
        super().__init__(storage, "device", timeline)
        self._block = block

    def prepare(self) -> None:
        self.pin(self._storage)
        self._storage.install(self._block)

    def end(self, pipeline: Pipeline | None, failure: Failure | None = None) -> None:
        if failure:
            failure.reported = True
        self._block.release()
        super().end(pipeline, failure)


class ManagedDevice(DeviceState):
    def __init__(self, name: str, backend: Backend, handle: Any) -> None:
        super().__init__(name, backend, handle)
        self.spills, self.policy = True, "adaptive"
        self._ready_streams: list[Timeline] = []
        self._waiting_streams: list[Timeline] = []

    @uninterrupted
    def move(self, view: View, to: Tier) -> Task[Any]:
        storage = view.storage
        if to != "device" and (storage.exports or storage.is_foreign):
            raise StateError(f"the address cannot be offloaded: {why_immovable(storage)}")
        if to != "device" and not storage.forget_pointers(view.start, view.stop):
            raise StateError("the address cannot be offloaded: it shares its storage with one whose ptr was taken")
        storage.touch()
        if to == "device":
            storage.record_use()
            if storage.is_resident:
                return submit(Operation(self._stream_for_move(ready=True)))
        return submit(Move(storage, to, self._stream_for_move(storage.is_idle())))

    def _stream_for_move(self, ready: bool) -> Timeline:
        """A move that can start now never shares a stream with one that waits for the user's work."""
        streams, most = (
            (self._ready_streams, _MOST_STREAMS) if ready else (self._waiting_streams, _MOST_WAITING_STREAMS)
        )
        timeline = min(streams, key=lambda timeline: timeline.backlog, default=None)
        if timeline is None or (timeline.backlog and len(streams) < most):
            streams.append(timeline := Timeline(self.name, self.backend, None))
        return timeline

    @uninterrupted
    def fetch_ahead(self) -> None:
        """Start to fetch what a loop is about to need, but not in place of what it needs sooner."""
        started = set()
        with contextlib.suppress(Error, OSError):  # the use that needs the data meets the error again
            while (storage := self.due_for_fetch()) and storage not in started and storage.is_idle():
                if self._start_fetch(storage):
                    started.add(storage)
                elif not self._evict("device", to_file=False, needed_after=storage):
                    return

    def _start_fetch(self, storage: Storage) -> bool:
        """False if there is no room."""
        if _is_mapped(storage):
            return self._map(storage)
        try:
            block = self.memory.allocate(storage.nbytes)
        except MemoryError:
            return False
        submit(_FetchAhead(storage, block, self._stream_for_move(ready=True)), throttled=False)
        return True

    def _map(self, storage: Storage) -> bool:
        """Bring a weight of `load_model` to the `cpu` device by mapping its checkpoint, if the limit has room."""
        return _is_mapped(storage) and storage.tier == "file" and bool(storage.file.map_into(storage))

    @uninterrupted
    def start_in(self, tier: Tier, storage: Storage) -> None:
        """Give a new storage its zeros in `tier`, so that its first write takes no device memory."""
        if tier not in ("device", "host", "file"):
            raise ArgumentError(f"location={tier!r} is not 'device', 'host' or 'file'")
        if tier == "device" or not storage.nbytes:
            return
        if host := self.offload_block(storage.nbytes) if tier == "host" else None:
            memory = block_memory(host)
            assert isinstance(memory, HostMemory)
            memory.bytes(storage.nbytes).fill(0)
        storage.arrive("host" if host else "file", host, None if host else Extent(storage.nbytes, self.disk))

    @uninterrupted
    def set_limits(
        self, device: int | None, host: int | None, spill: bool, directory: str | None, policy: Policy
    ) -> None:
        before = self.memory.limit, self.offload.limit, self.spills, self.disk, self.policy
        self.memory.limit, self.offload.limit, self.spills, self.policy = device, host, spill, policy
        self._restart_forecast()
        if directory != self.disk.directory:
            self.disk = Disk(directory)
        try:
            if directory is not None:
                _ = self.disk.file  # a bad directory fails now, not at the first spill
            self._enforce(self.offload, "host")
            self._enforce(self.memory, "device")
        except BaseException:
            self.memory.limit, self.offload.limit, self.spills, self.disk, self.policy = before
            self._restart_forecast()
            raise
        for pool in (self.memory, self.offload):
            pool.ceiling, pool.peak = pool.limit, pool.allocated
            if pool.limit is not None:
                pool.trim(pool.limit)

    def _restart_forecast(self) -> None:
        """With no limit, it starts at the first eviction."""
        self.restart_forecast(self.memory.limit is not None and self.spills and self.policy == "adaptive")

    def _enforce(self, pool: Allocator, tier: Tier) -> None:
        attempts = self._attempts_to_free(tier, patient=True)
        while pool.limit is not None and pool.allocated > pool.limit:
            if not next(attempts, False):
                raise self._out_of_memory(f"cannot limit {pool.name} to {pool.limit} bytes", tier)

    @uninterrupted
    def allocate(
        self,
        pool: Allocator,
        nbytes: int,
        patient: bool = True,
        storage: Storage | None = None,
        timeline: Timeline | None = None,
    ) -> Block | None:
        self.refuse_inherited()
        attempts, trimmed = None, False  # each failure of the driver is first answered by giving caches back
        on_device = pool is self.memory or pool is self.scratch
        while not (storage and (storage.has_device_memory or self._map(storage))):
            try:
                return pool.allocate(nbytes, timeline)
            except MemoryError as error:
                cause, limited = str(error) or "the driver has no more", isinstance(error, LimitReached)
            host_is_full = not limited and (self.on_host or not on_device)
            if not limited and not trimmed:
                while host_is_full and self.drop_spare_copy():
                    pass
                self.trim()
                trimmed = True
                continue
            trimmed = False
            if pool is self.scratch:  # evictions leave holes in segments that cannot go back to the driver
                with contextlib.suppress(MemoryError):
                    return self.memory.allocate(nbytes)
            most = pool.limit if limited else self.backend.capacity
            problem = f"cannot allocate {nbytes} bytes ({nbytes / 2**20:.1f} MiB) of {pool.name} ({cause})"
            if storage and storage.name:
                problem += f" for {storage.name!r}"
            if storage and most is not None and aligned(nbytes) > most:
                problem += "; an address this large must stay offloaded (location=), where copy() fetches a slice of it"
            if not on_device or (most is not None and aligned(nbytes) > most):
                raise self._out_of_memory(problem)
            attempts = attempts or self._attempts_to_free("device", patient, to_file=host_is_full)
            try:
                may_have_room = next(attempts, False)
            except (Error, OSError) as error:
                raise self._out_of_memory(f"{problem}, and spilling failed ({error})") from error
            if not may_have_room:
                raise self._out_of_memory(problem)
        return None

    def offload_block(self, nbytes: int) -> Block | None:
        self.refuse_inherited()
        while True:
            try:
                return self.offload.allocate(nbytes)
            except MemoryError as error:
                cause, limited = str(error) or "the driver has no more", isinstance(error, LimitReached)
            if limited:
                freed = aligned(nbytes) <= (self.offload.limit or 0) and self._free_some("host", to_file=True)
            else:
                freed = self.drop_spare_copy()
            if not freed:
                if self.spills:
                    return None
                raise OutOfMemoryError(f"cannot offload {nbytes} bytes to the host: {cause}")

    def drop_spare_copy(self) -> bool:
        """Give up a copy on the host that only saves a later offload its work, if there is one."""
        for storage in self.storages("spare", 1):
            storage.drop_spare_copy()
            return True
        return False

    def unfinished(self, blocking_moves: bool = False) -> list[tuple[Fence, Storage]]:
        """The operations on this device's storages that the host has not finished, oldest first."""
        found = _core.unfinished(blocking_moves)
        return [(fence, storage) for fence, storages in found for storage in storages if storage.device is self]

    def _attempts_to_free(self, tier: Tier, patient: bool, to_file: bool = False) -> Iterator[bool]:
        """Yield after each thing that may have freed memory in `tier`, until there is no hope."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            if patient:
                allow_interrupt()
            if (
                (patient and self._await_offload())
                or self._free_some(tier, to_file or tier == "host")
                or (patient and ((self.spills and self._await_operations()) or self._await_kernels()))
            ):
                deadline = time.monotonic() + _PATIENCE
            elif time.monotonic() < deadline and self._may_change(tier):
                time.sleep(_POLL)
            else:
                break
            yield True
        yield True  # memory may have come back since the caller last looked

    def _free_some(self, tier: Tier, to_file: bool) -> bool:
        return (tier == "host" and self.drop_spare_copy()) or (self.spills and self._evict(tier, to_file))

    def _evict(self, tier: Tier, to_file: bool, needed_after: Storage | None = None) -> bool:
        """Move out one storage that is idle, if there is one."""

        def is_needed_later(storage: Storage) -> bool:
            return not needed_after or self.uses_until(storage) > self.uses_until(needed_after)

        if tier == "device" and self.policy == "adaptive" and not self.is_forecasting:
            self.restart_forecast(True)
        if (best := self.victim(tier, despite_kernels=True)) and is_needed_later(best):
            # Its kernels have likely ended, but only an event can tell.
            wait_all(best.device_work(), _KERNEL_PATIENCE, raises=False)
        if not (storage := self.victim(tier)) or not is_needed_later(storage):
            return False
        to: Tier = "file" if to_file or self._belongs_in_file(storage) else "host"
        if not ((to == "host" or _can_drop_for_file(storage)) and storage.evict_clean(to)):
            with contextlib.suppress(StateError):  # another thread may have used it first, or freed it
                run_now(_Eviction(storage, to))
        return True

    def _belongs_in_file(self, storage: Storage) -> bool:
        """A weight goes back to its checkpoint; nor does one that has a file push others off the host."""
        if not (file := storage.file) or storage.has_host_copy:
            return False
        return file.checkpoint is not None or not self.offload.allows(storage.nbytes)

    def _await_offload(self) -> bool:
        """One that is under way waits for nothing, and may be about to free what is needed."""
        oldest = filter(None, (timeline.oldest_operation() for timeline in self._ready_streams + self._waiting_streams))
        moves = [(move.fence, storage) for move in oldest for storage, *_ in move.accesses()]
        for fence, storage in moves + self.unfinished(blocking_moves=True):
            if not storage.pins and all(earlier.finished for earlier in fence.after):
                with contextlib.suppress(StateError):  # a finalizer has interrupted it
                    return wait(fence)
        return False

    def _await_operations(self) -> bool:
        """Give unfinished operations time to end, after which their storages can move."""
        behind_use: set[Fence] = set()
        for fence, _ in _core.unfinished():
            if fence.is_use or fence.thread == threading.get_ident() or not behind_use.isdisjoint(fence.after):
                behind_use.add(fence)
        busy = [fence for fence, storage in self.unfinished() if not fence.is_use and not storage.is_immovable]
        if running := next((fence for fence in busy if fence not in behind_use), None):
            wait(running, 10 * _POLL)  # not to its end: any other may end first
            return True
        for fence in busy:
            with contextlib.suppress(StateError):  # it waits for this thread's own use() block
                return wait(fence)
        return False

    def _await_kernels(self) -> bool:
        """The same for device work: on memory that was freed, and on storages that could move."""
        movable = self.storages("device") if self.spills else []
        outstanding = self.memory.busy() or next(filter(None, (storage.device_work() for storage in movable)), [])
        wait_all(outstanding, 10 * _POLL)
        return bool(outstanding)

    def _may_change(self, tier: Tier) -> bool:
        """Whether another thread may be about to let go of memory, or has just made some movable."""
        me = threading.get_ident()
        return any(fence.thread != me for fence, _ in self.unfinished()) or any(
            not storage.operations and (self.spills or storage.pins) for storage in self.storages(tier)
        )

    def _out_of_memory(self, problem: str, tier: Tier = "device") -> OutOfMemoryError:
        present = [record for record in snapshot(self) if record.location == tier]
        holders = [
            f"{name or 'unnamed'} ({nbytes} bytes{f'; {held_by}' if held_by else ''})"
            for name, nbytes, _, held_by in present[:_HOLDERS_LISTED]
        ]
        pool = self.offload if tier == "host" else self.memory
        message = f"{problem}: {pool.allocated} bytes are allocated and {pool.reserved} reserved"
        if holders:
            message += f"; the largest holders are {', '.join(holders)}"
        return OutOfMemoryError(message + ("" if self.spills else "; spill=False keeps them there"))


def _is_mapped(storage: Storage) -> bool:
    return isinstance(file := storage.file, Region) and file.is_mapped


def _can_drop_for_file(storage: Storage) -> bool:
    """False if its checkpoint has changed: then the bytes in memory are the only right ones, and must be spilled."""
    checkpoint = storage.file and not _is_mapped(storage) and storage.file.checkpoint
    return not checkpoint or checkpoint.unchanged()
