"""NVIDIA GPUs, through cuda-python."""

from __future__ import annotations

import ctypes

from devaddr.backends.protocol import Backend
from devaddr.errors import DeviceError


def device_of(pointer: int) -> int:
    """The index of the GPU that another library's pointer is on."""
    load().count()  # which starts the driver
    from devaddr.backends.cuda import driver

    return driver.device_of(pointer)


def load() -> type[Backend]:
    try:
        library = ctypes.CDLL("libcuda.so.1")  # asked first, because the bindings are slow to import
    except OSError as error:
        raise DeviceError(f"no NVIDIA driver was found ({error})") from None
    if not hasattr(library, "cuGetProcAddress_v2"):  # through which the bindings find every function
        raise DeviceError("the NVIDIA driver is too old; cuda-python needs 525 or later, for CUDA 12")
    try:
        from devaddr.backends.cuda.backend import CudaBackend
    except ImportError as error:
        raise DeviceError(f"cuda-python cannot be imported ({error})") from None
    return CudaBackend
