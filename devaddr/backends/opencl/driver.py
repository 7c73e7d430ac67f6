"""Calls into OpenCL: its errors as ours, and none in a forked child."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import cache

import pyopencl as cl

from devaddr.errors import DeviceError, OutOfMemoryError

__all__ = ["checked", "cl", "devices"]

_NO_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_first_user = cache(os.getpid)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    if _first_user() != os.getpid():  # the driver's threads are gone, so the call would never end
        raise DeviceError("OpenCL cannot be used in a child forked after its first use; use the 'spawn' method")
    try:
        yield
    except cl.Error as error:
        raise (OutOfMemoryError if getattr(error, "code", None) in _NO_MEMORY else DeviceError)(str(error)) from None


@cache
@checked()
def devices() -> list[cl.Device]:
    """Those of every platform that works, in the loader's order."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error})") from None
    found = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):
            found += platform.get_devices()
    return found
