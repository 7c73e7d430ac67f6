"""Tensor storage for deep-learning frameworks.

Public are the names in `__all__`, here, in the four packages among them, and in `devaddr.torch`. Every other module
is private.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# After `pip install .`, a checkout would otherwise hide the installed package and its compiled core.
__path__ = pkgutil.extend_path(__path__, __name__)

from devaddr import backends
from devaddr.address import DeviceAddress, use
from devaddr.engine import set_num_threads
from devaddr.errors import (
    ArgumentError,
    CastOverflowError,
    CastOverflowWarning,
    DeviceError,
    DTypeError,
    Error,
    FileFormatError,
    FormatError,
    OutOfMemoryError,
    ShapeError,
    StateError,
)
from devaddr.layout.catalogue import formats, register_format
from devaddr.layout.format import Format
from devaddr.layout.scaling import Scaling
from devaddr.public import publish as _publish
from devaddr.runtime import process as _process
from devaddr.runtime.device import Device, MemoryStats, Stream
from devaddr.runtime.registry import device, devices
from devaddr.runtime.signals import uninterrupted as _uninterrupted
from devaddr.runtime.task import Task
from devaddr.runtime.trace import trace
from devaddr.transfer.packing import pack, unpack

if TYPE_CHECKING:
    from devaddr.batch import batch_copy, batch_to_device, batch_to_host
    from devaddr.dumps import load_dump
    from devaddr.weights import load_weights, open_weights, save_weights

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "CastOverflowError",
    "CastOverflowWarning",
    "DTypeError",
    "Device",
    "DeviceAddress",
    "DeviceError",
    "Error",
    "FileFormatError",
    "Format",
    "FormatError",
    "MemoryStats",
    "OutOfMemoryError",
    "Scaling",
    "ShapeError",
    "StateError",
    "Stream",
    "Task",
    "backends",
    "batch_copy",
    "batch_to_device",
    "batch_to_host",
    "debug",
    "device",
    "devices",
    "distributed",
    "formats",
    "load_dump",
    "load_weights",
    "open_weights",
    "pack",
    "register_format",
    "save_weights",
    "set_num_threads",
    "testing",
    "trace",
    "unpack",
    "use",
]

# What a first transfer does not need is imported on first use.
_LAZY = {
    "batch_copy": "batch",
    "batch_to_device": "batch",
    "batch_to_host": "batch",
    "load_dump": "dumps",
    "load_weights": "weights",
    "open_weights": "weights",
    "save_weights": "weights",
}


def __getattr__(name: str) -> Any:
    if name not in __all__ and name != "torch":  # which `import *` must not need
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Ctrl-C could leave the import half done for other threads, or the import lock held.
    module = _uninterrupted(importlib.import_module)(f"{__name__}.{_LAZY.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _LAZY else module
    _publish(globals())
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_publish(globals())
_process.install()
