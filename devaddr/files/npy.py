"""What surrounds the data of a .npy file: NumPy's header, and our trailer. docs/files.md specifies the bytes."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import tokenize
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import STRING, DType
from devaddr.errors import Error, FileFormatError, check_version
from devaddr.files.kinds import other_kind
from devaddr.files.safetensors import Entry
from devaddr.layout.format import PLAIN, as_shape
from devaddr.layout.layout import Element, Layout, byte_layout, c_strides, device_layout, host_layout
from devaddr.layout.record import (
    ScaledLayout,
    holds,
    layout_from_record,
    layout_to_record,
    scaled_from_record,
    scaled_to_record,
)
from devaddr.layout.scaling import FLOAT32

VERSION, SCALED_VERSION = 1, 2
MAGIC, _TRAILER_MAGIC = b"\x93NUMPY", b"\x93DEVADDR"
_LONGEST_HEADER, _LONGEST_TRAILER = 10_000, 100_000_000  # the first is NumPy's own limit

_WIDE = {"float": "float32", "complex": "complex64"}
# What np.save writes for two types of ml_dtypes and MindSpore for a third, and np.load then refuses.
_MISNAMED = {"<f1": "float8_e5m2", "<c4": "complex32", "<E2": "bfloat16"}
_READERS = {1: np.lib.format.read_array_header_1_0, **dict.fromkeys((2, 3), np.lib.format.read_array_header_2_0)}


class UntypedError(FileFormatError):
    """The file holds bytes of no type, and the reader was not told which they are."""


class Header(NamedTuple):
    layout: Layout  # of the tensor that the file stands for
    entry: Entry  # how its values lie in the file
    metadata: dict[str, str]
    ours: bool  # it has our trailer
    scaled: ScaledLayout | None = None  # then `entry` is the image of its parts, and `layout` its real values


class Frame(NamedTuple):
    """A file is `header`, the bytes of `entry`, and `trailer`."""

    header: bytes
    entry: Entry
    trailer: bytes


class _Array(NamedTuple):
    """What NumPy's header says."""

    items: np.dtype[Any]
    fortran_order: bool
    shape: tuple[int, ...]


def frame(layout: Layout, nbytes: int, metadata: Mapping[str, str], *, raw: bool) -> Frame:
    """The file for a tensor: its device bytes if `raw`, else its logical values in a dtype that NumPy has."""
    stored = stored_as(layout, raw)
    nbytes = nbytes if stored is layout else stored.nbytes
    ours = {"version": VERSION, "tensor": layout_to_record(layout), "raw": raw, "metadata": dict(metadata)}
    return _frame(stored, nbytes, ours)


def scaled_frame(layout: ScaledLayout, metadata: Mapping[str, str]) -> Frame:
    """The file for the image of a scaled tensor's parts."""
    ours = {"version": SCALED_VERSION, "scaled": scaled_to_record(layout), "metadata": dict(metadata)}
    return _frame(byte_layout(layout.nbytes), layout.nbytes, ours)


