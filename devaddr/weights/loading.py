"""`load_weights`: a checkpoint read onto a device, and converted on the way."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from devaddr import dtypes, engine
from devaddr.address import DeviceAddress, address_of
from devaddr.dtypes import STRING, Array, DTypeLike
from devaddr.errors import CastOverflowWarning, naming, warn
from devaddr.files.atomic import PathLike
from devaddr.files.checkpoints import Stored, read_checkpoint
from devaddr.files.safetensors import Entry
from devaddr.layout.format import FormatLike, as_format
from devaddr.layout.layout import Layout, device_layout
from devaddr.names import Names, name_filter
from devaddr.runtime import registry
from devaddr.runtime.extent import Extent
from devaddr.runtime.memory import File, HostMemory
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.signals import allow_interrupt, uninterrupted
from devaddr.runtime.state import DeviceState
from devaddr.runtime.storage import View, in_slabs
from devaddr.transfer import raw
from devaddr.transfer.copying import copy_silently
from devaddr.transfer.entries import copy_entry, entry_view

T = TypeVar("T")
_Stored: TypeAlias = dict[str, Stored]
Choice: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Any]

_SMALL = 256 << 10  # bytes: up to here, a second copy costs less than a mapping does


def load_weights(
    path: PathLike,
    *,
    device: DeviceLike = None,
    dtype: DTypeLike | Choice = None,
    format: FormatLike | Choice | None = None,
    names: Names = None,
) -> dict[str, DeviceAddress]:
    """Read a safetensors file, an `.index.json` or a model's folder, converting each tensor on the way.

    `dtype` applies to float tensors only. `dtype` and `format` may be functions of `(name, shape, dtype)`, where
    None keeps what the file has. `names` are globs or compiled regular expressions, and only the tensors that they
    match are read. A tensor that is not converted keeps the file open, and falls back on it when it is offloaded
    unchanged.
    """
    target, is_wanted, listing = registry.state(device), name_filter(names), read_checkpoint(os.fsdecode(path))
    stored = {name: each for name, each in listing.tensors.items() if is_wanted(name)}
    addresses, overflowed = _load_all(stored, _choose_layouts(stored, dtype, format), target)
    if overflowed:
        others = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        warn(CastOverflowWarning(f"overflow in the cast of tensor {overflowed[0]!r}{others}"))
    return addresses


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
    for (name, each), storage in zip(stored.items(), in_slabs(device, sizes)):
        allow_interrupt()
        view, region, entry = raw.whole(storage, layouts[name]), each.region(), each.entry._replace(offset=0)
        with naming("tensor", name):
            if entry.nbytes and entry.layout.same(layouts[name]) and each.file.stays_open:
                _load(view, extent := Extent.draft(region, device.disk), entry, spare)  # which takes its checksums
                storage.fall_back_on(extent)
            elif _load(view, region, entry, spare):
                overflowed.append(name)
        addresses[name] = address_of(view, layouts[name], name)
    return addresses, overflowed


def _load(dst: View, file: File, entry: Entry, spare: Array) -> bool:
    """`copy_entry`, in one step for a small tensor."""
    if not 0 < entry.nbytes <= spare.size:
        return copy_entry(dst, file, entry)
    file.read(entry.offset, data := spare[: entry.nbytes])
    return copy_silently(dst, entry_view(HostMemory(engine.pointer(data), data), entry), "warn")
