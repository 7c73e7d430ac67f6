"""`Device` and `Stream`: the public handles on a `ManagedDevice` and a `Timeline`."""

from __future__ import annotations

import math
import numbers
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from devaddr import dtypes
from devaddr.backends.protocol import CUDA, Backend
from devaddr.dtypes import Array, DTypeLike
from devaddr.engine.memory import bytes_at
from devaddr.errors import ArgumentError, DeviceError, DTypeError
from devaddr.layout.format import PLAIN, ShapeLike
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.operation import Operation
from devaddr.runtime.residency import ManagedDevice, Policy
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.snapshot import snapshot
from devaddr.runtime.state import DeviceState, block_memory
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task, check_timeout, fence_of
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.waiting import wait_all

_NO_LIMIT = 1 << 62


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

    def __init__(self, name: str, backend: Backend, lookup: object) -> None:
        self._name, self._lookup = name, lookup  # `lookup(name)` finds the device when it is unpickled
        self._state = ManagedDevice(name, backend, self)
        self._streams: dict[weakref.ref[Stream], Timeline] = {}
        self._dropped_streams: deque[weakref.ref[Stream]] = deque()

    @uninterrupted
    def stream(self) -> Stream:
        """A new stream. Its operations run in order, and beside those of other streams."""
        stream = Stream(self, timeline := self._idle_timeline() or self._state.new_timeline())
        self._streams[weakref.ref(stream, self._dropped_streams.append)] = timeline
        return stream

    def _idle_timeline(self) -> Timeline | None:
        """The timeline of a stream that was garbage-collected, if its work has ended."""
        try:
            timeline = self._streams[dropped := self._dropped_streams.popleft()]
        except IndexError:
            return None
        if timeline.backlog or timeline.completed < timeline.submitted:
            timeline.watch(timeline.submitted)
            self._dropped_streams.append(dropped)
            return None
        return self._streams.pop(dropped)

    @property
    def default_stream(self) -> Stream:
        """What `stream=None` means. It is ours: on CUDA it is not the legacy default stream."""
        stream: Stream | None = vars(self).get("_default")
        return stream or vars(self).setdefault("_default", Stream(self, self._state.default_timeline))

    @uninterrupted
    def synchronize(self, timeout: float | None = None) -> None:
        """Block until every operation given to this device so far has ended, or raise `TimeoutError`."""
        check_timeout(timeout)
        state = self._state
        fences = [fence for fence, _ in state.unfinished() if fence.timeline and not fence.is_use]
        dropped = {self._streams.get(stream) for stream in self._dropped_streams.copy()}
        markers = [
            submit(Operation(timeline), throttled=False)
            for timeline in state.timelines.copy()
            if timeline.backlog
            or timeline.completed < timeline.submitted
            or (timeline.queue and timeline not in dropped)
        ]
        # Another library's stream may be gone by now, but its last event covers all that we put on it.
        fences += [timeline.last_fence() for timeline in state.foreign_timelines()]
        if not wait_all([*fences, *filter(None, map(fence_of, markers))], timeout):
            raise TimeoutError(f"{self} is still busy after {timeout} s")
        if failures := [fence.failure.report() for fence in map(fence_of, markers) if fence and fence.failure]:
            raise failures.pop()  # a marker fails only if the device has

    def memory_stats(self) -> MemoryStats:
        """What this device's addresses and caches hold now. It does not wait for pending work."""
        state = self._state
        memory, offloaded = (
            state.memory,
            (state.bytes_in("host") + state.bytes_in("held on host"), state.bytes_in("file")),
        )
        reserved = memory.reserved + state.scratch.reserved
        return MemoryStats(memory.allocated, memory.peak, reserved, state.pinned_bytes(), *offloaded)

    def memory_snapshot(self) -> list[Any]:
        """A record for each storage that holds data, largest first. Printed, the list is a table.

        A record has `name`, `nbytes`, `location` and `held_by`, which says why no limit can move it now, or is None.
        """
        return snapshot(self._state)

    @uninterrupted
    def empty_cache(self) -> None:
        """Give unused device memory, host memory and spill space back to the system."""
        while self._state.drop_spare_copy():
            pass
        self._state.trim()
        self._state.disk.trim()

    def set_memory_limit(
        self,
        device: int | None = None,
        host: int | None = None,
        *,
        spill: bool = True,
        directory: str | os.PathLike[str] | None = None,
        policy: Literal["adaptive", "lru"] = "adaptive",
    ) -> None:
        """Bound the bytes that addresses hold on the device, and offloaded on the host; None is no bound.

        Past a limit, the least recently used addresses move to the host, and from there to a file in
        `directory`; or, with `spill=False`, `OutOfMemoryError` is raised. Once the "adaptive" `policy` sees a loop,
        it keeps as much of the loop as fits, and fetches the rest ahead. The limits hold when this returns, and
        `peak` starts anew. Each call replaces all the settings of the last.
        """
        if policy not in get_args(Policy):
            raise ArgumentError(f"policy={policy!r} is not 'adaptive' or 'lru'")
        limits, folder = (
            (_limit("device", device), _limit("host", host)),
            None if directory is None else os.path.abspath(directory),
        )
        self._state.set_limits(*limits, bool(spill), folder, policy)

    def pinned_empty(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        """An uninitialised array that this device copies to and from directly.

        It is page-locked, unless the device has no use for that, as the CPU has not.
        """
        element = dtypes.resolve(dtype)
        if element is dtypes.STRING:
            raise DTypeError("a pinned array cannot hold strings: NumPy keeps them apart from the array")
        sizes = PLAIN.device_shape(shape, element)
        nbytes = math.prod(sizes) * element.itemsize
        block = self._state.allocate(self._state.pinned, max(nbytes, 1))
        assert block
        memory = block_memory(block)
        assert isinstance(memory, HostMemory)
        return bytes_at(memory.pointer, nbytes, block).view(element.numpy).reshape(sizes)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"device({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self._name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._lookup, (self._name,)


class Stream:
    """A queue of operations on one device. Made by `Device.stream()`."""

    def __init__(self, device: Device, timeline: Timeline) -> None:
        self._device, self._timeline = device, timeline

    @property
    def device(self) -> Device:
        """The device that its operations run on."""
        return self._device

    @property
    def handle(self) -> Any:
        """The backend's own queue: a `CUstream` as an int, a `pyopencl.CommandQueue`, or None on the CPU."""
        timeline = self._timeline
        if timeline.last_task:
            timeline.record_for_kept_task()
        timeline.is_shared = timeline.queue is not None
        return timeline.queue

    def __cuda_stream__(self) -> tuple[int, int]:
        """Version 0 of cuda.core's protocol. A stream of another kind of device raises `DeviceError`."""
        if self._timeline.backend.dlpack_type != CUDA:
            raise DeviceError(f"a stream of {self._device} is not a CUDA stream")
        return 0, self.handle

    def record(self) -> Task[None]:
        """A task that ends after everything given to this stream so far."""
        return submit(Operation(self._timeline), throttled=False)

    def wait(self, task: Task[Any]) -> None:
        """Hold this stream's later operations until `task` has ended. Does not block."""
        if not isinstance(task, Task):
            raise ArgumentError(f"a stream waits for a Task, not for {task!r}; see Stream.record()")
        if fence := fence_of(task):
            submit(Operation(self._timeline), fence, is_barrier=True, throttled=False)

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until everything given to this stream so far has ended, or raise `TimeoutError`."""
        self.record().wait(timeout)

    def __repr__(self) -> str:
        return f"<Stream {self._timeline.name}>"


state_of: Callable[[Device], ManagedDevice] = operator.attrgetter("_state")


def timeline_for(stream: object, device: DeviceState, *others: DeviceState) -> Timeline:
    """What a `stream=` argument means, for an operation on `device` and maybe `others`."""
    if stream is None:
        return device.default_timeline
    if isinstance(stream, Stream):
        if stream._device._state is not device and stream._device._state not in others:
            raise DeviceError(f"the stream belongs to {stream.device}, but the address is on {device.name}")
        return stream._timeline
    if isinstance(stream, Timeline):  # passed on by another devaddr call, which has checked it
        return stream
    try:
        return device.adopt(stream)
    except (DeviceError, ValueError):
        if not others:
            raise
    return timeline_for(stream, *others)


def _limit(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name}={value!r} is not a number of bytes, or None")
    if (whole := math.floor(value)) != value:
        raise ArgumentError(f"{name}={value!r} is not a whole number of bytes; a limit is not a share of the memory")
    return min(operator.index(whole), _NO_LIMIT)
