"""Long lists as they are shown to people."""

from __future__ import annotations

from collections.abc import Sequence

MOST_LISTED = 5


def some(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def capped(lines: Sequence[str], most: int | None = MOST_LISTED) -> list[str]:
    """The first few, and a line that says how many more there are."""
    shown = list(lines[:most])
    return shown + [f"and {len(lines) - len(shown)} more"] * (len(shown) < len(lines))
