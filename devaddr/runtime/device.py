"""`Device`: a backend, with its streams and its memory."""

from __future__ import annotations

import math
import numbers
import operator
import os
import weakref
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

from devaddr import dtypes, engine
from devaddr.backends.protocol import HOST, Backend, Buffer, Position, Queue
from devaddr.dtypes import Array, DTypeLike
from devaddr.engine.memory import bytes_at, map_pages
from devaddr.errors import ArgumentError, DeviceError, DTypeError, OutOfMemoryError
from devaddr.layout.format import PLAIN, ShapeLike
from devaddr.runtime import order
from devaddr.runtime.allocator import Allocator, Block, Foreign, Grant
from devaddr.runtime.guard import guarded
from devaddr.runtime.memory import DeviceMemory, HostMemory
from devaddr.runtime.residency import Residency
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import check_timeout
from devaddr.runtime.threads import LOCK

STAGING_LIMIT = 256 << 20
_STAGING_RESERVE = 32 << 20  # that snapshots leave for the windows of running transfers


@dataclass(frozen=True)
class MemoryStats:
    """A device's memory, in bytes."""

    allocated: int  #: held by addresses, each rounded up to 256
    peak: int  #: the most that `allocated` has been
    reserved: int  #: taken from the driver: the above, caches and scratch
    pinned: int  #: page-locked host memory, cached or in use
    offloaded_host: int  #: of the addresses whose location is "host"
    offloaded_file: int  #: of those whose location is "file"


