"""`open_weights`: addresses whose data is still in the checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from devaddr._core import Storage
from devaddr.address import DeviceAddress, address_of
from devaddr.files.atomic import PathLike
from devaddr.files.checkpoints import Stored, read_checkpoint
from devaddr.runtime import registry
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.transfer import raw


class Weights(Mapping[str, DeviceAddress]):
    def __init__(self, addresses: dict[str, DeviceAddress], metadata: dict[str, str]) -> None:
        self._addresses, self.metadata = addresses, metadata

    def __getitem__(self, name: str) -> DeviceAddress:
        return self._addresses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def __repr__(self) -> str:
        return f"<weights: {len(self)} tensors, {sum(address.nbytes for address in self.values())} bytes>"


def open_weights(path: PathLike, *, device: DeviceLike = None, raw: bool = False) -> Weights:
    """A safetensors file, an `.index.json` or a model's folder, as a read-only mapping with `.metadata`.

    Only headers are read. An address has `location == "file"` until it is needed on the device, and a copy of a slice
    reads only that slice. A write never changes the file. If the file changes in place, a read of it raises
    `FileFormatError`.
    """
    target, listing = registry.state(device), read_checkpoint(os.fsdecode(path))
    for file in {stored.file for stored in listing.tensors.values()}:
        file.outlast_clock_tick()
    return Weights({name: in_file(name, stored, target) for name, stored in listing.tensors.items()}, listing.metadata)


def in_file(name: str, stored: Stored, device: DeviceState) -> DeviceAddress:
    storage, layout = Storage(device, stored.entry.nbytes, name), stored.entry.layout
    if storage.nbytes:
        storage.arrive("file", None, stored.region())
    return address_of(raw.whole(storage, layout), layout, name)
