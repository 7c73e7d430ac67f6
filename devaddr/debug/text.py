"""Long lists as they are shown to people."""

from __future__ import annotations

from collections.abc import Sequence

from devaddr.errors import MOST_LISTED


def capped(lines: Sequence[str], most: int | None = MOST_LISTED) -> list[str]:
    """The first few, and a line that says how many more there are."""
    shown = list(lines[:most])
    return shown + [f"and {len(lines) - len(shown)} more"] * (len(shown) < len(lines))
