"""The native module: engine/native runs plans, and runtime/native does the bookkeeping.

Each call of the latter is atomic, since it holds the GIL and runs no Python code until its work is done.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeAlias, TypeGuard, TypeVar

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
_Tier: TypeAlias = Literal["device", "host", "file"]
_List: TypeAlias = Literal["device", "host", "file", "held on device", "held on host", "spare"]
_Mode: TypeAlias = Literal["r", "w", "patch", "rw", "offload", "prefetch"]
_Index: TypeAlias = tuple[int, ...]
_Side: TypeAlias = tuple[tuple[Any, ...] | None, _Index, int]  # its rounds, their result's strides, and an offset
_Imported: TypeAlias = tuple[object, int, tuple[int, int, int, _Index, _Index | None, int]]

_Box = TypeVar("_Box")

# Planning.

def canonical(
    types: tuple[type[_Box], type], src: int, dst: int, dims: tuple[tuple[int, int, int], ...], /
) -> _Box: ...
def plan_boxes(
    types: tuple[type[_Box], type], shape: _Index, src: _Side, dst: _Side, pads: bool, /
) -> tuple[tuple[_Box, ...], tuple[_Box, ...] | None]:
    """The boxes to copy; and if it `pads`, those of the padding, or None if that lies between the data."""

def select(shape: _Index, strides: _Index, key: object, /) -> tuple[_Index, _Index, int]:
    """The shape, the strides and the offset of `array[key]`. Raises `IndexError`."""

# Each of these takes a contiguous array of `count` int64.

def wrap_indices(index: _Array, count: int, size: int, are_signed: bool, /) -> int:
    """Count negative indices from the end, in place. Returns the place of one that is out of range, or -1."""

def repeated_index(index: _Array, count: int, size: int, /) -> int:
    """One that is there twice, or -1."""

def scale_indices(index: _Array, count: int, stride: int, /) -> tuple[int, int]:
    """Make each index its offset from the lowest, in place. Returns the lowest and the highest `index * stride`."""

class CudaSchedule:
    """A plan as tiles for transform.cu. A side is its step, its word, its elements in a byte, and its `Fields`."""

    def __init__(
        self, src: _Index, dst: _Index, copies: Sequence[Any], zeros: Sequence[Any], layered: bool, /
    ) -> None: ...
    def launches(self, resident: Callable[[int, int], int], writes: bool, /) -> list[tuple[bytes, int, int, int]]:
        """Each as its `Batch`, blocks, threads and shared bytes. From the last two, `resident` gives how many blocks
        run at once. Unless it `writes`, they only look for overflow.
        """

    def jobs(self) -> list[tuple[int, int, list[_Index], list[_Index]]]:
        """What each job writes: its offset, the length of a row, the (size, stride) of a tile's rows, and the
        (tiles, step, overlap, stride) of its grid.
        """

# The engine.

class Program:
    def __init__(
        self,
        level: int,
        src: Sequence[int],
        dst: Sequence[int],
        copies: Sequence[tuple[Any, ...]],
        zeros: Sequence[tuple[Any, ...]],
        layered: bool,
        pages: int,  # about how many share the caches with it
        /,
    ) -> None: ...
    def run(self, dst: _Array | int | None, src: _Array | int | None, saturate: bool, /) -> bool: ...

class ScaledProgram:
    def __init__(
        self,
        level: int,
        kernel: int,
        shape: _Index,
        block: _Index,
        operands: Sequence[tuple[_Index, _Index] | None],  # the element and the strides of each
        rule: int,  # -1 for none
        divides: bool,
        saturate: bool,
        /,
    ) -> None: ...
    def run(self, pointers: tuple[int | None, ...], /) -> bool: ...

class PagedProgram:
    def add(self, page: Program, src: _Array, dst: _Array, count: int, /) -> None:
        """The arrays are contiguous, and hold `count` offsets in bytes as int64."""
    def run(self, dst: _Array | int | None, src: _Array | int | None, saturate: bool, /) -> bool: ...

def levels() -> list[str]: ...
def pointer(memory: _Array, /) -> int: ...
def set_num_threads(count: int, /) -> None: ...
def num_threads() -> int: ...
def new_bytes(size: int, /) -> bytes: ...
def hold_array(array: _Array, /) -> bool: ...
def release_array(array: _Array, /) -> None: ...

# DLPack. The fields of an export are (device type, index), (type code, bits, lanes), shape, strides and flags.

def wrap_dlpack(owner: object, pointer: int, fields: tuple[Any, ...], versioned: bool, /) -> object: ...
def unwrap_dlpack(capsule: object, /) -> _Imported: ...

# The runtime. What is typed `Any` is an object of runtime/*.py that the core only holds.

class Fence:
    serial: int
    sequence: int
    thread: int
    is_use: bool
    finished: bool
    done: bool
    failure: Any
    timeline: Any
    after: list[Fence]
    def subscribe(self, callback: Callable[[], object], /) -> bool:
        """Call back when it is finished, or if it is that already, when it is done. False if it is done."""
    def unsubscribe(self, callback: Callable[[], object], /) -> None: ...

class Timeline:
    is_permanent: bool
    submitted: int
    completed: int
    backlog: int
    is_foreign: bool
    def __init__(self, has_queue: bool, is_foreign: bool = False, /) -> None: ...
    def advance(self) -> Fence:
        """A fence after all that is on the queue now."""
    def last_fence(self) -> Fence: ...
    def add_event(self, sequence: int, event: object, /) -> None: ...
    def first_event(self, sequence: int, /) -> tuple[int, Any] | None:
        """The oldest event that covers `sequence`, after the number that it covers up to."""
    def complete(self, sequence: int, /) -> None: ...
    def fail(self, failure: object, /) -> None: ...
    def follows(self, fence: Fence, /) -> bool: ...
    def note_wait(self, other: Timeline, sequence: int, /) -> None: ...
    def oldest_operation(self) -> Any: ...

class Block:
    """Goes back to its pool on `release`, or with its last reference. A storage that is given it takes it over."""

    segment: Any
    offset: int
    def split(self, nbytes: int, /) -> Block: ...
    def release(self) -> None: ...

def memory_file() -> int:
    """The descriptor of a new file in memory. A Python built for an old glibc, as conda's is, has no `memfd_create`."""

