"""Addresses in memory that several processes map, and their hand-over by `multiprocessing`.

The memory is a file with no name, which goes with its last descriptor and mapping, whatever ends the processes.
"""

from __future__ import annotations

import json
import mmap
import os
import weakref
from collections.abc import Callable
from functools import lru_cache
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np

from devaddr import _core, engine
from devaddr._core import Descriptor, Storage
from devaddr.errors import ArgumentError, DeviceError, OutOfMemoryError, StateError
from devaddr.layout import views
from devaddr.layout.layout import Layout, byte_layout
from devaddr.layout.record import layout_from_record, layout_to_record
from devaddr.runtime import registry
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import View
from devaddr.runtime.use import lend
from devaddr.transfer.strings import require_numeric


class Segment:
    """This process's mapping of a block of shared memory. It owns the descriptor."""

    def __init__(self, descriptor: Descriptor, nbytes: int, flags: int = 0) -> None:
        self.descriptor, self.nbytes = descriptor, nbytes
        self.pages = np.frombuffer(mmap.mmap(descriptor.number, max(nbytes, 1), mmap.MAP_SHARED | flags), np.uint8)
        _mapped[os.fstat(descriptor.number).st_ino] = self

    def storage(self) -> Storage:
        return Storage.wrap(engine.pointer(self.pages), self, None, registry.state("cpu"), self.nbytes)


_mapped: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()  # by inode
_has_reducer: set[type] = set()


class Handle(NamedTuple):
    """What another process needs for a view of the same memory."""

    descriptor: Any  # a `DupFd`, which can be detached once
    nbytes: int
    start: int
    record: str  # the view's layout as JSON; with `restride`, the layout that the view is taken from
    restride: tuple[Any, ...] | None
    read_only: bool


@uninterrupted
def new_view(layout: Layout, device: DeviceLike, location: str) -> View:
    """A view of new shared memory, which reads as zeros. All pages are mapped now, to save a fault for each."""
    if device is not None and (state := registry.state(device)).name != "cpu":
        raise DeviceError(f"only an address on cpu can be shared between processes, not one on {state.name}")
    if location != "device":
        raise ArgumentError(f"a shared address cannot be offloaded, so it cannot start at location={location!r}")
    require_numeric(layout, "be shared")
    if layout.nbytes > (registry.state("cpu").backend.capacity or layout.nbytes):
        raise OutOfMemoryError(f"cannot share {layout.nbytes} bytes, which is more than the host's memory")
    descriptor = Descriptor(_core.memory_file())
    os.ftruncate(descriptor.number, max(layout.nbytes, 1))
    return View(Segment(descriptor, layout.nbytes, mmap.MAP_POPULATE).storage(), 0, layout)


def register_reducer(*classes: type, reduce: Callable[[Any], Any]) -> None:
    """Have `multiprocessing` pickle instances of these classes with `reduce`. Plain `pickle` is not affected."""
    for cls in classes:
        if cls not in _has_reducer:
            reduction.ForkingPickler.register(cls, reduce)
            _has_reducer.add(cls)


def hand_over(view: View) -> Handle | None:
    """A handle for another process, once the view's pending work is done. None if its memory is not shared."""
    if not isinstance(segment := view.storage.owner, Segment):
        return None
    base = layout = view.layout
    restride = None
    if isinstance(layout, views.Selection):
        base, restride = layout.base, (layout.shape, layout.steps, layout.position)
    elif not layout.in_c_order:
        base, restride = layout.plain, (layout.shape, layout.steps, layout.offset)
    with lend(View(view.storage, view.start, byte_layout(view.stop - view.start))):
        descriptor = _duplicate(segment.descriptor.number)
    return Handle(descriptor, segment.nbytes, view.start, _to_json(base), restride, view.read_only)


@lru_cache(maxsize=256)
def _to_json(layout: Layout) -> str:
    return json.dumps(layout_to_record(layout))


@lru_cache(maxsize=256)
def _from_json(text: str) -> Layout:
    return layout_from_record(json.loads(text))


def _duplicate(number: int) -> Any:
    if child := context.get_spawning_popen():  # a starting child inherits descriptors by number, each at most once
        weakref.finalize(child, os.close, number := os.dup(number))
    return reduction.DupFd(number)


def receive(handle: Handle) -> View:
    """The view that `handle` describes. Memory that this process has mapped already is not mapped again."""
    try:
        descriptor = Descriptor(handle.descriptor.detach())
    except (FileNotFoundError, ConnectionError, EOFError) as error:
        raise StateError("the process that sent a shared address ended before the address was received") from error
    segment = _mapped.get(os.fstat(descriptor.number).st_ino) or Segment(descriptor, handle.nbytes)
    layout = _from_json(handle.record)
    view = View(
        segment.storage(), handle.start, views.restride(layout, *handle.restride)[0] if handle.restride else layout
    )
    view.read_only = handle.read_only
    return view
