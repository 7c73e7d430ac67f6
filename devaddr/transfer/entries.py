"""The tensors that a file's header lists, as sources of transfers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from devaddr.dtypes import STRING, Overflow
from devaddr.files.found import Found
from devaddr.files.safetensors import Entry
from devaddr.layout.layout import byte_layout
from devaddr.runtime.memory import File, FileMemory, PlainFile
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View
from devaddr.transfer.copying import copy_silently
from devaddr.transfer.scaled.view import ScaledView


def copy_entry(dst: View, file: File, entry: Entry, overflow: Overflow = "warn") -> bool:
    """Stream one tensor of a file into `dst`, and return whether to warn of overflow."""
    return copy_silently(dst, entry_view(FileMemory(file, entry.offset), entry), overflow)


@contextlib.contextmanager
def opened(found: Found) -> Iterator[View]:
    """A tensor in its file, or a scaled one in the files of its parts, as a source for the length of the block."""
    with contextlib.ExitStack() as files:

        def view(part: Found) -> View:
            descriptor = files.enter_context(open(part.path, "rb", buffering=0)).fileno()
            return entry_view(FileMemory(PlainFile(descriptor, part.path), part.entry.offset), part.entry)

        yield ScaledView.join(found.scaled[0], found.scaled[1].map(view)) if found.scaled else view(found)


def entry_view(memory: Memory, entry: Entry) -> View:
    """`memory` starts at the entry's first byte. Strings travel as their bytes."""
    return View.of(memory, byte_layout(entry.nbytes) if entry.layout.dtype is STRING else entry.layout, clean=True)
