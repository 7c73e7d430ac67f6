"""`SnapshotUpload`: an async upload that leaves the caller free to change its array at once."""

from __future__ import annotations

from devaddr import engine
from devaddr._core import Block
from devaddr.backends.protocol import Position
from devaddr.dtypes import Overflow
from devaddr.engine.memory import map_pages
from devaddr.errors import CastOverflowError, OutOfMemoryError
from devaddr.runtime.failures import Failure
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import STAGING_LIMIT, DeviceMemory, DeviceState, block_memory
from devaddr.runtime.storage import View
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import overflow as overflows
from devaddr.transfer.route import Route, choose_wire
from devaddr.transfer.transfer import Transfer

_STAGING_RESERVE = 32 << 20  # bytes of staging that snapshots leave free for running transfers


def snapshot_memory(device: DeviceState, nbytes: int) -> HostMemory:
    """Memory for a snapshot: pinned if the staging pool has room, or else pageable, to be staged by the copy."""
    if device.staging.allocated + nbytes <= STAGING_LIMIT - _STAGING_RESERVE:
        block = device.allocate(device.staging, nbytes)
        assert block
        memory = block_memory(block)
        assert isinstance(memory, HostMemory)
        return memory._replace(owner=block)
    try:
        pages = map_pages(nbytes)
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot snapshot {nbytes} bytes ({error}); pass hold=True") from None
    return HostMemory(engine.pointer(pages), pages)


class SnapshotUpload(Transfer):
    """The snapshot is taken in the wire layout, so it does the host's share of the conversion too."""

    def __init__(self, dst: View, src: View, overflow: Overflow, timeline: Timeline) -> None:
        super().__init__(dst, src, overflow, timeline)
        self._overflowed = False
        self._refusal: Failure | None = None  # for the task to raise, like any other failure

    def prepare(self) -> None:
        super().prepare()
        if not self._has_work:
            return
        dst, src, device = self._dst, self._src, self._dst.storage.device
        # The destination may move before this operation runs. The guess affects only speed: any wire layout works in
        # any tier.
        on_device = dst.storage.tier == "device" and not device.on_host
        likely = DeviceMemory(device, Position(None, 0)) if on_device else HostMemory(0)
        layout = choose_wire(
            likely, dst.layout if dst.layout.dense else dst.layout.plain, src.memory, src.layout, staged=True
        )
        assert layout  # the host can always produce the destination's layout
        memory = snapshot_memory(device, layout.nbytes)
        if isinstance(memory.owner, Block):
            self.held.append(memory.owner)
        copy, pipeline = View.of(memory, layout, clean=True), Pipeline("snapshots", self.name)
        Route(copy, src).run(pipeline, self._overflow == "saturate")
        self._src, self._overflowed, self._owns_host_end, self.backlog = copy, pipeline.overflowed, True, layout.nbytes
        if pipeline.overflowed and self._must_check:
            try:
                overflows.refuse(pipeline, src, dst.layout.dtype)
            except CastOverflowError as error:
                self._refusal = Failure(error, reported=True)
        self._must_check &= layout.dtype is not dst.layout.dtype

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        return not self._refusal and super().only_enqueues(host_is_quiet)

    def run(self, pipeline: Pipeline) -> None:
        if self._refusal:
            raise self._refusal.report()
        super().run(pipeline)
        pipeline.overflowed |= self._overflowed
