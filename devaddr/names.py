"""Choosing tensors by name."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

from devaddr.errors import ArgumentError

Names: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None


def name_filter(names: Names) -> Callable[[str], bool]:
    """A string is a name or a glob, and a compiled regular expression is searched for. None selects all."""
    if names is None:
        return lambda name: True
    patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
        raise ArgumentError(f"names={names!r} is not a glob, a compiled regular expression or a list of those")
    return lambda name: any(
        name == pattern or fnmatch.fnmatchcase(name, pattern) if isinstance(pattern, str) else pattern.search(name)
        for pattern in patterns
    )
