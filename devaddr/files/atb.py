"""The dumps of ATB: a file for each tensor, in a folder for each operator, and `statistic.csv`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from devaddr.errors import FileFormatError
from devaddr.files import cann, tables
from devaddr.files.found import Found, Place, Row, dense
from devaddr.files.mindspore import dtype_named
from devaddr.layout.format import as_shape

MAGIC = b"$Version="
NAME = re.compile(r"(?P<op>.+)/(?:before|after)/(?P<io>in|out)tensor(?P<slot>[0-9]{1,9})")
COLUMNS = ("op id", "op name", "io", "index", "dtype", "shape")

_DTYPES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    27: "bfloat16",
}
_REFERENCE = re.compile(r"(?P<ids>(?:[0-9]+_)+)(?P<file>(?P<io>in|out)tensor[0-9]+\.bin)")
_FIGURES: tuple[str, ...] = ("min", "max", "mean", "norm")
_FOLDERS = {"in": "before", "out": "after"}


class NoValuesError(FileFormatError):
    """The writer was told to leave this tensor's bytes out."""


def read_tensor(descriptor: int, path: str, place: Place) -> Found:
    """Lines of `key=value` up to the key `$End`, and then the bytes. A duplicate names the file that has them."""
    fields, start, size = _header(descriptor)
    try:
        code, format = int(fields["dtype"]), int(fields["format"])
        shape = as_shape([int(size) for size in fields["dims"].split(",") if size])
    except (KeyError, ValueError):
        raise FileFormatError("its header lacks a valid dtype, format or dims") from None
    followed: set[str] = set()
    while "data" in fields and start == size:
        if (path := _original(Path(path), fields["data"])) in followed:
            raise FileFormatError(f"its reference leads in a circle, through {path}")
        followed.add(path)
        with open(path, "rb", buffering=0) as original:
            fields, start, size = _header(original.fileno())
    found = dense(path, place, shape, cann.dtype_coded(_DTYPES, code), start, size - start)
    return found.labelled(cann.format_coded(format))


def _header(descriptor: int) -> tuple[dict[str, str], int, int]:
    """The header's fields, the offset of its end, and the size of the file."""
    text = os.pread(descriptor, 4096, 0).decode("latin-1")
    if not (end := re.search(r"^\$End=.*\n", text, re.MULTILINE)):
        raise FileFormatError("truncated or corrupt: its header has no $End")
    fields = dict(re.findall(r"^(\w+)=(.*)$", text[: end.start()], re.MULTILINE))
    return fields, end.end(), os.fstat(descriptor).st_size


def _original(path: Path, reference: str) -> str:
    """`2_0_outtensor1.bin` is `2_*/0_*/after/outtensor1.bin` in the folder of the round."""
    if reference == path.name:  # ATB marks a tensor that it left out with the file's own name
        raise NoValuesError("it was dumped without its values")
    if match := _REFERENCE.fullmatch(reference):
        pattern = f"{match['ids'].replace('_', '_*/')}{_FOLDERS[match['io']]}/{match['file']}"
        above = Path(os.path.abspath(path)).parents[1:]
        depth = next((depth for depth, folder in enumerate(above) if not re.match("[0-9]+_", folder.name)), 0)
        for folder in reversed(above[: depth + 1]):  # the round's own name may look like an operator's
            if original := next((each for each in sorted(folder.glob(pattern)) if each.is_file()), None):
                return str(original)
    raise FileFormatError(f"its values are those of {reference!r}, which is not in this dump")


def locate(parts: Sequence[str]) -> tuple[int, int, int]:
    """The device and the round of a path `.../{device}_{pid}/{round}/...`, and how many parts lead up to there."""
    for index in reversed(range(1, len(parts))):
        if match := re.fullmatch(r"([0-9]{1,9})_[0-9]+/([0-9]{1,9})", f"{parts[index - 1]}/{parts[index]}"):
            return int(match[1]), int(match[2]), index + 1
    return 0, 0, 0


def read_statistics(path: str, rows: list[tuple[int, list[str]]]) -> Iterator[Row]:
    """Each row is named as its file would be, from the folder of the table."""
    return tables.read_records(path, rows, COLUMNS, _row)


def _row(cells: dict[str, str]) -> Row:
    io = tables.direction(cells).removesuffix("put")
    operator = "/".join(map("_".join, zip(cells["op id"].split("_"), cells["op name"].split("/"), strict=True)))
    name = f"{operator}/{_FOLDERS[io]}/{io}tensor{tables.parsed(cells, 'index', tables.whole)}"
    figures = {key: tables.parsed(cells, key, tables.number) for key in _FIGURES if key in cells}
    shape = as_shape(tables.parsed(cells, "shape", tables.sizes))
    return Row(Place(name), 0, shape, str(dtype_named(cells["dtype"]) or cells["dtype"]), figures)
