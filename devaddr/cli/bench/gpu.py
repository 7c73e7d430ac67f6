"""What the suite `cuda` needs of a GPU: the bare driver, a clock on the device, and its peers there."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from devaddr import DeviceAddress, device
from devaddr.cli.bench import peers
from devaddr.cli.bench.measure import Call, Options, bytes_of, excusing
from devaddr.dtypes import Array
from devaddr.errors import DeviceError
from devaddr.runtime.device import state_of

STREAM = 1  # CUDA's legacy default stream, which is PyTorch's and CuPy's
_NOT_READY = 600
_FLUSH_BYTES = 256 << 20  # bytes: more than any L2 cache
_MAX_FILLS = 256


class Peer(NamedTuple):
    library: peers.Library  # it is given host arrays, and works on their mirrors
    host: peers.Library  # what its users cast with on the host
    upload: Callable[[Any, Array], object]  # to its tensor, from an array
    download: Callable[[Any, Array], object]


class Gpu(ExitStack):
    """Keeps a mirror on the device of each host array that it is given, until it is closed."""

    def __init__(self, options: Options) -> None:
        from devaddr.backends.cuda import driver

        super().__init__()
        self.device, self._options = device(options.device), options
        self._cu, self._context = driver.cu, driver.Context(state_of(self.device).backend.index)
        self._mirrors: dict[int, tuple[Array, DeviceAddress]] = {}

    def __exit__(self, *error: Any) -> None:
        self.synchronize()  # devaddr does not know of the peers' work on its memory
        super().__exit__(*error)
        self._mirrors.clear()
        self.device.empty_cache()

    def call(self, function: str, *args: object) -> Any:
        return self._context(getattr(self._cu, function), *args)

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        self.call("cuMemcpyAsync", dst, src, nbytes, STREAM)

    def empty(self, nbytes: int) -> DeviceAddress:
        return self.enter_context(DeviceAddress((nbytes,), "uint8", device=self.device))

    def mirror(self, array: Array) -> DeviceAddress:
        """The bytes on the device that stand for a whole array. They start as a copy of it."""
        if array.ctypes.data not in self._mirrors:
            address = self.enter_context(DeviceAddress.from_host(bytes_of(array), device=self.device))
            self._mirrors[array.ctypes.data] = array, address
        return self._mirrors[array.ctypes.data][1]

    def _exported(self, view: Array) -> object:
        """The same view of the mirror, for another library to wrap."""
        whole = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        pointer = self.mirror(whole).ptr + view.ctypes.data - whole.ctypes.data
        interface = {"shape": view.shape, "strides": view.strides, "typestr": view.dtype.str, "version": 3}
        return SimpleNamespace(__cuda_array_interface__=interface | {"data": (pointer, False)})

    def peers(self, absent: dict[str, str]) -> dict[str, Peer]:
        found = {}
        for name, make in {"torch": self._torch, "cupy": self._cupy}.items():
            if importlib.util.find_spec(name):
                with excusing(name, absent):
                    found[name] = make(state_of(self.device).backend.index)
        return found

    def _torch(self, index: int) -> Peer:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("it has no CUDA")
        self.enter_context(torch.cuda.device(index))
        return Peer(
            peers.torch_library(lambda view: torch.as_tensor(self._exported(view), device=f"cuda:{index}")),
            peers.libraries(self._options.threads)["torch"],
            lambda tensor, array: tensor.copy_(torch.from_numpy(array)),
            lambda tensor, array: torch.from_numpy(array).copy_(tensor),
        )

    def _cupy(self, index: int) -> Peer:
        cupy = importlib.import_module("cupy")
        self.enter_context(cupy.cuda.Device(index))

        def share(view: Array) -> Any:
            own = view.dtype.kind in "iufc"  # the interface cannot name the types of ml_dtypes
            tensor = cupy.asarray(self._exported(view if own else peers.bits(view)))
            return tensor if own else tensor.view(view.dtype)

        return Peer(
            peers.Library(share, lambda dst, src: cupy.copyto(dst, src, "unsafe"), lambda dst: dst.fill(0)),
            peers.NUMPY,
            lambda tensor, array: tensor.set(array),
            lambda tensor, array: tensor.get(out=array),
        )

    def _is_pending(self, event: object) -> bool:
        try:
            self.call("cuEventQuery", event)
        except DeviceError as error:
            if getattr(error, "code", None) != _NOT_READY:
                raise
            return True
        return False

    def clock(self) -> Callable[[Call], float]:
        """Gives the device's time for a call that queues work on `STREAM`.

        Each call is queued behind fills of a large buffer. They empty the L2 cache, which would hold the smaller
        tensors whole, and they hide the time that Python takes to launch: they are doubled until they outlast it.
        """
        flush_buffer = self.empty(256 if self._options.quick else _FLUSH_BYTES)
        pointer, fills = flush_buffer.ptr, 1
        start, end = (self.call("cuEventCreate", 0) for _ in range(2))
        for event in (start, end):
            self.callback(self.call, "cuEventDestroy", event)

        def seconds(call: Call) -> float:
            nonlocal fills
            while True:
                for _ in range(fills):
                    self.call("cuMemsetD8Async", pointer, 0, flush_buffer.nbytes, STREAM)
                self.call("cuEventRecord", start, STREAM)
                call()
                self.call("cuEventRecord", end, STREAM)
                hidden = self._is_pending(start)
                self.device.synchronize()
                self.synchronize()
                if hidden or self._options.quick or fills >= _MAX_FILLS:
                    return float(self.call("cuEventElapsedTime", start, end)) / 1e3
                fills *= 2

        return seconds
