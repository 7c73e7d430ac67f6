"""`RunDiff`: two runs, matched by name and compared in execution order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from devaddr.debug.comparison import ONLY_STATISTICS, Diff, compare, compare_stats
from devaddr.debug.runs import Item, Run
from devaddr.debug.values import Report
from devaddr.errors import Error, describe
from devaddr.files.found import Found, Place


@dataclass(frozen=True)
class RunDiff:
    """True if something was compared, and every tensor could be read, has a partner and agrees with it."""

    tensors: dict[str, Diff]  #: by name, in the execution order of `a`
    only_a: tuple[str, ...] = ()  #: the names in `a` that found no partner
    only_b: tuple[str, ...] = ()  #: those in `b`
    errors: tuple[str, ...] = ()  #: what could not be read, and why
    first_faulty_operator: str | None = None  #: in a dump of operators: its inputs agree, and an output does not

    @property
    def passed(self) -> bool:
        """The verdict, which is also its truth value."""
        return bool(self.tensors) and not (self.only_a or self.only_b or self.errors) and all(self.tensors.values())

    @property
    def first_divergence(self) -> str | None:
        """The name of the first tensor that differs, or None."""
        return next((name for name, diff in self.tensors.items() if not diff), None)

    @property
    def first_nan(self) -> str | None:
        """The name of the first tensor with a NaN on either side, or None."""
        return next((name for name, diff in self.tensors.items() if any(diff.nan)), None)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> list[str]:
        lines = [f"unreadable: {error}" for error in self.errors]
        lines += [f"only in {side}: {name}" for side, names in zip("AB", (self.only_a, self.only_b)) for name in names]
        failed, count = sum(not diff for diff in self.tensors.values()), len(self.tensors)
        verdict = f"{failed} of {count} tensors differ" if failed else f"all {count} tensors agree"
        unmatched = len(self.only_a) + len(self.only_b)
        lines.append(
            (verdict if count else "nothing was compared") + f", and {unmatched} found no partner" * bool(unmatched)
        )
        if summarised := sum(ONLY_STATISTICS in diff.diagnosis for diff in self.tensors.values()):
            lines.append(f"{ONLY_STATISTICS} for {summarised} of them")
        if (name := self.first_divergence) is not None:
            lines += [f"first to diverge: {name}", *(f"  {line}" for line in self.tensors[name]._lines())]
        if self.first_faulty_operator is not None:
            lines.append(f"first operator whose inputs agree and whose output does not: {self.first_faulty_operator}")
        if (name := self.first_nan) is not None:
            lines.append("first NaN: {} ({} in A, {} in B)".format(name, *self.tensors[name].nan))
        return lines


class Pairing(NamedTuple):
    pairs: dict[str, tuple[Item, Item]]
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    errors: tuple[str, ...]


def pair(a: Run, b: Run, renames: Mapping[str, str]) -> Pairing:
    """By place and occurrence, or else by label. `renames` leads from names or labels in `a` to those in `b`."""
    errors = (*a.errors, *b.errors)
    if (a.lone or b.lone) and len(a.items) == len(b.items) == 1:
        return Pairing({a.items[0].place.name: _aligned(a.items[0], b.items[0])}, (), (), errors)
    # One step of one run goes with one step of the other, whatever their numbers; and so for ranks.
    same = {key: 0 for key in ("rank", "step") if all(_has_one(run, key) for run in (a, b))}
    ours, theirs = _keys(a, same, renames), _keys(b, same, {})
    left, right = a.labelled(), b.labelled()
    label_of = dict(zip(theirs, right))
    by_place = {name: label_of.get(key) for name, key in zip(left, ours)}
    asked = {name: renames.get(name) for name in left}
    alike = {name: name for name, item in left.items() if name not in renames and item.place.name not in renames}
    partners: dict[str, Item] = {}
    for candidates in (asked, by_place, alike):
        for name, other in candidates.items():
            if name not in partners and other is not None and other in right:
                partners[name] = right.pop(other)
    pairs = {name: _aligned(item, partners[name]) for name, item in left.items() if name in partners}
    return Pairing(pairs, tuple(name for name in left if name not in pairs), tuple(right), errors)


def _has_one(run: Run, key: str) -> bool:
    return len({getattr(item.place, key) for item in run.items}) <= 1


def _keys(run: Run, same: Mapping[str, int], renames: Mapping[str, str]) -> list[tuple[Place, int]]:
    seen: Counter[Place] = Counter()
    keys = []
    for item in run.items:
        place = item.place._replace(name=renames.get(item.place.name, item.place.name), **same)  # type: ignore[arg-type]
        seen[place] += 1
        keys.append((place, seen[place]))
    return keys


def _aligned(a: Item, b: Item) -> tuple[Item, Item]:
    """A dump that lacks its logical shape takes its partner's, if that fits."""

    def shaped(item: Item, partner: Item) -> Item:
        own, other = item.source, partner.source
        if isinstance(own, Found) and own.blocked and isinstance(other, Found) and not other.blocked:
            return replace(item, source=own.labelled(own.blocked, other.layout.shape))
        return item

    return shaped(a, b), shaped(b, a)


def compare_items(a: Item, b: Item, rtol: float | None, atol: float | None, report: Report = None) -> Diff:
    first, second = a.values(report), b.values()
    if not first or not second:
        return compare_stats(a.stats(), b.stats(), rtol, atol)
    result = compare(first, second, rtol, atol)
    notes = [f"{side} {item.note}" for side, item in zip("AB", (a, b)) if item.note and not result]
    return replace(result, diagnosis=(*result.diagnosis, *notes)) if notes else result


def compare_runs(pairing: Pairing, rtol: float | None, atol: float | None, report: Report = None) -> RunDiff:
    tensors, errors, faulty = {}, list(pairing.errors), None
    inputs_agree: dict[Place, bool] = {}
    for name, (a, b) in pairing.pairs.items():
        try:
            tensors[name] = result = compare_items(a, b, rtol, atol, report)
        except (Error, OSError) as error:
            errors.append(f"{name}: {describe(error)}")
            continue
        operator = a.place._replace(io="", slot=0)
        if a.place.io == "input":
            inputs_agree[operator] = inputs_agree.get(operator, True) and result.passed
        elif faulty is None and not result and inputs_agree.get(operator):
            faulty = operator.name
    return RunDiff(tensors, pairing.only_a, pairing.only_b, tuple(errors), faulty)