class Device:
    """A place where addresses live. Get it from `device()`. It prints as its name, and compares equal to it."""

    def __init__(self, name: str, backend: Backend) -> None:
        self._name, self._backend, self._description = name, backend, str(backend.description)
        self._memory = Allocator(f"{name} memory", self._grant, backend.synchronize_all)
        self._scratch = Allocator(f"{name} scratch", self._grant, backend.synchronize_all)
        self._staging = Allocator(f"{name} staging", self._grant_host, backend.synchronize_all)
        self._host = Allocator(f"{name} pinned", self._grant_host, backend.synchronize_all)
        self._residency = Residency(self, Allocator(f"{name} offload", self._grant_host, backend.synchronize_all))
        self._shares_host = backend.dlpack_type == HOST
        self._staging.ceiling = STAGING_LIMIT
        self._pins = type(backend).allocate_pinned is not Backend.allocate_pinned
        self._has_pointers = type(backend).pointer is not Backend.pointer
        # Apart, so that a blocking call never lands behind what a user left on a stream's handle.
        self._spare_queues: deque[Queue] = deque()
        self._spare_streams: deque[Queue] = deque()
        self._streams: weakref.WeakValueDictionary[object, Stream] = weakref.WeakValueDictionary()
        self._default: Stream | None = None

    @guarded
    def stream(self) -> Stream:
        """A new stream. Its operations run in order, and beside those of other streams."""
        stream = Stream(self, self._borrow_queue(self._spare_streams))
        with LOCK:
            self._streams[object() if stream.handle is None else stream.handle] = stream
        return stream

    @property
    def default_stream(self) -> Stream:
        """What `stream=None` means. It is ours: on CUDA it is not the legacy default stream."""
        if self._default is None:
            stream = self.stream()
            with LOCK:
                self._default = self._default or stream
        return self._default

    @guarded
    def synchronize(self, timeout: float | None = None) -> None:
        """Block until every operation given to this device so far has ended, or raise `TimeoutError`."""
        check_timeout(timeout)
        with LOCK:
            ops, streams = self._pending(), list(self._streams.values())
        # Another library's stream may be gone by now, and `ops` has all that we put on it.
        markers = [stream.record()._op for stream in streams if stream._foreign is None]
        if not order.wait_all([*ops, *markers], timeout):
            raise TimeoutError(f"{self} is still busy after {timeout} s")
        if failures := [marker.failure.report() for marker in markers if marker.failure]:
            raise failures[0]  # a marker fails only if the device has

    @guarded
    def memory_stats(self) -> MemoryStats:
        """What this device's addresses and caches hold now. It does not wait for pending work."""
        with LOCK:
            memory, offloaded = self._memory, map(self._residency.rosters.nbytes, ("host", "file"))
            pinned = sum(pool.reserved for pool in (self._staging, self._host, self._residency.host)) * self._pins
            reserved = memory.reserved + self._scratch.reserved
            return MemoryStats(memory.allocated, memory.peak, reserved, pinned, *offloaded)

    @guarded
    def empty_cache(self) -> None:
        """Give unused device memory, host memory and spill space back to the system."""
        while self._residency.drop_spare():
            pass
        self._trim()
        self._residency.disk.trim()

    def set_memory_limit(
        self,
        device: int | None = None,
        host: int | None = None,
        *,
        spill: bool = True,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        """Bound the bytes that addresses hold on the device, and offloaded on the host; None is no bound.

        Past a limit, the least recently used addresses move to the host, and from there to a file in
        `directory`; or, with `spill=False`, `OutOfMemoryError` is raised. The limits hold when this
        returns, and `peak` starts anew. Each call replaces all the settings of the last.
        """
        limits = _limit("device", device), _limit("host", host)
        self._residency.set_limits(*limits, bool(spill), None if directory is None else os.path.abspath(directory))

    def pinned_empty(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        """An uninitialised array that this device copies to and from directly.

        It is page-locked, unless the device has no use for that, as the CPU has not.
        """
        element = dtypes.resolve(dtype)
        if element is dtypes.STRING:
            raise DTypeError("a pinned array cannot hold strings: NumPy keeps them apart from the array")
        sizes = PLAIN.device_shape(shape, element)
        nbytes = math.prod(sizes) * element.itemsize
        block = self._residency.allocate(self._host, max(nbytes, 1))
        assert isinstance(block.memory, HostMemory)
        return bytes_at(block.memory.pointer, nbytes, block).view(element.numpy).reshape(sizes)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"device({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self._name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        from devaddr.runtime.registry import device

        return device, (self._name,)

    def _stream(self, stream: object, *others: Device) -> Stream:
        """What a `stream=` argument means, for an operation on this device and maybe `others`."""
        if stream is None:
            return self.default_stream
        if isinstance(stream, Stream):
            if stream.device is not self and stream.device not in others:
                raise DeviceError(f"the stream belongs to {stream.device}, but the address is on {self}")
            return stream
        return self._adopt(stream, *others)

    @guarded
    def _adopt(self, stream: object, *others: Device) -> Stream:
        try:
            queue = self._backend.adopt_queue(stream)
        except (DeviceError, ValueError):
            if not others:
                raise
            return others[0]._adopt(stream, *others[1:])
        adopted = self._streams.get(queue) or Stream(self, queue, foreign=stream)
        with LOCK:
            return self._streams.setdefault(queue, adopted)

    def _borrow_queue(self, spares: deque[Queue] | None = None) -> Queue:
        try:
            return (self._spare_queues if spares is None else spares).pop()
        except IndexError:
            return self._backend.create_queue()

    def _pending(self) -> list[order.Op]:
        """The operations here that will end by themselves."""
        return [
            op
            for op in order.live
            if op.holder is None and op.stream and any(access.storage.device is self for access in op.accesses)
        ]

    def _trim(self) -> None:
        for allocator in (self._memory, self._scratch, self._staging, self._host, self._residency.host):
            allocator.trim()

    def _snapshot_memory(self, nbytes: int) -> Block | Foreign:
        """Pinned while the pool has room. Past that, pageable: it is staged when its turn comes."""
        if self._staging.allocated + nbytes <= STAGING_LIMIT - _STAGING_RESERVE:
            return self._residency.allocate(self._staging, nbytes)
        try:
            pages = map_pages(nbytes)
        except MemoryError as error:
            raise OutOfMemoryError(f"cannot snapshot {nbytes} bytes ({error}); pass hold=True") from None
        return Foreign(HostMemory(engine.pointer(pages)), None, pages, None)

    def _memory_of(self, buffer: Buffer) -> HostMemory | DeviceMemory:
        if self._shares_host:
            return HostMemory(self._backend.pointer(buffer) or 0)
        return DeviceMemory(self, Position(buffer, 0))

    def _grant(self, nbytes: int) -> Grant:
        buffer = self._backend.allocate(nbytes)
        return Grant(self._memory_of(buffer), buffer, partial(self._backend.free, buffer))

    def _grant_host(self, nbytes: int) -> Grant:
        memory, free = self._backend.allocate_pinned(nbytes) or (map_pages(nbytes), lambda: None)
        return Grant(HostMemory(engine.pointer(memory)), memory, free)


def _limit(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name}={value!r} is not a number of bytes, or None")
    if (whole := math.floor(value)) != value:
        raise ArgumentError(f"{name}={value!r} is not a whole number of bytes; a limit is not a share of the memory")
    return operator.index(whole)
