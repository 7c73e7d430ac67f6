"""What a device must supply. Ownership, ordering, pools and offload are written once, above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from devaddr.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from devaddr.dtypes import Array
    from devaddr.layout.plan import Plan
    from devaddr.layout.scaled_plan import Operands, ScaledPlan

#: The newest version of the protocol. Backends that were written for an earlier one keep working.
PROTOCOL = 1

# A backend chooses these types, and gets back only what it returned.
Buffer: TypeAlias = Any
Queue: TypeAlias = Any
Event: TypeAlias = Any

HOST, CUDA = 1, 2  # the `dlpack_type` of the host's own memory, and of NVIDIA's GPUs


class Position(NamedTuple):
    """A byte of device memory. Not every device has pointers, so nothing above adds to a buffer."""

    buffer: Buffer  #: as `allocate` or `adopt` returned it
    offset: int  #: in bytes, with any alignment


Convert: TypeAlias = Callable[[Queue, "Plan", Position | None, Position, bool, Position | None], None]
ConvertPages: TypeAlias = Callable[
    [Queue, "Plan", Position | None, Position, bool, Position | None, Position, int], None
]
ConvertScaled: TypeAlias = Callable[[Queue, "ScaledPlan", "Operands[Position]", Position | None], None]


class Backend(ABC):
    """One device. Methods may be called from any thread, several at once.

    Work given to a queue runs in order, and may run after the call returns. The caller keeps every
    buffer and host array alive and unchanged until an event says that the work is done. Host arrays
    are flat, contiguous `uint8`, and no size is zero. Failures are `DeviceError`.
    """

    #: The `PROTOCOL` that the class was written for, as a literal. It has no default.
    protocol: ClassVar[int]
    #: Formats that come with the backend: names, and patterns as for `register_format`.
    formats: ClassVar[Mapping[str, str]] = {}
    #: The device's type in DLPack, if its pointers can be exchanged. With 1, the host works on them in place.
    dlpack_type: ClassVar[int | None] = None
    #: What `devaddr info` prints.
    description: str = ""
    #: The most bytes that one buffer could ever have, if known. A larger request spills nothing.
    capacity: int | None = None
    #: A method `(queue, plan, dst, src, saturate, flag)` that runs any plan. With None, the host converts.
    convert: Convert | None = None
    #: `convert` with `table` and `count` too, to run a plan on many pages. With None, `convert` gets all their boxes.
    convert_pages: ConvertPages | None = None
    #: A method `(queue, plan, operands, flag)` that runs any `ScaledPlan`. With None, the host runs it.
    convert_scaled: ConvertScaled | None = None

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many devices there are. Raises `DeviceError` with the reason if there can be none."""

    def __init__(self, index: int) -> None:
        """Called once for each device, also just to list it: leave what is costly to the first use."""
        self.index = index

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Memory that any queue may use at once, aligned to 64 bytes. Raises `MemoryError`."""

    @abstractmethod
    def free(self, buffer: Buffer) -> None:
        """Give back memory that no work needs any more."""

    @abstractmethod
    def upload(self, queue: Queue, dst: Position, src: Array) -> None:
        """Copy all of `src` to the device."""

    @abstractmethod
    def download(self, queue: Queue, dst: Array, src: Position) -> None:
        """Fill `dst` from the device."""

    @abstractmethod
    def copy(self, queue: Queue, dst: Position, src: Position, nbytes: int) -> None:
        """Copy between ranges that do not overlap. `src` may be on a device that this one `reaches`."""

    def zero(self, queue: Queue, dst: Position, nbytes: int) -> None:
        """Clear a range. By default, by uploading zeros."""
        zeros = _zeros()
        for done in range(0, nbytes, zeros.size):
            self.upload(queue, Position(dst.buffer, dst.offset + done), zeros[: nbytes - done])

    # A device whose calls return only when their work is done needs none of the next four. When
    # `record` or `synchronize` raises, no earlier work of that queue may still be running.

    def create_queue(self) -> Queue:
        """A new queue, which must be hashable. Queues are reused, and never destroyed."""
        return None

    def record(self, queue: Queue) -> Event | None:
        """An event that fires after the work queued so far; None only on a device without queues."""
        return None

    def wait(self, queue: Queue, event: Event) -> None:
        """Hold later work on `queue` until `event`, of a device that this one `reaches`, has fired."""
        self.synchronize(event)

    def synchronize(self, event: Event) -> None:
        """Block, with the GIL released, until `event` has fired. Raises if its work failed."""
        raise NotImplementedError

    # Optional: faster copies.

    def allocate_pinned(self, nbytes: int) -> tuple[Array, Callable[[], object]] | None:
        """Host memory that copies fastest, aligned to 64 bytes, and the call that frees it. Raises `MemoryError`."""
        return None

    def is_pinned(self, pointer: int, nbytes: int) -> bool:
        """Whether this range of host memory is pinned, by whichever library. If not, it is staged."""
        return False

    def reaches(self, other: Backend) -> bool:
        """Whether `copy` can read the memory of `other`, and `wait` can take its events."""
        return other is self

    # Optional: sharing with other libraries.

    def pointer(self, buffer: Buffer) -> int | None:
        """The address of a buffer's first byte, on a device that has pointers."""
        return None

    def adopt(self, pointer: int, nbytes: int) -> Buffer:
        """A buffer on another library's memory, which is never freed. Checks what can be checked."""
        raise DeviceError("this device cannot wrap pointers")

    def adopt_queue(self, stream: object) -> Queue:
        """The queue of another library's stream object. Equal streams must give equal queues."""
        raise ArgumentError(f"stream={stream!r} is not a stream of this device; see Device.stream()")

    def is_capturing(self, queue: Queue) -> bool:
        """Whether work on `queue` would go into a graph that someone is capturing, or would break the capture."""
        return False

    def synchronize_all(self) -> None:
        """Wait for the work of every library on this device, before memory that they had is reused."""
        return None


@cache
def _zeros() -> Array:
    return np.zeros(1 << 20, np.uint8)
