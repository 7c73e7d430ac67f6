"""The header of a safetensors file, with our metadata in it. docs/files.md specifies the bytes."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from devaddr import dtypes
from devaddr.dtypes import STRING, DType
from devaddr.errors import ArgumentError, Error, FileFormatError, check_version, naming_file
from devaddr.files.kinds import other_kind
from devaddr.layout.catalogue import MAX_RANK
from devaddr.layout.format import PLAIN, as_shape
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.record import ScaledLayout, holds, layout_from_record, layout_to_record
from devaddr.layout.scaling import Parts, Scaling, scaling_from_record, scaling_to_record

VERSION, SCALED_VERSION = 1, 2
_OURS, _METADATA = "devaddr", "__metadata__"
_LONGEST_HEADER = 100_000_000

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
}
_CODES = {name: code for code, name in _DTYPES.items()}


class Entry(NamedTuple):
    layout: Layout
    offset: int  # in the file
    nbytes: int  # those of the layout, or more for strings

    def nbytes_as(self, layout: Layout) -> int:
        """Its size once converted to `layout`."""
        return self.nbytes if layout.dtype is STRING else layout.nbytes


class ScaledRecord(NamedTuple):
    scaling: Scaling
    parts: list[str]  # fields of `Parts`. Each is a tensor of the file, under its `part_name`


def part_name(tensor: str, part: str) -> str:
    """None has the tensor's own name, so no other reader takes the stored values for real ones."""
    return f"{tensor}.{part}"


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]  # other than ours
    scaled: dict[str, ScaledRecord]


def read_header(descriptor: int, name: str) -> Header:
    """Check the whole header against the file's size, before any data is touched."""
    with naming_file(name):
        try:
            return _parse(descriptor)
        except Error as error:
            is_json = os.pread(descriptor, 2, 8) == b'{"'  # its length may look like another kind's magic number
            raise FileFormatError(f"{name}: {(not is_json and other_kind(descriptor, name)) or error}") from None


def _parse(descriptor: int) -> Header:
    size, start = os.fstat(descriptor).st_size, os.pread(descriptor, 9, 0)
    if len(start) < 9:
        raise FileFormatError(f"not a safetensors file, or a truncated one: it has only {size} bytes")
    length = int.from_bytes(start[:8], "little")
    if start[8:] not in b"{ \t\r\n":
        raise FileFormatError("not a safetensors file: it does not start with a length and a JSON header")
    if _LONGEST_HEADER < length <= size - 8:
        raise FileFormatError(f"the header takes {length} bytes, and safetensors allows {_LONGEST_HEADER}")
    if length > size - 8:
        raise FileFormatError(f"truncated or corrupt: the header claims {length} bytes, and the file has {size}")
    fields = _json_object(os.pread(descriptor, length, 8), "the header")
    metadata = {} if (given := fields.pop(_METADATA, None)) is None else given
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FileFormatError("the metadata does not map strings to strings")
    records, scaled = _our_records(metadata.pop(_OURS)) if _OURS in metadata else ({}, {})
    parts = {part_name(name, part) for name, record in scaled.items() for part in record.parts}
    if stray := (records.keys() | parts) - fields.keys():
        raise FileFormatError(f"the metadata describes {min(stray)!r}, which is not in the file")
    entries = {}
    for name, field in fields.items():
        try:
            entries[name] = _entry(field, records.get(name), 8 + length)
        except Error as error:
            raise FileFormatError(f"tensor {name!r}: {error}") from None
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: item[1][1:]):
        if entry.offset != end:
            raise FileFormatError(f"tensor {name!r} {'overlaps another' if entry.offset < end else 'follows a gap'}")
        end += entry.nbytes
    if end != size:
        problem = "truncated" if end > size else "there are trailing bytes"
        raise FileFormatError(f"{problem}: the tensors end at byte {end}, and the file has {size}")
    return Header(entries, metadata, scaled)


