"""Comma-separated files, also after a spreadsheet has saved them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from devaddr.errors import Error, FileFormatError

T = TypeVar("T")
UNKNOWN = ("", "null", "n/a")


def read_rows(path: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that has any. Empty cells at its end are left out."""
    try:
        text = Path(path).read_text("utf-8-sig")
        reader = csv.reader(io.StringIO(text), delimiter=_delimiter(text), skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise FileFormatError(f"{path}: not a CSV file in UTF-8: {error}") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row[1]]


def _delimiter(text: str) -> str:
    """The delimiter that ends the first cell of most lines. Later cells may be prose."""
    bare = re.sub(r'"[^"]*"|\([^()\n]*\)', "", text[:4096])
    return max(",;\t", key=re.findall(r"^[^,;\t\n]*([,;\t])", bare, re.MULTILINE).count)


def read_pairs(path: str) -> dict[str, str]:
    """Map the first column to the second. Further columns, a title and lines that start with # are notes."""
    pairs: dict[str, str] = {}
    rows = [(line, cells) for line, cells in read_rows(path) if not cells[0].startswith("#") or len(cells) == 2]
    first = next((index for index, (_, cells) in enumerate(rows) if len(cells) > 1), 0)
    for line, cells in rows[first:]:
        if len(cells) < 2 or not all(cells[:2]):
            raise FileFormatError(f"{path}, line {line}: expected two names, not {cells!r:.200}")
        if pairs.setdefault(cells[0], cells[1]) != cells[1]:
            raise FileFormatError(f"{path}, line {line}: {cells[0]!r} is mapped twice")
    return pairs


def read_records(
    path: str, rows: list[tuple[int, list[str]]], required: Sequence[str], parse: Callable[[dict[str, str]], T]
) -> Iterator[T]:
    """Each row after the first, by the names of its columns in lower case."""
    names = column_names(rows)
    if missing := [name for name in required if name not in names]:
        raise FileFormatError(f"{path}: its first line has no column {missing[0]!r}")
    for line, cells in rows[1:]:
        try:
            if len(cells) != len(names):
                raise ValueError(f"it has {len(cells)} cells, and the first line has {len(names)}")
            yield parse(dict(zip(names, cells)))
        except (ValueError, Error) as error:
            raise FileFormatError(f"{path}, line {line}: {error}") from None


def column_names(rows: list[tuple[int, list[str]]]) -> list[str]:
    return [cell.lower().replace("input/output", "io") for cell in rows[0][1]] if rows else []


def parsed(cells: dict[str, str], column: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(cells[column])
    except ValueError:
        raise ValueError(f"column {column!r} has {cells[column]!r}; expected the plain digits of the dump") from None


def direction(cells: dict[str, str]) -> str:
    if cells["io"].lower() not in ("input", "output"):
        raise ValueError(f"{cells['io']!r} is neither input nor output")
    return cells["io"].lower()


def whole(text: str) -> int:
    return int(text.removesuffix(".0"))  # as pandas saves a column that has a gap


def number(text: str) -> float | None:
    words = {**dict.fromkeys(UNKNOWN), "true": 1.0, "false": 0.0}
    return words[text.lower()] if text.lower() in words else float(text)


def sizes(text: str) -> list[int]:
    """Parse a shape such as `(2,3)` or `2x3`."""
    return [int(size) for size in re.sub("[,x]", " ", text.strip("()[]")).split()]
