"""Keeping a caller's array read-only while copies read it."""

from __future__ import annotations

from devaddr import _core
from devaddr.dtypes import Array
from devaddr.runtime.threads import Lock

_hold_counts: dict[int, int] = {}  # the number of holds on each array that we made read-only, by its id
_lock = Lock()


class Hold:
    """Makes an array read-only until `release`. The last hold to be released makes it writable again."""

    def __init__(self, array: Array) -> None:
        self._array: Array | None = None
        with _lock:
            if array.flags.writeable or id(array) in _hold_counts:
                self._array = array
                _hold_counts[id(array)] = _hold_counts.get(id(array), 0) + 1
                _core.set_writeable(array, False)

    def release(self) -> None:
        with _lock:
            array, self._array = self._array, None
            if array is not None:
                if count := _hold_counts.pop(id(array)) - 1:
                    _hold_counts[id(array)] = count
                else:
                    _core.set_writeable(array, True)
