"""Keeping a caller's array read-only while copies read it."""

from __future__ import annotations

from devaddr import _core
from devaddr.dtypes import Array


class Hold:
    """Makes an array read-only until `release`. The last hold to be released makes it writable again.

    The native core counts the holds, so that no finalizer can run between the count and the flag.
    """

    def __init__(self, array: Array) -> None:
        self._array = array if _core.hold_array(array) else None

    def release(self) -> None:
        array, self._array = self._array, None
        if array is not None:
            _core.release_array(array)
