"""`batch_to_device` and `batch_to_host`: many tensors in few copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from devaddr import dtypes
from devaddr.address import DeviceAddress
from devaddr.dtypes import Array
from devaddr.errors import ArgumentError, naming
from devaddr.runtime import registry
from devaddr.runtime.device import Device
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Task
from devaddr.transfer import host, strings
from devaddr.transfer.slabs import Gather, Scatter, joined, read_idle


def batch_to_device(
    items: Iterable[Any], device: DeviceLike = None, *, stream: object = None
) -> Task[list[DeviceAddress]]:
    """Put host arrays and addresses on one device. An address that is there already is passed through.

    Arrays are snapshotted. Small ones share storage, which is freed, and offloaded, together.
    """
    target = _device_of(stream) if device is None else registry.device(device)
    on = target._stream(stream)
    scatter, addresses = Scatter(target), []
    singles: list[tuple[int, Callable[..., Task[None]], object]] = []
    listed = _listed(items)
    with naming("item") as subject:
        for place, item in enumerate(listed):
            subject.which = place
            if isinstance(item, DeviceAddress):
                item._contents.live()
                address = item
                if item.device is not target:
                    address = DeviceAddress(item.shape, item.dtype, item.format, device=target, name=item.name)
                    singles.append((place, address.async_device_to_device, item))
            elif contents := scatter.add(array := host.as_array(item)):
                address = DeviceAddress._of(contents)
            else:
                dtype = dtypes.STRING if strings.holds_strings(array) else array.dtype
                address = DeviceAddress(array.shape, dtype, device=target)
                singles.append((place, address.async_host_to_device, array))
            addresses.append(address)
    tasks = scatter.submit(on)
    for place, copy, source in singles:
        with naming("item", place):
            tasks.append(copy(source, stream=on))
    return joined(on, tasks, lambda: addresses)


def batch_to_host(addresses: Iterable[Any], *, stream: object = None) -> Task[list[Array]]:
    """Read addresses, of any devices, into new arrays. A host array among them is passed through."""
    results, sources, devices = _listed(addresses), {}, list[Device]()
    for place, item in enumerate(results):
        if isinstance(item, DeviceAddress) and (contents := item._contents).region:
            sources[place] = contents
            if contents.device not in devices:
                devices.append(contents.device)
            continue
        with naming("item", place):
            results[place] = host.as_array(item)  # which a freed address refuses
    first, *others = devices or [_device_of(stream)]
    on = first._stream(stream, *others)
    rest = read_idle(sources, results) if on._idle() else sources
    return joined(on, Gather(rest, results).submit(on) if rest else [], lambda: results)


def _device_of(stream: object) -> Device:
    return stream.device if isinstance(stream, Stream) else registry.device()


def _listed(items: Iterable[Any]) -> list[Any]:
    iterable = isinstance(items, Iterable) and getattr(items, "ndim", 1) != 0
    if isinstance(items, str | bytes | Mapping | DeviceAddress) or not iterable:
        raise ArgumentError(f"expected a sequence of tensors, not {type(items).__name__}")
    return list(items)
