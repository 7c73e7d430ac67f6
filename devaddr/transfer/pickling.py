"""The stored form of a pickled address: plain data, with a version."""

from __future__ import annotations

from typing import Any

import numpy as np

from devaddr.errors import DeviceError, FileFormatError, check_version, warn
from devaddr.layout.record import holds, layout_from_record, layout_to_record
from devaddr.runtime import registry
from devaddr.runtime.storage import Storage
from devaddr.transfer.contents import Contents, contents_for

VERSION = 1


def state(contents: Contents, name: str | None) -> dict[str, Any]:
    return {
        "version": VERSION,
        **layout_to_record(contents.layout),
        "device": str(contents.device),
        "name": name,
        "bytes": contents.read_bytes(0, None),
    }


def restore(state: dict[str, Any]) -> tuple[Contents, str | None]:
    check_version("the pickle", state.get("version"), VERSION)
    match state:
        case {"device": str(place), "name": str() | None as name, "bytes": bytes(image)}:
            layout, data = layout_from_record(state), np.frombuffer(image, np.uint8)
        case _:
            raise FileFormatError("the pickle is damaged: expected a device, a name and bytes")
    if not holds(layout, data.size):
        raise FileFormatError(f"the pickle holds {data.size} bytes, but its tensor needs {layout.nbytes}")
    try:
        device = registry.device(place)
    except DeviceError as error:  # the data matters more than where it lay
        device = registry.device("cpu")
        warn(RuntimeWarning(f"unpickling an address onto cpu, because {error}"))
    contents = contents_for(Storage(device, data.size, name), 0, layout)
    contents.write_bytes(data, 0)
    return contents, name
