"""File names for tensors, whose own names can be anything."""

from __future__ import annotations

import re

import xxhash

_LONGEST = 100


def file_stem(name: str) -> str:
    """The name itself where that is safe on any file system; else what is safe of it, and a hash of the whole."""
    safe = re.sub(r"^[.-]|[^\w.-]", "_", name, flags=re.ASCII)[:_LONGEST]
    if not safe or safe != name.lower():  # some file systems ignore case
        safe += "~" + xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))
    return safe
