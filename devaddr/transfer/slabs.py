"""Batches of small tensors: packed side by side in one buffer, a slab, and copied as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from devaddr import dtypes, engine
from devaddr._core import Block, Storage
from devaddr.dtypes import STRING, Array
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, byte_layout, device_layout, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.plan import plan
from devaddr.runtime import trace
from devaddr.runtime.allocator import aligned
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.operation import Operation
from devaddr.runtime.pipeline import Pipeline, Routine
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.state import DeviceMemory, DeviceState, block_memory
from devaddr.runtime.storage import View, memory_of
from devaddr.runtime.stream import submit, wait_for_room
from devaddr.runtime.task import Task, fence_of
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import host
from devaddr.transfer.route import WINDOW, Route
from devaddr.transfer.snapshot import snapshot_memory
from devaddr.transfer.transfer import Transfer

_SMALL = 256 << 10
_ALIGNMENT = 64


def is_small(layout: Layout) -> bool:
    return 0 < layout.nbytes <= _SMALL and layout.dtype is not STRING


@lru_cache(maxsize=4096)
def _upload_recipe(shape: Index, strides: Index, dtype: np.dtype[Any]) -> tuple[Layout, int, engine.Program] | None:
    """For a small array: its device layout, its size in a slab, and the program that copies it there. Else None."""
    if dtype.kind in "UTO":
        return None
    own = dtypes.resolve(dtype)
    layout = device_layout(shape, own, PLAIN)
    if not is_small(layout):
        return None
    source = host_layout(shape, Element(own, swapped=not dtype.isnative), PLAIN, strides)
    return layout, aligned(layout.nbytes, _ALIGNMENT), engine.compiled(plan(source, layout))


class Scatter:
    """Snapshots small arrays into slabs of staging memory, and uploads each slab as one storage."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device
        self._most = min(WINDOW, (device.memory.limit or 4 * WINDOW) // 4)  # a slab must be able to spill
        self._slabs: list[list[tuple[int, int, Layout, engine.Program, Array]]] = []
        self._sizes: list[int] = []

    def add(self, place: int, array: Array) -> bool:
        """Add the array at index `place` of the batch.

        False if it does not belong in a slab, and needs its own copy.
        """
        if not (found := _upload_recipe(array.shape, array.strides, array.dtype)):
            return False
        layout, room, program = found
        if not self._slabs or self._sizes[-1] + room > self._most:
            self._slabs.append([])
            self._sizes.append(0)
        self._slabs[-1].append((place, self._sizes[-1], layout, program, array))
        self._sizes[-1] += room
        return True

    @uninterrupted
    def submit(self, timeline: Timeline) -> tuple[dict[int, View], list[Task[Any]]]:
        """Start the uploads. Returns the view of each array, by its index in the batch, and the tasks."""
        views, tasks = {}, []
        for members, nbytes in zip(self._slabs, self._sizes):
            wait_for_room(timeline, nbytes)
            storage, memory = Storage(self._device, nbytes, "batch"), snapshot_memory(self._device, nbytes)
            storage.share(len(members) - 1)
            for place, offset, layout, program, array in members:
                program.run(memory.pointer + offset, array, False)
                views[place] = View(storage, offset, layout)
            raw = byte_layout(nbytes)
            transfer = Transfer(View(storage, 0, raw), View.of(memory, raw), "ignore", timeline)
            if isinstance(memory.owner, Block):
                transfer.held.append(memory.owner)
            tasks.append(submit(transfer))
        return views, tasks


@lru_cache(maxsize=4096)
def _download_program(layout: Layout) -> engine.Program:
    return engine.compiled(plan(layout, host_layout(layout.shape, Element(layout.dtype), PLAIN)))


class Gather(Operation):
    """Reads small views into new arrays in `results`. Those that lie close together on a device come in one copy."""

    def __init__(self, timeline: Timeline, sources: Mapping[int, View], results: list[Any]) -> None:
        super().__init__(timeline)
        self._members: dict[Storage, list[tuple[View, Array]]] = {}
        for place, view in sources.items():
            results[place] = array = np.empty(view.layout.shape, view.layout.dtype.numpy)
            self._members.setdefault(view.storage, []).append((view, array))
            self.backlog += view.layout.nbytes
        for storage, members in self._members.items():
            # A copy may also read the gap up to a neighbouring storage.
            stop = min(aligned(max([view.stop for view, _ in members])), storage.nbytes)
            self.add(storage, min([view.start for view, _ in members]), stop, "r")

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        return False

    def run(self, pipeline: Pipeline) -> None:
        remote: dict[object, list[_Piece]] = {}
        for storage, members in self._members.items():
            memory = None if storage.unwritten else memory_of(storage)
            if isinstance(memory, HostMemory):
                nbytes = trace.recording and sum(view.layout.nbytes for view, _ in members)
                span = nbytes and trace.Span(self.timeline.name, "copy", nbytes, storage.name)
                for view, array in members:
                    _download_program(view.layout).run(array, memory.pointer + view.start, False)
                if span:
                    span.end()
            elif isinstance(memory, DeviceMemory):
                buffer, offset = memory.position
                pieces = [(offset + view.start, memory.at(view.start), view.layout, array) for view, array in members]
                remote.setdefault(id(buffer), []).extend(pieces)
            else:
                for view, array in members:
                    target = host.view(array, array.shape, None, view.layout.dtype, "the result")
                    Route(target, view.values()).run(pipeline, saturate=False)
        for pieces in remote.values():
            for run in _neighbours(pieces):
                pipeline.start(_fetch(pipeline, run), in_flight=8)

    def close(self) -> None:
        self._members = {}


_Piece = tuple[int, DeviceMemory, Layout, Array]  # the first is its offset in the device's buffer


def _neighbours(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Group the pieces into runs that one copy can read.

    Only alignment gaps may lie within a run, since a longer gap could hold another tensor that is being written.
    """
    runs: list[list[_Piece]] = []
    end = 0
    for piece in sorted(pieces, key=lambda piece: piece[0]):
        start, _, layout, _ = piece
        if not runs or start > aligned(end) or start - runs[-1][0][0] > WINDOW:
            runs.append([])
        runs[-1].append(piece)
        end = max(end, start + layout.nbytes)
    return runs


def _fetch(pipeline: Pipeline, run: list[_Piece]) -> Routine:
    first, memory, _, _ = run[0]
    nbytes = max(start + layout.nbytes for start, _, layout, _ in run) - first
    staging = block_memory(block := pipeline.scratch(nbytes, memory.device, on_host=True))
    assert isinstance(staging, HostMemory)
    pipeline.copy(staging, memory, nbytes)
    yield memory.device
    for start, _, layout, array in run:
        _download_program(layout).run(array, staging.pointer + start - first, False)
    pipeline.release(block)


class Join(Operation):
    """One task for `tasks`, which are all on its stream. A task among the `results` stands for its own result."""

    def __init__(self, timeline: Timeline, tasks: Sequence[Task[Any]], results: list[Any]) -> None:
        super().__init__(timeline)
        self._tasks, self._results = tasks, results

    def conclude(self, pipeline: Pipeline) -> None:
        if failures := [fence.failure.report() for fence in map(fence_of, self._tasks) if fence and fence.failure]:
            raise failures.pop(0)
        self.outcome.result = [item.wait() if isinstance(item, Task) else item for item in self._results]

    def close(self) -> None:
        self._tasks, self._results = (), []
