"""What the commands print: plain text on stdout, and progress and complaints on stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def printable(value: object) -> str:
    """On one line, and with no escape sequence that a name in a file could send to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def complain(level: str, message: str) -> None:
    print(f"devaddr: {level}: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def progress(nbytes: int) -> Any:
    """A bar that counts bytes. It is drawn only on a terminal."""
    from tqdm import tqdm

    return tqdm(total=nbytes, unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=None)
