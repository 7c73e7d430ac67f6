"""The bytes of a view, as they lie."""

from __future__ import annotations

import numpy as np

from devaddr import _core
from devaddr._core import Storage
from devaddr.dtypes import BYTE, STRING, Array
from devaddr.errors import OutOfMemoryError, ShapeError
from devaddr.layout.layout import Layout, byte_layout
from devaddr.runtime.storage import View
from devaddr.transfer import host
from devaddr.transfer.copying import copy_now


def whole(storage: Storage, layout: Layout) -> View:
    """The view of an address that fills `storage`. That of a string tensor is its bytes."""
    return View(storage, 0, byte_layout(storage.nbytes) if layout.dtype is STRING else layout)


def host_view(data: Array) -> View:
    return host.view(data, data.shape, None, BYTE, "the data")


def write(view: View, data: Array, offset: int) -> None:
    part = _part(view, offset, data.size)
    part.storage.exposed = True
    copy_now(part, host_view(data), "ignore")


def read(view: View, offset: int, nbytes: int | None) -> bytes:
    part = _part(view, offset, nbytes)
    try:
        data = _core.new_bytes(part.layout.nbytes)
    except (MemoryError, OverflowError):
        raise OutOfMemoryError(f"no host memory for a result of {part.layout.nbytes} bytes") from None
    copy_now(host_view(np.frombuffer(data, np.uint8)), part, "ignore")
    return data


def check_within(view: View, offset: int, nbytes: int) -> None:
    if offset + nbytes > view.layout.nbytes:
        raise ShapeError(f"{nbytes} bytes at offset {offset} pass the end of the address's {view.layout.nbytes} bytes")


def _part(view: View, offset: int, nbytes: int | None) -> View:
    nbytes = max(view.layout.nbytes - offset, 0) if nbytes is None else nbytes
    check_within(view, offset, nbytes)
    return View(view.storage, view.start + offset, byte_layout(nbytes))
