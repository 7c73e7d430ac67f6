"""Comma-separated files, also after a spreadsheet has saved them."""

from __future__ import annotations

import csv
import io
from pathlib import Path

from devaddr.errors import FileFormatError


def read_rows(path: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that has any. Empty cells at its end are left out."""
    try:
        text = Path(path).read_text("utf-8-sig")
        start = text[:4096].lstrip().partition("\n")[0]
        reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=start.count), skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise FileFormatError(f"{path}: not a CSV file in UTF-8: {error}") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row[1]]


def read_pairs(path: str) -> dict[str, str]:
    """A table of two columns, from the first to the second."""
    pairs: dict[str, str] = {}
    for line, cells in read_rows(path):
        if len(cells) != 2 or not cells[0]:
            raise FileFormatError(f"{path}, line {line}: expected two names, not {cells!r:.200}")
        if pairs.setdefault(*cells) != cells[1]:
            raise FileFormatError(f"{path}, line {line}: {cells[0]!r} is mapped twice")
    return pairs
