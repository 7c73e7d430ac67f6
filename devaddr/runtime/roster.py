"""`Rosters`: which of a device's storages lie where, least recently used first."""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from devaddr.runtime.storage import Storage

Key: TypeAlias = "weakref.ref[Storage]"


class Rosters:
    """Used under the lock. There is one for each tier, and two more of resident storages.

    "anchored" has those that must not move, which "device" leaves out; "spare" those with a clean copy on the host.
    A storage leaves them with its last reference, and needs no finalizer for that.
    """

    def __init__(self) -> None:
        self._nbytes = dict.fromkeys(("device", "anchored", "host", "file", "spare"), 0)
        self.lists: dict[str, OrderedDict[Key, int]] = {name: OrderedDict() for name in self._nbytes}
        self._gone: deque[Key] = deque()

    def update(self, storage: Storage, names: list[str]) -> None:
        """Put `storage` in these and no others. Where it is already, it keeps its place."""
        self._sweep()
        if storage.key is None or storage.key() is None:  # the collector clears it even if a finalizer revives it
            revived = storage.key is not None
            storage.key, storage.rosters = weakref.ref(storage, self._gone.append), ()
            if revived:  # Python 3.15 clears this one without calling back, but not one to an object that is new
                storage.witness = set()
                weakref.finalize(storage.witness, self._gone.append, storage.key)
            hash(storage.key)  # which it keeps, but can work out only while the storage lives
        for name in storage.rosters:
            if name not in names:
                self._nbytes[name] -= self.lists[name].pop(storage.key)
        for name in names:
            if name not in storage.rosters:
                self.lists[name][storage.key] = storage.nbytes
                self._nbytes[name] += storage.nbytes
        storage.rosters = names

    def nbytes(self, name: str) -> int:
        self._sweep()
        return self._nbytes[name]

    def members(self, *names: str) -> list[Storage]:
        return [storage for name in names for key in list(self.lists[name]) if (storage := key())]

    def rotate(self, name: str) -> Iterator[Storage]:
        """Each member in turn. One that is passed over goes to the back, so that the next search skips it."""
        roster = self.lists[name]
        for _ in range(len(roster)):
            if storage := (key := next(iter(roster)))():
                yield storage
            roster.move_to_end(key)

    def _sweep(self) -> None:
        while self._gone:
            key = self._gone.popleft()
            for name, roster in self.lists.items():
                self._nbytes[name] -= roster.pop(key, 0)
