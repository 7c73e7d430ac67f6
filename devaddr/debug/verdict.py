"""`RunDiff`: two runs, compared in execution order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from devaddr.debug import tolerance
from devaddr.debug.comparison import ONLY_STATISTICS, Diff, compare, compare_stats, diff_lines
from devaddr.debug.noise import Noise
from devaddr.debug.pairing import Pairing
from devaddr.debug.runs import Item, at_operator
from devaddr.debug.text import capped
from devaddr.debug.values import Report
from devaddr.errors import MOST_LISTED, Error, describe, printable
from devaddr.files.found import Place
from devaddr.files.mindspore import dtype_named


@dataclass(frozen=True)
class RunDiff:
    """True if something was compared, and every tensor could be read, has a partner and agrees with it."""

    tensors: dict[str, Diff]  #: by their names in `a`, in execution order
    only_a: tuple[str, ...] = ()  #: the names in `a` that found no partner
    only_b: tuple[str, ...] = ()  #: those in `b`
    errors: tuple[str, ...] = ()  #: what could not be read, and why
    first_faulty_operator: str | None = None  #: in a dump of operators: its inputs agree, and an output does not
    notes: tuple[str, ...] = ()  #: which files were passed over, and whether the order is a guess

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

    @property
    def largest_jump(self) -> str | None:
        """The name of the tensor at which the relative L2 error grows by the largest factor, or None."""
        jump = _largest_jump(self.tensors)
        return jump.name if jump else None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(map(printable, run_lines(self)))


def compare_items(
    a: Item, b: Item, rtol: float | None, atol: float | None, report: Report = None, noise: Noise | None = None
) -> Diff:
    first, second = a.values(report), b.values()
    if not first or not second:
        summaries = a.stats(), b.stats()
        result = compare_stats(*summaries, rtol, atol)
        return noise.judge(a.place, *summaries, result, None) if noise else result
    result, factor, causes = compare(first, second, rtol, atol)
    result = noise.judge(a.place, first, second, result, factor) if noise else result
    if result.passed:
        return result
    notes = [f"{side} {item.note}" for side, item in zip("AB", (a, b)) if item.note]
    return replace(result, diagnosis=(*(causes() or result.diagnosis), *notes))


def compare_runs(pairing: Pairing, rtol: float | None, atol: float | None, report: Report = None) -> RunDiff:
    noise = Noise() if pairing.connected and rtol is None and atol is None else None
    tensors, errors = {}, list(pairing.errors)
    for name, (a, b) in pairing.pairs.items():
        try:
            tensors[name] = compare_items(a, b, rtol, atol, report, noise)
        except (Error, OSError) as error:
            errors.append(f"{name}: {describe(error)}")
    faulty = _first_faulty([(pairing.pairs[name][0].place, diff.passed) for name, diff in tensors.items()])
    return RunDiff(tensors, pairing.only_a, pairing.only_b, tuple(errors), faulty, pairing.notes)


def _first_faulty(verdicts: list[tuple[Place, bool]]) -> str | None:
    """The first operator whose inputs agree and whose output does not.

    That is known only at the end, because msprobe lists the parameters, which are inputs, after the outputs.
    """
    inputs_agree: dict[tuple[Place, int], bool] = {}
    wrong_outputs = []
    seen: Counter[Place] = Counter()
    for place, passed in verdicts:
        seen[place] += 1
        port = at_operator(place)
        call = port._replace(io="", slot=0), seen[place]
        if port.io == "input":
            inputs_agree[call] = inputs_agree.get(call, True) and passed
        elif not passed:
            wrong_outputs.append(call)
    return next((call[0].name for call in wrong_outputs if inputs_agree.get(call)), None)


class _Jump(NamedTuple):
    name: str
    before: float
    after: float


def error_of(diff: Diff) -> float | None:
    """The relative L2 error, as the verdict saw it."""
    return diff.relative_l2 if diff.judged_l2 is None else diff.judged_l2


def _largest_jump(tensors: Mapping[str, Diff]) -> _Jump | None:
    """The error before counts as at least one rounding, or any error after exact tensors would be an infinite jump."""
    jump, most, before = None, 0.0, 0.0
    for name, diff in tensors.items():
        if error := error_of(diff):
            first, second = map(dtype_named, diff.dtypes)
            narrow = tolerance.narrower(first, second) if first and second else None
            if (ratio := error / max(before, 2.0 ** -(narrow.mantissa + 1 if narrow else 24))) > most:
                jump, most = _Jump(name, before, error), ratio
            before = max(before, error)
    return jump


def passing_tolerance(result: RunDiff) -> tuple[float, float]:
    """An rtol and an atol that pass every tensor that some tolerance can pass."""
    diffs = [diff for diff in result.tensors.values() if math.isfinite(diff.passing_atol)]
    return max((diff.rtol for diff in diffs), default=0.0), max((diff.passing_atol for diff in diffs), default=0.0)


def run_lines(result: RunDiff, most: int | None = MOST_LISTED) -> list[str]:
    """The summary. `most` caps each of its lists."""
    lines = [f"note: {note}" for note in result.notes]
    for what, names in (("unreadable", result.errors), ("only in A", result.only_a), ("only in B", result.only_b)):
        lines += [f"{what}: {name}" for name in capped(names, most)]
    tensors, unmatched = result.tensors, len(result.only_a) + len(result.only_b)
    failed, count = [diff for diff in tensors.values() if not diff], len(tensors)
    verdict = f"{len(failed)} of {count} tensors differ" if failed else f"all {count} tensors agree"
    lines.append(
        (verdict if count else "nothing was compared") + f", and {unmatched} found no partner" * bool(unmatched)
    )
    if summarised := sum(ONLY_STATISTICS in diff.diagnosis for diff in tensors.values()):
        lines.append(f"{ONLY_STATISTICS} for {summarised} of them")
    if (name := result.first_divergence) is not None:
        lines += [f"first to diverge: {name}", *(f"  {line}" for line in diff_lines(tensors[name], advice=False))]
    if result.first_faulty_operator is not None:
        lines.append(f"first operator whose inputs agree and whose output does not: {result.first_faulty_operator}")
    if (name := result.first_nan) is not None:
        lines.append("first NaN: {} ({} in A, {} in B)".format(name, *tensors[name].nan))
    if jump := _largest_jump(tensors):
        lines.append(f"largest jump: {jump.name}, from a relative L2 of {jump.before:.3g} to {jump.after:.3g}")
    elif count:
        lines.append("largest jump: none")
    hopeless = sum(not math.isfinite(diff.passing_atol) for diff in failed)
    if hopeless:
        lines.append(f"no tolerance would pass {hopeless} of them: their shapes, NaNs, infinities or strings differ")
    if len(failed) > hopeless:
        advice = "it would pass with --rtol {!r} --atol {!r}".format(*passing_tolerance(result))
        lines.append("apart from those, " * bool(hopeless) + advice + " --common" * bool(unmatched))
    return lines
