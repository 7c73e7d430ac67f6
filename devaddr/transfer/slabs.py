"""Small tensors that travel together: laid side by side in a slab, and copied as one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from devaddr import _core, dtypes, engine
from devaddr.dtypes import STRING, Array
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, byte_layout, device_layout, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.plan import plan
from devaddr.runtime import trace
from devaddr.runtime.allocator import aligned
from devaddr.runtime.device import Device
from devaddr.runtime.guard import guarded
from devaddr.runtime.job import Job
from devaddr.runtime.memory import DeviceMemory, HostMemory, Tensor
from devaddr.runtime.order import Access
from devaddr.runtime.storage import Region, Storage
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Outcome, Task
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Routine, Work
from devaddr.transfer.contents import Contents
from devaddr.transfer.jobs import Transfer
from devaddr.transfer.route import WINDOW, Route

_SMALL = 256 << 10
_TINY = 16 << 10
_PER_LOCK = 32  # tiny tensors read before other threads get a turn
_ALIGNMENT = 64


@lru_cache(maxsize=4096)
def _inbound(shape: Index, strides: Index, dtype: np.dtype[Any]) -> tuple[Layout, int, _core.Program] | None:
    """The layout, the room in a slab and the program for an array that is small."""
    if dtype.kind in "UTO":
        return None
    own = dtypes.resolve(dtype)
    layout = device_layout(shape, own, PLAIN)
    if not 0 < layout.nbytes <= _SMALL:
        return None
    source = host_layout(shape, Element(own, swapped=not dtype.isnative), PLAIN, strides)
    return layout, aligned(layout.nbytes, _ALIGNMENT), engine.compiled(plan(source, layout))


class Scatter:
    """Snapshots small arrays into slabs of staging memory, and uploads each slab as one storage."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._most = min(WINDOW, (device._memory.limit or 4 * WINDOW) // 4)  # a slab must be able to spill
        self._slabs: list[tuple[Storage, list[tuple[_core.Program, int, Array]]]] = []

    def add(self, array: Array) -> Contents | None:
        """Where `array` will lie; None if it should travel alone."""
        if not (found := _inbound(array.shape, array.strides, array.dtype)):
            return None
        layout, room, program = found
        if not self._slabs or self._slabs[-1][0].nbytes + room > self._most:
            self._slabs.append((Storage(self._device, 0, "batch"), []))
        storage, members = self._slabs[-1]
        offset = storage.nbytes
        storage.nbytes += room
        members.append((program, offset, array))
        return Contents(storage, offset, layout)

    @guarded
    def submit(self, stream: Stream) -> list[Task[Any]]:
        tasks = []
        for storage, members in self._slabs:
            storage.users = len(members)
            stream._make_room(storage.nbytes)
            block, raw = self._device._snapshot_memory(storage.nbytes), byte_layout(storage.nbytes)
            assert isinstance(block.memory, HostMemory)
            start = block.memory.pointer
            for program, offset, array in members:
                program.run(start + offset, array, False)
            job = Transfer(Region(storage, 0, raw), Tensor(block.memory, raw), "ignore")
            job.held.append(block)
            tasks.append(job.submit(stream))
        return tasks


@lru_cache(maxsize=4096)
def _outbound(layout: Layout) -> _core.Program:
    return engine.compiled(plan(layout, host_layout(layout.shape, Element(layout.dtype), PLAIN)))


@lru_cache(maxsize=4096)
def _tiny(layout: Layout) -> tuple[np.dtype[Any], Callable[..., object]] | None:
    if layout.dtype is STRING or not 0 < layout.nbytes <= _TINY:
        return None
    return layout.dtype.numpy, _outbound(layout).run


def read_idle(sources: Mapping[int, Contents], results: list[Any]) -> Mapping[int, Contents]:
    """Read at once what is tiny, in host memory and at rest: queueing would cost more. Returns the rest."""
    if trace.recording:
        return sources
    rest, items, empty = {}, iter(sources.items()), np.empty
    for _ in range(0, len(sources), _PER_LOCK):
        with LOCK:
            last, start = None, 0  # the addresses of one batch share a storage, which is asked once
            for place, contents in itertools.islice(items, _PER_LOCK):
                storage, offset, layout = region = contents.live()
                if storage is not last:
                    last, start = storage, (pointer := region.idle_pointer(False)) and pointer - offset
                if start and (recipe := _tiny(contents.layout)):
                    results[place] = array = empty(layout.shape, recipe[0])
                    recipe[1](array, start + offset, False)
                else:
                    rest[place] = contents
    return rest


