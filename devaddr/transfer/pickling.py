"""The stored form of a pickled address: plain data, with a version."""

from __future__ import annotations

import pickle
from typing import Any

from devaddr._core import Storage, pointer
from devaddr.errors import DeviceError, DTypeError, FileFormatError, check_version, warn
from devaddr.layout.layout import Layout
from devaddr.layout.record import (
    ScaledLayout,
    holds,
    layout_from_record,
    layout_to_record,
    scaled_from_record,
    scaled_to_record,
)
from devaddr.runtime import registry
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.storage import View
from devaddr.transfer import host, raw
from devaddr.transfer.copying import copy_now
from devaddr.transfer.scaled import parts

VERSION, SCALED_VERSION = 1, 2


def state(view: View, layout: Layout, name: str | None) -> dict[str, Any]:
    place = {"device": view.storage.device.name, "name": name}
    if not (scaled := parts.layout_of_parts(view)):
        return {"version": VERSION, **layout_to_record(layout), **place, "bytes": raw.read(view)}
    data, memory = raw.new_bytes(scaled.nbytes)
    memory.bytes(scaled.nbytes).fill(0)  # clears the alignment gaps between the parts
    copy_now(parts.in_image(memory, scaled), view, "ignore")
    return {"version": SCALED_VERSION, **scaled_to_record(scaled), **place, "bytes": data}


def for_protocol(state: Any, protocol: int) -> Any:
    """From pickle protocol 5 on, wrap the bytes so that they can travel out of band. In band, they stay bytes."""
    if protocol < 5 or not isinstance(state, dict) or not isinstance(state.get("bytes"), bytes):
        return state
    return state | {"bytes": pickle.PickleBuffer(state["bytes"])}


def restore(state: dict[str, Any]) -> tuple[View, Layout, str | None]:
    check_version("the pickle", state.get("version"), SCALED_VERSION if "scaling" in state else VERSION)
    match state:
        case {"device": str(place), "name": str() | None as name, "bytes": image}:
            layout = scaled_from_record(state) if "scaling" in state else layout_from_record(state)
        case _:
            raise FileFormatError("the pickle is damaged: expected a device, a name and bytes")
    try:
        data = host.as_bytes(image)
    except DTypeError:
        raise FileFormatError(f"the pickle is damaged: expected bytes, not {type(image).__name__}") from None
    if not (data.size == layout.nbytes if isinstance(layout, ScaledLayout) else holds(layout, data.size)):
        raise FileFormatError(f"the pickle holds {data.size} bytes, but its tensor needs {layout.nbytes}")
    try:
        device = registry.state(place)
    except DeviceError as error:  # loading the data on another device is better than losing it
        device = registry.state("cpu")
        warn(RuntimeWarning(f"unpickling an address onto cpu, because {error}"))
    if isinstance(layout, ScaledLayout):
        scaled = parts.new_view(device, layout, name)
        copy_now(scaled, parts.in_image(HostMemory(pointer(data), data), layout), "ignore")
        return scaled, layout.parts.values, name
    view = raw.whole(Storage(device, data.size, name), layout)
    raw.write(view, data, 0)
    return view, layout, name
