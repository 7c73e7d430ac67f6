"""`Run`: the tensors of a directory, a file or a recorder, in execution order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from devaddr.debug.statistics import Stats, measure
from devaddr.debug.values import Report, Values
from devaddr.files import atb, msprobe
from devaddr.files.found import Found, Place

GUESSED_ORDER = "the order is a guess: the files do not say which tensor was computed first"


@dataclass(frozen=True)
class Item:
    """A tensor of a run: in a file, as statistics alone, or as a function that loads it."""

    place: Place
    order: int | None  # of execution, if it is known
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
        """How many bytes `values` will report as progress."""
        if not isinstance(found := self.source, Found):
            return 0
        return found.layout.nbytes if found.scaled else found.entry.nbytes

    @property
    def note(self) -> str:
        return self.source.note if isinstance(self.source, Found) else ""


@dataclass
class Run:
    items: list[Item]
    lone: bool = False  # a single tensor, whose name is ignored in pairing
    errors: list[str] = field(default_factory=list)  # of the files that could not be read
    notes: list[str] = field(default_factory=list)  # on the files that were skipped

    @property
    def ordered(self) -> bool:
        """Whether its order is that of execution, and not a guess."""
        return len(self.items) < 2 or all(item.order is not None for item in self.items)

    @property
    def is_checkpoint(self) -> bool:
        return all(isinstance(item.source, Found) and item.source.in_checkpoint for item in self.items)

    def labelled(self) -> dict[str, Item]:
        return dict(zip(_labels(item.place for item in self.items), self.items))


def with_port(place: Place) -> str:
    return place.name + (f":{place.io}.{place.slot}" if place.io else f":{place.slot}" if place.slot else "")


def at_operator(place: Place) -> Place:
    """Split a name of ATB or msprobe into its operator, direction and slot. Other places are unchanged."""
    if match := not place.io and (atb.NAME.fullmatch(place.name) or msprobe.NAME.fullmatch(place.name)):
        return place._replace(name=match["op"], io=f"{match['io'] or 'in'}put", slot=int(match["slot"] or 0))
    return place


def _labels(places: Iterable[Place]) -> list[str]:
    """Distinct names for people. They mention a rank, a step or a graph only where there are several."""
    places = list(places)
    varying = [key for key in ("rank", "step", "graph") if len({getattr(place, key) for place in places}) > 1]
    seen: Counter[str] = Counter()
    result = []
    for place in places:
        where = ", ".join(f"{key} {getattr(place, key)}" for key in varying)
        label = base = with_port(place) + (where and f" ({where})")
        while seen[label]:
            seen[base] += 1
            label = f"{base} #{seen[base]}"
        seen[label] += 1
        result.append(label)
    return result


def in_order(items: Iterable[Item]) -> list[Item]:
    return sorted(
        items, key=lambda item: (item.place.step, item.order or 0, item.place.rank, item.place.io, item.place.slot)
    )
