"""NCCL, on one CUDA device for each rank. Communicators are nonblocking, so that every wait can end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p

from devaddr.backends.cuda import nccl
from devaddr.distributed.engine import Engine, ReduceOp, Schedule, in_lockstep
from devaddr.distributed.errors import CommunicationError
from devaddr.dtypes import DType
from devaddr.errors import DeviceError, DTypeError
from devaddr.runtime.device import Device, state_of
from devaddr.runtime.state import DeviceMemory, Memory

_BYTE = nccl.TYPES["uint8"]


def world(rank: int, size: int, device: Device, timeout: float, from_first: Callable[[bytes], bytes]) -> NcclEngine:
    """`from_first` returns, on every rank, what it was given on rank 0."""
    engine, name = NcclEngine(rank, size, device, timeout), nccl.UniqueId()
    if rank == 0:
        engine._call("ncclGetUniqueId", byref(name))
    name, config = nccl.UniqueId.from_buffer_copy(from_first(bytes(name))), nccl.Config.nonblocking()
    try:
        engine._call("ncclCommInitRankConfig", byref(engine._comm), size, name, rank, byref(config))
        engine._poll(engine._is_ready)
    except BaseException as error:
        engine.abort(str(error))
        raise
    return engine


class NcclEngine(Engine):
    name = "nccl"

    def __init__(self, rank: int, size: int, device: Device, timeout: float) -> None:
        super().__init__(rank, size, device, timeout)
        self._gpu, self._comm = nccl.Gpu(state_of(device).backend), c_void_p()
        self._stream = device.stream()

    def wire_dtype(self, dtype: DType, op: ReduceOp) -> DType:
        if dtype.kind == "complex" and op == "prod":
            raise DTypeError(f"NCCL has no product of {dtype}; backend='mpi' has")
        return super().wire_dtype(dtype, op)

    def reduces_narrow(self, dtype: DType, op: ReduceOp) -> bool:
        return dtype.name in nccl.TYPES

    def reduce(self, memory: Memory, count: int, dtype: DType, op: ReduceOp, root: int | None) -> None:
        arguments = _pointer(memory), _pointer(memory), *_elements(count, dtype), nccl.OPS[op]
        self._run(("ncclAllReduce", *arguments) if root is None else ("ncclReduce", *arguments, root))

    def reduce_scatter(self, dst: Memory, src: Memory, count: int, dtype: DType, op: ReduceOp) -> None:
        self._run(("ncclReduceScatter", _pointer(src), _pointer(dst), *_elements(count, dtype), nccl.OPS[op]))

    def broadcast(self, memory: Memory, nbytes: int, root: int) -> None:
        self._run(("ncclBroadcast", _pointer(memory), _pointer(memory), nbytes, _BYTE, root))

    def all_gather(self, dst: Memory, src: Memory, nbytes: int) -> None:
        self._run(("ncclAllGather", _pointer(src), _pointer(dst), nbytes, _BYTE))

    def run_schedules(self, schedules: Sequence[Schedule]) -> None:
        for sends, receives in in_lockstep(schedules):
            sides = ("ncclSend", sends), ("ncclRecv", receives)
            self._run(*((name, _pointer(m.memory), m.nbytes, _BYTE, m.peer) for name, side in sides for m in side))

    def split(self, color: int | None, key: int) -> Engine | None:
        child, config = NcclEngine(0, 0, self.device, self.timeout), nccl.Config.nonblocking()
        self._child = child  # NCCL writes its handle from another thread, even if this call times out
        color_code = nccl.NO_COLOR if color is None else color
        self._call("ncclCommSplit", self._comm, color_code, key, byref(child._comm), byref(config))
        self._poll(lambda: self._is_ready() and (color is None or (bool(child._comm) and child._is_ready())))
        if color is None:
            return None
        child.rank, child.size = child._ask("ncclCommUserRank"), child._ask("ncclCommCount")
        return child

    def close(self) -> None:
        self._call("ncclCommFinalize", self._comm)
        self._poll(self._is_ready)
        comm, self._comm = self._comm, c_void_p()
        self._call("ncclCommDestroy", comm)

    def abort(self, reason: str) -> None:
        super().abort(reason)
        comm, self._comm = self._comm, c_void_p()
        if comm:
            with contextlib.suppress(DeviceError):  # a lost device runs nothing any more
                self._gpu("ncclCommAbort", comm)

    def _run(self, *calls: tuple[str, *tuple[int, ...]]) -> None:
        self._call("ncclGroupStart")
        try:
            for name, *arguments in calls:
                self._call(name, *arguments, self._comm, self._stream.handle)
        finally:
            self._call("ncclGroupEnd")
        # In this order: the kernels are on the stream only once the communicator is ready again.
        self._poll(lambda: self._is_ready() and self._gpu.is_idle(self._stream.handle))

    def _is_ready(self) -> bool:
        if ready := self._succeeded("NCCL", self._ask("ncclCommGetAsyncError")):
            # Some versions keep a nonblocking call's state in the calling thread until the communicator is
            # next used. That use could come from another thread, after this one has gone, so make it now.
            self._ask("ncclCommCount")
        return ready

    def _ask(self, name: str) -> int:
        self._call(name, self._comm, byref(answer := c_int()))
        return answer.value

    def _call(self, name: str, *arguments: object) -> None:
        self._succeeded(name, self._gpu(name, *arguments))

    def _succeeded(self, what: str, status: int) -> bool:
        if status not in (nccl.SUCCESS, nccl.IN_PROGRESS):
            raise CommunicationError(f"{what} failed on rank {self.rank}, {self.device}: {nccl.explain(status)}")
        return status == nccl.SUCCESS


def _pointer(memory: Memory) -> int:
    assert isinstance(memory, DeviceMemory)
    return (memory.device.backend.pointer(memory.position.buffer) or 0) + memory.position.offset


def _elements(count: int, dtype: DType) -> tuple[int, int]:
    """A complex number is added as two floats."""
    return (2 * count, nccl.TYPES[f"float{dtype.bits}"]) if dtype.kind == "complex" else (count, nccl.TYPES[dtype.name])
