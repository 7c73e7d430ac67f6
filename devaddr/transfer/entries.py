"""The tensors that a file's header lists, as sources of transfers."""

from __future__ import annotations

from devaddr.dtypes import STRING, Overflow
from devaddr.files.safetensors import Entry
from devaddr.layout.layout import byte_layout
from devaddr.runtime.memory import File, FileMemory, Memory, Tensor
from devaddr.transfer.jobs import End, transfer_silently


def copy_entry(dst: End, file: File, entry: Entry, overflow: Overflow = "warn") -> bool:
    """Stream one tensor of a file into `dst`, and return whether to warn of overflow."""
    return transfer_silently(dst, as_tensor(FileMemory(file, entry.offset), entry), overflow) is not None


def as_tensor(memory: Memory, entry: Entry) -> Tensor:
    """`memory` starts at the entry's first byte. Strings travel as their bytes."""
    return Tensor(memory, byte_layout(entry.nbytes) if entry.layout.dtype is STRING else entry.layout, clean=True)