class Descriptor:
    number: int
    def __init__(self, number: int, /) -> None: ...

class Pool:
    name: str
    limit: int | None
    allocated: int
    peak: int
    reserved: int
    def __init__(self, name: str, /) -> None: ...
    def allows(self, nbytes: int, /) -> bool:
        """Whether the limit has room for that many more."""
    def reuse(self, nbytes: int, timeline: Timeline | None, /) -> Block | None: ...
    def grow(
        self, nbytes: int, memory: object, pointer: int, free: object, size: int, any_size: bool, /
    ) -> Block | None: ...
    def remove_idle_segment(self, keep: int, /) -> Callable[[], object] | None: ...
    def busy(self) -> list[Fence]: ...
    def truncate(self, descriptor: int, /) -> bool: ...

class DeviceState:
    is_forecasting: bool
    def __init__(self, pool: Pool, consumers: Timeline | None, track: str, on_host: bool, /) -> None: ...
    def bytes_in(self, name: _List, /) -> int: ...
    def storages(self, name: _List, most: int = ..., /) -> list[Storage]:
        """Least recently used first."""
    def victim(self, tier: _Tier, /, despite_kernels: bool = False) -> Storage | None:
        """The least recently used storage that is idle; in a loop, the one that is needed last.

        Those that are passed over count as just used.
        """
    def restart_forecast(self, on: bool, /) -> None: ...
    def due_for_fetch(self) -> Storage | None:
        """An offloaded storage that a loop is about to need. A `use()` block then calls `self.fetch_ahead()`."""
    def uses_until(self, storage: Storage, /) -> int:
        """How many uses of other storages the loop has before the next one of this."""

