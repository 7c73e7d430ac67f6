"""The names of formats: the catalogue in `formats/`, registered patterns, and oneDNN tags."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from devaddr.errors import FormatError
from devaddr.layout.pattern import parse

MAX_RANK = 32


class Definition(NamedTuple):
    """An entry of the catalogue; docs/formats.md describes the keys."""

    name: str
    pattern: str
    axes: str = ""
    min_rank: int = 0
    c0: int | None = None
    grouped: str | None = None
    max_channels: int | None = None


_RULES = {"axes": str, "min_rank": int, "c0": int, "grouped": str, "max_channels": int}


@cache
def _shipped() -> dict[str, Definition]:
    import tomllib

    package = os.path.dirname(os.path.dirname(__file__))
    folder = os.path.join(package, "_formats")
    if not os.path.isdir(folder):  # a checkout
        folder = os.path.join(os.path.dirname(package), "formats")
    entries = {}
    for name in sorted(os.listdir(folder)):
        if name.endswith(".toml"):
            with open(os.path.join(folder, name), "rb") as file:
                entries.update(tomllib.load(file))
    return {name.lower(): Definition(name, **keys) for name, keys in entries.items()}


_registered: dict[str, Definition] = {}
providers: list[Callable[[], object]] = []  # calls that may register formats, made for a listing or an unknown name


def formats() -> list[str]:
    """The names in the catalogue, then the registered ones. Any blocked oneDNN tag works too."""
    for provide in providers:
        provide()
    return [entry.name for entry in (*_shipped().values(), *_registered.values())]


def register_format(name: str, pattern: str) -> None:
    """Add a format, such as `register_format("TILES", "... (r1 r0:8) (c1 v:4) -> ... r1 c1 r0 v")`.

    A name keeps its meaning for the life of the process: registering it again is allowed only with
    the same pattern.
    """
    new = define(name, pattern)
    known = find(name) or _registered.setdefault(name.lower(), new)
    if parse(known.pattern) != parse(pattern):
        raise FormatError(f"format {known.name} already means {known.pattern!r}; choose another name")


def define(name: str, pattern: str) -> Definition:
    """Check a user's format without registering it."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise FormatError(f"bad format name {name!r}: expected letters, digits, '_', '.' and '-'")
    if not isinstance(pattern, str):
        raise FormatError(f"bad pattern {pattern!r}: expected a string such as 'n c h w -> n h w c'")
    for rule in parse(pattern):
        if rule.diagonal:
            raise FormatError(f"bad pattern {pattern!r}: a name stands twice on the right side")
        if any(isinstance(size, str) and size != "C0" for size in rule.sizes.values()):
            raise FormatError(f"bad pattern {pattern!r}: sizes must be numbers, as in v:16")
    return Definition(name, " ".join(pattern.split()))


def rules(definition: Definition) -> dict[str, Any]:
    """The keys that `definition` sets, other than its name and its pattern."""
    return {key: value for key in _RULES if (value := getattr(definition, key))}


def restore(name: str, pattern: str, stored: object) -> Definition:
    """The definition that a file holds, with `stored` as its `rules`."""
    if (known := find(name)) and parse(known.pattern) == parse(pattern) and rules(known) == stored:
        return known
    if not isinstance(stored, dict) or not _are_valid_rules(stored):
        raise FormatError(f"the format {name!r} has bad rules: {stored!r:.200}")
    definition = define(name, pattern)._replace(**stored)
    if definition.grouped not in {entry.grouped for entry in _shipped().values()}:
        return definition._replace(grouped=None)  # an unknown grouping cannot be computed, so `groups` is refused
    return definition


def _are_valid_rules(stored: dict[Any, Any]) -> bool:
    if any(type(value) is not _RULES.get(key) for key, value in stored.items()):
        return False
    rank = len(stored.get("axes", "")) or stored.get("min_rank", 0)
    least_rank = 2 if stored.get("grouped") or stored.get("max_channels") else 0  # both need a channel axis
    return bool(least_rank <= rank <= MAX_RANK and stored.get("c0", 1) >= 1)


def find(name: str) -> Definition | None:
    return _shipped().get(name.lower()) or _registered.get(name.lower()) or _onednn(name)


def lookup(name: object) -> Definition:
    if not isinstance(name, str):
        raise FormatError(f"a format is a name or a Format, not {name!r}")
    if found := find(name):
        return found
    import difflib

    names = {known.lower(): known for known in formats()}
    if found := find(name):  # a provider had it
        return found
    close = difflib.get_close_matches(name.lower(), names, 1, cutoff=0.4)
    hint = f"did you mean {names[close[0]]!r}?" if close else "devaddr.formats() lists the names"
    raise FormatError(f"unknown format {name!r}; {hint}")


def _onednn(tag: str) -> Definition | None:
    """Read a blocked tag: the outer axes in order, capitals for split ones, then the inner blocks."""
    if not (match := re.fullmatch(r"([A-Za-z]+)((?:[1-9][0-9]*[a-z])+)", tag)):
        return None
    outer = match[1].lower()
    blocks = re.findall(r"(\d+)(\w)", match[2])
    orders = ("ncdhw", "goidhw", "ldigo", "abcdefghijkl"[: len(outer)])
    order = next((order for order in orders if set(outer) <= set(order)), None)
    split = {letter.lower() for letter in match[1] if letter.isupper()}
    if order is None or len(set(outer)) < len(outer) or split != {axis for _, axis in blocks}:
        return None
    inner = [(f"{axis}_{place}", size) for place, (size, axis) in enumerate(blocks)]
    left = []
    for axis in sorted(outer, key=order.index):
        factors = [f"{name}:{size}" for name, size in inner if name[0] == axis]
        left.append(f"({axis} {' '.join(factors)})" if factors else axis)
    return Definition(tag, " ".join([*left, "->", *outer, *(name for name, _ in inner)]))
