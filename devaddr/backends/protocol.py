"""What a device must supply. Ownership, ordering, pools and offload are written once, above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from devaddr.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from devaddr.dtypes import Array
    from devaddr.layout.plan import Plan

# A backend chooses these types, and gets back only what it returned.
Buffer: TypeAlias = Any
Queue: TypeAlias = Any
Event: TypeAlias = Any


class Position(NamedTuple):
    """A byte of device memory. Not every device has pointers, so nothing above adds to a buffer."""

    buffer: Buffer
    offset: int


class Backend(ABC):
    """One device. Methods may be called from any thread, several at once.

    Work given to a queue runs in order, and may run after the call returns. The caller keeps every
    buffer and host array alive and unchanged until an event says that the work is done. Host arrays
    are flat, contiguous `uint8`, and no size is zero. Failures are `DeviceError`.
    """

    #: What `devaddr info` prints.
    description: str = ""
    #: Its memory in bytes, if known. A larger request is refused without spilling anything.
    capacity: int | None = None
    #: The device's type in DLPack, if its pointers can be exchanged.
    dlpack_type: int | None = None

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many devices there are. Raises `DeviceError` with the reason if there can be none."""

    def __init__(self, index: int) -> None:
        self.index = index

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Memory that any queue may use at once, aligned to 64 bytes. Raises `MemoryError`."""

    @abstractmethod
    def free(self, buffer: Buffer) -> None:
        """Give back memory that no work needs any more."""

    @abstractmethod
    def upload(self, queue: Queue, dst: Position, src: Array) -> None: ...

    @abstractmethod
    def download(self, queue: Queue, dst: Array, src: Position) -> None: ...

    @abstractmethod
    def copy(self, queue: Queue, dst: Position, src: Position, nbytes: int) -> None:
        """Copy between ranges that do not overlap. `src` may be on a device that this one `reaches`."""

    @abstractmethod
    def zero(self, queue: Queue, dst: Position, nbytes: int) -> None: ...

    # A device whose calls return only when their work is done needs none of the next four. When
    # `record` or `synchronize` raises, no earlier work of that queue may still be running.

    def create_queue(self) -> Queue:
        """A new queue. Queues are reused, and never destroyed."""
        return None

    def record(self, queue: Queue) -> Event | None:
        """An event that fires after the work queued so far; None if that work is done already."""
        return None

    def wait(self, queue: Queue, event: Event) -> None:
        """Hold later work on `queue` until an event of any device of this kind has fired."""
        self.synchronize(event)

    def synchronize(self, event: Event) -> None:
        """Block, with the GIL released, until `event` has fired. Raises if its work failed."""
        raise NotImplementedError

    # The rest is optional.

    def pointer(self, buffer: Buffer) -> int | None:
        """The address of a buffer's first byte, on a device that has pointers."""
        return None

    def adopt(self, pointer: int, nbytes: int) -> Buffer:
        """A buffer on another library's memory, which is never freed. Checks what can be checked."""
        raise DeviceError("this device has no pointers")

    def adopt_queue(self, stream: object) -> Queue:
        """The queue of another library's stream object. Equal streams must give equal queues."""
        raise ArgumentError(f"stream={stream!r} is not a stream of this device; see Device.stream()")

    def synchronize_all(self) -> None:
        """Wait for the work of every library on this device."""
        return None

    def host_view(self, buffer: Buffer) -> Array | None:
        """The buffer's bytes, if the host can read and write them in place at full speed."""
        return None

    def allocate_pinned(self, nbytes: int) -> Array | None:
        """Host memory that the device copies to and from fastest. Raises `MemoryError`."""
        return None

    def free_pinned(self, memory: Array) -> None:
        raise NotImplementedError

    def is_pinned(self, pointer: int, nbytes: int) -> bool:
        """Whether this range of host memory is pinned, by whichever library."""
        return False

    def reaches(self, other: Backend) -> bool:
        """Whether `copy` can read the memory of `other`."""
        return other is self

    def converts(self) -> bool:
        """Whether `convert` works. If not, the host engine converts."""
        return False

    def convert(
        self, queue: Queue, plan: Plan, dst: Position | None, src: Position, saturate: bool, flag: Position | None
    ) -> None:
        """Run a plan within this device's memory; with no `dst`, only look for overflow.

        If a value overflows, store a nonzero 32-bit word at `flag`, where one is given.
        """
        raise NotImplementedError
