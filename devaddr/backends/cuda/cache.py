"""Compiled kernels on disk.

A file is the SHA-256 of its image, then the image. So one that is damaged, or that another process is still writing,
is only compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_DIGEST = 32  # bytes


def cached(key: object, compile: Callable[[], bytes]) -> bytes:
    """The image that `compile` makes, which depends on nothing but the `repr` of `key`."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("DEVADDR_CACHE_DIR") or f"{home}/devaddr")
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    image = compile()
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(image).digest() + image)
    return image
