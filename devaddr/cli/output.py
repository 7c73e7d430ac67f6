"""What the commands put out: plain text on stdout, progress and complaints on stderr, and pages in files."""

from __future__ import annotations

import csv
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from devaddr.errors import ArgumentError
from devaddr.errors import printable as printable
from devaddr.files.atomic import replacing


def complain(level: str, message: str) -> None:
    print(f"devaddr: {level}: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(_strict(value), indent=2))


def _strict(value: object) -> object:
    """JSON has no infinity, NaN or complex numbers, so they become text: "inf", "-inf", "nan", "(1+2j)"."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    lacking = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if lacking else value


def print_csv(rows: Sequence[Mapping[str, object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a quote in front."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    writer = csv.DictWriter(sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def figure(value: object) -> str:
    """A cell of a table for people."""
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "()"
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def check_path(option: str, path: str | None, *suffixes: str) -> None:
    """Refuse a path that `write_text` would fail on, before the long work starts."""
    if path is None:
        return
    if not path.lower().endswith(suffixes):
        raise ArgumentError(f"{option} {path!r} must end in {suffixes[0]}")
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise ArgumentError(f"{option} {path!r} is not a file in a folder that can be written")


def write_text(path: str, text: str) -> None:
    with replacing(path) as descriptor, open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        file.write(text)


def progress(nbytes: int) -> Any:
    """A bar that counts bytes. It is drawn only on a terminal."""
    from tqdm import tqdm

    return tqdm(total=nbytes, unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=None)
