"""Calls into the CUDA driver: results checked, errors named, and the right context current."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from devaddr.backends.scope import scope
from devaddr.errors import DeviceError, OutOfMemoryError

__all__ = ["Context", "call", "cu", "device_of", "initialize"]

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_DEVICE_ORDINAL = 9  # of the attributes of a pointer
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
# After one of these the context is dead, and stays so until the process ends.
_STICKY = frozenset({214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})

_initialized_in: int | None = None


class DriverError(DeviceError):
    code = 0


def call(function: Callable[..., Any], *args: object) -> Any:
    """Call the driver, and return its one result, its several, or None."""
    try:
        status, *results = function(*args)
    except (KeyError, ValueError, RuntimeError) as error:  # the driver and the bindings differ in age
        raise DeviceError(f"{function.__name__} failed: {error}") from error
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{function.__name__} failed: {status.name}")
    if status:
        failure = DriverError(f"{function.__name__} failed: {status.name} ({int(status)})")
        failure.code = int(status)
        raise failure
    return results[0] if len(results) == 1 else results or None


def device_of(pointer: int) -> int:
    """The index of the GPU that a device pointer is on. Asked through ctypes, as some cuda-bindings always say 0."""
    index, library = ctypes.c_int(), ctypes.CDLL("libcuda.so.1")
    if status := library.cuPointerGetAttribute(ctypes.byref(index), _DEVICE_ORDINAL, ctypes.c_uint64(pointer)):
        raise DeviceError(f"{pointer:#x} is not CUDA memory: cuPointerGetAttribute failed with error {status}")
    return index.value


def initialize() -> None:
    global _initialized_in
    _refuse_forked()
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"no NVIDIA driver was found: {str(error).splitlines()[0]}") from None
    if status:
        hint = "; if this is a child forked after another library used CUDA, use 'spawn'" * (status == _NOT_INITIALIZED)
        raise DeviceError(f"the NVIDIA driver did not start: {status.name}{hint}")
    _initialized_in = os.getpid()


def _refuse_forked() -> None:
    if _initialized_in not in (None, os.getpid()):
        raise DeviceError("CUDA cannot be used in a child forked after its first use; use the 'spawn' method")


class Context:
    """A device's primary context, which PyTorch and CuPy share. It is never released."""

    def __init__(self, index: int) -> None:
        self.index, self.device = index, call(cu.cuDeviceGet, index)
        self.handle = call(cu.cuDevicePrimaryCtxRetain, self.device)
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self._lost: str | None = None

    def __call__(self, function: Callable[..., Any], *args: object) -> Any:
        """`call` with this context current; the thread's own is current again at the end of the `scope`."""
        _refuse_forked()
        if self._lost:
            raise DeviceError(f"the device is lost until the process restarts: {self._lost}")
        try:
            with scope:
                outer, scope.resume = scope.resume, self._make_current
                try:
                    self._make_current()
                    return call(function, *args)
                finally:
                    scope.resume = outer
        except DriverError as error:
            if error.code in _STICKY:
                self._lost = str(error)
            raise

    def _make_current(self) -> None:
        if scope.current is self:
            return
        scope.restore()
        own = call(cu.cuCtxGetCurrent)
        # In any other mode, a call here would break a graph capture in another thread.
        mode = call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)
        switches = int(own) != int(self.handle)

        def leave() -> None:
            if switches:
                cu.cuCtxSetCurrent(own)
            cu.cuThreadExchangeStreamCaptureMode(mode)

        scope.undo = leave
        if switches:
            call(cu.cuCtxSetCurrent, self.handle)  # unlike a push, right to undo even if Ctrl-C came first
        scope.current = self

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self.device))
