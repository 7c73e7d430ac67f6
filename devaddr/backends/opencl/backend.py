"""The protocol in calls of OpenCL 1.2. Buffers, queues and events are pyopencl's own objects."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from devaddr.backends.opencl.driver import checked, cl, devices
from devaddr.backends.opencl.kernel import Kernel
from devaddr.backends.protocol import Backend, Position
from devaddr.engine import pointer as host_pointer
from devaddr.engine.memory import bytes_at
from devaddr.errors import ArgumentError, DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from devaddr.dtypes import Array


class Event(NamedTuple):
    marker: cl.Event
    queue: cl.CommandQueue


class OpenCLBackend(Backend):
    protocol = 1

    @classmethod
    def count(cls) -> int:
        return len(devices())

    @checked()
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._device = device = devices()[index]
        self._largest = self.capacity = int(device.max_mem_alloc_size)
        self.description = f"{device.name.strip()}, {device.global_mem_size / 2**30:.1f} GiB ({device.platform.name})"
        has_long = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions.split()
        if device.compiler_available and device.endian_little and has_long:
            self.convert = self.convert_pages = Kernel().launch
        self._allocation_queues: list[cl.CommandQueue] = []  # threads may each make one at once; the first is used
        self._copies: deque[cl.Event] = deque()
        self._pinned: dict[int, int] = {}  # sizes, by pointer

    @property
    def _own_queue(self) -> cl.CommandQueue:
        """The queue for allocations. It and the device's context are made on first use, so listing devices is cheap."""
        if not self._allocation_queues:
            self._allocation_queues.append(cl.CommandQueue(cl.Context([self._device])))
        return self._allocation_queues[0]

    def _buffer(self, nbytes: int, flags: int = 0) -> cl.Buffer:
        if nbytes > self._largest:
            raise OutOfMemoryError(f"the driver allows {self._largest} bytes in one buffer")
        return cl.Buffer(self._own_queue.context, cl.mem_flags.READ_WRITE | flags, nbytes)

    @checked()
    def allocate(self, nbytes: int) -> cl.Buffer:
        buffer = self._buffer(nbytes)
        # Drivers put off allocating until the first use, when it is too late to spill something else.
        cl.enqueue_migrate_mem_objects(self._own_queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED).wait()
        return buffer

    @checked()
    def free(self, buffer: cl.Buffer) -> None:
        self._forget_finished()
        buffer.release()

    @checked()
    def upload(self, queue: cl.CommandQueue, dst: Position, src: Array) -> None:
        self._keep(cl.enqueue_copy(queue, dst.buffer, _unowned(src), dst_offset=dst.offset, is_blocking=False))

    @checked()
    def download(self, queue: cl.CommandQueue, dst: Array, src: Position) -> None:
        self._keep(cl.enqueue_copy(queue, _unowned(dst), src.buffer, src_offset=src.offset, is_blocking=False))

    def _keep(self, copy: cl.Event) -> None:
        """Keep the event of a host copy until it ends: pyopencl waits, with the GIL held, when one is dropped early."""
        self._copies.append(copy)
        self._forget_finished()

    def _forget_finished(self) -> None:
        """Each event is taken out before it is examined, so threads and finalizers need no lock."""
        with contextlib.suppress(IndexError):
            copy = self._copies.popleft()
            while copy.command_execution_status <= cl.command_execution_status.COMPLETE:
                copy = self._copies.popleft()
            self._copies.appendleft(copy)

    @checked()
    def copy(self, queue: cl.CommandQueue, dst: Position, src: Position, nbytes: int) -> None:
        cl.enqueue_copy(queue, dst.buffer, src.buffer, byte_count=nbytes, dst_offset=dst.offset, src_offset=src.offset)

    @checked()
    def zero(self, queue: cl.CommandQueue, dst: Position, nbytes: int) -> None:
        width = math.gcd(dst.offset, nbytes, 16)  # the pattern must divide both
        cl.enqueue_fill_buffer(queue, dst.buffer, np.zeros(width, np.uint8), dst.offset, nbytes)

    @checked()
    def create_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._own_queue.context)

    def record(self, queue: cl.CommandQueue) -> Event:
        with _or_drain(queue):
            marker = cl.enqueue_marker(queue)
            queue.flush()  # else nothing need ever start, and another queue may not wait for the marker
        return Event(marker, queue)

    @checked()
    def wait(self, queue: cl.CommandQueue, event: Event) -> None:
        cl.enqueue_barrier(queue, wait_for=[event.marker])

    def synchronize(self, event: Event) -> None:
        with _or_drain(event.queue):
            event.marker.wait()

    @checked()
    def allocate_pinned(self, nbytes: int) -> tuple[Array, Callable[[], object]]:
        """OpenCL has no call for pinned memory, but drivers pin a mapped buffer made with `ALLOC_HOST_PTR`."""
        buffer = self._buffer(nbytes, cl.mem_flags.ALLOC_HOST_PTR)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        memory, _ = cl.enqueue_map_buffer(self._own_queue, buffer, access, 0, (nbytes,), np.uint8)
        self._pinned[host_pointer(memory)] = nbytes

        @checked()
        def free() -> None:
            del self._pinned[host_pointer(memory)]
            memory.base.release(self._own_queue).wait()

        return memory, free

    def is_pinned(self, pointer: int, nbytes: int) -> bool:
        return any(0 <= pointer - start <= size - nbytes for start, size in self._pinned.copy().items())

    @checked()
    def adopt_queue(self, stream: object) -> cl.CommandQueue:
        if not isinstance(stream, cl.CommandQueue):
            raise ArgumentError(f"stream={stream!r} is not a devaddr stream or a pyopencl.CommandQueue")
        if stream.context != self._own_queue.context:
            raise DeviceError("the queue is of another OpenCL context; make it in `stream.handle.context`")
        if stream.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ArgumentError("the queue runs out of order, so it cannot be a stream")
        return stream


def _unowned(array: Array) -> Array:
    """An array on the same memory that does not keep `array` alive, since a kept event refers to its array."""
    return bytes_at(host_pointer(array), array.size)


@contextlib.contextmanager
def _or_drain(queue: cl.CommandQueue) -> Iterator[None]:
    """If an event fails, wait for its queue instead: the caller is about to let go of buffers."""
    with checked():
        try:
            yield
        except cl.Error:
            with contextlib.suppress(cl.Error):
                queue.finish()
            raise
