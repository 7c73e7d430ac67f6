"""NVIDIA GPUs, through cuda-python."""

from __future__ import annotations

import ctypes

from devaddr.backends.protocol import Backend
from devaddr.errors import DeviceError


def load() -> type[Backend]:
    try:
        ctypes.CDLL("libcuda.so.1")  # asked first, because the bindings are slow to import
    except OSError as error:
        raise DeviceError(f"no NVIDIA driver was found ({error})") from None
    try:
        from devaddr.backends.cuda.backend import CudaBackend
    except ImportError as error:
        raise DeviceError(f"cuda-python cannot be imported ({error})") from None
    return CudaBackend
