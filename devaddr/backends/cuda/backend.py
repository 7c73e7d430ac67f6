"""The protocol in calls of the CUDA driver. Pointers and handles cross it as plain ints."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from devaddr.backends.cuda import driver, streams
from devaddr.backends.cuda.driver import call, cu
from devaddr.backends.protocol import Backend, Convert, ConvertPages, ConvertScaled, Position
from devaddr.caching import cached_property
from devaddr.dtypes import Array
from devaddr.engine import pointer as host_pointer
from devaddr.engine.memory import bytes_at
from devaddr.errors import DeviceError, Error, OutOfMemoryError, ShapeError, warn
from devaddr.layout.plan import Plan

if TYPE_CHECKING:
    from devaddr.backends.cuda.kernels import Kernels
    from devaddr.backends.cuda.scaled import ScaledKernels
    from devaddr.layout.scaled_plan import Operands, ScaledPlan

_INVALID_VALUE, _PEER_ALREADY_ENABLED, _NO_POOL = 1, 704, (800, 801)  # error codes
_HOST_MEMORY, _DEVICE_MEMORY = 1, 2
_ABOUT_POINTER = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "RANGE_START_ADDR", "RANGE_SIZE")
]


class Buffer(NamedTuple):
    pointer: int
    context: driver.Context
    pooled: bool = False


class Event:
    """Its handle goes back to the backend with the last reference, with no driver call."""

    def __init__(self, handle: int, stream: int, backend: CudaBackend) -> None:
        self.handle, self.stream, self.spare = handle, stream, backend.spare_events

    def __del__(self) -> None:
        self.spare.append(self.handle)


def _address(position: Position) -> int:
    return int(position.buffer.pointer + position.offset)


class CudaBackend(Backend):
    protocol = 1
    dlpack_type = 2
    _warned = False

    @classmethod
    def count(cls) -> int:
        driver.initialize()
        return int(call(cu.cuDeviceGetCount))

    def __init__(self, index: int) -> None:
        super().__init__(index)
        device = call(cu.cuDeviceGet, index)
        name = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self.capacity = capacity = int(call(cu.cuDeviceTotalMem, device))
        self.description = f"{name}, {capacity / 2**30:.1f} GiB"
        self.spare_events: deque[int] = deque()
        self._peers: dict[Backend, bool] = {self: True}
        self._uses_pool: bool | None = None  # decided by the first allocation

    @cached_property
    def in_context(self) -> driver.Context:
        """Made on first use: a context takes hundreds of megabytes, and listing devices should not."""
        return driver.Context(self.index)

    @cached_property
    def _pool(self) -> tuple[Any, int] | None:
        """A stream-ordered pool and its stream. Unlike `cuMemFree`, it never waits for the device."""
        if not self.in_context.attribute("MEMORY_POOLS_SUPPORTED"):
            return None
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        # The release threshold stays 0: the runtime caches above this, and frees only to give back.
        try:
            return self.in_context(cu.cuMemPoolCreate, properties), self.create_queue()
        except driver.DriverError as error:
            if error.code not in _NO_POOL:
                raise
            return None

    def allocate(self, nbytes: int) -> Buffer:
        try:
            if self._uses_pool is not False and self._pool:
                return self._allocate_from(*self._pool, nbytes)
        except MemoryError:
            if self._uses_pool:
                raise
        buffer = Buffer(int(self.in_context(cu.cuMemAlloc, nbytes)), self.in_context)
        self._uses_pool = False  # there is none, or no address space for one
        return buffer

    def _allocate_from(self, pool: Any, stream: int, nbytes: int) -> Buffer:
        pointer = int(self.in_context(cu.cuMemAllocFromPoolAsync, nbytes, pool, stream))
        buffer = Buffer(pointer, self.in_context, pooled=True)
        try:
            self.in_context(cu.cuStreamSynchronize, stream)
        except BaseException:
            self.free(buffer)
            raise
        self._uses_pool = self._uses_pool is not False
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer.pooled and self._pool:
            self.in_context(cu.cuMemFreeAsync, buffer.pointer, self._pool[1])
            self.in_context(cu.cuStreamSynchronize, self._pool[1])
        else:
            self.in_context(cu.cuMemFree, buffer.pointer)

    def upload(self, queue: int, dst: Position, src: Array) -> None:
        self.in_context(cu.cuMemcpyHtoDAsync, _address(dst), host_pointer(src), src.size, queue)

    def download(self, queue: int, dst: Array, src: Position) -> None:
        self.in_context(cu.cuMemcpyDtoHAsync, host_pointer(dst), _address(src), dst.size, queue)

    def copy(self, queue: int, dst: Position, src: Position, nbytes: int) -> None:
        here, there = dst.buffer.context, src.buffer.context
        if here is there:
            here(cu.cuMemcpyDtoDAsync, _address(dst), _address(src), nbytes, queue)
        else:
            here(cu.cuMemcpyPeerAsync, _address(dst), here.handle, _address(src), there.handle, nbytes, queue)

    def zero(self, queue: int, dst: Position, nbytes: int) -> None:
        self.in_context(cu.cuMemsetD8Async, _address(dst), 0, nbytes, queue)

    def create_queue(self) -> int:
        return int(self.in_context(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def record(self, queue: int) -> Event:
        return self._or_drain(queue, lambda: self._record(queue))

    def _record(self, queue: int) -> Event:
        try:
            handle = self.spare_events.pop()
        except IndexError:
            flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            handle = int(self.in_context(cu.cuEventCreate, flags))
        event = Event(handle, queue, self)
        self.in_context(cu.cuEventRecord, handle, queue)
        return event

    def wait(self, queue: int, event: Event) -> None:
        self.in_context(cu.cuStreamWaitEvent, queue, event.handle, 0)

    def synchronize(self, event: Event) -> None:
        self._or_drain(event.stream, lambda: self.in_context(cu.cuEventSynchronize, event.handle))

    def _or_drain(self, stream: int, attempt: Callable[[], Event]) -> Event:
        """If an event fails, wait for its stream instead: the caller is about to let go of buffers."""
        try:
            return attempt()
        except Error:
            with contextlib.suppress(Error):
                self.in_context(cu.cuStreamSynchronize, stream)
            raise

    def synchronize_all(self) -> None:
        self.in_context(cu.cuCtxSynchronize)

    def pointer(self, buffer: Buffer) -> int:
        return buffer.pointer

    def _describe(self, pointer: int) -> tuple[int, int]:
        """The kind of memory at `pointer`, and the bytes left in its allocation."""
        found = self.in_context(cu.cuPointerGetAttributes, len(_ABOUT_POINTER), _ABOUT_POINTER, pointer)
        kind, start, size = map(int, found)
        return kind, start + size - pointer

    def adopt(self, pointer: int, nbytes: int) -> Buffer:
        kind, available = self._describe(pointer)
        if kind != _DEVICE_MEMORY:
            raise DeviceError(f"{pointer:#x} is not CUDA device memory; for host memory, pass device='cpu'")
        if (device := driver.device_of(pointer)) != self.index:
            raise DeviceError(f"{pointer:#x} is on cuda:{device}, not on cuda:{self.index}")
        if available < nbytes:
            raise ShapeError(f"{nbytes} bytes are needed at {pointer:#x}, but its allocation has {available}")
        return Buffer(pointer, self.in_context)

    def adopt_queue(self, stream: object) -> int:
        return streams.adopt(stream, self.in_context)

    def is_capturing(self, queue: int) -> bool:
        return streams.is_capturing(queue, self.in_context)

    def allocate_pinned(self, nbytes: int) -> tuple[Array, Callable[[], object]]:
        try:
            pointer = int(self.in_context(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE))
        except driver.DriverError as error:
            if error.code != _INVALID_VALUE:  # which is how some systems refuse to pin 2 GiB or more
                raise
            raise OutOfMemoryError(f"the driver would not pin {nbytes} bytes: {error}") from None
        return bytes_at(pointer, nbytes), partial(self.in_context, cu.cuMemFreeHost, pointer)

    def is_pinned(self, pointer: int, nbytes: int) -> bool:
        kind, available = self._describe(pointer)
        return kind == _HOST_MEMORY and available >= nbytes  # a copy across two registrations can fail

    def reaches(self, other: Backend) -> bool:
        if other not in self._peers:
            self._peers[other] = isinstance(other, CudaBackend) and self._enable_peer(other)
        return self._peers[other]

    def _enable_peer(self, other: CudaBackend) -> bool:
        if not call(cu.cuDeviceCanAccessPeer, self.in_context.device, other.in_context.device):
            return False
        try:
            self.in_context(cu.cuCtxEnablePeerAccess, other.in_context.handle, 0)
        except driver.DriverError as error:
            if error.code != _PEER_ALREADY_ENABLED:
                return False  # too many peers, for example
        # That does not cover a pool, whose memory the driver copies through the host. `cuMemPoolSetAccess`
        # would, but after it driver 590 has dropped peer copies in silence (JuliaGPU/CUDA.jl, pull 3112).
        self._uses_pool = other._uses_pool = False
        return True

    @cached_property
    def convert(self) -> Convert | None:  # type: ignore[override]
        from devaddr.backends.cuda import kernels, nvrtc

        if not (reason := nvrtc.unusable(self.in_context.capability)):
            return partial(_convert, kernels.Kernels(self.in_context))
        if not CudaBackend._warned:
            CudaBackend._warned = True
            warn(RuntimeWarning(f"converting on the host, which is slower: {reason}"))
        return None

    @property
    def convert_pages(self) -> ConvertPages | None:  # type: ignore[override]
        return self.convert  # type: ignore[return-value]

    @cached_property
    def convert_scaled(self) -> ConvertScaled | None:  # type: ignore[override]
        if self.convert is None:
            return None
        from devaddr.backends.cuda.scaled import ScaledKernels

        return partial(_convert_scaled, ScaledKernels(self.in_context))


def _convert(
    kernels: Kernels,
    queue: int,
    plan: Plan,
    dst: Position | None,
    src: Position,
    saturate: bool,
    flag: Position | None,
    table: Position | None = None,
    pages: int = 1,
) -> None:
    to, report, offsets = (_address(position) if position else 0 for position in (dst, flag, table))
    kernels.launch(queue, plan, to, _address(src), saturate, report, offsets, pages)


def _convert_scaled(
    kernels: ScaledKernels, queue: int, plan: ScaledPlan, operands: Operands[Position], flag: Position | None
) -> None:
    kernels.launch(queue, plan, *(_address(position) if position else 0 for position in (*operands, flag)))
