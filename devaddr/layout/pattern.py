"""The notation of formats: `n (c1 c0) h w -> n c1 h w c0`.

A pattern is one or more rounds of "pad, split, permute, merge", joined by `;`. Bound to a shape, a
round is a function from index to index: it writes each axis in a mixed radix, and gives each digit
a weight on the axes of the result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from devaddr.errors import FormatError

Index: TypeAlias = tuple[int, ...]
Digit: TypeAlias = tuple[int, Index]  # its size, and its weight on each axis of the result
Groups: TypeAlias = tuple[tuple[str, ...], ...]
Symbols: TypeAlias = tuple[tuple[str, int], ...]  # the sizes that capital letters stand for

MOST_COMPLEX = 256  # a plan can need a box for each combination of one factor of every axis

_BATCH = "..."
_TOKEN = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")
_FACTOR = re.compile(r"(\.\.\.|[A-Za-z_]\w*)(?::([1-9]\d{0,17}|[A-Z]))?", re.ASCII)


class Round(NamedTuple):
    """One round, bound to a shape."""

    shape: Index
    digits: tuple[tuple[Digit, ...], ...]  # for each axis, the least significant first
    result: Index  # the shape that comes out
    origin: Index = ()  # where the first element lies in that, if not at its start


@dataclass(frozen=True, eq=False)
class Rule:
    """One round as it is written."""

    left: Groups
    right: Groups
    sizes: Mapping[str, int | str]  # of the inner factors: a number, or a symbol to be given later

    @property
    def diagonal(self) -> bool:
        """Whether a name stands twice on the right, which puts zeros between the data."""
        return sum(map(len, self.right)) > sum(map(len, self.left))

    def bind(self, shape: Index, symbols: Symbols) -> Round:
        counts = [-(-extent // block) for extent, block in zip(shape, _blocks(self, len(shape), symbols))]
        return Round(shape, *_digits(self, tuple(counts), symbols))


@lru_cache(maxsize=1024)
def _blocks(rule: Rule, rank: int, symbols: Symbols) -> Index:
    """For each axis, the product of its inner factors."""
    sizes = _inner_sizes(rule, symbols)
    return tuple(math.prod(sizes[name] for name in group[:-1]) for group in _expand(rule, rank)[0])


@lru_cache(maxsize=4096)
def _digits(rule: Rule, counts: Index, symbols: Symbols) -> tuple[tuple[tuple[Digit, ...], ...], Index]:
    """The digits and the result of a round, which all shapes with these `counts` of blocks share."""
    left, right = _expand(rule, len(counts))
    sizes = _inner_sizes(rule, symbols) | {group[-1]: count for group, count in zip(left, counts)}
    weights = {name: [0] * len(right) for name in sizes}
    result = []
    for axis, group in enumerate(right):
        weight = 1
        for name in group:
            weights[name][axis] += weight
            weight *= sizes[name]
        result.append(weight)
    return tuple([tuple([(sizes[name], tuple(weights[name])) for name in group]) for group in left]), tuple(result)


def _inner_sizes(rule: Rule, symbols: Symbols) -> dict[str, int]:
    return {name: dict(symbols)[size] if isinstance(size, str) else size for name, size in rule.sizes.items()}


@lru_cache(maxsize=1024)
def _expand(rule: Rule, rank: int) -> list[Groups]:
    """Both sides with an axis for each that "..." stands for, and the innermost factor of each group first."""
    batch = (_BATCH,) in rule.left
    named = len(rule.left) - batch
    if rank < named or (rank > named and not batch):
        raise FormatError(f"takes rank {named}{' or more' if batch else ''}")
    extra = [(f".{i}",) for i in range(rank - named)]
    return [
        tuple(axis for group in side for axis in (extra if group == (_BATCH,) else [group[::-1]]))
        for side in (rule.left, rule.right)
    ]


@lru_cache(maxsize=256)
def parse(pattern: str) -> tuple[Rule, ...]:
    try:
        rules = tuple(_parse_rule(text) for text in pattern.split(";"))
        if (complexity := math.prod(len(group) for rule in rules for group in rule.left)) > MOST_COMPLEX:
            raise FormatError(
                f"it splits too many axes: the counts of factors of its axes multiply to {complexity}, "
                f"and at most {MOST_COMPLEX} is supported"
            )
        return rules
    except FormatError as error:
        raise FormatError(f"bad pattern {pattern!r}: {error}") from None


def _parse_rule(text: str) -> Rule:
    sides = text.split("->")
    if len(sides) != 2:
        raise FormatError("expected one '->', as in 'n (c1 v:8) h w -> n c1 h w v'")
    (left, sizes), (right, misplaced) = map(_parse_side, sides)
    names = [name for group in left for name in group]
    if misplaced:
        raise FormatError(f"the size of {next(iter(misplaced))!r} belongs on the left side")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise FormatError(f"{repeated[0]!r} stands twice on the left side")
    if lone := set(names) ^ {name for group in right for name in group}:
        raise FormatError(f"{min(lone)!r} stands on one side only")
    if "c0" in names:
        sizes.setdefault("c0", "C0")
    for outer, *inner in left:
        if outer in sizes:
            raise FormatError(f"{outer!r} has a size, so it must follow an outer factor: (outer {outer})")
        if unsized := [name for name in inner if name not in sizes]:
            raise FormatError(f"the inner factor {unsized[0]!r} needs a size, as in {unsized[0]}:16")
    return Rule(left, right, sizes)


def _parse_side(text: str) -> tuple[Groups, dict[str, int | str]]:
    groups = []
    sizes: dict[str, int | str] = {}
    for inside, alone, stray in _TOKEN.findall(text):
        if stray or not (inside.strip() or alone) or _BATCH in inside:
            raise FormatError("parentheses must pair up, not nest, and hold only named factors")
        names = []
        for word in (inside or alone).split():
            if not (match := _FACTOR.fullmatch(word)):
                raise FormatError(f"{word!r} is not a name, or a name with a positive size such as v:16")
            name, size = match.groups()
            names.append(name)
            if size:
                sizes[name] = int(size) if size.isdigit() else size
        groups.append(tuple(names))
    return tuple(groups), sizes
