"""`Transfer`: one view written into another, as an operation of several steps."""

from __future__ import annotations

from collections.abc import Callable

from devaddr import dtypes
from devaddr._core import Block, Storage
from devaddr.dtypes import Overflow
from devaddr.layout.views import without_repeats
from devaddr.runtime.extent import Extent
from devaddr.runtime.memory import FileMemory
from devaddr.runtime.operation import Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory
from devaddr.runtime.storage import NO_VIEW, View
from devaddr.runtime.task import PendingWarning
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import overflow as overflows
from devaddr.transfer.hold import Hold
from devaddr.transfer.route import MOST_STAGED_AHEAD, Route


class Drafts(dict[Storage, Extent]):
    """New file extents for writes to storages in the file tier.

    A write goes to the draft, and `commit` makes that the storage's data, so a failed write changes nothing.
    """

    def target(self, dst: View) -> View:
        storage = dst.storage
        if storage.tier != "file":
            return dst
        if storage not in self:
            disk = storage.device.disk
            self[storage] = Extent(storage.nbytes, disk) if dst.is_whole else Extent.draft(storage.file, disk)
        return View.of(FileMemory(self[storage], dst.start), dst.layout)

    def commit(self) -> None:
        for storage, draft in self.items():
            storage.arrive("file", None, draft)


class Transfer(Operation):
    """Writes `src` into `dst`. `result()` gives the task's result.

    A `fresh` destination is new memory that the caller never sees if the transfer fails.
    """

    def __init__(
        self,
        dst: View,
        src: View,
        overflow: Overflow,
        timeline: Timeline | None = None,
        result: Callable[[], object] | None = None,
        fresh: bool = False,
    ) -> None:
        dtypes.check_overflow(overflow)
        dtypes.check_cast(src.layout.dtype, dst.layout.dtype)
        super().__init__(timeline)
        self._dst, self._src, self._overflow, self._result, self._fresh = dst, src, overflow, result, fresh
        self._cast = src.layout.dtype, dst.layout.dtype
        self._must_check = overflow == "raise" and dtypes.can_overflow(*self._cast)
        self._owns_host_end = fresh  # the host end is our own memory, which no earlier operation writes
        self._route: Route | None = None
        self._drafts = Drafts()
        self.held: list[Block | Hold] = []
        self.name = dst.storage.name if dst.storage.device else src.storage.name
        self.writes_callers_memory = not dst.storage.device and not fresh
        self.needs_host_at_end = not (dst.storage.device and src.storage.device)
        self.backlog = _backlog(dst, src, fresh)
        onto_itself = dst.storage is src.storage and dst.start == src.start and src.layout.same(dst.layout)
        self._has_work = 0 not in dst.layout.shape and not onto_itself
        self.access(src, "r")
        self.access(dst, "w" if self._has_work else "r")

    def prepare(self) -> None:
        if self._has_work and self._dst.storage.unwritten:
            reserve(self, self._dst.storage)

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        if not self._has_work:
            return True
        host_is_ready = host_is_quiet or self._owns_host_end
        for view in (self._dst, self._src):
            if view is self._src and view.storage.unwritten:
                return False
            if not (isinstance(view.memory, DeviceMemory) if view.storage.device else host_is_ready):
                return False
        if not self._must_check and (route := Route(self._dst, self._src, True)).only_enqueues(self.timeline.backend):
            self._route = route
        return self._route is not None

    def run(self, pipeline: Pipeline) -> None:
        if not self._has_work:
            return
        dst, src = self._dst, self._src.values()
        pipeline.reports_overflow = self._overflow in ("warn", "raise")
        if self._must_check and not self._fresh:
            overflows.refuse(pipeline, src, dst.layout.dtype)
        route = self._route or Route(self._drafts.target(dst), src, in_place=True)
        pipeline.begin_write(dst.storage, replaces_all=dst.is_whole)
        route.run(pipeline, self._overflow == "saturate")
        if self._must_check and self._fresh:
            pipeline.drain()
            if pipeline.overflowed:
                overflows.refuse(pipeline, src, dst.layout.dtype)

    def conclude(self, pipeline: Pipeline) -> None:
        self._drafts.commit()
        self.outcome.result = self._result and self._result()
        if pipeline.overflowed and self._overflow == "warn":
            self.outcome.warning = PendingWarning(overflows.warning(*self._cast))

    def close(self) -> None:
        self._dst = self._src = NO_VIEW
        self._route = self._result = None
        self._drafts.clear()
        while self.held:
            self.held.pop().release()


def _backlog(dst: View, src: View, fresh: bool) -> int:
    """The bytes of host memory that a queued transfer may keep: its host array, and its staging."""
    if not src.storage.device:
        return without_repeats(src.layout).nbytes
    if dst.storage.device is src.storage.device:
        return 0
    return dst.layout.nbytes * fresh + min(src.layout.nbytes, MOST_STAGED_AHEAD)
