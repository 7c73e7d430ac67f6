"""Finding the tensors of a run in a file or a directory, whichever tool wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from devaddr.debug import journal
from devaddr.debug.runs import Item, Run, in_order
from devaddr.debug.statistics import Stats
from devaddr.errors import Error, describe
from devaddr.files import cann, mindspore
from devaddr.files.detect import read_file
from devaddr.files.found import Found, Hints, Place
from devaddr.files.tables import read_pairs

_SUFFIXES = (".npy", ".safetensors", ".bin")


def open_run(path: str, hints: Hints) -> Run:
    """A damaged file in a directory goes to `errors`; by itself, it raises."""
    if not os.path.isdir(path):
        if Path(path).name == journal.NAME:
            return Run(in_order(journal.read(path)))
        if Path(path).suffix.lower() == ".csv":
            return Run(in_order(_table(path)))
        tensors, lone = read_file(path, hints)
        return Run([Item(found.place, found.order, found) for found in tensors], lone)
    run = Run([])
    for folder, folders, names in os.walk(
        path, True, lambda error: run.errors.append(describe(error)), followlinks=True
    ):
        folders[:] = (name for name in folders if not _leads_back(Path(folder, name)))
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_naturally)
        visible = sorted((name for name in names if not name.startswith(".")), key=_naturally)
        run.items += _Folder(path, folder, hints._replace(loose=True), run.errors).read(visible)
    run.items = in_order(run.items)
    return run


def _leads_back(folder: Path) -> bool:
    """Whether it is a link to a directory that the path to it has passed through."""
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


class _Folder:
    def __init__(self, root: str, path: str, hints: Hints, errors: list[str]) -> None:
        self._path, self._hints, self._errors = path, hints, errors
        self._prefix = "".join(f"{part}/" for part in Path(path).relative_to(root).parts)
        absolute = Path(path).absolute()
        ranks = [match[1] for part in absolute.parts if (match := re.fullmatch(r"rank_?([0-9]{1,9})", part))]
        self._rank = int(ranks[-1]) if ranks else 0
        self._step = int(absolute.name) if re.fullmatch("[0-9]{1,9}", absolute.name) else 0

    def read(self, names: list[str]) -> list[Item]:
        meant = dict(
            self._tried(lambda path: read_pairs(path).items(), "mapping.csv") if "mapping.csv" in names else []
        )
        rows = self._tried(_table, "statistic.csv") if "statistic.csv" in names else []
        shapes = {row.place: row.source.shape for row in rows if isinstance(row.source, Stats)}
        items = self._tried(journal.read, journal.NAME) if journal.NAME in names else []
        for name in names:
            full = meant.get(name, name)
            if full.lower().endswith(_SUFFIXES) or cann.NAME.fullmatch(full) or mindspore.parse_name(full):
                for found in self._tried(partial(self._tensors, name=full), name):
                    found = found.labelled(found.blocked, shapes.get(found.place)) if found.blocked else found
                    items.append(Item(found.place, found.order, found))
        with_values = {item.place for item in items}
        items += [row for row in rows if row.place not in with_values]
        return [self._placed(item) for item in items]

    def _tensors(self, path: str, name: str) -> list[Found]:
        tensors, lone = read_file(path, self._hints, name)
        if lone and not tensors[0].place.io and "order" not in tensors[0].metadata:
            return [replace(tensors[0], place=Place(self._prefix + tensors[0].place.name))]
        return tensors

    def _placed(self, item: Item) -> Item:
        """Other tools say the rank and the step by where they put a file."""
        if not item.place.io or (isinstance(item.source, Found) and "order" in item.source.metadata):
            return item
        return replace(item, place=item.place._replace(rank=self._rank, step=self._step))

    def _tried(self, read: Callable[[str], Iterable[Any]], name: str) -> list[Any]:
        """What could be read before the trouble, if there was any."""
        results = []
        try:
            for result in read(os.path.join(self._path, name)):
                results.append(result)
        except (Error, OSError) as error:
            self._errors.append(describe(error))
        return results


def _naturally(name: str) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", name))]


def _table(path: str) -> Iterator[Item]:
    for row in mindspore.read_statistics(path):
        yield Item(row.place, row.time, Stats(row.shape, row.dtype, "DefaultFormat", row.shape, **row.figures))
