"""The part of NCCL's C API that collectives use. `.ci/check_nccl.py` holds it against `nccl.h`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from devaddr.backends.cuda import driver
from devaddr.backends.cuda.backend import CudaBackend
from devaddr.backends.protocol import Backend
from devaddr.errors import DeviceError

OLDEST = 21800  # 2.18 brought `ncclCommSplit`
SUCCESS, IN_PROGRESS = 0, 7
NO_COLOR = -1
MAGIC, UNSET = 0xCAFEBEEF, -(2**31)
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
TYPES = {
    "int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5,
    "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9,
}  # fmt: skip


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """`ncclConfig_t` as of `OLDEST`. Later versions read `size` and `version`, and default the rest."""

    _fields_ = (
        ("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int), ("cgaClusterSize", c_int),
        ("minCTAs", c_int), ("maxCTAs", c_int), ("netName", c_char_p), ("splitShare", c_int),
        ("trafficClass", c_int),  # later than `OLDEST`, but it fills what would be padding
    )  # fmt: skip

    @classmethod
    def nonblocking(cls) -> Config:
        """Only such a communicator can be aborted safely."""
        return cls(ctypes.sizeof(cls), MAGIC, OLDEST, 0, UNSET, UNSET, UNSET, None, UNSET, UNSET)


_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)  # from, to, count, type
_ON = (c_void_p, c_void_p)  # communicator, stream

# Each returns an `ncclResult_t`.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)),
    "ncclCommSplit": (c_void_p, c_int, c_int, POINTER(c_void_p), POINTER(Config)),
    "ncclCommUserRank": (c_void_p, POINTER(c_int)),
    "ncclCommCount": (c_void_p, POINTER(c_int)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommFinalize": (c_void_p,),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_BUFFERS, c_int, *_ON),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_ON),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_ON),
    "ncclBroadcast": (*_BUFFERS, c_int, *_ON),
    "ncclAllGather": (*_BUFFERS, *_ON),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, *_ON),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, *_ON),
}
# Each returns a string.
EXPLANATIONS: dict[str, tuple[Any, ...]] = {"ncclGetErrorString": (c_int,), "ncclGetLastError": (c_void_p,)}


@cache
def library() -> ctypes.CDLL:
    """The NCCL that the process has loaded already, else that of a wheel, else the system's."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        nccl = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path or "libnccl.so.2")
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"NCCL cannot be loaded ({cause}); install 'devaddr[nccl13]' or 'devaddr[nccl12]'") from None
    nccl.ncclGetVersion(ctypes.byref(version := c_int()))
    if version.value < OLDEST:
        raise DeviceError(f"NCCL has version code {version.value}; 2.18 or later is needed")
    for table, result in ((FUNCTIONS, c_int), (EXPLANATIONS, c_char_p)):
        for name, arguments in table.items():
            function = getattr(nccl, name)
            function.argtypes, function.restype = arguments, result
    return nccl


def explain(status: int) -> str:
    texts = library().ncclGetErrorString(status), library().ncclGetLastError(None)
    return ": ".join(text.decode(errors="replace") for text in texts if text)


class Gpu:
    """Calls NCCL with a device's context current, which is how NCCL learns the device."""

    def __init__(self, backend: Backend) -> None:
        if not isinstance(backend, CudaBackend):
            raise DeviceError("NCCL needs a CUDA device; for others, use backend='mpi' under mpiexec")
        self._in_context, self._nccl = backend.in_context, library()

    def __call__(self, name: str, *args: object) -> int:
        def call() -> tuple[int, int]:
            return 0, getattr(self._nccl, name)(*args)

        return int(self._in_context(call))

    def is_idle(self, stream: int) -> bool:
        try:
            self._in_context(driver.cu.cuStreamQuery, stream)
        except driver.DriverError as error:
            if error.code != driver.cu.CUresult.CUDA_ERROR_NOT_READY:
                raise
            return False
        return True
