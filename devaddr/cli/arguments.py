"""Shapes, formats and per-tensor rules, as they are typed on a command line."""

from __future__ import annotations

import argparse
import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from devaddr.errors import Error, FormatError, ShapeError
from devaddr.layout.format import Format, as_shape

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse `type` that keeps our messages, which argparse would replace with "invalid value"."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def parse_shape(text: str) -> tuple[int, ...]:
    inside = text.strip().strip("()[]").strip().removesuffix(",")
    sizes = re.split(r"\s*[,xX]\s*|\s+", inside) if inside else []
    if not all(re.fullmatch(r"[0-9]{1,19}", size) for size in sizes):
        raise ShapeError(f"{text!r} is not a shape such as 1,3,224,224 or 1x3x224x224")
    return as_shape(map(int, sizes))


def parse_format(text: str) -> Format:
    """The inverse of `str(format)`: a name, or a name with options such as `FRACTAL_Z(groups=2, c0=8)`."""
    name, opened, rest = text.strip().partition("(")
    if opened and not rest.endswith(")"):
        raise FormatError(f"{text!r} does not end with the ')' of its options")
    options: dict[str, Any] = {}
    for option in re.sub(r"\s*=\s*", "=", rest.removesuffix(")")).replace(",", " ").split():
        key, _, value = option.partition("=")
        if key.lower() not in ("groups", "c0", "axes"):
            raise FormatError(f"{option!r} is not an option of a format: expected groups=, c0= or axes=")
        options[key.lower()] = int(value) if value.isdecimal() else value.strip("'\"")
    return Format(name.strip(), **options)


def selects(selector: str, name: str, shape: tuple[int, ...]) -> bool:
    """A selector is a name, a glob of names, or a rank such as `4d`."""
    return selector in (name, f"{len(shape)}d") or fnmatch.fnmatchcase(name, selector)


@dataclass(frozen=True)
class Rule(Generic[T]):
    """`[SELECTOR=]VALUE`."""

    selector: str | None
    value: T


def rule_of(parse: Callable[[str], T]) -> Callable[[str], Rule[T]]:
    def parse_rule(text: str) -> Rule[T]:
        match = re.fullmatch(r"(.*)=([^=()]*(?:\(.*\))?)", text)  # options have a "=" too
        return Rule(match[1], parse(match[2])) if match else Rule(None, parse(text))

    return typed(parse_rule)


def choose(rules: Sequence[Rule[T]], name: str, shape: tuple[int, ...], default: T, bare: bool = True) -> T:
    """The value of the last rule that selects this tensor. `bare` is whether a rule without a selector does."""
    for rule in reversed(rules):
        if bare if rule.selector is None else selects(rule.selector, name, shape):
            return rule.value
    return default
