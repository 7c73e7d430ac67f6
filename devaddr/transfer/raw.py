"""Reading and writing a view's bytes with no conversion.

A view's *image* is the bytes that are stored for it. For a contiguous view those are its memory, padding included. For
a view with gaps they are its values in logical order, and for a scaled view its real values.
"""

from __future__ import annotations

import numpy as np

from devaddr import _core
from devaddr._core import Storage
from devaddr.dtypes import BYTE, STRING, Array
from devaddr.errors import OutOfMemoryError, ShapeError
from devaddr.layout.layout import Layout, byte_layout
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View
from devaddr.transfer import host
from devaddr.transfer.copying import copy_now


def whole(storage: Storage, layout: Layout) -> View:
    """The view for an address that fills `storage`. A string tensor's view is of its bytes."""
    return View(storage, 0, byte_layout(storage.nbytes) if layout.dtype is STRING else layout)


def host_view(data: Array) -> View:
    return host.view(data, data.shape, None, BYTE, "the data")


def write(view: View, data: Array, offset: int) -> None:
    target = part(view, offset, data.size, "write_bytes")
    target.storage.exposed = True
    copy_now(target, host_view(data), "ignore")


def read(view: View) -> bytes:
    """A copy of the view's image."""
    data, memory = new_bytes(view.layout.nbytes)
    copy_now(*image_ends(memory, view), "ignore")
    return data


def new_bytes(nbytes: int) -> tuple[bytes, HostMemory]:
    """An uninitialised `bytes` object and its memory. The caller fills it before it hands the object on."""
    try:
        data = _core.new_bytes(nbytes)
    except (MemoryError, OverflowError):
        raise OutOfMemoryError(f"no host memory for a result of {nbytes} bytes") from None
    return data, HostMemory(_core.pointer(np.frombuffer(data, np.uint8)), data)


def image_layout(view: View) -> Layout:
    """The layout of a view's image: its own if it is contiguous, or else the default format.

    That of a scaled view is its real values.
    """
    return view.layout if view.layout.in_c_order else view.layout.plain


def image_ends(memory: Memory, view: View) -> tuple[View, View]:
    """The destination and the source of a copy of a view's image to `memory`. Padding is copied as it is."""
    source = view.as_bytes() if view.layout.in_c_order else view
    return View.of(memory, image_layout(source)), source


def part(view: View, offset: int, nbytes: int | None, purpose: str) -> View:
    nbytes = max(view.layout.nbytes - offset, 0) if nbytes is None else nbytes
    check_within(view, offset, nbytes, purpose)
    return view.part(byte_layout(nbytes), offset)


def check_within(view: View, offset: int, nbytes: int, purpose: str) -> None:
    view.check_contiguous(purpose)
    if offset + nbytes > view.layout.nbytes:
        raise ShapeError(f"{nbytes} bytes at offset {offset} pass the end of the address's {view.layout.nbytes} bytes")
