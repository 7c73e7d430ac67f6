"""The promises that every backend makes."""

from __future__ import annotations

import contextlib
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from devaddr.backends.protocol import Buffer, Position, Queue
from devaddr.testing.rig import (
    MARGIN,
    MIB,
    RANGES,
    TOO_LARGE_TO_CACHE,
    Broken,
    NotOffered,
    Rig,
    expect_no_leak,
    require,
    same,
)

_GRACE = 0.5  # seconds in which work that outlives its event is expected to show


def _keep_busy(rig: Rig, queue: Queue, buffer: Buffer) -> None:
    """Queue enough work on a buffer of 2 MiB that whatever does not wait for it overtakes it."""
    filler = rig.random_bytes(2 * MIB)
    for _ in range(16):
        rig.backend.upload(queue, Position(buffer, 0), filler)


def events(rig: Rig) -> None:
    """An event fires only after the work that was queued before it."""
    buffer = rig.allocate(2 * MIB)
    for _ in range(8):
        data, received = rig.random_bytes(4096), rig.random_bytes(4096)
        _keep_busy(rig, rig.queue, buffer)
        rig.backend.upload(rig.queue, Position(buffer, 0), data)
        rig.backend.download(rig.queue, received, Position(buffer, 0))
        rig.finish(rig.queue)
        if (seen := received.tobytes()) != data.tobytes():  # did the event fire early, or is the copy wrong?
            time.sleep(_GRACE)
            rig.finish(rig.queue)
            require(received.tobytes() == seen, "a download was still writing after the event behind it had fired")
            return


def download(rig: Rig) -> None:
    """`download` fills its whole array, and writes nothing beside it."""
    for offset, nbytes in RANGES:
        data = rig.random_bytes(offset + nbytes)
        buffer, around = rig.buffer_with(data), rig.random_bytes(nbytes + 2 * MARGIN)
        expected = around.copy()
        expected[MARGIN:-MARGIN], around[MARGIN:-MARGIN] = data[offset:], ~data[offset:]
        rig.backend.download(rig.queue, around[MARGIN:-MARGIN], Position(buffer, offset))
        rig.finish(rig.queue)
        what = f"download of {nbytes} bytes from offset {offset}, after an upload to offset 0"
        same(around[MARGIN:-MARGIN], data[offset:], what)
        same(around, expected, f"the host memory around a {what}")


def upload(rig: Rig) -> None:
    """`upload` writes exactly its range, from any host array."""
    for offset, nbytes in RANGES:
        data = rig.random_bytes(nbytes + 1)[1:]  # not aligned
        data.flags.writeable = False
        rig.expect_write("upload", offset, data, rig.backend.upload, data)


def distinct_buffers(rig: Rig) -> None:
    """Buffers that are alive together share no byte."""
    sizes = (1, 4096, 100, 2 * MIB, 4096, 4097, 65536, 2 * MIB, 256)
    buffers = [(rig.allocate(nbytes), rig.random_bytes(nbytes)) for nbytes in sizes]
    for buffer, data in buffers:
        rig.backend.upload(rig.queue, Position(buffer, 0), data)
    for number, (buffer, data) in enumerate(buffers):
        rig.backend.download(rig.queue, received := rig.random_bytes(data.size), Position(buffer, 0))
        rig.finish(rig.queue)
        same(
            received, data, f"buffer {number} of {len(sizes)}, of {data.size} bytes, after the later ones were written"
        )


def copy(rig: Rig) -> None:
    """`copy` writes exactly its range, between two buffers or within one."""
    for (offset, nbytes), (start, _) in zip(RANGES, reversed(RANGES)):
        data = rig.random_bytes(start + nbytes)
        source = Position(rig.buffer_with(data), start)
        rig.expect_write("copy", offset, data[start:], rig.backend.copy, source, nbytes)
    buffer = rig.buffer_with(data := rig.random_bytes(2002))
    rig.backend.copy(rig.queue, Position(buffer, 1001), Position(buffer, 0), 1001)
    same(rig.read(buffer, 2002), np.tile(data[:1001], 2), "copy of one half of a buffer to the other")


def zero(rig: Rig) -> None:
    """`zero` clears exactly its range."""
    for offset, nbytes in RANGES:
        rig.expect_write("zero", offset, np.zeros(nbytes, np.uint8), rig.backend.zero, nbytes)


def queue_order(rig: Rig) -> None:
    """The work of one queue runs in order."""
    backend, queue = rig.backend, rig.queue
    first, second = (Position(rig.allocate(MIB), 0) for _ in range(2))
    rounds = [(rig.random_bytes(MIB), rig.random_bytes(MIB)) for _ in range(4)]
    for data, received in rounds:
        backend.upload(queue, first, data)
        backend.copy(queue, second, first, MIB)
        backend.zero(queue, first, MIB)
        backend.download(queue, received, second)
    rig.finish(queue)
    for data, received in rounds:
        same(received, data, "upload, copy, zero and download with no wait between them")


