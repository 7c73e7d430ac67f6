"""`load_weights` and `save_weights`: safetensors files, to and from a dict of addresses."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from devaddr import dtypes, engine
from devaddr.address import DeviceAddress
from devaddr.dtypes import STRING, DTypeLike, Overflow
from devaddr.errors import ArgumentError, CastOverflowWarning, Error, FileFormatError, warn
from devaddr.files import safetensors, shards
from devaddr.files.atomic import PathLike, replacing
from devaddr.files.safetensors import Entry
from devaddr.layout.format import FormatLike, as_format
from devaddr.layout.layout import Layout, byte_layout, device_layout
from devaddr.runtime import registry
from devaddr.runtime.disk import Checkpoint, Extent
from devaddr.runtime.job import run_now
from devaddr.runtime.memory import File, FileMemory, HostMemory, Memory, PlainFile, Tensor
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.storage import Region, storages
from devaddr.transfer.contents import contents_for
from devaddr.transfer.jobs import Transfer, transfer_silently

Choice: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Any]

_READ_WHOLE = 64 << 10  # bytes: less is read sooner than a transfer from a file is set up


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
    target = registry.device(device)
    files, entries = _open(os.fsdecode(path))
    layouts = choose_layouts(entries, dtype, format)
    sizes = {name: stored_size(entries[name], layout) for name, layout in layouts.items()}
    addresses, overflowed = {}, []
    for (name, entry), storage in zip(entries.items(), storages(target, sizes)):
        contents = contents_for(storage, 0, layouts[name])
        with naming(name):
            if entry.nbytes and entry.layout.same(layouts[name]) and files[name].may_stay_open:
                extent = Extent.within(files[name], entry.offset, entry.nbytes, target._residency.disk)
                copy_entry(contents.live(), extent, entry._replace(offset=0))
                storage.fall_back_on(extent)
            elif copy_entry(contents.live(), files[name], entry):
                overflowed.append(name)
        addresses[name] = DeviceAddress._of(contents, name)
    warn_of(overflowed)
    return addresses


def _open(path: str) -> tuple[dict[str, Checkpoint], dict[str, Entry]]:
    """Each tensor's file, and its entry there."""
    index = shards.read_index(path) if path.lower().endswith(".json") else None
    opened = {shard: Checkpoint(shard) for shard in ([path] if index is None else set(index.values()))}
    headers = {shard: safetensors.read_header(file.descriptor, shard).entries for shard, file in opened.items()}
    if index is None:
        index = dict.fromkeys(headers[path], path)
    for name, shard in index.items():
        if name not in headers[shard]:
            raise FileFormatError(f"{path} puts tensor {name!r} in {shard}, which does not hold it")
    return {name: opened[shard] for name, shard in index.items()}, {
        name: headers[shard][name] for name, shard in index.items()
    }


def choose_layouts(entries: Mapping[str, Entry], dtype: object, format: object) -> dict[str, Layout]:
    """What each tensor is to become. Every choice is checked before any data is read."""
    dtype = dtype if dtype is None or _is_function(dtype) else dtypes.resolve(dtype)
    format = format if format is None or _is_function(format) else as_format(format)  # type: ignore[arg-type]

    def chosen(choice: Any, name: str, layout: Layout, kept: object) -> Any:
        value = choice(name, layout.shape, layout.dtype.numpy) if _is_function(choice) else choice
        return kept if value is None else value

    layouts = {}
    for name, (layout, _, _) in entries.items():
        with naming(name):
            to = chosen(dtype if layout.dtype.kind == "float" else None, name, layout, layout.dtype)
            into = chosen(format if layout.dtype is not STRING else None, name, layout, layout.format)
            layouts[name] = device_layout(layout.shape, dtypes.resolve(to), as_format(into))
            dtypes.check_cast(layout.dtype, layouts[name].dtype)
    return layouts


def _is_function(choice: object) -> bool:
    return callable(choice) and not isinstance(choice, type)  # numpy.float16 is callable too


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which tensor an error is about."""
    try:
        yield
    except Error as error:
        error.args = (f"tensor {name!r}: {error}",)
        raise


def stored_size(entry: Entry, layout: Layout) -> int:
    return entry.nbytes if layout.dtype is STRING else layout.nbytes


def copy_entry(dst: Region | Tensor, file: File, entry: Entry, overflow: Overflow = "warn") -> bool:
    """Read one tensor of a file into `dst`, and return whether to warn of overflow."""
    layout = byte_layout(entry.nbytes) if entry.layout.dtype is STRING else entry.layout
    source: Memory = FileMemory(file, entry.offset)
    if 0 < entry.nbytes <= _READ_WHOLE:
        data = np.empty(entry.nbytes, np.uint8)
        file.read(entry.offset, data)
        source = HostMemory(engine.pointer(data), data)
    return transfer_silently(dst, Tensor(source, layout, clean=True), overflow) is not None


def warn_of(overflowed: list[str]) -> None:
    if overflowed:
        others = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        warn(CastOverflowWarning(f"overflow in the cast of tensor {overflowed[0]!r}{others}"))


def save_weights(path: PathLike, addresses: Mapping[str, DeviceAddress]) -> None:
    """Write a dict of addresses to a safetensors file as they lie, so that loading them converts nothing.

    It waits for their pending writes, and leaves offloaded data where it is. The file appears whole or not at
    all.
    """
    if not isinstance(addresses, Mapping):
        raise ArgumentError(f"expected a dict of addresses by name, not {type(addresses).__name__}")
    regions = {}
    for name, address in addresses.items():
        with naming(name):
            if not isinstance(address, DeviceAddress):
                raise ArgumentError(f"expected a DeviceAddress, not {type(address).__name__}; see from_host")
            regions[name] = address._contents.live()
    described = {name: (addresses[name]._contents.layout, region.layout.nbytes) for name, region in regions.items()}
    header, offsets = safetensors.write_header(described, {})
    with replacing(path) as descriptor:
        file = PlainFile(descriptor, os.fspath(path))
        file.write(0, np.frombuffer(header, np.uint8))
        for name, region in regions.items():
            raw = byte_layout(region.layout.nbytes)
            with naming(name):
                run_now(Transfer(Tensor(FileMemory(file, offsets[name]), raw), region._replace(layout=raw), "ignore"))
