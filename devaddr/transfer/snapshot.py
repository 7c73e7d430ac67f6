"""`SnapshotUpload`: an async upload that leaves the caller free to change its array at once."""

from __future__ import annotations

from devaddr.dtypes import Overflow
from devaddr.errors import CastOverflowError
from devaddr.runtime.memory import Tensor
from devaddr.runtime.order import detached
from devaddr.runtime.storage import Region
from devaddr.runtime.work import Work
from devaddr.transfer import overflow as overflows
from devaddr.transfer.jobs import Transfer
from devaddr.transfer.route import Route, choose_wire


class SnapshotUpload(Transfer):
    """The snapshot is taken in the wire layout, so it does the host's share of the conversion too."""

    def __init__(self, dst: Region, src: Tensor, overflow: Overflow) -> None:
        super().__init__(dst, src, overflow)
        self._overflowed = False
        self._refusal: BaseException | None = None  # for the task to raise, like any other failure

    def prepare(self) -> None:
        super().prepare()
        if not self._has_work:
            return
        dst, src = self._ends
        assert isinstance(dst, Region) and isinstance(src, Tensor)
        layout = choose_wire(dst.target(), src, pageable=src)
        assert layout  # the host can make the destination's own
        self.held.append(block := dst.storage.device._snapshot_memory(layout.nbytes))
        copy, work = Tensor(block.memory, layout, clean=True), Work("snapshots", self.name)
        Route(copy, src).run(work, self._overflow == "saturate")
        self._ends, self._overflowed, self._private, self.backlog = (dst, copy), work.overflowed, True, layout.nbytes
        if work.overflowed and self._must_check:
            try:
                overflows.refuse(work, src, dst.layout.dtype)
            except CastOverflowError as error:
                self._refusal = detached(error)
        self._must_check &= layout.dtype is not dst.layout.dtype

    def run(self, work: Work) -> None:
        if self._refusal:
            raise self._refusal
        super().run(work)
        work.overflowed |= self._overflowed
