"""Lending a storage's device memory to the caller's own kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from devaddr.errors import ArgumentError, DeviceError
from devaddr.runtime.guard import guarded
from devaddr.runtime.job import Job, Run, finish_after_queued, run_now
from devaddr.runtime.offload import Move
from devaddr.runtime.order import Failure, Mode, Op
from devaddr.runtime.storage import Region
from devaddr.runtime.stream import Stream
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work


@guarded
def pointer_now(region: Region, *, exported: bool = False) -> int:
    """The pointer, once the data is in place and nothing is pending.

    The data stays there until it is offloaded by name; if `exported`, for good.
    """
    if not region.storage.device._has_pointers:
        raise DeviceError(f"{region.storage.device} has no pointers; use() yields its buffer")
    with borrow(region, None, "r" if region.storage.read_only else "rw") as pointer:
        with LOCK:
            region.storage.known_pointers.add(region.span)
            region.storage.exports += exported
            region.storage.refile()
        return int(pointer)


@contextlib.contextmanager
def borrow(region: Region, stream: Stream | None, mode: Mode) -> Iterator[Any]:
    """An operation that lasts for the block, and then until `stream` has run what was put on it.

    Without a stream, it is the host that waits for earlier work.
    """
    if mode not in ("r", "w", "rw"):
        raise ArgumentError(f"mode={mode!r} is not 'r', 'w' or 'rw'")
    loan = _Loan(region, stream, mode)
    try:
        yield loan.open()
        loan.close(completed=True)
    except BaseException:  # also Ctrl-C on the way out of `open` or into `close`
        with contextlib.suppress(DeviceError):
            loan.close(completed=False)
        raise


class _Keep(Job):
    """Keeps device memory for a storage until the loan is entered. From then on, its place in the order does."""

    def __init__(self, region: Region, mode: Mode) -> None:
        self.accesses = [region.access("rw" if region.storage.blank else mode)]
        self._storages = [region.storage]

    def prepare(self) -> None:
        self._storages[0].hold()

    def close(self) -> None:
        while self._storages:
            self._storages.pop().unhold()


class _Loan(Run):
    def __init__(self, region: Region, stream: Stream | None, mode: Mode) -> None:
        work = Work("", region.storage.name, (region.storage.device, stream.handle) if stream else None)
        super().__init__(_Keep(region, mode), work, stream)
        self._region, self._stream, self._mode = region, stream, mode
        self._is_open = False

    @guarded
    def open(self) -> Any:
        """The pointer; or, on a device that has none, the backend's (buffer, offset)."""
        self.op.check()
        self.op.holder = threading.get_ident()
        self.start()
        self._is_open = True
        if not self._region.layout.nbytes:
            return 0
        position = self._region.position()
        pointer = self._region.storage.device._backend.pointer(position.buffer)
        return position if pointer is None else pointer + position.offset

    @guarded
    def close(self, completed: bool) -> None:
        if self._is_open:
            self._is_open = False
            if not completed:  # it may have written only a part, and so repairs no damage
                self.op.accesses = [a._replace(mode="rw") if a.mode == "w" else a for a in self.op.accesses]
            finish_after_queued(self.op, self._stream)

    def may_enter(self) -> bool:
        return self._region.storage.tier == "device" and not self._region.storage.moves

    def on_refusal(self) -> None:
        run_now(Move(self._region.storage, "device"))

    def enter(self) -> list[Op]:
        # Under the same lock as the entry: a later barrier could be waiting for this very loan.
        if self._stream and self._stream._barrier:
            self.op.after.append(self._stream._barrier)
        own_blocks = super().enter()
        self.job.close()
        return own_blocks

    def proceed(self, own_blocks: list[Op]) -> None:
        super().proceed(own_blocks)
        storage, stream = self._region.storage, self._stream
        backend = storage.device._backend
        for earlier in self.op.after:
            if stream and not storage.faults and (signal := earlier.signal) and backend.reaches(signal.backend):
                backend.wait(stream.handle, signal.event)
            else:
                earlier.wait_within(1)
        self.op.check()
        storage.exposed |= self._mode != "r"
        if self._region.layout.nbytes and (self._mode != "r" or storage.blank):
            storage.before_write(self.work)
            if not stream:
                self.work.drain()
                self.work.close()

    def end(self, failure: Failure | None = None) -> None:
        """It could not be opened. Nothing was written, so it neither damages nor repairs."""
        self.op.accesses, self.op.holder = (), None
        super().end()
