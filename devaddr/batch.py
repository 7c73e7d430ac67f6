"""`batch_to_device` and `batch_to_host`: many tensors in few copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from devaddr.address import DeviceAddress, address_of, layout_of, view_of
from devaddr.dtypes import STRING, Array
from devaddr.errors import ArgumentError, naming
from devaddr.runtime import registry
from devaddr.runtime.device import timeline_for
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task
from devaddr.transfer import host, strings
from devaddr.transfer.slabs import Gather, Join, Scatter, is_small


def batch_to_device(
    items: Iterable[Any], device: DeviceLike = None, *, stream: object = None
) -> Task[list[DeviceAddress]]:
    """Put host arrays and addresses on one device. An address that is there already is passed through.

    Arrays are snapshotted. Small ones share storage, which is freed, and offloaded, together.
    """
    target = registry.device_of_stream(stream) if device is None else registry.state(device)
    timeline = timeline_for(stream, target)
    scatter, addresses = Scatter(target), _listed(items)
    singles: list[tuple[int, Callable[..., Task[None]], object]] = []
    with naming("item") as subject:
        for place, item in enumerate(addresses):
            subject.which = place
            if isinstance(item, DeviceAddress):
                if view_of(item).storage.device is not target:
                    address = DeviceAddress(item.shape, item.dtype, item.format, device=target.handle, name=item.name)
                    singles.append((place, address.async_device_to_device, item))
                    addresses[place] = address
            elif not scatter.add(place, array := host.as_array(item)):
                dtype = STRING if strings.holds_strings(array) else array.dtype
                addresses[place] = address = DeviceAddress(array.shape, dtype, device=target.handle)
                singles.append((place, address.async_host_to_device, array))
    views, tasks = scatter.submit(timeline)
    for place, view in views.items():
        addresses[place] = address_of(view)
    for place, copy, source in singles:
        with naming("item", place):
            tasks.append(copy(source, stream=timeline))
    return submit(Join(timeline, tasks, addresses), throttled=False)


def batch_to_host(addresses: Iterable[Any], *, stream: object = None) -> Task[list[Array]]:
    """Read addresses, of any devices, into new arrays. A host array among them is passed through."""
    results, small, alone, devices = _listed(addresses), {}, {}, dict[DeviceState, None]()
    with naming("item") as subject:
        for place, item in enumerate(results):
            subject.which = place
            if not isinstance(item, DeviceAddress):
                results[place] = host.as_array(item)
                continue
            view = view_of(item)
            devices[view.storage.device] = None
            if is_small(layout_of(item)):
                small[place] = view
            else:
                alone[place] = item
    timeline = timeline_for(stream, *devices or [registry.device_of_stream(stream)])
    tasks = [submit(Gather(timeline, small, results))] if small else []
    for place, address in alone.items():
        results[place] = address.async_device_to_host(overflow="ignore", stream=timeline)
        tasks.append(results[place])
    return submit(Join(timeline, tasks, results), throttled=False)


def _listed(items: Iterable[Any]) -> list[Any]:
    iterable = isinstance(items, Iterable) and getattr(items, "ndim", 1) != 0
    if isinstance(items, str | bytes | Mapping | DeviceAddress) or not iterable:
        raise ArgumentError(f"expected a sequence of tensors, not {type(items).__name__}")
    return list(items)
