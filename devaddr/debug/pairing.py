"""Which tensor of one run goes with which of the other."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from devaddr.debug.runs import GUESSED_ORDER, Item, Run, at_operator, with_port
from devaddr.files.found import Found, Place
from devaddr.files.mindspore import operator_name

_VARYING = re.compile(  # a process id or a time, in the name of a folder
    r"(?:(?<![a-z])(?:proc|pid)[-_]?\d+|(?<![^/])\d+_\d{3,7}(?=/)|(?<!\d)1\d{9,}"
    r"|(?<!\d)20\d\d-?\d\d-?\d\d(?:[-_T ]?\d\d[-_:.]?\d\d(?:[-_:.]?\d\d)?)?\d*)(?=.*/)"
)
_WATCHED = re.compile(r"(?P<module>.+?)(?:#\d+)?(?P<part>(?:\.grad_(?:in|out)put)?(?:\[.*\])?(?::\d+)?)", re.DOTALL)
_OUTPUT = ("output", 0, "")


class Pairing(NamedTuple):
    pairs: dict[str, tuple[Item, Item]]  # by the labels of `a`, in execution order
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    errors: tuple[str, ...]
    notes: tuple[str, ...]
    connected: bool  # later tensors are computed from earlier ones, unlike the weights of checkpoints


def pair(a: Run, b: Run, renames: Mapping[str, str]) -> Pairing:
    """Pair by `renames`, which leads from names in `a` to those in `b`, and then pair the rest.

    The rest pair by place, then by the label that is printed, then by place without process ids and times.
    """
    errors = (*a.errors, *b.errors)
    notes = tuple(f"{side}: {note}" for side, run in zip("AB", (a, b)) for note in run.notes)
    if (a.lone or b.lone) and len(a.items) == len(b.items) == 1:
        return Pairing({a.items[0].place.name: _aligned(a.items[0], b.items[0])}, (), (), errors, notes, False)
    left, right = a.labelled(), b.labelled()
    # A run's only step pairs with the only step of the other, whatever its number. Likewise for ranks.
    ignored = {key: 0 for key in ("rank", "step") if all(_has_one(run, key) for run in (a, b))}
    ours, theirs = ({label: item.place._replace(**ignored) for label, item in side.items()} for side in (left, right))  # type: ignore[arg-type]
    partners = _mapped(ours, theirs, renames) if renames else {}
    renamed = {label for label, place in ours.items() if not renames.keys().isdisjoint((label, place.name))}
    for key in (_by_place, _by_label, _by_place_without_ids):
        taken = set(partners.values())
        free = (
            (label, key(label, place))
            for label, place in ours.items()
            if label not in partners and label not in renamed
        )
        partners |= _matched(
            free, ((label, key(label, place)) for label, place in theirs.items() if label not in taken)
        )
    order = [label for label in left if label in partners]
    if b.ordered and not a.ordered:
        position = {label: number for number, label in enumerate(right)}
        order.sort(key=lambda label: position[partners[label]])
    pairs = {label: _aligned(left[label], right.pop(partners[label])) for label in order}
    connected = len(pairs) > 1 and not (a.is_checkpoint and b.is_checkpoint)
    notes += (GUESSED_ORDER,) * (connected and not a.ordered and not b.ordered)
    return Pairing(pairs, tuple(label for label in left if label not in pairs), tuple(right), errors, notes, connected)


def unknown_names(run: Run, names: Iterable[str]) -> list[str]:
    """The names, from one column of a map, that match no tensor of `run`."""
    index = _index({label: item.place for label, item in run.labelled().items()})
    return [name for name in names if not _look_up(index, name)]


def _has_one(run: Run, key: str) -> bool:
    return len({getattr(item.place, key) for item in run.items}) <= 1


def _by_place(label: str, place: Place) -> Hashable:
    return place


def _by_label(label: str, place: Place) -> Hashable:
    return label


def _by_place_without_ids(label: str, place: Place) -> Hashable:
    return place._replace(name=_VARYING.sub("*", place.name))


def _matched(ours: Iterable[tuple[str, Hashable]], theirs: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """From label to label: the nth with a key goes with the nth that has that key on the other side."""

    def numbered(keyed: Iterable[tuple[str, Hashable]]) -> Iterator[tuple[Hashable, str]]:
        seen: Counter[Hashable] = Counter()
        for label, key in keyed:
            seen[key] += 1
            yield (key, seen[key]), label

    labels = dict(numbered(theirs))
    return {label: labels[key] for key, label in numbered(ours) if key in labels}


def _mapped(ours: Mapping[str, Place], theirs: Mapping[str, Place], renames: Mapping[str, str]) -> dict[str, str]:
    """A row pairs what its two names stand for, part by part and step by step. The most specific row wins."""
    first, second = _index(ours), _index(theirs)
    rows = [(_look_up(first, name), _look_up(second, other)) for name, other in renames.items()]
    partners: dict[str, str] = {}
    taken: set[str] = set()
    for left, right in sorted(rows, key=lambda row: len(row[0]) + len(row[1])):
        sides = (left, ours), (right, theirs)
        # A tool that knows no steps, such as TensorDump, repeats a name instead.
        repeats = len(left) == len(right) and any(len({at[label].step for label in side}) == 1 for side, at in sides)
        keyed = (
            [(label, (part, 0 if repeats else at[label].step, at[label].rank)) for label, part in side.items()]
            for side, at in sides
        )
        matches = dict(zip(left, right)) if len(left) == len(right) == 1 else _matched(*keyed)
        for label, other in matches.items():
            if label not in partners and other not in taken:
                partners[label] = other
                taken.add(other)
    return partners


def _index(places: Mapping[str, Place]) -> dict[str, dict[str, Hashable]]:
    """For each name that a map may use, the labels that it stands for, each with its part of that name.

    A part is a direction, a slot and a suffix, such as `("output", 0, ".grad_input")`. Equal parts pair.
    """
    index: dict[str, dict[str, Hashable]] = {}
    for label, place in places.items():
        operator = at_operator(place)
        names: dict[str, Hashable] = {label: _OUTPUT, with_port(place): _OUTPUT}
        if operator != place:  # the rest of its name tells a weight from a bias
            rest = place.name.removeprefix(operator.name)
            plain = rest.endswith((f"put.{operator.slot}", f"tensor{operator.slot}"))
            names[operator.name] = operator.io, operator.slot, "" if plain else rest
        else:
            names[place.name] = place.io or "output", place.slot, ""
            if not place.io and (watched := _WATCHED.fullmatch(place.name)):
                names[watched["module"]] = "output", place.slot, watched["part"]
        for name, part in names.items():
            index.setdefault(name, {})[label] = part
    return index


def _look_up(index: Mapping[str, dict[str, Hashable]], name: str) -> dict[str, Hashable]:
    """An operator of MindSpore may also be spelled as in its graph, with slashes."""
    operator, colon, port = name.partition(":")
    return index.get(name) or index.get(operator_name(operator) + colon + port) or {}


def _aligned(a: Item, b: Item) -> tuple[Item, Item]:
    """A dump that lacks its logical shape takes its partner's, if that fits."""

    def shaped(item: Item, partner: Item) -> Item:
        own, other = item.source, partner.source
        if isinstance(own, Found) and own.blocked and isinstance(other, Found) and not other.blocked:
            return replace(item, source=own.labelled(own.blocked, other.layout.shape))
        return item

    return shaped(a, b), shaped(b, a)
