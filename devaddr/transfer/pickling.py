"""The stored form of a pickled address: plain data, with a version."""

from __future__ import annotations

import pickle
from typing import Any

from devaddr._core import Storage
from devaddr.errors import DeviceError, DTypeError, FileFormatError, check_version, warn
from devaddr.layout.layout import Layout
from devaddr.layout.record import holds, layout_from_record, layout_to_record
from devaddr.runtime import registry
from devaddr.runtime.storage import View
from devaddr.transfer import host, raw

VERSION = 1


def state(view: View, layout: Layout, name: str | None) -> dict[str, Any]:
    return {
        "version": VERSION,
        **layout_to_record(layout),
        "device": view.storage.device.name,
        "name": name,
        "bytes": raw.read(view),
    }


def for_protocol(state: Any, protocol: int) -> Any:
    """From protocol 5 on, the bytes can travel out of band. In band, they are stored as before."""
    if protocol < 5 or not isinstance(state, dict) or not isinstance(state.get("bytes"), bytes):
        return state
    return state | {"bytes": pickle.PickleBuffer(state["bytes"])}


def restore(state: dict[str, Any]) -> tuple[View, Layout, str | None]:
    check_version("the pickle", state.get("version"), VERSION)
    match state:
        case {"device": str(place), "name": str() | None as name, "bytes": image}:
            layout = layout_from_record(state)
        case _:
            raise FileFormatError("the pickle is damaged: expected a device, a name and bytes")
    try:
        data = host.as_bytes(image)
    except DTypeError:
        raise FileFormatError(f"the pickle is damaged: expected bytes, not {type(image).__name__}") from None
    if not holds(layout, data.size):
        raise FileFormatError(f"the pickle holds {data.size} bytes, but its tensor needs {layout.nbytes}")
    try:
        device = registry.state(place)
    except DeviceError as error:  # the data matters more than where it lay
        device = registry.state("cpu")
        warn(RuntimeWarning(f"unpickling an address onto cpu, because {error}"))
    view = raw.whole(Storage(device, data.size, name), layout)
    raw.write(view, data, 0)
    return view, layout, name