def _frame(stored: Layout, nbytes: int, ours: Mapping[str, object]) -> Frame:
    header = io.BytesIO()
    items, _, shape = _describe(stored, nbytes)
    fields = {"descr": np.lib.format.dtype_to_descr(items), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    trailer = _TRAILER_MAGIC + json.dumps(ours, separators=(",", ":")).encode()
    return Frame(header.getvalue(), Entry(stored, header.tell(), nbytes), trailer)


def stored_as(layout: Layout, raw: bool) -> Layout:
    dtype = layout.dtype
    if raw or dtype is STRING:
        return layout
    if not _in_numpy(dtype):
        dtype = dtypes.resolve(_WIDE.get(dtype.kind, "int8" if dtype.signed else "uint8"))
    return device_layout(layout.shape, dtype, PLAIN)


def _in_numpy(dtype: DType) -> bool:
    return hasattr(np, dtype.name)


def _describe(stored: Layout, nbytes: int) -> _Array:
    dtype = stored.dtype
    if stored.element.packed or dtype is STRING:
        return _Array(np.dtype("u1"), False, (nbytes,))
    return _Array(dtype.numpy if _in_numpy(dtype) else _as_record(dtype), False, stored.stored_shape)


def _as_record(dtype: DType) -> np.dtype[Any]:
    """A record of one field is the only way to name a type that NumPy lacks."""
    return np.dtype([(dtype.name, f"<u{dtype.itemsize}")])


def read_header(descriptor: int, name: str, dtype: DType | None = None) -> Header:
    """Check the header and the trailer against the file's size, before any data is touched.

    `dtype` says what the items of a file without a trailer really are.
    """
    try:
        size = os.fstat(descriptor).st_size
        array, start = _read_array(descriptor, name, size)
        items, own = _items(array.items)
        nbytes = math.prod(array.shape) * items.itemsize
        if start + nbytes > size:
            raise FileFormatError(f"truncated: shape {array.shape} ends at byte {start + nbytes}, the file at {size}")
        if start + nbytes < size:
            return _described(array, start, nbytes, _read_trailer(descriptor, start + nbytes, size))
        if not (dtype := dtype or own):
            raise UntypedError(f"its items are {items.itemsize}-byte values of no type, as np.save writes bfloat16")
        if dtype.itemsize != items.itemsize or dtype is STRING:
            raise FileFormatError(f"its {items.itemsize}-byte items cannot be {dtype}")
        strides = c_strides(array.shape[::-1], dtype.itemsize)[::-1] if array.fortran_order else None
        stored = host_layout(array.shape, Element(dtype, swapped=not items.isnative), PLAIN, strides)
        return Header(device_layout(array.shape, dtype, PLAIN), Entry(stored, start, nbytes), {}, ours=False)
    except Error as error:
        raise (UntypedError if isinstance(error, UntypedError) else FileFormatError)(f"{name}: {error}") from None


def _read_array(descriptor: int, name: str, size: int) -> tuple[_Array, int]:
    """NumPy's header, and where it ends."""
    start = os.pread(descriptor, 12, 0)
    if len(start) < 12 or not start.startswith(MAGIC):
        problem = f"not a .npy file, or a truncated one: its {size} bytes start with {start!r}"
        raise FileFormatError(other_kind(descriptor, name) or problem)
    if start[6] not in _READERS:
        raise FileFormatError(f"it has .npy version {start[6]}.{start[7]}, and only 1 to 3 are known")
    at = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:at], "little")
    if length > min(size - at, _LONGEST_HEADER):
        raise FileFormatError(f"truncated or corrupt: the header claims {length} bytes, and the file has {size}")
    text = os.pread(descriptor, length, at)
    for descr, dtype in _MISNAMED.items():
        if (quoted := repr(descr).encode()) in text:
            text = text.replace(quoted, repr(_as_record(dtypes.resolve(dtype)).descr).encode())
    try:
        with warnings.catch_warnings(action="ignore"):  # of Python 2's files, and of deprecated spellings
            shape, fortran_order, items = _parse(start[6], len(text).to_bytes(at - 8, "little") + text)
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise FileFormatError(f"its header is not one that NumPy reads: {error!s:.200}") from None
    return _Array(items, fortran_order, as_shape(shape)), at + length


def _parse(version: int, header: bytes) -> Any:
    # Some releases of CPython 3.11 raise this if a finalizer or another thread parses source meanwhile.
    for _ in range(3):
        with contextlib.suppress(SystemError):
            return _READERS[version](io.BytesIO(header))
    return _READERS[version](io.BytesIO(header))


def _items(items: np.dtype[Any]) -> tuple[np.dtype[Any], DType | None]:
    """The size and the byte order of the items, and their type if they have one."""
    if items.hasobject:
        raise FileFormatError("it holds pickled Python objects, which are never loaded")
    match items.descr:
        case [(str(field), str(bits))] if field and bits[1] == "u":
            return np.dtype(bits), dtypes.resolve(field)
    if items.kind not in "biufcV" or items.subdtype or items.names is not None:
        raise FileFormatError(f"its dtype {items!s:.80} is not a number")
    return items, None if items.type is np.void else dtypes.resolve(items)


def _read_trailer(descriptor: int, start: int, size: int) -> object:
    if size - start > _LONGEST_TRAILER or os.pread(descriptor, len(_TRAILER_MAGIC), start) != _TRAILER_MAGIC:
        raise FileFormatError(f"{size - start} bytes follow the array, and they are not devaddr's metadata")
    try:
        return json.loads(os.pread(descriptor, size - start, start + len(_TRAILER_MAGIC)))
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"the metadata after the array is truncated or corrupt: {error}") from None


def _described(array: _Array, start: int, nbytes: int, trailer: object) -> Header:
    fields = trailer if isinstance(trailer, dict) else {}
    check_version("it", fields.get("version"), SCALED_VERSION if "scaled" in fields else VERSION)
    match fields:
        case {"metadata": dict(metadata)} if not all(isinstance(value, str) for value in metadata.values()):
            pass
        case {"scaled": record, "metadata": dict(metadata)}:
            scaled = scaled_from_record(record)
            if _describe(image := byte_layout(scaled.nbytes), scaled.nbytes) != array:
                raise FileFormatError(
                    f"its parts take {scaled.nbytes} bytes, but the array is {array.items} {array.shape}"
                )
            real = device_layout(scaled.parts.values.shape, FLOAT32, PLAIN)
            return Header(real, Entry(image, start, nbytes), metadata, True, scaled)
        case {"tensor": record, "raw": bool(raw), "metadata": dict(metadata)}:
            layout = layout_from_record(record)
            stored = stored_as(layout, raw)
            if _describe(stored, nbytes) != array or not holds(stored, nbytes):
                described = f"{layout.dtype} {layout.shape} in {layout.format}"
                raise FileFormatError(f"the metadata says {described}, but the array is {array.items} {array.shape}")
            return Header(layout, Entry(stored, start, nbytes), metadata, ours=True)
    raise FileFormatError("the metadata after the array lacks a valid tensor, raw or metadata")
