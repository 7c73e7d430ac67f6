"""Who holds a device's memory, for `memory_snapshot` and for the message of an `OutOfMemoryError`."""

from __future__ import annotations

from typing import NamedTuple

from devaddr._core import Storage
from devaddr.errors import printable
from devaddr.runtime.state import DeviceState
from devaddr.runtime.storage import Tier, why_immovable


class Record(NamedTuple):
    name: str | None
    nbytes: int
    location: Tier
    held_by: str | None


class Snapshot(list[Record]):
    def __repr__(self) -> str:
        rows = [("NAME", "BYTES", "LOCATION", "HELD BY")]
        rows += [(printable(name or "-"), f"{nbytes:,}", location, why or "-") for name, nbytes, location, why in self]
        names, sizes = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(
            f"{name:{names}}  {nbytes:>{sizes}}  {location:8}  {why}" for name, nbytes, location, why in rows
        )


def snapshot(device: DeviceState) -> Snapshot:
    lists = "device", "held on device", "host", "held on host", "file"
    storages = dict.fromkeys(storage for name in lists for storage in device.storages(name))  # type: ignore[arg-type]
    records = (Record(storage.name, storage.nbytes, storage.tier, _holder(storage)) for storage in storages)
    return Snapshot(sorted(records, key=lambda record: -record.nbytes))


def _holder(storage: Storage) -> str | None:
    """Why a memory limit cannot evict `storage` now, or None if it can."""
    if reason := why_immovable(storage):
        return reason
    if not storage.evictable:
        return "it is not evictable"
    return "in use" if storage.pins or not storage.is_idle() else None
