"""`View`: a tensor in a `Storage`. The storage is native, and knows where its bytes lie and who still uses them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias

import numpy as np

from devaddr import _core
from devaddr._core import Storage
from devaddr.errors import ShapeError, StateError
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, byte_layout, host_layout
from devaddr.runtime.allocator import aligned
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.state import DeviceState, Memory

Tier: TypeAlias = Literal["device", "host", "file"]

NO_STRIDES = "no pointer and strides describe this view; take a copy() of it"
_SLAB = 128 << 20
_ZERO = np.zeros(16, np.uint8)


class View(_core.View):
    """A storage, an offset and a layout: the source or the destination of a transfer.

    The storage of a caller's array or file has no device, and operations on it are not ordered.
    """

    __slots__ = ()

    layout: Layout

    @staticmethod
    def of(memory: Memory, layout: Layout, clean: bool = False) -> View:
        """A tensor in memory that the caller keeps valid. It is `clean` if its padding is known to be zero."""
        storage = Storage.wrap(memory.pointer if isinstance(memory, HostMemory) else 0, None, memory)
        storage.exposed = not clean
        return View(storage, 0, layout)

    @property
    def memory(self) -> Memory:
        """Where the view starts now. The data may move unless an operation has entered the storage."""
        return memory_of(self.storage).at(self.start)

    @property
    def is_whole(self) -> bool:
        """Whether a write to the view replaces every byte of its storage."""
        return self.stop - self.start == self.storage.nbytes and self.layout.fills_range

    @property
    def is_writable(self) -> bool:
        """False for a view whose elements may repeat, and for memory that its owner marked read-only."""
        return not (self.read_only or self.storage.read_only)

    def as_bytes(self) -> View:
        assert self.layout.dense
        return self.part(byte_layout(self.layout.nbytes), 0)

    def check_contiguous(self, purpose: str) -> None:
        """Raise unless the view is contiguous in its format. `purpose` names the call in the error."""
        if not self.layout.in_c_order:
            raise ShapeError(f"{purpose} needs dense bytes, which this view does not have; take a copy() of it")

    def check_writable(self) -> None:
        if self.read_only:
            raise StateError("the address is a view whose elements may repeat, so it is read-only; take a copy() of it")
        check_writable(self.storage)

    def check_usable(self, writes: bool) -> None:
        """Raise unless a pointer and strides describe the view, and, if the kernel `writes`, the view is writable."""
        if writes:
            self.check_writable()
        if self.layout.lead < 0:
            raise ShapeError(NO_STRIDES)

    def values(self) -> View:
        """The view to read from: this one, or a view of zeros if the storage was never written."""
        if not self.storage.unwritten:
            return self
        shape = self.layout.shape
        zeros = host_layout(shape, Element(self.layout.dtype), PLAIN, (0,) * len(shape))
        return View.of_host_data(_ZERO, _ZERO, zeros)


NO_VIEW = View.of_host_data(0, None, byte_layout(0))  # replaces the views of an operation that has ended


def memory_of(storage: Storage, tier: Tier | None = None) -> Memory:
    """Where a storage's values lie now, or its memory in a given `tier`."""
    tier = tier or storage.tier
    if tier == "file":
        return FileMemory(storage.file, 0)
    if storage.device:
        storage.device.refuse_inherited()
    place: tuple[Memory | None, int] = storage.place(tier)
    segment, offset = place
    if segment:
        return segment.at(offset)
    if not storage.is_foreign or (storage.freed and not storage.pointer):
        raise StateError("the address was freed")
    return HostMemory(storage.pointer, storage)


def add_owner(view: View) -> View:
    """Count one more address as an owner of the view's storage, and return the view for that address."""
    if not view.storage.share():
        raise StateError("the address was freed")
    return view


def check_writable(storage: Storage) -> None:
    if storage.read_only:
        raise StateError("the address wraps memory that its owner marked read-only")


def why_immovable(storage: Storage) -> str | None:
    """Why the storage must not be evicted, or None if it may be."""
    if storage.is_foreign:
        return "its memory belongs to another library, or is shared between processes"
    if storage.exports:
        return "it is exported to another library"
    return "its ptr was taken" if storage.is_immovable else None


def in_slabs(device: DeviceState, sizes: Mapping[str, int]) -> Iterator[Storage]:
    """A storage for each name, in order, cut from few allocations. Each is freed and offloaded by itself."""
    todo = deque(sizes.items())
    while todo:
        group, total = list[Storage](), 0
        while todo and (not total or total + todo[0][1] <= _SLAB):
            name, nbytes = todo.popleft()
            group.append(Storage(device, nbytes, name))
            total += aligned(nbytes)
        if total and device.memory.limit is None:  # under a limit, each storage must be freed separately
            with contextlib.suppress(MemoryError):
                slab = device.memory.allocate(total)
                # Split the whole slab now: only memory that a storage owns can be evicted if the device runs out.
                for storage in filter(lambda storage: storage.nbytes, group):
                    storage.install(slab.split(storage.nbytes))
        yield from group
