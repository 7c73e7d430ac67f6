"""OpenCL devices of any vendor, through pyopencl."""

from __future__ import annotations

from devaddr.backends.protocol import Backend
from devaddr.errors import DeviceError


def load() -> type[Backend]:
    try:
        from devaddr.backends.opencl.backend import OpenCLBackend
    except (ImportError, OSError) as error:
        raise DeviceError(f"pyopencl cannot be imported ({error}); pip install 'devaddr[opencl]'") from None
    return OpenCLBackend
