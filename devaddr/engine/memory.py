"""Plain host memory, as flat arrays of bytes."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from devaddr.dtypes import Array

_HUGE_PAGE = 2 << 20


def map_pages(nbytes: int) -> Array:
    """Fresh pages, which go back to the system with the last view of them."""
    slack = -nbytes % _HUGE_PAGE if nbytes > 8 * _HUGE_PAGE else 0  # Linux aligns a whole number of huge pages
    try:
        pages = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    with contextlib.suppress(AttributeError, OSError):  # first touch of small pages costs more than a copy
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)


class _Borrowed:
    def __init__(self, pointer: int, nbytes: int, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (pointer, False)}
        self.owner = owner


def bytes_at(pointer: int, nbytes: int, owner: object = None) -> Array:
    """An array on memory that `owner` keeps valid."""
    return np.asarray(_Borrowed(pointer, nbytes, owner)) if nbytes else np.empty(0, np.uint8)