class Gather(Job):
    """Reads addresses into `results`. Small ones that lie close together come in one copy."""

    def __init__(self, sources: Mapping[int, Contents], results: list[Any]) -> None:
        self._results = results
        self._alone: dict[int, Contents] = {}
        self._members: dict[Storage, list[tuple[int, Layout, Array]]] = {}
        for place, contents in sources.items():
            storage, offset, layout = contents.live()
            if 0 < layout.nbytes <= _SMALL and contents.layout.dtype is not STRING:
                results[place] = array = np.empty(layout.shape, layout.dtype.numpy)
                self._members.setdefault(storage, []).append((offset, layout, array))
                self.backlog += layout.nbytes
            else:
                self._alone[place] = contents
        self.accesses = [_spanning(storage, members) for storage, members in self._members.items()]

    def submit(self, stream: Stream) -> list[Task[Any]]:
        alone, results = self._alone, self._results
        stream._make_room(self.backlog)
        tasks = [stream._submit(self)]
        for place, contents in alone.items():
            tasks.append(contents.read_later(None, None, None, "ignore", stream))
            results[place] = tasks[-1]
        return tasks

    def only_enqueues(self, device: Device, host_is_quiet: bool) -> bool:
        return False

    def run(self, work: Work) -> None:
        remote: dict[object, list[_Piece]] = {}
        for storage, members in self._members.items():
            whole = Region(storage, 0, byte_layout(storage.nbytes)).peek()
            memory = whole.memory
            for offset, layout, array in members:
                if storage.blank:
                    array.reshape(-1).view(np.uint8).fill(0)
                elif isinstance(memory, HostMemory) and not trace.recording:
                    _outbound(layout).run(array, memory.pointer + offset, False)
                elif isinstance(memory, DeviceMemory):
                    start = memory.position.offset + offset
                    remote.setdefault(id(memory.position.buffer), []).append((start, memory.at(offset), layout, array))
                else:
                    target = host_layout(layout.shape, Element(layout.dtype), PLAIN)
                    dst = Tensor(HostMemory(engine.pointer(array)), target)
                    Route(dst, Tensor(memory.at(offset), layout)).run(work, saturate=False)
        for pieces in remote.values():
            for run in _neighbours(pieces):
                work.start(_fetch(work, run), in_flight=8)

    def close(self) -> None:
        self.accesses, self._members, self._alone, self._results = (), {}, {}, []


def _spanning(storage: Storage, members: list[tuple[int, Layout, Array]]) -> Access:
    """All that a copy of `members` may read, which includes the gap up to a neighbouring storage."""
    stop = aligned(max(offset + layout.nbytes for offset, layout, _ in members))
    return Access(storage, min(offset for offset, _, _ in members), min(stop, storage.nbytes), "r")


_Piece = tuple[int, DeviceMemory, Layout, Array]  # the first is its offset in the device's buffer


def _neighbours(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Runs with only alignment between their pieces: anything more could be someone else's live data."""
    runs: list[list[_Piece]] = []
    end = 0
    for piece in sorted(pieces, key=lambda piece: piece[0]):
        start, _, layout, _ = piece
        if not runs or start > aligned(end) or start - runs[-1][0][0] > WINDOW:
            runs.append([])
        runs[-1].append(piece)
        end = max(end, start + layout.nbytes)
    return runs


def _fetch(work: Work, run: list[_Piece]) -> Routine:
    first, memory, _, _ = run[0]
    nbytes = max(start + layout.nbytes for start, _, layout, _ in run) - first
    block = work.scratch(nbytes, memory.device, on_host=True)
    assert isinstance(block.memory, HostMemory)
    work.copy(block.memory, memory, nbytes)
    yield memory.device
    for start, _, layout, array in run:
        _outbound(layout).run(array, block.memory.pointer + start - first, False)
    work.release(block)


class _Join(Job):
    def __init__(self, tasks: Sequence[Task[Any]], result: Callable[[], list[Any]]) -> None:
        self._tasks, self._result = tasks, result

    def conclude(self, work: Work, outcome: Outcome) -> None:
        failures = [task._op.failure.report() for task in self._tasks if task._op.failure]
        if failures:
            raise failures[0]
        outcome.result = [item.wait() if isinstance(item, Task) else item for item in self._result()]

    def close(self) -> None:
        self._tasks, self._result = (), list


def joined(stream: Stream, tasks: Sequence[Task[Any]], result: Callable[[], list[Any]]) -> Task[Any]:
    """One task for `tasks`, which are all on `stream`. A task in `result()` stands for its own result."""
    return stream._submit(_Join(tasks, result))
