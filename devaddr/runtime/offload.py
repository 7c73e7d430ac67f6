"""`Move`: a storage's bytes, as they lie, from one tier to another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devaddr.runtime.allocator import Block
from devaddr.runtime.disk import Extent
from devaddr.runtime.job import Job
from devaddr.runtime.memory import FileMemory, Memory, one_hop
from devaddr.runtime.order import Access
from devaddr.runtime.task import Outcome
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work

if TYPE_CHECKING:
    from devaddr.runtime.device import Device
    from devaddr.runtime.storage import Storage, Tier

_WINDOW = 8 << 20

_stranded: list[object] = []


class Move(Job):
    """The storage changes only in `conclude`, so a move that fails leaves the data where it was."""

    def __init__(self, storage: Storage, to: Tier) -> None:
        self.accesses, self.name = [Access(storage, 0, storage.nbytes, "move")], storage.name
        self._storage: Storage | None = storage
        self._to, self._counted, self._holds = to, False, False
        self._host: Block | None = None
        self._file: Extent | None = None

    def prepare(self) -> None:
        storage = self._storage
        assert storage
        if self._to != "device":  # were prefetches counted, two threads in use() could queue them in turn for ever
            with LOCK:
                storage.moves += not self._counted
                self._counted = True
        elif storage.block or not storage.blank:
            self._holds = True
            storage.hold()

    def only_enqueues(self, device: Device, host_is_quiet: bool) -> bool:
        return False

    def run(self, work: Work) -> None:
        storage = self._storage
        assert storage
        if storage.blank or storage.tier == self._to or not storage.nbytes:
            return
        if storage.tier == "device" and storage.anchor:  # a later call has asked for it back
            return
        residency = storage.device._residency
        if storage.tier == "device" and storage.block and storage.block.shared:
            storage.device._backend.synchronize_all()  # a consumer's kernels may outlive its tensor
        if self._to == "host":
            with LOCK:
                self._host, storage.host = storage.host, None  # out of reach of those who drop spare copies
            if self._host:
                return
            self._host = residency.host_block(storage.nbytes)
        if self._host:
            _copy(work, self._host.memory, storage.memory, storage)
        elif self._to == "device":
            if not self._holds:  # it was blank when this was called, and another thread got in between
                self._holds = True
                storage.hold(patient=False)
            assert storage.block
            _copy(work, storage.block.memory, storage.memory, storage)
        elif storage.tier != "file":
            old = storage.file
            if old and old.checkpoint and not old.checkpoint.unchanged():
                old = None
            # From an outdated copy, the chunks that still match are kept.
            self._file = old.copy(residency.disk) if old else Extent(storage.nbytes, residency.disk)
            if not old or storage.file_is_stale:
                _copy(work, FileMemory(self._file, 0), storage.memory, storage)

    def conclude(self, work: Work, outcome: Outcome) -> None:
        storage = self._storage
        assert storage
        host, self._host = self._host, None
        if host or self._file or (self._to == "device" and storage.tier != "device"):
            storage.arrive("host" if host else "file" if self._file else "device", host, self._file)
            for allocator in (storage.device._memory, storage.device._residency.host) if self._file else ():
                if allocator.limit is None:
                    allocator.trim()  # whoever goes as far as a file wants the memory back
        elif storage.blank and not storage.anchor:
            storage.release_device_memory()

    def close(self) -> None:
        storage, self._storage, self.accesses, self._file = self._storage, None, (), None
        if self._host:
            self._host.release()
        if storage:
            with LOCK:
                storage.moves -= self._counted
            if self._holds:
                storage.unhold()


class Resident(Job):
    """A job for a stream, whose storages are on their devices once this `run` has returned."""

    def __init__(self, accesses: list[Access]) -> None:
        self.accesses: list[Access] = accesses
        self._held: list[Storage] = []
        self._moves: list[Move] = []

    def prepare(self) -> None:
        for storage in dict.fromkeys([access.storage for access in self.accesses]):
            self._held.append(storage)
            storage.hold()

    def on_entry(self) -> None:
        """Only now is it certain that no other thread's offload comes first."""
        for storage in self._held:
            if storage.tier != "device" or storage.moves:
                self._moves.append(move := Move(storage, "device"))
                move.prepare()
                self.accesses += move.accesses

    def only_enqueues(self, device: Device, host_is_quiet: bool) -> bool:
        return False

    def run(self, work: Work) -> None:
        for move in self._moves:
            move.run(work)
            work.drain()
            move.conclude(work, Outcome())

    def strand(self, work: Work) -> None:
        """Never reuse this job's memory: a library that cannot be stopped may still touch it."""
        with LOCK:
            for storage in self._held:
                storage.holds, storage.users, storage.closed = storage.holds + 1, storage.users + 1, False
            _stranded.append((list(self._held), work.take_scratch()))

    def close(self) -> None:
        self.accesses = []
        while self._moves:
            self._moves.pop().close()
        while self._held:
            self._held.pop().unhold()


def _copy(work: Work, dst: Memory, src: Memory, storage: Storage) -> None:
    if one_hop(dst, src):
        work.copy(dst, src, storage.nbytes)
        return
    for start in range(0, storage.nbytes, _WINDOW):
        nbytes = min(_WINDOW, storage.nbytes - start)
        work.start(work.carry(dst.at(start), src.at(start), nbytes, storage.device), in_flight=3)
