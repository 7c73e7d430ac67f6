"""`batch_to_device` and `batch_to_host`: many tensors in few copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from devaddr import dtypes
from devaddr.address import DeviceAddress
from devaddr.dtypes import Array
from devaddr.errors import ArgumentError, Error
from devaddr.runtime import registry
from devaddr.runtime.device import Device
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Task
from devaddr.transfer import host, strings
from devaddr.transfer.slabs import Gather, Scatter, joined


def batch_to_device(
    items: Iterable[Any], device: DeviceLike = None, *, stream: object = None
) -> Task[list[DeviceAddress]]:
    """Put host arrays and addresses on one device. An address that is there already is passed through.

    Arrays are snapshotted. Small ones share storage, which is freed, and offloaded, together.
    """
    target = _device_of(stream) if device is None else registry.device(device)
    on = target._stream(stream)
    scatter, addresses = Scatter(target), []
    singles: list[tuple[Callable[..., Task[None]], object]] = []
    for place, item in enumerate(_listed(items)):
        try:
            if isinstance(item, DeviceAddress):
                item._contents.live()
                address = item
                if item.device is not target:
                    address = DeviceAddress(item.shape, item.dtype, item.format, device=target, name=item.name)
                    singles.append((address.async_device_to_device, item))
            elif contents := scatter.add(array := host.as_array(item)):
                address = DeviceAddress._of(contents)
            else:
                dtype = dtypes.STRING if strings.holds_strings(array) else array.dtype
                address = DeviceAddress(array.shape, dtype, device=target)
                singles.append((address.async_host_to_device, array))
        except Error as error:
            error.args = (f"item {place}: {error}",)
            raise
        addresses.append(address)
    tasks = [*scatter.submit(on), *(copy(source, stream=on) for copy, source in singles)]
    return joined(on, tasks, lambda: addresses)


def batch_to_host(addresses: Iterable[Any], *, stream: object = None) -> Task[list[Array]]:
    """Read addresses, of any devices, into new arrays. A host array among them is passed through."""
    items = _listed(addresses)
    held = {place: item._contents for place, item in enumerate(items) if isinstance(item, DeviceAddress)}
    results = [None if place in held else host.as_array(item) for place, item in enumerate(items)]
    for contents in held.values():
        contents.live()
    first, *others = dict.fromkeys(contents.device for contents in held.values()) or [_device_of(stream)]
    on = first._stream(stream, *others)
    return joined(on, Gather(held, results).submit(on), lambda: results)


def _device_of(stream: object) -> Device:
    return stream.device if isinstance(stream, Stream) else registry.device()


def _listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | dict | DeviceAddress) or not isinstance(items, Iterable):
        raise ArgumentError(f"expected a sequence of tensors, not {type(items).__name__}")
    return list(items)
