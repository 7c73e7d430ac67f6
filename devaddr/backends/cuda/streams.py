"""Other libraries' streams as handles. The driver follows any handle that it is given, so few are let through."""

from __future__ import annotations

from typing import Any

from devaddr.backends.cuda.driver import Context, DriverError, cu
from devaddr.errors import ArgumentError, DeviceError

_LEGACY, _PER_THREAD = 1, 2
_CAPTURE_IMPLICIT = 906  # the legacy stream's error while a blocking stream is capturing
_POINTERS = range(1 << 16, 1 << 63)


def adopt(stream: object, context: Context) -> int:
    """The handle of a stream of `context`, with the same meaning in every thread."""
    if getattr(getattr(stream, "device", None), "type", "cuda") != "cuda":
        raise DeviceError(f"stream={stream!r} is not a CUDA stream")
    handle = _handle(stream)
    if type(handle) is not int or not (0 <= handle <= _PER_THREAD or handle in _POINTERS):
        raise ArgumentError(f"stream={stream!r} is not a devaddr, PyTorch, CuPy or cuda.core stream")
    if is_capturing(handle or _LEGACY, context):
        raise DeviceError("the stream is capturing a CUDA graph, which a transfer cannot be part of")
    if handle in _POINTERS:
        belongs = int(context(cu.cuStreamGetCtx, handle)) == int(context.handle)
    else:
        # Each thread's default stream is ordered with the legacy one, which our own threads can name too.
        # Such a handle is the same on every device, so only PyTorch's object can tell which is meant.
        handle, belongs = _LEGACY, getattr(stream, "device_index", context.index) == context.index
    if not belongs:
        raise DeviceError(f"stream={stream!r} does not belong to cuda:{context.index}")
    return handle


def is_capturing(handle: int, context: Context) -> bool:
    try:
        return bool(int(context(cu.cuStreamIsCapturing, handle)))
    except DriverError as error:
        if error.code != _CAPTURE_IMPLICIT:
            raise
        return True


def _handle(stream: Any) -> object:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return (protocol() if callable(protocol) else protocol)[1]
    if isinstance(stream, cu.CUstream):
        return int(stream)
    if hasattr(stream, "native_handle"):  # torch.Stream
        return stream.native_handle
    if hasattr(stream, "wait_event"):  # older PyTorch and CuPy. Their events and memory have a `ptr` too
        return stream.cuda_stream if hasattr(stream, "cuda_stream") else getattr(stream, "ptr", None)
    return stream
