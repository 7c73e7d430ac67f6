"""The tensors that a file's header lists, as ends of transfers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from devaddr.dtypes import STRING
from devaddr.files.found import Found
from devaddr.files.safetensors import Planned, part_name
from devaddr.layout.layout import Layout, byte_layout
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import Parts
from devaddr.runtime.memory import File, FileMemory, PlainFile
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View
from devaddr.transfer.scaled.view import ScaledView


@contextlib.contextmanager
def opened(found: Found) -> Iterator[View]:
    """A tensor in its file, or a scaled one in the files of its parts, as a source for the length of the block."""
    with contextlib.ExitStack() as files:

        def view(part: Found) -> View:
            if part.region:
                return file_view(FileMemory(part.region, 0), part.entry.layout, part.entry.nbytes)
            descriptor = files.enter_context(open(part.path, "rb", buffering=0)).fileno()
            return file_view(
                FileMemory(PlainFile(descriptor, part.path), part.entry.offset), part.entry.layout, part.entry.nbytes
            )

        yield ScaledView.join(found.scaled[0], found.scaled[1].map(view)) if found.scaled else view(found)


def file_view(memory: Memory, layout: Layout, nbytes: int) -> View:
    """`memory` starts at the tensor's first byte. Strings travel as their `nbytes` bytes."""
    return View.of(memory, byte_layout(nbytes) if layout.dtype is STRING else layout, clean=True)


def destination(file: File, offsets: Mapping[str, int], name: str, tensor: Planned) -> View:
    """Where a tensor goes in a file that has these offsets for its `stored_tensors`."""
    if not isinstance(layout := tensor.layout, ScaledLayout):
        return file_view(FileMemory(file, offsets[name]), layout, tensor.nbytes)
    parts = {
        part: View.of(FileMemory(file, offsets[part_name(name, part)]), own)
        for part, own in layout.parts.named().items()
    }
    return ScaledView.join(layout.scaling, Parts(**parts))