def wait(rig: Rig) -> None:
    """`wait` holds a queue until an event of another has fired, which may be waited for many times."""
    backend, writer, reader = rig.backend, rig.queue, rig.new_queue()
    if writer is None:
        raise NotOffered("the device has no queues")
    require(len({writer, reader}) == 2, "create_queue gave the same queue twice")
    buffer = rig.allocate(2 * MIB)
    for _ in range(8):
        data, received = rig.random_bytes(4096), rig.random_bytes(4096)
        _keep_busy(rig, writer, buffer)
        backend.upload(writer, Position(buffer, 0), data)
        require((event := backend.record(writer)) is not None, "record gave no event, though the device has queues")
        backend.wait(reader, event)
        backend.download(reader, received, Position(buffer, 0))
        rig.finish(reader)
        same(received, data, "download on a queue that waits for an upload on another")
        backend.synchronize(event)
        backend.wait(reader, event)
        backend.synchronize(event)


def threads(rig: Rig) -> None:
    """Any thread may call any method, also while others work on other parts of the same buffer."""
    backend, nbytes = rig.backend, 50_176
    shared = rig.allocate(4 * nbytes)

    def work(number: int) -> None:
        with Rig(rig.device) as own:
            part = Position(shared, number * nbytes)
            for _ in range(16):
                data, received, buffer = own.random_bytes(nbytes), own.random_bytes(nbytes), backend.allocate(nbytes)
                data[::2] = number
                backend.upload(own.queue, Position(buffer, 0), data)
                backend.copy(own.queue, part, Position(buffer, 0), nbytes)
                backend.download(own.queue, received, part)
                own.finish(own.queue)
                backend.free(buffer)
                same(received, data, "a round trip on one of four threads")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def free(rig: Rig) -> None:
    """`free` gives the memory back."""
    backend, capacity = rig.backend, rig.backend.capacity
    data = np.ones(min(TOO_LARGE_TO_CACHE, (capacity or 1 << 60) // 8), np.uint8)

    def cycle(nbytes: int, touch: bool) -> None:
        try:
            buffer = backend.allocate(nbytes)
        except MemoryError:
            raise Broken(f"no memory for {nbytes} bytes, though all earlier buffers were freed") from None
        if touch:
            backend.upload(rig.queue, Position(buffer, 0), data)
            rig.finish(rig.queue)
        backend.free(buffer)

    expect_no_leak(f"buffers of {data.size}", lambda: cycle(data.size, touch=True))
    if capacity:  # several times over, since a device may have more memory than one buffer can
        for _ in range(80):
            cycle(capacity // 16, touch=False)


def host_arrays(rig: Rig) -> None:
    """The backend keeps no host array once the event behind its copy has fired."""
    place = Position(rig.allocate(4096), 0)
    arrays = {"upload": np.ones(4096, np.uint8), "download": np.ones(4096, np.uint8)}
    rig.backend.upload(rig.queue, place, arrays["upload"])
    rig.backend.download(rig.queue, arrays["download"], place)
    rig.finish(rig.queue)
    alive = weakref.WeakValueDictionary(arrays)
    arrays.clear()
    if alive:
        time.sleep(_GRACE)
        gc.collect()
    require(not alive, f"the array given to {' and '.join(alive)} is still referred to")


def large(rig: Rig) -> None:
    """A long copy is not cut short, and a far offset does not wrap round."""
    backend, queue = rig.backend, rig.queue
    nbytes = min(16 * MIB, (backend.capacity or 1 << 60) // 8) + 4099
    data, received = rig.random_bytes(nbytes), rig.random_bytes(nbytes)
    first, second = (Position(rig.allocate(nbytes), 0) for _ in range(2))
    backend.upload(queue, first, data)
    backend.copy(queue, second, first, nbytes)
    backend.zero(queue, first, nbytes)
    for what, place, expected in (("upload, copy", second, data), ("zero", first, np.zeros_like(data))):
        backend.download(queue, received, place)
        rig.finish(queue)
        same(received, expected, f"{what} and download of {nbytes} bytes")
    if rig.thorough:
        with contextlib.suppress(MemoryError):
            _past_32_bits(rig, rig.allocate((1 << 32) + MIB))


def _past_32_bits(rig: Rig, buffer: Buffer) -> None:
    """An offset that wraps round lands on the start of the buffer."""
    backend, queue, far = rig.backend, rig.queue, 1 << 32
    near, data, received = rig.random_bytes(768), rig.random_bytes(768), rig.random_bytes(768)
    backend.upload(queue, Position(buffer, 0), near)
    backend.upload(queue, Position(buffer, far), data)
    backend.copy(queue, Position(buffer, far + 256), Position(buffer, far), 256)
    backend.zero(queue, Position(buffer, far + 512), 256)
    for offset, expected in ((0, near), (far, data[:256].tobytes() * 2 + bytes(256))):
        backend.download(queue, received, Position(buffer, offset))
        rig.finish(queue)
        same(received, expected, f"offset {offset}, after an upload, a copy and a zero at 4 GiB")


def out_of_memory(rig: Rig) -> None:
    """A request that cannot be met raises `MemoryError`, and does no harm."""
    with contextlib.suppress(MemoryError):
        rig.allocate(1 << 60)
        raise Broken("allocate returned a buffer of 2**60 bytes")
    same(rig.read(rig.buffer_with(data := rig.random_bytes(256)), 256), data, "a round trip after a refused allocation")
