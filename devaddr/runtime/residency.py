"""`Residency`: which of a device's storages lie in which tier, and who must go when memory is short."""

from __future__ import annotations

import heapq
import threading
import time
import weakref
from collections import Counter, OrderedDict
from typing import TYPE_CHECKING, Any

from devaddr.errors import Error, OutOfMemoryError, StateError
from devaddr.runtime import order
from devaddr.runtime.allocator import Allocator, Block, Foreign, LimitReached, aligned
from devaddr.runtime.disk import Disk
from devaddr.runtime.job import run_now
from devaddr.runtime.offload import Move
from devaddr.runtime.order import Op
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Task
from devaddr.runtime.threads import LOCK

if TYPE_CHECKING:
    from devaddr.runtime.device import Device
    from devaddr.runtime.storage import Storage, Tier

_PATIENCE = 2.0  # seconds to wait for memory that others may be about to let go of
_MOST_STREAMS = 8
_HOLDERS_LISTED = 5


class Residency:
    def __init__(self, device: Device, host: Allocator) -> None:
        self._device, self.host = device, host
        self.spills, self.disk = True, Disk(None)
        # By id, least recently used first. "spare" has the resident ones with a clean copy on the host.
        self.lists: dict[str, OrderedDict[int, weakref.ref[Storage]]] = {
            name: OrderedDict() for name in ("device", "host", "spare")
        }
        self.offloaded: Counter[str] = Counter()  # bytes, by tier
        self._streams: list[Stream] = []

    def offload(self, storage: Storage, to: Tier) -> Task[Any]:
        with LOCK:
            if storage.exports or isinstance(storage.block, Foreign):
                raise StateError(f"the address cannot be offloaded: {storage.anchor}")
            storage.pointer_is_known = False
        return self.move(storage, to)

    def move(self, storage: Storage, to: Tier) -> Task[Any]:
        """Each move takes an idle stream if it can, so that none waits behind an unrelated one."""
        with LOCK:
            stream = min(self._streams, key=lambda stream: len(stream._unfinished), default=None)
        if stream is None or (stream._unfinished and len(self._streams) < _MOST_STREAMS):
            self._streams.append(stream := self._device.stream())
        stream._make_room(0)
        return stream._submit(Move(storage, to))

    def set_limits(self, device: int | None, host: int | None, spill: bool, directory: str | None) -> None:
        memory = self._device._memory
        before = memory.limit, self.host.limit, self.spills, self.disk
        memory.limit, self.host.limit, self.spills = device, host, spill
        if directory != self.disk.directory:
            self.disk = Disk(directory)
        try:
            if directory is not None:
                self.disk.space()  # a bad directory fails now, not at the first spill
            while host is not None and self.host.allocated > host:
                if not self._relieve_host():
                    raise OutOfMemoryError(
                        f"cannot limit the host tier to {host} bytes: it holds {self.host.allocated}"
                    )
            deadline = time.monotonic() + _PATIENCE
            while device is not None and memory.allocated > device:
                if not self._relieve_device(True, deadline):
                    raise self._out_of_memory(f"cannot limit {self._device} to {device} bytes")
        except BaseException:
            memory.limit, self.host.limit, self.spills, self.disk = before
            raise
        for allocator in (memory, self.host):
            allocator.ceiling, allocator.peak = allocator.limit, allocator.allocated
            if allocator.limit is not None:
                allocator.trim(allocator.limit)

    def allocate(self, allocator: Allocator, nbytes: int, patient: bool = True) -> Block:
        """Drop caches, spill and wait, as needed. A running operation must not be `patient`: the
        operations that it would wait for may be waiting for it.
        """
        device, deadline, trimmed = self._device, 0.0, False
        while True:
            try:
                return allocator.allocate(nbytes)
            except MemoryError as error:
                cause, limited = str(error), isinstance(error, LimitReached)
            if not limited and not trimmed:
                device._trim()
                trimmed = True
                continue
            trimmed, deadline = False, deadline or time.monotonic() + _PATIENCE
            most = allocator.limit if limited else device._backend.capacity
            problem = f"cannot allocate {nbytes} bytes ({nbytes / 2**20:.1f} MiB) of {allocator.name} ({cause})"
            if allocator not in (device._memory, device._scratch) or (most is not None and aligned(nbytes) > most):
                raise self._out_of_memory(problem)
            try:
                relieved = self._relieve_device(patient, deadline, host_is_full=not limited and device._shares_host)
            except (Error, OSError) as error:
                raise self._out_of_memory(f"{problem}, and spilling failed ({error})") from error
            if not relieved:
                raise self._out_of_memory(problem)

    def host_block(self, nbytes: int) -> Block | None:
        """Room in the host tier; or None, if the data should go on to a file."""
        while True:
            try:
                return self.host.allocate(nbytes)
            except MemoryError as error:
                hopeless = not isinstance(error, LimitReached) or aligned(nbytes) > (self.host.limit or 0)
                if hopeless or not self._relieve_host():
                    if self.spills:
                        return None
                    raise OutOfMemoryError(f"cannot offload {nbytes} bytes to the host: {error}") from None

    def drop_spare(self) -> bool:
        with LOCK:
            if not self.lists["spare"]:
                return False
            storage = self.lists["spare"].popitem(last=False)[1]()
            if storage and storage.tier == "device" and storage.host:
                storage.host.release()
                storage.host = None
        return True

    def _relieve_host(self) -> bool:
        return self.drop_spare() or (self.spills and self._evict("host", to_file=True))

    def _relieve_device(self, patient: bool, deadline: float, host_is_full: bool = False) -> bool:
        """Do one thing that may free device memory, or return False if there is none."""
        with LOCK:
            pending = [(op, access) for op in order.live for access in op.accesses]
            pending = [(op, access) for op, access in pending if access.storage.device is self._device]
            # An offload that is under way waits for nothing, and may be about to free what is needed.
            leaving = [
                op
                for op, access in pending
                if access.mode == "move" and not access.storage.holds and all(earlier.done for earlier in op.after)
            ]
            busy = [op for op, access in pending if op.holder is None and not access.storage.anchor]
            others = any(op.holder != threading.get_ident() for op, _ in pending)
            del pending
        if patient and leaving:
            return leaving[0].wait()
        if self.spills and self._evict("device", host_is_full):
            return True
        if patient and self.spills and busy:
            try:
                return busy[0].wait()
            except StateError:  # it waits for this thread's own use() block
                return False
        # Another thread may be in a use() block, or hold memory for an operation that it is about to enter.
        time.sleep(0.001)
        return time.monotonic() < deadline and (others or any(storage.holds for storage in self._resident()))

    def _resident(self) -> list[Storage]:
        with LOCK:
            return [storage for ref in self.lists["device"].values() if (storage := ref())]

    def _evict(self, tier: Tier, to_file: bool) -> bool:
        """Move out the least recently used storage that is idle, if there is one."""
        queue = self.lists[tier]
        with LOCK:
            for _ in range(len(queue)):
                key = next(iter(queue))
                storage = queue[key]()
                if storage and not (storage.pending or storage.holds or storage.anchor or storage.closed):
                    break
                queue.move_to_end(key)
            else:
                return False
            job = Move(storage, "file" if to_file or self._belongs_in_file(storage) else "host")
            job.prepare()
            op = Op(job.accesses)
            op.enter()
        run_now(job, op)
        return True

    def _belongs_in_file(self, storage: Storage) -> bool:
        """A weight goes back to its checkpoint; nor does one that has a file push others off the host."""
        if not storage.file or storage.host:
            return False
        room = self.host.limit is None or self.host.allocated + aligned(storage.nbytes) <= self.host.limit
        return storage.file.checkpoint is not None or not room

    def _out_of_memory(self, problem: str) -> OutOfMemoryError:
        holders = [
            f"{storage.name or 'unnamed'} ({storage.nbytes} bytes{_why_it_stays(storage)})"
            for storage in heapq.nlargest(_HOLDERS_LISTED, self._resident(), key=lambda storage: storage.nbytes)
        ]
        stats = self._device.memory_stats()
        message = f"{problem}: {stats.allocated} bytes are allocated and {stats.reserved} reserved"
        if holders:
            message += f"; the largest holders are {', '.join(holders)}"
        return OutOfMemoryError(message + ("" if self.spills else "; spill=False keeps them there"))


def _why_it_stays(storage: Storage) -> str:
    if storage.anchor:
        return f"; {storage.anchor}"
    return "; in use" if storage.pending or storage.holds else ""
