"""What the names of MindSpore's and msaccucmp's dumps say, and MindSpore's `statistic.csv`."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from devaddr import dtypes
from devaddr.dtypes import DType
from devaddr.errors import DTypeError, Error, FileFormatError
from devaddr.files.found import Place
from devaddr.files.tables import read_rows
from devaddr.layout.format import as_shape
from devaddr.layout.pattern import Index

_OPERATOR = r"[^.]+\.(?P<op>.+?)(?:\.\d+){1,2}\.(?P<time>\d{1,20})\.(?P<io>input|output)\.(?P<slot>\d{1,9})"
_DIMS = r"(?P<dims>\d{1,19}(?:_\d{1,19})*)"
_NAMES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_OPERATOR}\.{_DIMS}\.(?P<dtype>\w+)\.(?P<format>\w+)\.bin",
        rf"{_OPERATOR}(?:\.(?P<format>\w+?)(?:\.(?P<dtype>\w+?))??)??(?:\.npy)?",
        rf"(?P<op>.+)_(?P<io>input|output)_(?P<slot>\d{{1,9}})_shape_{_DIMS}_(?P<dtype>[A-Za-z]+\d*)_(?P<format>\w+)\.bin",
    )
]
_UNKNOWN = ("", "null", "n/a")
_FIGURES = {"min": "min value", "max": "max value", "mean": "avg value", "norm": "l2norm value"}
_COUNTS = {"nan": ["nan count"], "inf": ["negative inf count", "positive inf count"], "zeros": ["zero count"]}


class Named(NamedTuple):
    place: Place
    time: int
    format: str
    dtype: DType | None
    dims: Index | None  # of a file of raw bytes


class Row(NamedTuple):
    place: Place
    time: int
    shape: Index
    dtype: str
    figures: dict[str, Any]


def parse_name(name: str) -> Named | None:
    if not (match := next(filter(None, (pattern.fullmatch(name) for pattern in _NAMES)), None)):
        return None
    fields = match.groupdict()
    dims = as_shape(map(int, fields["dims"].split("_"))) if "dims" in fields else None
    place = Place(_op(fields["op"]), int(fields["slot"]), fields["io"])
    return Named(place, int(fields.get("time", 0)), fields["format"] or "ND", dtype_named(fields["dtype"]), dims)


def dtype_named(name: str | None) -> DType | None:
    with contextlib.suppress(DTypeError):
        return dtypes.resolve({"float": "float32"}.get(name.lower(), name.lower())) if name else None
    return None


def read_statistics(path: str) -> Iterator[Row]:
    """Columns vary by release and setting, so they are read by name."""
    rows = read_rows(path)
    names = [cell.lower().replace("input/output", "io") for cell in rows[0][1]] if rows else []
    if missing := [name for name in ("op name", "io", "slot", "data type", "shape") if name not in names]:
        raise FileFormatError(f"{path}: its first line has no column {missing[0]!r}")
    for line, cells in rows[1:]:
        try:
            if len(cells) != len(names):
                raise ValueError(f"it has {len(cells)} cells, and the first line has {len(names)}")
            yield _row(dict(zip(names, cells)))
        except (ValueError, Error) as error:
            raise FileFormatError(f"{path}, line {line}: {error}") from None


def _row(cells: dict[str, str]) -> Row:
    if cells["io"].lower() not in ("input", "output"):
        raise ValueError(f"{cells['io']!r} is neither input nor output")
    if not cells["op name"]:
        raise ValueError("the operator has no name")
    place = Place(_op(cells["op name"]), _parsed(cells, "slot", _whole), cells["io"].lower())
    shape = _parsed(cells, "shape", lambda text: as_shape(map(int, text.strip("()[]").replace(",", " ").split())))
    figures: dict[str, Any] = {key: _parsed(cells, name, _number) for key, name in _FIGURES.items() if name in cells}
    for key, names in _COUNTS.items():
        if all(cells.get(name, "").lower() not in _UNKNOWN for name in names):
            figures[key] = sum(_parsed(cells, name, _whole) for name in names)
    dtype = str(dtype_named(cells["data type"]) or cells["data type"])
    time = _parsed(cells, "timestamp", _whole) if "timestamp" in cells else 0
    return Row(place, time, shape, dtype, figures | {"count": math.prod(shape)})


def _parsed(cells: dict[str, str], column: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(cells[column])
    except ValueError:
        raise ValueError(f"column {column!r} has {cells[column]!r}; expected the plain digits of the dump") from None


def _whole(text: str) -> int:
    return int(text.removesuffix(".0"))  # as pandas saves a column that has a gap


def _number(text: str) -> float | None:
    words = {**dict.fromkeys(_UNKNOWN), "true": 1.0, "false": 0.0}
    return words[text.lower()] if text.lower() in words else float(text)


def _op(name: str) -> str:
    """As newer releases spell it in a file name, so that old dumps and tables pair with them."""
    return re.sub(r"--|[/\\. ]", "_", name)