class Storage:
    device: Any
    name: str | None
    nbytes: int
    tier: _Tier
    file: Any
    file_is_stale: bool
    is_foreign: bool
    unwritten: bool
    needs_zeros: bool
    exposed: bool
    read_only: bool
    freed: bool
    was_exported: bool
    pins: int
    operations: int
    exports: int
    pointer: int
    is_resident: bool
    is_immovable: bool
    has_device_memory: bool
    has_host_copy: bool
    in_pairs: bool
    evictable: bool
    owner: object
    def __init__(self, device: DeviceState, nbytes: int, name: str | None, /) -> None: ...
    @staticmethod
    def wrap(
        pointer: _Array | int,
        owner: object,
        memory: object = None,
        device: DeviceState | None = None,
        nbytes: int = 0,
        deleter: Callable[[], object] | None = None,
        /,
    ) -> Storage: ...
    def is_idle(self) -> bool: ...
    def device_work(self) -> list[Fence]: ...
    def place(self, tier: _Tier, /) -> tuple[Any, int]: ...
    def faults(self) -> list[tuple[int, int, Any, bool]]:
        """The start, the stop, the failure and whether the range is damaged, for each write that failed."""
    def forget(self, failure: object, /) -> None:
        """Drop the faults of a failure that has been reported, unless they are damaged."""
    def install(self, block: Block, /) -> None: ...
    def release_unwritten(self) -> None: ...
    def arrive(self, tier: _Tier, host: Block | None, file: object, /) -> bool:
        """Record a complete copy in `tier`. False if that is "host", and it has no block there."""
    def fall_back_on(self, file: object, /) -> None:
        """Record that `file` holds the same bytes, so that an offload need not write them."""
    def map(self, memory: object, pointer: int, unmap: Callable[[], object], /) -> bool:
        """Take a mapping of its file as its device memory. False if it is in use, or the limit has no room."""
    def evict_clean(self, tier: _Tier, /) -> bool:
        """Let go of the copies in faster tiers. False if it is in use, or `tier` has no current copy."""
    def record_use(self) -> None:
        """Tell the forecast that it is needed on the device now, as a `use()` block does."""
    def drop_spare_copy(self) -> None: ...
    def begin_write(self, replaces_all: bool, /) -> None: ...
    def touch(self) -> None: ...
    def share(self, count: int = 1, /) -> bool:
        """Count more addresses. False if it was freed."""
    def drop(self, view: View, /) -> None:
        """Count the address of that view as freed."""
    def note_pointer(self, view: View, /) -> None: ...
    def forget_pointers(self, start: int, stop: int, /) -> bool:
        """False, with nothing forgotten, if one of them lies outside the range."""
    def set_write_notice(self, notice: Callable[[], object], /) -> None: ...
    def note_write(self) -> None:
        """Call the write notice, if there is one."""
    def add_outside_stream(self, timeline: Timeline, /) -> None:
        """From now on, each operation also follows whatever is on that stream."""

class View:
    storage: Storage
    layout: Any
    start: int
    stop: int
    on_host: bool
    read_only: bool
    def __init__(self, storage: Storage, start: int, layout: object, /) -> None: ...
    def part(self, layout: object, offset: int, /) -> Self:
        """Another view of its storage, from `offset` bytes after its own start. It is read-only if this one is."""
    @classmethod
    def of_new_storage(cls, device: DeviceState, layout: object, name: str | None, /) -> Self: ...
    @classmethod
    def of_host_data(cls, pointer: _Array | int, owner: object, layout: object, /) -> Self: ...

class Export:
    def __init__(self, storage: Storage, /, *timelines: Timeline) -> None:
        """While it lives, the storage is shared with those streams."""

class Operation:
    timeline: Any
    fence: Fence  # None until it has entered
    def __init__(self, timeline: Timeline | None, /) -> None: ...
    def add(self, storage: Storage, start: int, stop: int, mode: _Mode, /) -> None: ...
    def accesses(self, faulty_only: bool = False) -> list[tuple[Storage, int, int, _Mode]]: ...
    def outside_streams(self) -> list[Any]:
        """The timelines on which other libraries may be using its storages."""
    def pin(self, storage: Storage, /) -> None: ...
    def enter(
        self, requires: str = "", after: tuple[Fence, ...] = (), backlog: int = 0, is_barrier: bool = False, /
    ) -> Storage | None:
        """Take the next place; or return a storage that is freed, or not "idle" or "resident" as required."""
    def mark_queued(self) -> None: ...
    def finish(self, failure: object = None, damaged: bool = False, /) -> None: ...

class UseBlock(Operation):
    def twin(self) -> UseBlock:
        """A new block like this one, which has not been entered."""
    def __enter__(self) -> Any: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

def is_shape(value: object, /) -> TypeGuard[_Index]: ...
def use_one(timeline: Timeline | None, view: View, mode: str, /) -> UseBlock:
    """The mode "lend" is "rw" without a write notice."""

def use_all(timeline: Timeline, views: list[Any], reads: int, /) -> UseBlock: ...
def on_obstacle(remove: Callable[[UseBlock], object], /) -> None: ...
def convert(
    program: Program | PagedProgram,
    dst: View,
    src: View,
    low: int,
    high: int,
    saturate: bool,
    timeline: Timeline | None,
    /,
) -> bool | None:
    """Run an operation from one view to another, and return whether a value overflowed.

    None if something is in the way, or if `dst` starts after `src` by a distance between `low` and `high`.
    """

def unfinished(blocking_moves: bool = False) -> list[tuple[Fence, list[Storage]]]: ...
def fail_after_fork(failure: object, /) -> list[Any]: ...
def on_deleters_due(run: Callable[[], object], /) -> None: ...
def take_deleter() -> tuple[object, Callable[[], object] | None, list[Fence]] | None: ...
def take_trace_events(goes_on: bool, /) -> list[tuple[str, str, float, None, int, str | None]]: ...
def keeping_sigaction(set_handler: Callable[[int, Any], object], number: int, handler: object, /) -> None: ...
