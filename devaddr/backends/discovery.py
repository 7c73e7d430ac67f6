"""The kinds of device: built in, registered, and installed. None is imported before it is asked for."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

from devaddr.backends.protocol import PROTOCOL, Backend
from devaddr.errors import ArgumentError, DeviceError, Error
from devaddr.layout import catalogue

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "devaddr.backends"
BUILT_IN = ("cpu", "cuda", "opencl")

_KIND = re.compile("[a-z][a-z0-9_]*")
_QUEUE_METHODS = {"create_queue", "record", "synchronize"}  # a backend overrides all of these methods, or none
_registered: dict[str, type[Backend]] = {}
_malformed: set[str] = set()  # the packages whose entry points cannot be parsed


def register(kind: str, backend: type[Backend]) -> None:
    """Make the devices of `backend` available as "kind:0", "kind:1" and so on, and add its formats.

    A kind keeps its backend for the life of the process. An installed package needs no call: it names
    the class in the entry-point group `devaddr.backends`.
    """
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        raise ArgumentError(f"bad kind {kind!r}: expected lower-case letters, digits and '_', as in 'my_npu'")
    _check(backend)
    if kind in BUILT_IN or _registered.get(kind, backend) is not backend:
        raise ArgumentError(f"the kind {kind!r} is taken; choose another name")
    for name, pattern in backend.formats.items():  # all are checked before any is added
        catalogue.define(name, pattern)
        if catalogue.find(name):
            catalogue.register_format(name, pattern)
    for name, pattern in backend.formats.items():
        catalogue.register_format(name, pattern)
    _registered[kind] = backend


def _check(backend: object) -> None:
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ArgumentError(f"{backend!r} is not a subclass of devaddr.backends.Backend")
    name, version = backend.__name__, getattr(backend, "protocol", None)
    if type(version) is not int or version < 1:
        raise ArgumentError(f"{name} must say which protocol it was written for, as in `protocol = {PROTOCOL}`")
    if version > PROTOCOL:
        raise DeviceError(f"{name} needs protocol {version}, but this devaddr has {PROTOCOL}; upgrade devaddr")
    if not isinstance(backend.formats, Mapping):
        raise ArgumentError(f"{name}.formats must be a dict of names and patterns, not {backend.formats!r}")
    absent = {method for method in _QUEUE_METHODS if getattr(backend, method) is getattr(Backend, method)}
    if missing := backend.__abstractmethods__ | (absent if absent < _QUEUE_METHODS else set()):
        raise ArgumentError(f"{name} does not define {', '.join(sorted(missing))}")


def kinds() -> Iterator[str]:
    """Every kind, usable or not. Installed packages are searched only once the others are used up."""
    known = [*BUILT_IN, *_registered]
    yield from known
    yield from (kind for kind in _installed() if kind not in known)


def load(kind: str) -> type[Backend]:
    """The backend of one of the `kinds`. Raises `DeviceError` with the reason if it cannot be used."""
    if kind in BUILT_IN:
        with blamed_on(f"loading {kind}"):
            backend: type[Backend] = importlib.import_module(f"{__package__}.{kind}").load()
        return backend
    if kind not in _registered:
        entry, *others = _installed()[kind]
        if others:
            raise DeviceError(f"several plug-ins claim it: {', '.join(map(_describe, [entry, *others]))}")
        with blamed_on(f"the plug-in {_describe(entry)}", always=True):
            register(kind, entry.load())
    return _registered[kind]


def _load_plugins() -> None:
    """Load every plug-in, to register its formats. Failures are reported where devices are listed."""
    for kind in (kind for kind in _installed() if kind not in BUILT_IN):
        with contextlib.suppress(DeviceError):
            load(kind)


catalogue.providers.append(_load_plugins)


def ignored() -> dict[str, str]:
    """The installed plug-ins that are never loaded, each with the reason."""
    entries = (entry for kind in BUILT_IN for entry in _installed().get(kind, ()))
    clashing = {_describe(entry): f"the kind {entry.name!r} is built in" for entry in entries}
    return clashing | dict.fromkeys(sorted(_malformed), "its entry_points.txt is malformed")


@contextlib.contextmanager
def blamed_on(culprit: str, always: bool = False) -> Iterator[None]:
    """Turn whatever foreign code raises into a `DeviceError`, so that it harms no other device.

    One that is a `DeviceError` already gives its own reason, and is reworded only if `always`.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, DeviceError) and not always:
            raise
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise DeviceError(f"{culprit} failed: {cause}") from error


@cache
def _installed() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import distributions

    found: dict[str, dict[str, EntryPoint]] = {}
    for distribution in distributions():
        try:
            for entry in distribution.entry_points.select(group=GROUP):
                found.setdefault(entry.name, {}).setdefault(entry.value, entry)
        except Exception:  # one package's bad metadata must not hide the others
            with contextlib.suppress(Exception):
                if GROUP in (distribution.read_text("entry_points.txt") or ""):
                    _malformed.add(distribution.name)
    return {kind: list(found[kind].values()) for kind in sorted(found)}


def _describe(entry: EntryPoint) -> str:
    return f"{entry.value} of {entry.dist.name}" if entry.dist else entry.value
