"""Parses the names of MindSpore's and msaccucmp's dumps, and MindSpore's `statistic.csv`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from devaddr import dtypes
from devaddr.dtypes import DType
from devaddr.errors import DTypeError
from devaddr.files.found import Place, Row
from devaddr.files.tables import UNKNOWN, direction, number, parsed, read_records, sizes, whole
from devaddr.layout.format import as_shape
from devaddr.layout.pattern import Index

_OPERATOR = r"[^.]+\.(?P<op>.+?)(?:\.\d+){1,2}\.(?P<time>\d{1,20})\.(?P<io>input|output)\.(?P<slot>\d{1,9})"
_DIMS = r"(?P<dims>\d{1,19}(?:_\d{1,19})*|)"
_NAMES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_OPERATOR}\.{_DIMS}\.(?P<dtype>\w+)\.(?P<format>\w+)\.bin",
        rf"{_OPERATOR}(?:\.(?P<format>\w+?)(?:\.(?P<dtype>\w+?))??)??(?:\.npy)?",
        rf"(?P<op>.+)_(?P<io>input|output)_(?P<slot>\d{{1,9}})_shape_{_DIMS}_(?P<dtype>[A-Za-z]+\d*)_(?P<format>\w+)\.bin",
    )
]
_TENSOR_DUMP = re.compile(
    r"(?P<name>.+)_(?P<dtype>bool|(?:b?float|u?int|complex)\d+)_(?P<count>\d{1,19})\.npy", re.ASCII | re.IGNORECASE
)
_DTYPES = {"float": "float32", "int": "int32", "uint": "uint32"}
_FIGURES = {"min": "min value", "max": "max value", "mean": "avg value", "norm": "l2norm value"}
_COUNTS = {"nan": ["nan count"], "inf": ["negative inf count", "positive inf count"], "zeros": ["zero count"]}


class Named(NamedTuple):
    place: Place
    time: int | None
    format: str
    dtype: DType | None
    dims: Index | None  # of a file of raw bytes


def parse_name(name: str) -> Named | None:
    if not (match := next(filter(None, (pattern.fullmatch(name) for pattern in _NAMES)), None)):
        return None
    fields = match.groupdict()
    dims = as_shape(map(int, fields["dims"].replace("_", " ").split())) if "dims" in fields else None
    place = Place(operator_name(fields["op"]), int(fields["slot"]), fields["io"])
    time = int(fields["time"]) if "time" in fields else None
    return Named(place, time, fields["format"] or "ND", dtype_named(fields["dtype"]), dims)


def parse_tensor_dump(name: str) -> Named | None:
    """`ops.TensorDump` writes `{name}_{dtype}_{counter}.npy`."""
    if (match := _TENSOR_DUMP.fullmatch(name)) and (dtype := dtype_named(match["dtype"])):
        return Named(Place(match["name"]), int(match["count"]), "ND", dtype, None)
    return None


def dtype_named(name: str | None) -> DType | None:
    plain = (name or "").lower().removeprefix("knumbertype")
    with contextlib.suppress(DTypeError):
        return dtypes.resolve(_DTYPES.get(plain, plain)) if plain else None
    return None


def operator_name(name: str) -> str:
    """The name as newer releases spell it in a file name, so that old dumps and tables pair with them."""
    return re.sub(r"--|[/\\. ]", "_", name)


def read_statistics(path: str, rows: list[tuple[int, list[str]]]) -> Iterator[Row]:
    """Columns vary by release and setting, so they are read by name."""
    return read_records(path, rows, ("op name", "io", "slot", "data type", "shape"), _row)


def _row(cells: dict[str, str]) -> Row:
    io = direction(cells)
    if not cells["op name"]:
        raise ValueError("the operator has no name")
    place = Place(operator_name(cells["op name"]), parsed(cells, "slot", whole), io)
    shape = parsed(cells, "shape", lambda text: as_shape(sizes(text)))
    figures: dict[str, Any] = {key: parsed(cells, name, number) for key, name in _FIGURES.items() if name in cells}
    for key, names in _COUNTS.items():
        if all(cells.get(name, "").lower() not in UNKNOWN for name in names):
            figures[key] = sum(parsed(cells, name, whole) for name in names)
    dtype = str(dtype_named(cells["data type"]) or cells["data type"])
    return Row(place, parsed(cells, "timestamp", whole) if "timestamp" in cells else 0, shape, dtype, figures)
