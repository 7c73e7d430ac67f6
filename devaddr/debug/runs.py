"""`Run`: the tensors of a directory, a file or a recorder, in execution order."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from devaddr.debug.statistics import Stats, measure
from devaddr.debug.values import Report, Values
from devaddr.errors import Error, FileFormatError
from devaddr.files import cann, mindspore
from devaddr.files.detect import read_file
from devaddr.files.found import Found, Hints, Place
from devaddr.files.tables import read_pairs

VERSION = 1
JOURNAL = "devaddr-run.jsonl"
_SUFFIXES = (".npy", ".safetensors", ".bin")


@dataclass(frozen=True)
class Item:
    """A tensor of a run: in a file, as statistics alone, or to be had from a function."""

    place: Place
    order: int
    source: Found | Stats | Callable[[], Values]

    def values(self, report: Report = None) -> Values | None:
        if isinstance(self.source, Stats):
            return None
        values = Values.in_file(self.source) if isinstance(self.source, Found) else self.source()
        values.report = report
        return values

    def stats(self, report: Report = None) -> Stats:
        if values := self.values(report):
            return measure(values)
        assert isinstance(self.source, Stats)
        return self.source

    @property
    def nbytes(self) -> int:
        return self.source.entry.nbytes if isinstance(self.source, Found) else 0

    @property
    def note(self) -> str:
        return self.source.note if isinstance(self.source, Found) else ""


@dataclass
class Run:
    items: list[Item]
    lone: bool = False  # one tensor by itself, whose name says nothing
    errors: list[str] = field(default_factory=list)  # of the files that could not be read

    def labelled(self) -> dict[str, Item]:
        return dict(zip(labels(item.place for item in self.items), self.items))


def labels(places: Iterable[Place]) -> list[str]:
    """Distinct names for people. They mention a rank, a step or a graph only where there are several."""
    places = list(places)
    varying = [key for key in ("rank", "step", "graph") if len({getattr(place, key) for place in places}) > 1]
    seen: Counter[str] = Counter()
    result = []
    for place in places:
        port = f":{place.io}.{place.slot}" if place.io else f":{place.slot}" if place.slot else ""
        where = ", ".join(f"{key} {getattr(place, key)}" for key in varying)
        label = base = place.name + port + (where and f" ({where})")
        while seen[label]:
            seen[base] += 1
            label = f"{base} #{seen[base]}"
        seen[label] += 1
        result.append(label)
    return result


def in_order(items: Iterable[Item]) -> list[Item]:
    return sorted(
        items, key=lambda item: (item.place.step, item.order, item.place.rank, item.place.io, item.place.slot)
    )


def open_run(path: str, hints: Hints) -> Run:
    """A damaged file in a directory goes to `errors`; by itself, it raises."""
    if not os.path.isdir(path):
        if Path(path).suffix.lower() == ".csv" or Path(path).name == JOURNAL:
            return Run(in_order(_journal(path) if Path(path).name == JOURNAL else _table(path)))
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


def describe(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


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
        items = self._tried(_journal, JOURNAL) if JOURNAL in names else []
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


def journal_line(item: Item) -> str:
    return json.dumps({"place": item.place._asdict(), "order": item.order, "stats": vars(item.source)}) + "\n"


def _journal(path: str) -> Iterable[Item]:
    """A line with the version, then one for each tensor of which only statistics were kept."""
    items = {}
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # the run was killed while writing it
                break
            try:
                record = json.loads(line)
                if number > 1:
                    item = _from_journal(record)
                    items[item.place] = item
                elif record["version"] != VERSION:
                    raise ValueError(f"it has version {record['version']}, but this devaddr reads {VERSION}; upgrade")
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise FileFormatError(f"{path}, line {number}: {error}") from None
    return items.values()


def _from_journal(record: Any) -> Item:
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
