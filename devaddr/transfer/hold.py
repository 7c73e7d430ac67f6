"""Keeping a caller's array read-only while copies read it."""

from __future__ import annotations

from devaddr import _core
from devaddr.dtypes import Array
from devaddr.runtime.threads import Lock

_holds: dict[int, int] = {}  # by the id of each array that we made read-only
_lock = Lock()


class Hold:
    def __init__(self, array: Array) -> None:
        self._array: Array | None = None
        with _lock:
            if array.flags.writeable or id(array) in _holds:
                self._array = array
                _holds[id(array)] = _holds.get(id(array), 0) + 1
                _core.set_writeable(array, False)

    def release(self) -> None:
        with _lock:
            array, self._array = self._array, None
            if array is not None:
                if count := _holds.pop(id(array)) - 1:
                    _holds[id(array)] = count
                else:
                    _core.set_writeable(array, True)
