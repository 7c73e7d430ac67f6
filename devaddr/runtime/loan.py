"""Lending a storage's device memory to the caller's own kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from devaddr.errors import ArgumentError, DeviceError
from devaddr.runtime import order
from devaddr.runtime.job import Job, finish_after_queued, follow_own, run_now
from devaddr.runtime.order import Mode, Op
from devaddr.runtime.storage import Region
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Outcome
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work


class _Place(Job):
    """Puts the values in device memory, and finds out where."""

    def __init__(self, region: Region, mode: Mode) -> None:
        storage = region.storage
        self.accesses = [region.access("rw" if storage.blank else mode)]
        self.name, self._region = storage.name, region
        storage.exposed |= mode != "r"

    def run(self, work: Work) -> None:
        if self._region.layout.nbytes:
            self._region.storage.settle(work)

    def conclude(self, work: Work, outcome: Outcome) -> None:
        outcome.result = self.handle()

    def handle(self) -> Any:
        """The pointer; or, on a device that has none, the backend's (buffer, offset)."""
        if not self._region.layout.nbytes:
            return 0
        position = self._region.position()
        pointer = self._region.storage.device._backend.pointer(position.buffer)
        return position if pointer is None else pointer + position.offset


def pointer_now(region: Region) -> int:
    """The pointer, once the data is in place and nothing is pending."""
    pointer = run_now(_Place(region, "r" if region.storage.read_only else "rw")).result
    if not isinstance(pointer, int):
        raise DeviceError(f"{region.storage.device} has no pointers; use() yields its buffer")
    return pointer


@contextlib.contextmanager
def borrow(region: Region, stream: Stream, mode: Mode) -> Iterator[Any]:
    """An operation that lasts for the block, and then until `stream` has run what was put on it."""
    if mode not in ("r", "w", "rw"):
        raise ArgumentError(f"mode={mode!r} is not 'r', 'w' or 'rw'")
    job, me, backend = _Place(region, mode), threading.get_ident(), stream.device._backend
    op = Op(job.accesses, stream)
    op.holder = me
    with LOCK:
        order.holders[me] = order.holders.get(me, 0) + 1
    try:
        try:
            follow_own(op, op.enter())
            for earlier in op.after:
                if (signal := earlier.signal) and type(signal.backend) is type(backend):
                    backend.wait(stream.handle, signal.event)
                else:
                    earlier.wait()
            op.check()
            job.run(Work(stream._track, job.name, (stream.device, stream.handle)))
        except BaseException:
            op.accesses, op.holder = (), None  # nothing was written, so it neither damages nor repairs
            op.finish()
            raise
        try:
            yield job.handle()
        finally:
            finish_after_queued(op, stream)
    finally:
        with LOCK:
            if count := order.holders.pop(me) - 1:
                order.holders[me] = count
