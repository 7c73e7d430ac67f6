"""The kinds of device. A backend's module is imported only when its kind is asked for."""

from __future__ import annotations

import importlib

from devaddr.backends.protocol import Backend

KINDS = ("cpu", "cuda")


def load(kind: str) -> type[Backend]:
    """The backend of a kind. Raises `DeviceError` with the reason if it cannot be used."""
    backend: type[Backend] = importlib.import_module(f"{__name__}.{kind}").load()
    return backend
