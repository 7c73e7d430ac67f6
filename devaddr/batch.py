"""`batch_to_device`, `batch_to_host` and `batch_copy`: many tensors in few copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from devaddr.address import DeviceAddress, address_of, end_of, layout_of, new_address, source_of
from devaddr.dtypes import BYTE, STRING, Array, Overflow, check_cast
from devaddr.errors import ArgumentError, DTypeError, ShapeError, naming
from devaddr.runtime import registry
from devaddr.runtime.device import timeline_for
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task
from devaddr.transfer import host, strings
from devaddr.transfer.pairs import BatchCopy, Pair
from devaddr.transfer.scaled.parts import layout_for
from devaddr.transfer.scaled.transfer import ScaledTransfer
from devaddr.transfer.scaled.view import ScaledView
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
    strided: list[Pair] = []
    separate: list[tuple[int, Callable[..., Task[None]], object]] = []
    with naming("item") as subject:
        for index, item in enumerate(addresses):
            subject.which = index
            if isinstance(item, DeviceAddress):
                if (view := end_of(item)).storage.device is not target:
                    address = new_address(target, layout_for(view, layout_of(item)), item.name)
                    if view.layout.in_c_order or isinstance(view, ScaledView):
                        separate.append((index, address.async_device_to_device, item))
                    else:
                        strided.append((end_of(address), view))
                    addresses[index] = address
            elif not scatter.add(index, array := host.as_array(item)):
                dtype = STRING if strings.holds_strings(array) else array.dtype
                addresses[index] = address = DeviceAddress(array.shape, dtype, device=target.handle)
                separate.append((index, address.async_host_to_device, array))
    views, tasks = scatter.submit(timeline)
    for index, view in views.items():
        addresses[index] = address_of(view)
    tasks += [submit(BatchCopy(strided, "ignore", timeline))] if strided else []
    for index, copy, source in separate:
        with naming("item", index):
            tasks.append(copy(source, stream=timeline))
    return submit(Join(timeline, tasks, addresses), throttled=False)


def batch_to_host(addresses: Iterable[Any], *, stream: object = None) -> Task[list[Array]]:
    """Read addresses, of any devices, into new arrays. A host array among them is passed through."""
    results, small, separate, devices = _listed(addresses), {}, {}, dict[DeviceState, None]()
    strided: list[Pair] = []
    with naming("item") as subject:
        for index, item in enumerate(results):
            subject.which = index
            if not isinstance(item, DeviceAddress):
                results[index] = host.as_array(item)
                continue
            view = end_of(item)
            devices[view.storage.device] = None
            if type(view) is ScaledView:
                separate[index] = item
            elif not view.layout.in_c_order:
                results[index], target = host.target(view.layout, None, None, None)
                strided.append((target, view))
            elif is_small(layout_of(item)):
                small[index] = view
            else:
                separate[index] = item
    timeline = timeline_for(stream, *devices or [registry.device_of_stream(stream)])
    tasks = [submit(Gather(timeline, small, results))] if small else []
    tasks += [submit(BatchCopy(strided, "ignore", timeline))] if strided else []
    for index, address in separate.items():
        results[index] = address.async_device_to_host(overflow="ignore", stream=timeline)
        tasks.append(results[index])
    return submit(Join(timeline, tasks, results), throttled=False)


def batch_copy(
    destinations: Iterable[Any], sources: Iterable[Any], *, overflow: Overflow = "warn", stream: object = None
) -> Task[None]:
    """Copy each source to its destination, as one operation in the background, in few copies.

    Both are addresses or host arrays, and a pair has the same shape. All sources are read before any destination is
    written, and destinations must not overlap. Source arrays are snapshotted; leave the others alone until it ends.
    """
    targets, given = _listed(destinations), _listed(sources)
    if len(targets) != len(given):
        raise ShapeError(f"{len(given)} sources cannot fill {len(targets)} destinations")
    pairs = []
    with naming("pair") as subject:
        for subject.which, (target, source) in enumerate(zip(targets, given)):
            pairs.append(_pair(target, source))
    devices = dict.fromkeys(view.storage.device for pair in pairs for view in pair if view.storage.device)
    timeline = timeline_for(stream, *devices or [registry.device_of_stream(stream)])
    has_scaled_end = any(type(view) is ScaledView for pair in pairs for view in pair)
    return submit((ScaledTransfer if has_scaled_end else BatchCopy)(pairs, overflow, timeline))


def _pair(target: Any, source: Any) -> Pair:
    """The checked destination and source views of one copy. A source array is copied, as its snapshot."""
    if any(isinstance(end, DeviceAddress) and layout_of(end).dtype is STRING for end in (target, source)):
        raise DTypeError("a string tensor cannot be in a batch_copy: its size changes with each write")
    dst = end_of(target) if isinstance(target, DeviceAddress) else host.of_any_shape(host.as_out(target, None), BYTE)
    host.with_notice(dst, target).check_writable()
    shape, dtype = dst.layout.shape, dst.layout.dtype
    if isinstance(source, DeviceAddress):
        src = source_of(source, shape, "the source")
    else:
        src = host.view(np.array(host.as_array(source), order="C"), shape, None, dtype, "the source")
    check_cast(src.layout.dtype, dtype)
    return dst, src


def _listed(items: Iterable[Any]) -> list[Any]:
    iterable = isinstance(items, Iterable) and getattr(items, "ndim", 1) != 0
    if isinstance(items, str | bytes | Mapping | DeviceAddress) or not iterable:
        raise ArgumentError(f"expected a sequence of tensors, not {type(items).__name__}")
    return list(items)
