"""The tensors that a file's header lists, as sources of transfers."""

from __future__ import annotations

from devaddr.dtypes import STRING, Overflow
from devaddr.files.safetensors import Entry
from devaddr.layout.layout import byte_layout
from devaddr.runtime.memory import File, FileMemory
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View
from devaddr.transfer.copying import copy_silently


def copy_entry(dst: View, file: File, entry: Entry, overflow: Overflow = "warn") -> bool:
    """Stream one tensor of a file into `dst`, and return whether to warn of overflow."""
    return copy_silently(dst, entry_view(FileMemory(file, entry.offset), entry), overflow)


def entry_view(memory: Memory, entry: Entry) -> View:
    """`memory` starts at the entry's first byte. Strings travel as their bytes."""
    return View.of(memory, byte_layout(entry.nbytes) if entry.layout.dtype is STRING else entry.layout, clean=True)
