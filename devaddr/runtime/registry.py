"""Devices by name."""

from __future__ import annotations

import operator
import os
import re
from functools import cache
from typing import TypeAlias

from devaddr.backends import discovery
from devaddr.errors import DeviceError
from devaddr.runtime.device import Device, Stream, state_of
from devaddr.runtime.residency import ManagedDevice
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.threads import Lock

DeviceLike: TypeAlias = Device | str | None

_devices: dict[str, Device] = {}  # under every spelling that was asked for
_opening = Lock()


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
    return survey()[0]


def state(spec: DeviceLike) -> ManagedDevice:
    """The `ManagedDevice` behind `device(spec)`."""
    return state_of((type(spec) is str and _devices.get(spec)) or device(spec))


def device_of_stream(stream: object) -> ManagedDevice:
    """The device of a devaddr stream, or else the default device: for a call that has no address to take it from."""
    return state(stream.device if isinstance(stream, Stream) else None)


def opened() -> set[ManagedDevice]:
    return set(map(state_of, _devices.copy().values()))


def survey() -> tuple[list[Device], dict[str, str]]:
    """The devices that can be used; and the kinds, devices and plug-ins that cannot, each with the reason."""
    usable, unusable = [], discovery.ignored()
    for kind in discovery.kinds():
        count, reason = probe(kind)
        if reason:
            unusable[kind] = reason
        for name in (f"{kind}:{index}" for index in range(count)):
            try:
                usable.append(device(name))
            except DeviceError as error:
                unusable[name] = str(error)
    return usable, unusable


def probe(kind: str) -> tuple[int, str]:
    """How many devices of a kind there are, and if none, why."""
    try:
        backend = discovery.load(kind)
        with discovery.blamed_on(f"{backend.__name__}.count"):
            count = max(operator.index(backend.count()), 0)
    except DeviceError as error:
        return 0, str(error)
    return count, "" if count else "the driver sees no device"


def from_dlpack(type: int, index: int) -> Device:
    """The device that DLPack calls (type, index)."""
    for kind in discovery.kinds():
        try:
            backend = discovery.load(kind)
        except DeviceError:
            continue
        if backend.dlpack_type == type:
            return device(f"{kind}:{index}")
    raise DeviceError(f"DLPack device type {int(type)} is not supported by any usable backend; see `devaddr info`")


@cache
def _default() -> str:
    return "cuda:0" if probe("cuda")[0] else "cpu"


@uninterrupted
def _open(spelling: str, source: str) -> Device:
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", spelling.strip().lower())
    if not match or match[1] not in discovery.kinds():
        kinds = ", ".join(discovery.kinds())
        raise DeviceError(f"unknown device {spelling!r}{source}; expected one of {kinds}, as in 'cuda:1'")
    kind, index = match[1], int(match[2] or 0)
    name = "cpu" if (kind, index) == ("cpu", 0) else f"{kind}:{index}"
    if name not in _devices:
        count, reason = probe(kind)
        if index >= count:
            reason = reason or f"the last one is {kind}:{count - 1}"
            raise DeviceError(f"device {name}{source} is not available: {reason}")
        discovery.load("cpu")  # now: operations on any device may need it, and they must not import
        with discovery.blamed_on(f"opening {name}{source}"):
            _devices[name] = Device(name, discovery.load(kind)(index), device)
    return _devices[name]
