"""The notation of formats: `n (c1 c0) h w -> n c1 h w c0`.

A pattern is one or more rounds of "pad, split, permute, merge", joined by `;`. Bound to a shape, a
round is a function from index to index: it writes each axis in a mixed radix, and gives each digit
a weight on the axes of the result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from devaddr.errors import FormatError

Index: TypeAlias = tuple[int, ...]
Groups: TypeAlias = tuple[tuple[str, ...], ...]

_BATCH = "..."
_TOKEN = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")
_FACTOR = re.compile(r"(\.\.\.|[A-Za-z_]\w*)(?::([1-9]\d{0,17}|[A-Z]))?", re.ASCII)


class Digit(NamedTuple):
    size: int
    weights: Index


class Round(NamedTuple):
    """One round, bound to a shape."""

    shape: Index
    digits: tuple[tuple[Digit, ...], ...]  # for each axis, the least significant first
    result: Index  # the shape that comes out

    def apply(self, index: Index) -> Index:
        out = [0] * len(self.result)
        for rest, digits in zip(index, self.digits):
            for place, (size, weights) in enumerate(digits, 1):
                rest, digit = divmod(rest, size) if place < len(digits) else (0, rest)
                if digit:
                    out = [at + digit * weight for at, weight in zip(out, weights)]
        return tuple(out)

    @property
    def padded(self) -> Index:
        return tuple(math.prod(digit.size for digit in digits) for digits in self.digits)

    def strided(self, strides: Index) -> Round:
        """This round, then the offset that `strides` give. Digits that come out adjacent become one."""
        axes = []
        for digits in self.digits:
            joined: list[Digit] = []
            for size, weights in digits:
                stride = sum(weight * stride for weight, stride in zip(weights, strides))
                if joined and stride == joined[-1].size * joined[-1].weights[0]:
                    joined[-1] = Digit(joined[-1].size * size, joined[-1].weights)
                else:
                    joined.append(Digit(size, (stride,)))
            axes.append(tuple(joined))
        return Round(self.shape, tuple(axes), (0,))


class Rule(NamedTuple):
    """One round as it is written."""

    left: Groups
    right: Groups
    sizes: Mapping[str, int | str]  # of the inner factors: a number, or a symbol to be given later

    @property
    def diagonal(self) -> bool:
        """Whether a name stands twice on the right, which puts zeros between the data."""
        return sum(map(len, self.right)) > sum(map(len, self.left))

    def bind(self, shape: Index, symbols: Mapping[str, int]) -> Round:
        batch = (_BATCH,) in self.left
        named = len(self.left) - batch
        if len(shape) < named or (len(shape) > named and not batch):
            raise FormatError(f"takes rank {named}{' or more' if batch else ''}")
        extra = [f".{i}" for i in range(len(shape) - named)]
        left, right = _expand(self.left, extra), _expand(self.right, extra)
        sizes = {name: symbols[size] if isinstance(size, str) else size for name, size in self.sizes.items()}
        for extent, (outer, *inner) in zip(shape, left):
            sizes[outer] = -(-extent // math.prod(sizes[name] for name in inner))
        weights = {name: [0] * len(right) for name in sizes}
        result = [1] * len(right)
        for axis, group in enumerate(right):
            for name in reversed(group):
                weights[name][axis] += result[axis]
                result[axis] *= sizes[name]
        digits = (tuple(Digit(sizes[name], tuple(weights[name])) for name in group[::-1]) for group in left)
        return Round(shape, tuple(digits), tuple(result))


def _expand(groups: Groups, batch: Sequence[str]) -> list[tuple[str, ...]]:
    return [axis for group in groups for axis in (zip(batch) if group == (_BATCH,) else [group])]


@lru_cache(maxsize=256)
def parse(pattern: str) -> tuple[Rule, ...]:
    try:
        return tuple(_parse_rule(text) for text in pattern.split(";"))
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
