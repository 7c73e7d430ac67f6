"""CANN's binary dumps, a file for each operator."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from devaddr import dtypes
from devaddr.dtypes import DType
from devaddr.errors import FileFormatError
from devaddr.files.found import Found, Place, dense
from devaddr.layout.format import as_shape
from devaddr.layout.pattern import Index

NAME = re.compile(r"[^.]+\.(?P<op>.+?)(?:\.[0-9]+){1,3}\.(?P<time>[0-9]{10,20})")

_LONGEST_HEADER = 1 << 20
_FORMATS = {
    0: "NCHW",
    1: "NHWC",
    2: "ND",
    3: "NC1HWC0",
    4: "FRACTAL_Z",
    16: "HWCN",
    27: "NDHWC",
    29: "FRACTAL_NZ",
    30: "NCDHW",
    32: "NDC1HWC0",
    33: "FRACTAL_Z_3D",
}
_DTYPES = {
    1: "float32",
    2: "float16",
    3: "int8",
    4: "uint8",
    5: "int16",
    6: "uint16",
    7: "int32",
    8: "int64",
    9: "uint32",
    10: "uint64",
    11: "bool",
    12: "float64",
    27: "bfloat16",
    28: "int4",
    34: "float8_e5m2",
    35: "float8_e4m3fn",
}

# Field numbers in the protobuf message `DumpData`. The logical shape and the groups follow a tensor's size.
_OP_NAME, _DTYPE, _FORMAT, _SHAPE = 6, 1, 2, 3
_TENSORS_AND_SIZE = {"input": (4, 5), "output": (3, 6)}


def read_operator(descriptor: int, path: str) -> list[Found]:
    """A length, a protobuf header, and the inputs and outputs back to back."""
    size = os.fstat(descriptor).st_size
    length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    if not 0 < length <= min(size - 8, _LONGEST_HEADER):
        raise FileFormatError(f"truncated or corrupt: the header claims {length} bytes, and the file has {size}")
    header = _message(os.pread(descriptor, length, 8))
    named = NAME.fullmatch(os.path.basename(path))
    op = named["op"] if named else _last(header, _OP_NAME, b"").decode(errors="replace") or os.path.basename(path)
    tensors, offset = [], 8 + length
    for io, (number, size_field) in _TENSORS_AND_SIZE.items():
        for slot, fields in enumerate(map(_message, header[number])):
            nbytes = _last(fields, size_field, 0)
            if offset + nbytes > size:
                raise FileFormatError(f"truncated: {io} {slot} ends at byte {offset + nbytes}, the file at {size}")
            if nbytes:  # an optional input that was left out has none
                dtype = dtype_coded(_DTYPES, _last(fields, _DTYPE, 0))
                found = dense(path, Place(op, slot, io), _shape(fields, _SHAPE), dtype, offset, nbytes, exact=False)
                format, groups = format_coded(_last(fields, _FORMAT, 0)), _last(fields, size_field + 2, 0) or 1
                found = found.labelled(format, _shape(fields, size_field + 1) or None, groups)
                tensors.append(replace(found, order=int(named["time"]) if named else 0))
            offset += nbytes
    if not any(header[number] for number, _ in _TENSORS_AND_SIZE.values()):
        raise FileFormatError("its header lists no input or output")
    return tensors


def dtype_coded(names: dict[int, str], code: int) -> DType:
    if code not in names:
        raise FileFormatError(f"dtype code {code} is not one that devaddr knows")
    return dtypes.resolve(names[code])


def format_coded(code: int) -> str:
    return _FORMATS.get(code, f"format {code}")


def _shape(fields: dict[int, list[Any]], number: int) -> Index:
    sizes = []
    for dim in _message(_last(fields, number, b""))[1]:
        if isinstance(dim, int):
            sizes.append(dim)
            continue
        at = 0
        while at < len(dim):  # packed
            size, at = _varint(dim, at)
            sizes.append(size)
    return as_shape(sizes)


def _last(fields: dict[int, list[Any]], number: int, default: Any) -> Any:
    value = fields[number][-1] if fields[number] else default
    if type(value) is not type(default):
        raise FileFormatError(f"corrupt header: field {number} has the wrong type")
    return value


def _message(data: bytes | int) -> dict[int, list[Any]]:
    """Protobuf's wire format: the integers or the bytes of each field."""
    if isinstance(data, int):
        raise FileFormatError("corrupt header: a number stands where a message should")
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, kind = divmod(key, 8)
        if kind not in (0, 1, 2, 5):
            raise FileFormatError(f"corrupt header: field {number} has wire type {kind}")
        value, at = _varint(data, at) if kind in (0, 2) else (8 if kind == 1 else 4, at)
        if kind and at + value > len(data):
            raise FileFormatError(f"corrupt header: field {number} passes its end")
        fields[number].append(data[at : at + value] if kind else value)
        at += value if kind else 0
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise FileFormatError("corrupt header: a number does not end")
