"""Finding the tensors of a run in a file or a directory, whichever tool wrote it."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from devaddr.debug import journal
from devaddr.debug.runs import Item, Run, in_order
from devaddr.debug.statistics import Stats
from devaddr.errors import Error, describe, some
from devaddr.files import atb, cann, checkpoints, mindspore, msprobe, pytorch, tables
from devaddr.files.detect import as_before_widening, in_checkpoint, read_file
from devaddr.files.found import Found, Hints, Place, Row

_SUFFIXES = (".npy", ".bin")
_OTHER_KINDS = "passed over files of other kinds"
NOT_THE_MODEL = "passed over files that are not part of the folder's model"
_PASSED_OVER = {
    pytorch.NoTensorsError: _OTHER_KINDS,
    atb.NoValuesError: "passed over tensors that were dumped without their values",
    pytorch.NoPyTorchError: "passed over files that need PyTorch",
    msprobe.ForeignError: _OTHER_KINDS,
}
_WITHOUT_TENSORS = re.compile(  # what the tools write beside their dumps
    r"(mapping|statistic|ms_\w*execution_order\w*)\.csv|(dump|construct|stack|op_param)\.json|ms_output\w*\.(ir|pb)"
    r"|devaddr-run\.jsonl"
)


def open_run(path: str, hints: Hints) -> Run:
    """A damaged file in a directory goes to `errors`; by itself, it raises."""
    run = _open(path, hints)
    run.notes += dict.fromkeys(
        item.source.warning for item in run.items if isinstance(item.source, Found) and item.source.warning
    )
    return run


def _open(path: str, hints: Hints) -> Run:
    name = Path(path).name
    if os.path.isdir(path) or name == msprobe.INDEX:
        return _Tree(path, hints._replace(loose=True)).read()
    if name == journal.NAME:
        return Run(in_order(journal.read(path)))
    if name.lower().endswith(".csv"):
        return Run(in_order(_table(path)))
    tensors, lone = read_file(path, hints)
    return Run([Item(found.place, found.order, found) for found in tensors], lone)


class _Tree:
    def __init__(self, root: str, hints: Hints) -> None:
        self._root, self._hints = root, hints
        self._items: list[Item] = []
        self._checkpoints: dict[str, list[Item]] = {}  # by folder
        self._errors: list[str] = []
        self._left_out: dict[str, list[str]] = defaultdict(list)  # paths, by what is to be said of them
        self._indexed: set[str] = set()  # the files that a dump.json or a checkpoint's index has listed

    def read(self) -> Run:
        if os.path.isdir(self._root):
            self._walk()
        else:
            self._items += self._msprobe(self._root)
        notes = [f"{what}: {some(paths)}" for what, paths in self._left_out.items()]
        return Run(in_order(_atb_in_order(self._told_apart())), errors=self._errors, notes=notes)

    def _told_apart(self) -> list[Item]:
        """If the checkpoints of two folders have a name in common, each tensor is named by its folder too."""
        places = [item.place for folder in self._checkpoints.values() for item in folder]
        clash = len(set(places)) < len(places)
        return self._items + [
            replace(item, place=self._by_path(folder, item.place.name)) if clash else item
            for folder, items in self._checkpoints.items()
            for item in items
        ]

    def _walk(self) -> None:
        for folder, folders, names in os.walk(self._root, True, self._note_error, followlinks=True):
            folders[:] = _visible(name for name in folders if not _leads_back(Path(folder, name)))
            names = [
                name for name in _visible(names) if os.path.normpath(os.path.join(folder, name)) not in self._indexed
            ]
            indexes = checkpoints.indexes_in(folder, names)
            if indexes or any(map(checkpoints.is_safetensors, names)):
                self._checkpoints[folder] = self._tried(partial(self._checkpoint, names=names), folder, "")
            if indexes:  # it is the authority on the folder's tensors
                self._leave_out_unlisted(folder)
                folders.clear()
                continue
            self._items += (self._placed(item, folder) for item in self._folder(folder, names))
            if msprobe.INDEX in names:
                self._items += self._tried(self._msprobe, folder, msprobe.INDEX)

    def _folder(self, folder: str, names: list[str]) -> list[Item]:
        def optional(read: Callable[[str], Iterable[Any]], name: str) -> list[Any]:
            return self._tried(read, folder, name) if name in names else []

        meant = dict(optional(lambda path: tables.read_pairs(path).items(), "mapping.csv"))
        rows, items = optional(_table, "statistic.csv"), optional(journal.read, journal.NAME)
        shapes = {row.place: row.source.shape for row in rows}
        # Beside a checkpoint, a .bin file is a trainer's, or the same weights as a pickle.
        suffixes = (
            (".npy",)
            if self._checkpoints.get(folder)
            else _SUFFIXES + pytorch.SUFFIXES * (Path(folder).name == msprobe.TENSORS)
        )
        for name in names:
            full, path = meant.get(name, name), os.path.join(folder, name)
            if checkpoints.is_safetensors(name) and os.path.normpath(path) not in self._indexed and not self._errors:
                self._leave_out(NOT_THE_MODEL, path)
            if checkpoints.is_safetensors(name) or _WITHOUT_TENSORS.fullmatch(name):
                continue
            if not (full.lower().endswith(suffixes) or cann.NAME.fullmatch(full) or mindspore.parse_name(full)):
                self._leave_out(_OTHER_KINDS, path)
                continue
            for found in self._tried(partial(self._tensors, name=full), folder, name):
                found = found.labelled(found.blocked, shapes.get(found.place)) if found.blocked else found
                items.append(Item(found.place, found.order, found))
        with_values = {item.place for item in items}
        rows = [row for row in rows if row.place not in with_values]
        return items + [
            row if row.place.io else replace(row, place=self._by_path(folder, row.place.name)) for row in rows
        ]

    def _checkpoint(self, folder: str, names: list[str]) -> list[Item]:
        listing = checkpoints.read_folder(folder, names, on_damage=self._note_error)
        self._indexed |= {os.path.normpath(stored.region.name) for stored in listing.tensors.values()}
        return [Item(found.place, None, found) for found in in_checkpoint(listing, self._hints)]

    def _leave_out_unlisted(self, folder: str) -> None:
        for path in sorted(Path(folder).rglob("[!.]*")) if not self._errors else ():
            if path.suffix.lower() in (".npy", ".safetensors") and os.path.normpath(path) not in self._indexed:
                self._leave_out(NOT_THE_MODEL, str(path))

    def _note_error(self, error: Exception) -> None:
        self._errors.append(describe(error))

    def _tensors(self, path: str, name: str) -> list[Found]:
        tensors, lone = read_file(path, self._hints, name)
        if not lone or tensors[0].place.io or "order" in tensors[0].metadata:
            return tensors
        (found,) = tensors
        if not found.metadata and (dumped := mindspore.parse_tensor_dump(name)):
            found = replace(found, place=dumped.place, order=dumped.time)
        return [replace(found, place=self._by_path(os.path.dirname(path), found.place.name))]

    def _by_path(self, folder: str, name: str) -> Place:
        """Named by its path in the run. In ATB's trees, that starts after the process and the round."""
        parts, absolute = Path(folder).relative_to(self._root).parts, Path(os.path.abspath(folder)).parts
        if not atb.NAME.fullmatch("/".join((*absolute, name))):
            return Place("/".join((*parts, name)))
        rank, step, start = atb.locate(absolute)
        return Place("/".join((*absolute[max(start, len(absolute) - len(parts)) :], name)), step=step, rank=rank)

    def _placed(self, item: Item, folder: str) -> Item:
        """MindSpore and CANN say the rank and the step by where they put a file."""
        if not item.place.io or (isinstance(item.source, Found) and "order" in item.source.metadata):
            return item
        return replace(item, place=item.place._replace(rank=_rank(folder), step=_last(folder, r"/([0-9]{1,9})$")))

    def _msprobe(self, index: str) -> Iterator[Item]:
        folder = os.path.dirname(index)
        rank, step = _rank(folder), _last(folder, r"/step([0-9]{1,9})(?=/|$)")
        for row, path in msprobe.read_index(index):
            place, item = row.place._replace(rank=rank, step=step), _summary(row)
            if path is None:
                yield replace(item, place=place)
                continue
            self._indexed.add(os.path.normpath(path))
            try:
                (found, *_), _ = read_file(path)
                item = replace(item, source=as_before_widening(found, mindspore.dtype_named(row.dtype)))
            except pytorch.NoPyTorchError:
                self._leave_out("took only statistics, because PyTorch is not installed to read", path)
            except FileNotFoundError:
                self._leave_out("took only statistics, because these files are missing", path)
            except (Error, OSError, ValueError) as error:
                self._errors.append(describe(error))
                continue
            yield replace(item, place=place)

    def _leave_out(self, what: str, path: str) -> None:
        self._left_out[what].append(os.path.relpath(path, self._root if os.path.isdir(self._root) else None))

    def _tried(self, read: Callable[[str], Iterable[Any]], folder: str, name: str) -> list[Any]:
        """What could be read before the trouble, if there was any."""
        results = []
        try:
            for result in read(os.path.join(folder, name)):
                results.append(result)
        except tuple(_PASSED_OVER) as error:
            self._leave_out(_PASSED_OVER[type(error)], os.path.join(folder, name))
        except (Error, OSError) as error:
            self._errors.append(describe(error))
        return results


