"""The files of `torch.save`. PyTorch gives each tensor's dtype, shape and strides; the bytes stay in the file."""

from __future__ import annotations

import os
import pickle
import re
import struct
import sys
import warnings
import zipfile
from dataclasses import replace
from typing import Any

from devaddr import dtypes
from devaddr.errors import FileFormatError
from devaddr.files.found import Found, Place
from devaddr.files.safetensors import Entry
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, device_layout, host_layout

MAGIC, SUFFIXES = b"PK\x03\x04", (".pt", ".pth")


class NoPyTorchError(FileFormatError):
    """The file may be valid, but PyTorch is not installed."""


class NoTensorsError(FileFormatError):
    """It holds something else, such as a trainer's arguments."""


def is_archive(descriptor: int) -> bool:
    """Whether a zip file is one of `torch.save`, whose first member is its pickle."""
    return b"/data.pkl" in os.pread(descriptor, 512, 0)


def read_tensors(descriptor: int, path: str, place: Place) -> Found | list[Found]:
    """One tensor, or a dict of them."""
    try:
        import torch
    except ImportError:
        raise NoPyTorchError("reading it needs PyTorch, which is not installed") from None
    try:
        records = _records(descriptor, path)
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise NoTensorsError("it holds pickled objects other than tensors, which are never loaded") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise FileFormatError(f"PyTorch cannot load it: {str(error).partition(chr(10))[0]:.200}") from None
    tensors = saved if isinstance(saved, dict) else {place.name: saved}
    if tensors and not any(isinstance(value, torch.Tensor | dict | list | tuple) for value in tensors.values()):
        raise NoTensorsError(f"{next(iter(tensors))!r} is not a plain tensor; expected one, or a dict of them")
    for name, tensor in tensors.items():
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.layout != torch.strided
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise FileFormatError(f"{name!r} is not a plain tensor; expected one, or a dict of them")
    # The file is mapped as a whole, so the storages are in the order of their records.
    storages = sorted({(each.data_ptr(), each.nbytes()) for each in (x.untyped_storage() for x in tensors.values())})
    storages = [storage for storage in storages if storage[1]]
    if [size for _, size in storages] != [size for _, size in records]:
        raise FileFormatError("its records do not match its tensors")
    starts = {pointer: start for (pointer, _), (start, _) in zip(storages, records)}
    if not isinstance(saved, dict):
        return _found(path, place, saved, starts)
    return [
        replace(_found(path, Place(str(name)), tensor, starts), in_checkpoint=True) for name, tensor in tensors.items()
    ]


def _records(descriptor: int, path: str) -> list[tuple[int, int]]:
    """The offset and the size of each storage that has bytes."""
    records = []
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.read(member).decode() != sys.byteorder:
                raise ValueError("it was saved in another byte order")
            if re.fullmatch(r"[^/]*/data/[^/]+", member.filename) and member.file_size:
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it was compressed after it was saved")
                lengths = struct.unpack("<26xHH", os.pread(descriptor, 30, member.header_offset))
                records.append((member.header_offset + 30 + sum(lengths), member.file_size))
    return sorted(records)


def _found(path: str, place: Place, tensor: Any, starts: dict[int, int]) -> Found:
    dtype, shape = dtypes.resolve(tensor.dtype), tuple(tensor.shape)
    layout = device_layout(shape, dtype, PLAIN)
    if not tensor.numel():
        return Found(path, place, layout, Entry(layout, 0, 0))
    stored = host_layout(shape, Element(dtype), PLAIN, tuple(step * dtype.itemsize for step in tensor.stride()))
    offset = starts[tensor.untyped_storage().data_ptr()] + tensor.storage_offset() * dtype.itemsize
    return Found(path, place, layout, Entry(stored, offset, stored.reach[1]))
