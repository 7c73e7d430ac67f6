"""The journal of a recorded run: a line with the version, then one for each tensor that has only statistics."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from devaddr.debug.runs import Item
from devaddr.debug.statistics import Stats
from devaddr.errors import ArgumentError, FileFormatError, check_version
from devaddr.files.found import Place

NAME = "devaddr-run.jsonl"
_VERSION = 1


def start(folder: Path) -> None:
    """Create the journal. A directory that has one is refused, since two runs in it would read as one."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / NAME).touch(exist_ok=False)
    except FileExistsError:
        raise ArgumentError(
            f"{folder} holds a run already; remove it, choose another directory, or give each process its own RANK"
        ) from None
    try:
        _append_line(folder / NAME, {"version": _VERSION})
    except OSError:
        (folder / NAME).unlink()  # an empty journal would block the next recorder
        raise


def append(folder: Path, item: Item) -> None:
    _append_line(folder / NAME, {"place": item.place._asdict(), "order": item.order, "stats": vars(item.source)})


def _append_line(path: Path, record: object) -> None:
    """Append a whole line or nothing: a partial line, as after a full disk, would corrupt the next."""
    size = path.stat().st_size
    try:
        with open(path, "a") as file:
            file.write(json.dumps(record) + "\n")
    except OSError:
        os.truncate(path, size)
        raise


def read(path: str) -> Iterator[Item]:
    """Yield the items of all valid lines, then raise for the first damaged one."""
    items, damaged = {}, []
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # the run was killed while writing it
                break
            try:
                record = json.loads(line)
                if number > 1:
                    item = _item(record)
                    items[item.place] = item
                else:
                    check_version("it", record["version"], _VERSION)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                damaged.append(f"{path}, line {number}: {error}")
                if number == 1:
                    break
    yield from items.values()
    if damaged:
        raise FileFormatError(damaged[0])


def _item(record: Any) -> Item:
    place, stats = Place(**record["place"]), Stats(**record["stats"])
    stats = replace(stats, shape=tuple(stats.shape), device_shape=tuple(stats.device_shape))
    texts = place.name, place.io, stats.dtype, stats.format
    counts = place.slot, *place[3:], record["order"], stats.count, *stats.shape
    figures = stats.min, stats.max, stats.mean, stats.norm, stats.nan, stats.inf, stats.zeros, stats.nonzero_padding
    if not (
        all(type(text) is str for text in texts)
        and all(type(count) is int and 0 <= count < 1 << 64 for count in counts)
        and all(
            figure is None or type(figure) is float or (type(figure) is int and abs(figure) < 1 << 64)
            for figure in figures
        )
    ):
        raise ValueError("a field has the wrong type")
    return Item(place, record["order"], stats)
