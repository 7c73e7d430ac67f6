"""Devices by name."""

from __future__ import annotations

import os
import re
import threading
from functools import cache
from typing import TypeAlias

from devaddr import backends
from devaddr.errors import DeviceError
from devaddr.runtime.device import Device

DeviceLike: TypeAlias = Device | str | None

_devices: dict[str, Device] = {}  # under every spelling that was asked for
_opening = threading.RLock()


def device(spec: DeviceLike = None) -> Device:
    """The device named "cpu", "cuda" or "cuda:1", say. One that is missing is a `DeviceError`.

    The default is `DEVADDR_DEVICE`, else `cuda:0` if it is usable, else `cpu`.
    """
    if isinstance(spec, Device):
        return spec
    name = os.environ.get("DEVADDR_DEVICE") or _default() if spec is None else str(spec)
    if name not in _devices:
        with _opening:
            _devices[name] = _open(name, " (from DEVADDR_DEVICE)" if spec is None else "")
    return _devices[name]


def devices() -> list[Device]:
    """Every device that can be used, `cpu` first."""
    return [device(f"{kind}:{index}") for kind in backends.KINDS for index in range(probe(kind)[0])]


def probe(kind: str) -> tuple[int, str]:
    """How many devices of a kind there are, and if none, why."""
    try:
        count = backends.load(kind).count()
    except DeviceError as error:
        return 0, str(error)
    return count, "" if count else "the driver sees no device"


@cache
def _default() -> str:
    return "cuda:0" if probe("cuda")[0] else "cpu"


def _open(spelling: str, source: str) -> Device:
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", spelling.strip().lower())
    if not match or match[1] not in backends.KINDS:
        kinds = ", ".join(backends.KINDS)
        raise DeviceError(f"unknown device {spelling!r}{source}; expected one of {kinds}, as in 'cuda:1'")
    kind, index = match[1], int(match[2] or 0)
    name = "cpu" if (kind, index) == ("cpu", 0) else f"{kind}:{index}"
    if name not in _devices:
        count, reason = probe(kind)
        if index >= count:
            reason = reason or f"the last one is {kind}:{count - 1}"
            raise DeviceError(f"device {name}{source} is not available: {reason}")
        _devices[name] = Device(name, backends.load(kind)(index))
    return _devices[name]
