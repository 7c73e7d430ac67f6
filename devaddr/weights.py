"""`load_weights` and `save_weights`: safetensors files, to and from a dict of addresses."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from devaddr import dtypes, engine
from devaddr.address import DeviceAddress, address_of, layout_of, view_of
from devaddr.dtypes import STRING, Array, DTypeLike
from devaddr.errors import ArgumentError, CastOverflowWarning, naming, warn
from devaddr.files import safetensors, shards
from devaddr.files.atomic import PathLike, replacing
from devaddr.files.safetensors import Entry
from devaddr.layout.format import FormatLike, as_format
from devaddr.layout.layout import Layout, device_layout
from devaddr.runtime import registry
from devaddr.runtime.extent import Checkpoint, Extent
from devaddr.runtime.memory import File, FileMemory, HostMemory, PlainFile
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.signals import allow_interrupt, uninterrupted
from devaddr.runtime.state import DeviceState
from devaddr.runtime.storage import View, in_slabs
from devaddr.transfer import raw
from devaddr.transfer.copying import copy_now, copy_silently
from devaddr.transfer.entries import copy_entry, entry_view

T = TypeVar("T")
_Stored: TypeAlias = dict[str, tuple[Checkpoint, Entry]]
Choice: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Any]

_SMALL = 256 << 10  # bytes: up to here, a second copy costs less than a mapping does


def load_weights(
    path: PathLike,
    *,
    device: DeviceLike = None,
    dtype: DTypeLike | Choice = None,
    format: FormatLike | Choice | None = None,
) -> dict[str, DeviceAddress]:
    """Read a safetensors file, or the shards that an `.index.json` lists, converting each tensor on the way.

    `dtype` applies to float tensors only. `dtype` and `format` may be functions of
    `(name, shape, dtype)`, where None keeps what the file has. A tensor that is not converted keeps
    the file open, and falls back on it when it is offloaded unchanged.
    """
    target = registry.state(device)
    path = os.fsdecode(path)
    stored = shards.read_sharded(path, _open) if path.lower().endswith(".json") else _open(path)
    addresses, overflowed = _load_all(stored, _choose_layouts(stored, dtype, format), target)
    if overflowed:
        others = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        warn(CastOverflowWarning(f"overflow in the cast of tensor {overflowed[0]!r}{others}"))
    return addresses


def _open(path: str) -> _Stored:
    file = Checkpoint(path)
    return {name: (file, entry) for name, entry in safetensors.read_header(file.descriptor, path).entries.items()}


def _choose_layouts(stored: _Stored, dtype: object, format: object) -> dict[str, Layout]:
    """What each tensor is to become. Every choice is checked before any data is read."""
    dtype_of, format_of = _as_function(dtype, dtypes.resolve), _as_function(format, as_format)
    layouts = {}
    for name, (_, (old, _, _)) in stored.items():
        with naming("tensor", name):
            to = dtype_of(name, old) if old.dtype.kind == "float" else None
            into = format_of(name, old) if old.dtype is not STRING else None
            layouts[name] = new = device_layout(old.shape, to or old.dtype, into or old.format)
            dtypes.check_cast(old.dtype, new.dtype)
    return layouts


def _as_function(choice: Any, resolve: Callable[[Any], T]) -> Callable[[str, Layout], T | None]:
    if not callable(choice) or isinstance(choice, type):  # numpy.float16 is callable too
        constant = None if choice is None else resolve(choice)
        return lambda name, layout: constant

    def choose(name: str, layout: Layout) -> T | None:
        chosen = choice(name, layout.shape, layout.dtype.numpy)
        return None if chosen is None else resolve(chosen)

    return choose


@uninterrupted
def _load_all(
    stored: _Stored, layouts: Mapping[str, Layout], device: DeviceState
) -> tuple[dict[str, DeviceAddress], list[str]]:
    """The addresses, and the names of those whose cast overflowed."""
    sizes = {name: entry.nbytes_as(layouts[name]) for name, (_, entry) in stored.items()}
    spare = np.empty(_SMALL, np.uint8)
    addresses, overflowed = {}, []
    for (name, (file, entry)), storage in zip(stored.items(), in_slabs(device, sizes)):
        allow_interrupt()
        view = raw.whole(storage, layouts[name])
        with naming("tensor", name):
            if entry.nbytes and entry.layout.same(layouts[name]) and file.may_stay_open:
                extent = Extent.within(file, entry.offset, entry.nbytes, device.disk)
                _load(view, extent, entry._replace(offset=0), spare)  # which takes its checksums
                storage.fall_back_on(extent)
            elif _load(view, file, entry, spare):
                overflowed.append(name)
        addresses[name] = address_of(view, layouts[name], name)
    return addresses, overflowed


def _load(dst: View, file: File, entry: Entry, spare: Array) -> bool:
    """`copy_entry` into a new storage, with no stream of windows if the bytes can be had at once."""
    if 0 < entry.nbytes <= spare.size:
        file.read(entry.offset, data := spare[: entry.nbytes])
    elif (
        entry.nbytes and isinstance(file, Checkpoint) and (pages := file.mapped(entry.offset, entry.nbytes)) is not None
    ):
        data = pages
    else:
        return copy_entry(dst, file, entry)
    return copy_silently(dst, entry_view(HostMemory(engine.pointer(data), data), entry), "warn")


@uninterrupted
def save_weights(path: PathLike, addresses: Mapping[str, DeviceAddress]) -> None:
    """Write a dict of addresses to a safetensors file as they lie, so that loading them converts nothing.

    It waits for their pending writes, and leaves offloaded data where it is. The file appears whole or not at
    all.
    """
    if not isinstance(addresses, Mapping):
        raise ArgumentError(f"expected a dict of addresses by name, not {type(addresses).__name__}")
    views = {}
    for name, address in addresses.items():
        with naming("tensor", name):
            if not isinstance(address, DeviceAddress):
                raise ArgumentError(f"expected a DeviceAddress, not {type(address).__name__}; see from_host")
            views[name] = view_of(address)
    described = {name: (layout_of(addresses[name]), view.layout.nbytes) for name, view in views.items()}
    header, offsets = safetensors.write_header(described, {})
    with replacing(path) as descriptor:
        file = PlainFile(descriptor, os.fspath(path))
        file.write(0, np.frombuffer(header, np.uint8))
        for name, view in views.items():
            allow_interrupt()
            with naming("tensor", name):
                copy_now(*raw.image_ends(FileMemory(file, offsets[name]), view), "ignore")