def _leads_back(folder: Path) -> bool:
    """Whether it is a link to a directory that the path to it has passed through."""
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


def _visible(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=_naturally)


def _naturally(name: str) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", name))]


def _last(folder: str, pattern: str) -> int:
    """The last number that `pattern` finds in the whole path, or 0."""
    return int([0, *re.findall(pattern, os.path.abspath(folder))][-1])


def _rank(folder: str) -> int:
    """CANN puts the device's number after the time."""
    return _last(folder, r"/(?:rank_?|[0-9]{14}/(?=[0-9]+/.+/[0-9]+/[0-9]+$))([0-9]{1,9})(?=/|$)")


def _atb_in_order(items: list[Item]) -> list[Item]:
    """An operator's inputs, its inner operators by number, and its outputs. A file replaces its row of the table."""

    def position(item: Item) -> list[Any]:
        return [(part == "after", part != "before", _naturally(part)) for part in item.place.name.split("/")]

    others: list[Item] = []
    ours: list[Item] = []
    for item in items:
        (ours if atb.NAME.fullmatch(item.place.name) and not item.order else others).append(item)
    with_values = {item.place for item in ours if not isinstance(item.source, Stats)}
    ours = [item for item in ours if not isinstance(item.source, Stats) or _adds_figures(item, with_values)]
    return others + [replace(item, order=order) for order, item in enumerate(sorted(ours, key=position))]


def _adds_figures(row: Item, with_values: set[Place]) -> bool:
    return row.place not in with_values and row.stats().max is not None


def _table(path: str) -> Iterator[Item]:
    rows = tables.read_rows(path)
    tool = atb if "op id" in tables.column_names(rows) else mindspore
    return map(_summary, tool.read_statistics(path, rows))


def _summary(row: Row) -> Item:
    stats = Stats(row.shape, row.dtype, "DefaultFormat", row.shape, math.prod(row.shape), **row.figures)
    return Item(row.place, row.order, stats)
