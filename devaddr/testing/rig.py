"""`Rig`: calls a backend directly, without the runtime, and checks what it wrote."""

from __future__ import annotations

import contextlib
import gc
import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np

from devaddr.backends.protocol import Backend, Buffer, Position, Queue
from devaddr.caching import cached_property
from devaddr.dtypes import Array
from devaddr.runtime.device import Device, state_of

MIB = 1 << 20
MARGIN = 64  # bytes after those that matter, so that a copy that falls short fails only its own check
# (offset, nbytes): single bytes, odd ends, both sides of a page, a far offset, and more than one chunk.
RANGES = ((0, 1), (1, 1), (0, 256), (3, 61), (64, 4096), (255, 4097), (4093, 65539), (2 * MIB + 5, 9), (16, MIB + 48))
TOO_LARGE_TO_CACHE = 33 * MIB  # for malloc, whose cache would look like a leak

_abandoned: list[Rig] = []  # a broken backend may still be working on their memory


class Broken(Exception):
    """The promise was not kept."""


class NotOffered(Exception):
    """The promise is about an optional part, which the backend lacks."""


class Rig:
    """Its buffers are freed at the end of the `with` block, unless a check failed."""

    def __init__(self, device: Device, thorough: bool = False) -> None:
        self.device, self.backend, self.thorough = device, state_of(device).backend, thorough
        self.random = np.random.default_rng(0)
        self._buffers: list[Buffer] = []
        self._queues: list[Queue] = []
        self._arrays: list[Array] = []

    def __enter__(self) -> Rig:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind not in (None, NotOffered):
            _abandoned.append(self)
            return
        for queue in self._queues:
            self.finish(queue)
        state_of(self.device).spare_queues.extend(self._queues)
        while self._buffers:
            self.backend.free(self._buffers.pop())

    def overrides(self, method: str) -> bool:
        return getattr(type(self.backend), method) is not getattr(Backend, method)

    def new_queue(self) -> Queue:
        self._queues.append(queue := state_of(self.device).borrow_queue())
        return queue

    @cached_property
    def queue(self) -> Queue:
        return self.new_queue()

    def finish(self, queue: Queue) -> None:
        if (event := self.backend.record(queue)) is not None:
            self.backend.synchronize(event)

    def random_bytes(self, nbytes: int) -> Array:
        """Bytes that are never zero, and that live as long as the rig."""
        words = self.random.bit_generator.random_raw(-(-nbytes // 8))
        self._arrays.append(array := np.maximum(words.view(np.uint8)[:nbytes], 1))
        return array

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(buffer := self.backend.allocate(nbytes))
        return buffer

    def buffer_with(self, data: Array) -> Buffer:
        """A new buffer that starts with `data`."""
        padded = self.random_bytes(data.size + 2 * MARGIN)
        padded[: data.size] = data
        buffer = self.allocate(padded.size)
        self.backend.upload(self.queue, Position(buffer, 0), padded)
        self.finish(self.queue)
        return buffer

    def read(self, buffer: Buffer, nbytes: int) -> Array:
        """The start of a buffer from `buffer_with`."""
        received = self.random_bytes(nbytes + MARGIN)
        self.backend.download(self.queue, received, Position(buffer, 0))
        self.finish(self.queue)
        return received[:nbytes]

    def expect_write(self, what: str, offset: int, data: Array, write: Callable[..., object], *rest: object) -> None:
        """`write(queue, dst, *rest)` must put `data` at `dst`, and change nothing else."""
        expected = self.random_bytes(offset + data.size + MARGIN)
        inside = expected[offset : offset + data.size]
        inside[:] = ~data  # so that every byte that is missed shows
        buffer = self.buffer_with(expected)
        write(self.queue, Position(buffer, offset), *rest)
        inside[:] = data
        same(self.read(buffer, expected.size), expected, f"{what} of {data.size} bytes at offset {offset}")


def same(found: Array | bytes, expected: Array | bytes, what: str) -> None:
    ours, theirs = (np.frombuffer(x if isinstance(x, bytes) else x.tobytes(), np.uint8) for x in (found, expected))
    require(ours.size == theirs.size, f"{what}: {ours.size} bytes, not {theirs.size}")
    if (wrong := np.flatnonzero(ours != theirs)).size:
        at = wrong[0]
        raise Broken(f"{what}: byte {at} is {ours[at]:#04x}, not {theirs[at]:#04x} ({wrong.size} wrong in all)")


def expect_no_leak(what: str, cycle: Callable[[], object]) -> None:
    """`cycle` takes up to `TOO_LARGE_TO_CACHE` bytes, touches them and gives them back."""
    cycle()  # warm up, so that the driver's own caches do not count
    before = _resident()
    for _ in range(6):
        cycle()
    grown = _resident() - before
    require(grown < 4 * TOO_LARGE_TO_CACHE, f"the process grew by {grown} bytes while 6 {what} came and went")


def _resident() -> int:
    """The host memory of this process, where the system tells."""
    gc.collect()
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)
