"""Calls into OpenCL: its errors as ours, and none in a forked child."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from functools import cache

import pyopencl as cl

from devaddr.backends.scope import closers
from devaddr.errors import DeviceError, OutOfMemoryError

__all__ = ["checked", "cl", "devices"]

_NO_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_CLOSE_TIMEOUT = 2.0  # seconds

_first_pid = cache(os.getpid)
_calls: set[object] = set()  # a token for each driver call in progress
_closed_by: list[int] = []  # the thread that ends the process


def _close() -> None:
    """Keep other threads out of pyopencl, which aborts the process if Python ends a thread within it."""
    _closed_by.append(threading.get_ident())
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    while _calls and _first_pid() == os.getpid() and time.monotonic() < deadline:
        time.sleep(0.001)


closers.append(_close)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Wraps driver calls: converts their errors, refuses a forked child, and blocks other threads after `_close`."""
    if _first_pid() != os.getpid():  # the driver's threads are gone, so the call would never end
        raise DeviceError("OpenCL cannot be used in a child forked after its first use; use the 'spawn' method")
    _calls.add(call := object())
    try:
        if _closed_by and threading.get_ident() not in _closed_by:
            _calls.discard(call)
            threading.Event().wait()
        yield
    except cl.Error as error:
        raise (OutOfMemoryError if getattr(error, "code", None) in _NO_MEMORY else DeviceError)(str(error)) from None
    finally:
        _calls.discard(call)


@cache
@checked()
def devices() -> list[cl.Device]:
    """The devices of every platform that works, in the loader's order."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error})") from None
    found = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):
            found += platform.get_devices()
    return found
