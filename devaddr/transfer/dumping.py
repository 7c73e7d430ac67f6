"""One tensor to a .npy file and back, streamed from wherever it lies."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import STRING, DTypeLike
from devaddr.errors import ArgumentError
from devaddr.files import npy
from devaddr.files.atomic import PathLike, replacing
from devaddr.files.names import file_stem
from devaddr.files.safetensors import Entry
from devaddr.files.widened import WidenedFile
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, byte_layout, device_layout, host_layout
from devaddr.layout.record import ScaledLayout
from devaddr.runtime.memory import File, FileMemory, PlainFile
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import View
from devaddr.transfer.copying import copy_now
from devaddr.transfer.scaled import parts

_RESERVED = 16 << 20  # from this size on, a write is faster into blocks that were reserved


def dump(view: View, own: Layout, name: str | None, path: PathLike, raw: bool, dtype: DTypeLike) -> Path:
    layout = own if dtype is None else device_layout(own.shape, dtypes.resolve(dtype), own.format)
    dtypes.check_cast(own.dtype, layout.dtype)
    target = dump_path(path, name)
    metadata = {} if name is None else {"name": name}
    if raw and dtype is None and (scaled := parts.layout_of_parts(view)):
        _write_parts(target, view, scaled, metadata)
    else:
        write(target, view, layout, raw, metadata)
    return target


def dump_path(path: PathLike, name: str | None) -> Path:
    """`path` with its suffix, or a file named after the tensor if `path` is a directory."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, not {type(path).__name__}")
    text = os.fspath(path)
    if not os.path.isdir(text) and os.path.basename(text):
        return Path(text if text.lower().endswith(".npy") else f"{text}.npy")
    if name is None:
        raise ArgumentError(f"{text!r} is a directory, and the address has no name to give the file")
    return Path(text, f"{file_stem(name)}.npy")


@uninterrupted
def write(path: Path, source: View, layout: Layout, raw: bool, metadata: Mapping[str, str]) -> None:
    """Store `source` as a tensor of `layout`. The source of a string tensor is its bytes."""
    frame = npy.frame(layout, (source.layout if layout.dtype is STRING else layout).nbytes, metadata, raw=raw)
    with _framed(path, frame) as file:
        target = in_file(file, frame.entry, layout)
        if raw and source.layout.same(target.layout):  # as bytes, so that padding is not cleaned
            source, target = source.as_bytes(), target.as_bytes()
        copy_now(target, source, "warn")


@uninterrupted
def _write_parts(path: Path, source: View, layout: ScaledLayout, metadata: Mapping[str, str]) -> None:
    frame = npy.scaled_frame(layout, metadata)
    with _framed(path, frame) as file:
        copy_now(parts.in_image(FileMemory(file, frame.entry.offset), layout), source, "ignore")


@contextlib.contextmanager
def _framed(path: Path, frame: npy.Frame) -> Iterator[File]:
    """Write a .npy file atomically: the header, then the array, which the `with` block writes, then the trailer."""
    header, entry, trailer = frame
    with replacing(path, durable=False) as descriptor:
        file = PlainFile(descriptor, str(path))
        if entry.nbytes >= _RESERVED and hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError):  # if the disk is full, the write reports it
                os.posix_fallocate(descriptor, 0, entry.offset + entry.nbytes)
        file.write(0, np.frombuffer(header, np.uint8))
        yield file
        file.write(entry.offset + entry.nbytes, np.frombuffer(trailer, np.uint8))


def in_file(file: File, entry: Entry, layout: Layout) -> View:
    """A view of the tensor of `layout` that the file stores as `entry`."""
    if layout.dtype is STRING:
        return View.of(FileMemory(file, entry.offset), byte_layout(entry.nbytes), clean=True)
    if entry.layout.dtype is not layout.dtype and entry.layout.same(npy.stored_as(layout, raw=False)):
        narrow = host_layout(layout.shape, Element(layout.dtype), PLAIN)
        return View.of(FileMemory(WidenedFile(file, entry.offset, layout.dtype, entry.layout.dtype), 0), narrow)
    return View.of(FileMemory(file, entry.offset), entry.layout, clean=True)