def _json_object(text: bytes | str, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            seen: dict[str, int] = {}
            repeated = next(key for place, (key, _) in enumerate(pairs) if seen.setdefault(key, place) != place)
            raise ValueError(f"duplicate key {repeated!r}")
        return found

    try:
        text = text.decode() if isinstance(text, bytes) else text  # json would guess, and take UTF-16 too
        value = json.loads(text, object_pairs_hook=without_repeats)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()  # which fails on half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"{what} is not a JSON object")
    return value


def _our_records(text: str) -> tuple[dict[str, Any], dict[str, ScaledRecord]]:
    ours = _json_object(text, "the devaddr metadata")
    check_version("the devaddr metadata", ours.get("version"), SCALED_VERSION if "scaled" in ours else VERSION)
    if not isinstance(records := ours.get("tensors"), dict) or not isinstance(scaled := ours.get("scaled", {}), dict):
        raise FileFormatError("the devaddr metadata lacks its tensors")
    # Other tools cast, drop and rename tensors, and copy the metadata along. That is harmless in logical order.
    needed = {name: record for name, record in records.items() if not _adds_nothing(record)}
    return needed, {name: _scaled_record(name, record) for name, record in scaled.items()}


def _scaled_record(name: str, record: object) -> ScaledRecord:
    match record:
        case {"scaling": scaling, "parts": ["values", "scales", *others]} if all(
            map(Parts._fields.__contains__, others)
        ):
            return ScaledRecord(scaling_from_record(scaling), ["values", "scales", *others])
    raise FileFormatError(f"tensor {name!r}: expected a scaling and its parts, not {record!r:.200}")


def _adds_nothing(record: Any) -> bool:
    """Whether it describes a tensor that every reader takes for what it is."""
    try:
        return _is_standard(layout_from_record(record))
    except Error:
        return False


def _is_standard(layout: Layout) -> bool:
    return layout.format.name == PLAIN.name and layout.format == PLAIN and _has_code(layout)


def _has_code(layout: Layout) -> bool:
    shape = layout.stored_shape
    return layout.dtype.name in _CODES and not (layout.element.packed and (not shape or shape[-1] % 2))


def _sizes(value: object, what: str) -> tuple[int, ...]:
    if type(value) is list:
        for size in value:
            if type(size) is not int or not 0 <= size < 1 << 64:
                break
        else:
            return tuple(value)
    raise FileFormatError(f"{what} is {value!r:.80}, not a list of unsigned 64-bit integers")


def _entry(field: Any, record: Any, data_start: int) -> Entry:
    if not isinstance(field, dict) or not isinstance(code := field.get("dtype"), str):
        raise FileFormatError("expected an object with a dtype, a shape and data_offsets")
    if code not in _DTYPES:
        raise FileFormatError(f"devaddr does not read dtype {code!r:.40}, only {', '.join(_DTYPES)}")
    shape, offsets = _sizes(field.get("shape"), "shape"), _sizes(field.get("data_offsets"), "data_offsets")
    dtype = dtypes.resolve(_DTYPES[code])
    if len(shape) > 2 * MAX_RANK:
        raise FileFormatError(f"its shape has rank {len(shape)}")
    nbytes, odd = divmod(math.prod(shape) * dtype.itemsize, 2 if dtype.bits == 4 else 1)
    if odd:
        raise FileFormatError(f"shape {shape} of {code} does not fill whole bytes")
    if len(offsets) != 2 or offsets[1] - offsets[0] != nbytes:
        raise FileFormatError(f"shape {shape} of {code} takes {nbytes} bytes, but data_offsets is {offsets}")
    if record is None:
        layout = _plain(shape, dtype)
    else:
        layout = layout_from_record(record)
        if _as_stored(layout, nbytes) != (code, shape) or not holds(layout, nbytes):
            described = f"{layout.dtype} {layout.shape} in {layout.format}"
            raise FileFormatError(f"the metadata says {described}, but the data is {code} {shape}")
    return Entry(layout, data_start + offsets[0], nbytes)


@lru_cache(maxsize=256)
def _plain(shape: tuple[int, ...], dtype: DType) -> Layout:
    return device_layout(as_shape(shape), dtype, PLAIN)


def _as_stored(layout: Layout, nbytes: int) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that other readers see: plain bytes, where safetensors has no such dtype."""
    return (_CODES[layout.dtype.name], layout.stored_shape) if _has_code(layout) else ("U8", (nbytes,))


def check_metadata(metadata: object) -> None:
    if not isinstance(metadata, Mapping):
        raise ArgumentError(f"metadata is a dict of strings, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ArgumentError(f"metadata maps strings to strings, not {key!r} to {value!r:.80}")


class Planned(NamedTuple):
    """A tensor that is to be written."""

    layout: Layout | ScaledLayout
    nbytes: int  # of all its parts, or of its strings

    @staticmethod
    def of(layout: Layout | ScaledLayout, string_bytes: int = 0) -> Planned:
        if isinstance(layout, ScaledLayout):
            return Planned(layout, sum(part.nbytes for part in layout.parts.named().values()))
        return Planned(layout, string_bytes if layout.dtype is STRING else layout.nbytes)


def stored_tensors(planned: Mapping[str, Planned]) -> dict[str, tuple[Layout, int]]:
    """The layout and the size of each tensor as other readers see it: a scaled one is its parts."""
    tensors = {}
    for name, (layout, nbytes) in planned.items():
        if not isinstance(layout, ScaledLayout):
            tensors[name] = layout, nbytes
            continue
        for part, own in layout.parts.named().items():
            if (stored := part_name(name, part)) in planned:
                raise ArgumentError(f"{stored!r} cannot name a tensor: it is a part of the scaled tensor {name!r}")
            tensors[stored] = own, own.nbytes
    return tensors


def write_header(planned: Mapping[str, Planned], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file for these tensors, and the offset in it of each of their `stored_tensors`."""
    if bad := [name for name in planned if not isinstance(name, str) or name == _METADATA]:
        raise ArgumentError(f"{bad[0]!r} cannot name a tensor: names are strings, other than {_METADATA!r}")
    tensors, offsets, end = stored_tensors(planned), {}, 0
    # The widest types go first, so that every tensor is aligned for a reader that maps the file.
    for name in sorted(tensors, key=lambda name: (tensors[name][0].dtype is STRING, -tensors[name][0].dtype.itemsize)):
        offsets[name], end = end, end + tensors[name][1]
    records = {name: layout_to_record(layout) for name, (layout, _) in tensors.items() if not _is_standard(layout)}
    scaled = {
        name: {"scaling": scaling_to_record(layout.scaling), "parts": list(layout.parts.named())}
        for name, (layout, _) in planned.items()
        if isinstance(layout, ScaledLayout)
    }
    ours = {"version": VERSION, "tensors": records} | ({"version": SCALED_VERSION, "scaled": scaled} if scaled else {})
    # transformers 4 and accelerate refuse metadata that names no framework.
    fields: dict[str, Any] = {_METADATA: {"format": "pt", **metadata, _OURS: json.dumps(ours, separators=(",", ":"))}}
    for name, (layout, nbytes) in tensors.items():
        code, shape = _as_stored(layout, nbytes)
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": [offsets[name], offsets[name] + nbytes]}
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"a tensor's name or the metadata is not valid Unicode: {error}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ArgumentError(f"the header would take {len(text)} bytes, and safetensors allows {_LONGEST_HEADER}")
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + at for name, at in offsets.items()}
