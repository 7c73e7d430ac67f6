"""`open_weights`: addresses whose data is still in the checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from devaddr._core import Storage
from devaddr.address import DeviceAddress, address_of
from devaddr.errors import warn
from devaddr.files import quantized
from devaddr.files.atomic import PathLike
from devaddr.files.checkpoints import Scaled, Stored, read_checkpoint
from devaddr.layout.scaling import Parts
from devaddr.runtime import registry
from devaddr.runtime.checkpoint import Checkpoint
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.runtime.storage import View
from devaddr.transfer.raw import whole
from devaddr.transfer.scaled.parts import name_of
from devaddr.transfer.scaled.view import ScaledView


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
    `FileFormatError`. The parts of a quantized weight are joined into one scaled address, unless `raw`.
    """
    target, listing = registry.state(device), read_checkpoint(os.fsdecode(path))
    joined = None if raw else quantized.join(listing)
    if joined and joined.warning:
        warn(
            RuntimeWarning(
                f"{joined.warning}, so they are not scaled; pass raw=True to open them as stored, with no warning"
            )
        )
    return Weights(in_file(joined.tensors if joined else listing.tensors, target), listing.metadata)


def in_file(tensors: Mapping[str, Stored | Scaled], device: DeviceState) -> dict[str, DeviceAddress]:
    def view(stored: Stored, name: str | None) -> View:
        storage = Storage(device, stored.region.nbytes, name)
        if storage.nbytes:
            storage.arrive("file", None, stored.region)
        files.add(stored.region.checkpoint)
        return whole(storage, stored.layout)

    addresses, files = {}, set[Checkpoint]()
    for name, tensor in tensors.items():
        if isinstance(tensor, Scaled):
            parts = {part: view(stored, name_of(part, name)) for part, stored in tensor.parts.named().items()}
            addresses[name] = address_of(ScaledView.join(tensor.scaling, Parts(**parts)), name=name)
        else:
            addresses[name] = address_of(view(tensor, name), tensor.layout, name)
    for file in files:
        file.outlast_clock_tick()
    return addresses
