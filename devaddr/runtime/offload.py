"""`Move`: a storage's bytes, as they lie, from one tier to another."""

from __future__ import annotations

from devaddr._core import Block, Storage
from devaddr.runtime.checkpoint import Region
from devaddr.runtime.extent import Extent
from devaddr.runtime.memory import FileMemory
from devaddr.runtime.operation import Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.spill import import_file_modules
from devaddr.runtime.state import DeviceState, Memory, block_memory, one_hop
from devaddr.runtime.storage import NO_VIEW, Tier, memory_of
from devaddr.runtime.timeline import Timeline

_WINDOW = 8 << 20


class Move(Operation):
    """The storage changes only in `conclude`, so a move that fails leaves the data where it was."""

    def __init__(self, storage: Storage, to: Tier, timeline: Timeline | None = None) -> None:
        import_file_modules()
        super().__init__(timeline)
        self.add(storage, 0, storage.nbytes, "prefetch" if to == "device" else "offload")
        self.name, self._storage, self._to = storage.name, storage, to
        self._host: Block | None = None
        self._file: Extent | Region | None = None

    def prepare(self) -> None:
        if self._to == "device" and (self._storage.has_device_memory or not self._storage.unwritten):
            reserve(self, self._storage)

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        return False

    def run(self, pipeline: Pipeline) -> None:
        storage = self._storage
        device: DeviceState = storage.device
        if storage.unwritten or storage.tier == self._to or not storage.nbytes:
            return
        if self._to == "device":
            reserve(self, storage, patient=False)  # it may have been unwritten when this was called
            bring_back(storage, pipeline)
            return
        if storage.is_immovable and storage.tier == "device":  # a later call has asked for it back
            return
        if storage.was_exported:
            device.backend.synchronize_all()  # a consumer's kernels may outlive its tensor
        if self._to == "host":
            if storage.arrive("host", None, None):  # it had a spare copy there
                return
            self._host = device.offload_block(storage.nbytes)
        if self._host:
            _copy(pipeline, block_memory(self._host), storage)
        elif storage.tier != "file":
            old: Extent | Region | None = storage.file
            if old and old.checkpoint and not old.checkpoint.unchanged():
                old = None
            if old and not storage.file_is_stale:
                self._file = old
                return
            # From an outdated copy, the chunks that still match are kept.
            self._file = Extent.draft(old, device.disk) if old else Extent(storage.nbytes, device.disk)
            _copy(pipeline, FileMemory(self._file, 0), storage)

    def conclude(self, pipeline: Pipeline) -> None:
        storage = self._storage
        if self._host or self._file:
            storage.arrive("host" if self._host else "file", self._host, self._file)
        elif not storage.is_immovable:
            storage.release_unwritten()
        for pool in (storage.device.memory, storage.device.offload) if self._file else ():
            if pool.limit is None:
                pool.trim()  # whoever goes as far as a file wants the memory back

    def close(self) -> None:
        self._host = self._file = None
        self._storage = NO_VIEW.storage


def bring_back(storage: Storage, pipeline: Pipeline) -> None:
    """Prefetch, within an operation that has the storage to itself and has reserved its device memory."""
    if storage.tier != "device":
        _copy(pipeline, memory_of(storage, "device"), storage)
        pipeline.drain()
        storage.arrive("device", None, None)


def _copy(pipeline: Pipeline, dst: Memory, storage: Storage) -> None:
    src = memory_of(storage)
    if one_hop(dst, src):
        pipeline.copy(dst, src, storage.nbytes)
        return
    for start in range(0, storage.nbytes, _WINDOW):
        nbytes = min(_WINDOW, storage.nbytes - start)
        pipeline.start(pipeline.carry(dst.at(start), src.at(start), nbytes, storage.device), in_flight=3)
