"""Lending a storage's device memory to the caller's own kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from devaddr.errors import ArgumentError, DeviceError
from devaddr.runtime.job import abandon, finish_after_queued, follow_own, run_now
from devaddr.runtime.offload import Move
from devaddr.runtime.order import Mode, Op
from devaddr.runtime.storage import Region
from devaddr.runtime.stream import Stream
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work


def pointer_now(region: Region, *, exported: bool = False) -> int:
    """The pointer, once the data is in place and nothing is pending.

    The data stays there until it is offloaded by name; if `exported`, for good.
    """
    if not region.storage.device._has_pointers:
        raise DeviceError(f"{region.storage.device} has no pointers; use() yields its buffer")
    with borrow(region, None, "r" if region.storage.read_only else "rw") as pointer:
        with LOCK:
            region.storage.known_pointers |= {region.span}
            region.storage.exports += exported
        return int(pointer)


@contextlib.contextmanager
def borrow(region: Region, stream: Stream | None, mode: Mode) -> Iterator[Any]:
    """An operation that lasts for the block, and then until `stream` has run what was put on it.

    Without a stream, it is the host that waits for earlier work.
    """
    if mode not in ("r", "w", "rw"):
        raise ArgumentError(f"mode={mode!r} is not 'r', 'w' or 'rw'")
    op = Op([region.access("rw" if region.storage.blank else mode)], stream)
    op.holder, opened = threading.get_ident(), False
    try:
        _open(op, region, mode)
        opened = True
        yield _handle(region)
        finish_after_queued(op, stream)
    except BaseException:
        if not opened:
            op.accesses = ()  # nothing was written, so it neither damages nor repairs
        abandon(op, stream)
        raise


def _open(op: Op, region: Region, mode: Mode) -> None:
    storage, stream, own = region.storage, op.stream, None
    op.check()
    try:
        storage.hold()
        while own is None:
            with LOCK:
                if storage.tier == "device" and not storage.moves:
                    op.after += filter(None, [stream._barrier if stream else None])
                    own = op.enter()
            if own is None:
                run_now(Move(storage, "device"))
    finally:
        storage.unhold()
    follow_own(op, own)
    backend = storage.device._backend
    for earlier in op.after:
        if stream and not storage.faults and (signal := earlier.signal) and backend.reaches(signal.backend):
            backend.wait(stream.handle, signal.event)
        else:
            earlier.wait()
    op.check()
    storage.exposed |= mode != "r"
    if region.layout.nbytes and (mode != "r" or storage.blank):
        work = Work("", storage.name, (storage.device, stream.handle) if stream else None)
        try:
            storage.before_write(work)
            if not stream:
                work.drain()
        finally:
            if not stream:
                work.close()


def _handle(region: Region) -> Any:
    """The pointer; or, on a device that has none, the backend's (buffer, offset)."""
    if not region.layout.nbytes:
        return 0
    position = region.position()
    pointer = region.storage.device._backend.pointer(position.buffer)
    return position if pointer is None else pointer + position.offset
