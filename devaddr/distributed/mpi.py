"""MPI, through mpi4py's nonblocking calls on host memory. It need not know about GPUs."""

from __future__ import annotations

import atexit
import faulthandler
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from devaddr.distributed.engine import Engine, Message, ReduceOp, Schedule, ranks
from devaddr.distributed.errors import CommunicationError
from devaddr.dtypes import Array, DType
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.registry import device
from devaddr.runtime.state import Memory

_unfinished: list[object] = []  # requests cannot be cancelled, so those that timed out keep their buffers for good


@cache
def _library() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise CommunicationError(
            f"MPI cannot be loaded ({cause}); install 'devaddr[mpi]' and an MPI library, such as the 'mpich' package"
        ) from None
    atexit.register(_abort_after_a_crash)
    return MPI


def _abort_at_exit() -> None:
    """Exit through `MPI_Abort` and not `MPI_Finalize`, which would wait for ranks that may never come."""
    from mpi4py.run import set_abort_status

    if not _library().Is_finalized() and _library().COMM_WORLD.size > 1:
        set_abort_status(1)


def _abort_after_a_crash() -> None:
    if hasattr(sys, "last_value"):
        _abort_at_exit()


def world(timeout: float, launched: bool) -> MpiEngine:
    """A communicator of our own, so that the program's use of `COMM_WORLD` is not disturbed."""
    watched = launched and "mpi4py.MPI" not in sys.modules
    if watched:  # `MPI_Init` waits for every rank and cannot be interrupted, so only an exit ends it
        faulthandler.dump_traceback_later(min(timeout, 1e9), exit=True, file=2)
    try:
        mpi = _library()
    finally:
        if watched:
            faulthandler.cancel_dump_traceback_later()
    if not mpi.Is_initialized() or mpi.Is_finalized() or mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise CommunicationError("MPI must be running, with MPI_THREAD_MULTIPLE, which is mpi4py's default")
    parent = MpiEngine(mpi.COMM_WORLD, timeout)
    comm, request = mpi.COMM_WORLD.Idup()
    try:
        parent._finish(request, comm)
    except BaseException:
        _abort_at_exit()
        raise
    return MpiEngine(comm, timeout)


class MpiEngine(Engine):
    name = "mpi"
    window = 2 << 20  # bounds staging, stays in the cache, and keeps counts within the 31 bits of MPI 3
    concurrent = True
    cancels = False

    def __init__(self, comm: Any, timeout: float) -> None:
        super().__init__(comm.rank, comm.size, device("cpu"), timeout)
        self._comm, self._mpi = comm, _library()

    def reduces_narrow(self, dtype: DType, op: ReduceOp) -> bool:
        return dtype.kind == "int" and dtype.bits >= 8 and op != "sum"  # Open MPI's vectorised sums saturate

    def reduce(self, memory: Memory, count: int, dtype: DType, op: ReduceOp, root: int | None) -> None:
        values = _array(memory, count, dtype)
        result = values if root in (None, self.rank) else None
        sent = _encode(values, op)
        if root is None:
            request = self._comm.Iallreduce(self._mpi.IN_PLACE, sent, self._op(op))
        elif result is None:
            request = self._comm.Ireduce(sent, None, self._op(op), root)
        else:
            request = self._comm.Ireduce(self._mpi.IN_PLACE, sent, self._op(op), root)
        self._finish(request, sent)
        if result is not None:
            _decode(result, sent, op, self.size)

    def reduce_scatter(self, dst: Memory, src: Memory, count: int, dtype: DType, op: ReduceOp) -> None:
        sent, result = _encode(_array(src, count * self.size, dtype), op), _array(dst, count, dtype)
        received = result.view(sent.dtype)
        self._finish(self._comm.Ireduce_scatter_block(sent, received, self._op(op)), sent, received)
        _decode(result, received, op, self.size)

    def broadcast(self, memory: Memory, nbytes: int, root: int) -> None:
        data = _bytes(memory, nbytes)
        self._finish(self._comm.Ibcast(data, root), data)

    def all_gather(self, dst: Memory, src: Memory, nbytes: int) -> None:
        buffers = _bytes(src, nbytes), _bytes(dst, nbytes * self.size)
        self._finish(self._comm.Iallgather(*buffers), buffers)

    def run_schedules(self, schedules: Sequence[Schedule]) -> None:
        """Schedules advance independently, since a peer may answer one only after another has ended."""
        in_flight: dict[Schedule, tuple[list[Any], list[Message]]] = {schedule: ([], []) for schedule in schedules}

        def advance() -> bool:
            ready = [schedule for schedule, (requests, _) in in_flight.items() if self._mpi.Request.Testall(requests)]
            for schedule in ready:
                del in_flight[schedule]
                if step := next(schedule, None):
                    sends, receives = step
                    requests, _ = in_flight[schedule] = [], [*receives, *sends]
                    for start, side in (self._comm.Irecv, receives), (self._comm.Isend, sends):
                        requests.extend(start(_bytes(m.memory, m.nbytes), m.peer, m.tag) for m in side)
            return bool(ready)

        def late() -> str:
            pairs = [pair for step in in_flight.values() for pair in zip(*step)]
            awaited = {message.peer for request, message in pairs if not request.Test()}
            # An unreceived message with a tag that this rank sends means that the peer made the same call.
            alike = {m.peer for _, m in pairs if m.peer in awaited and self._comm.Iprobe(m.peer, m.tag)}
            return ranks(sorted(awaited)) + f" ({ranks(sorted(alike))} made the same call)" * bool(alike)

        while in_flight:
            self._wait(advance, in_flight, late)

    def split(self, color: int | None, key: int) -> Engine | None:
        comm = self._comm.Split(self._mpi.UNDEFINED if color is None else color, key)
        return None if color is None else MpiEngine(comm, self.timeout)

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._comm.Free()

    def abort(self, reason: str) -> None:
        super().abort(reason)
        _abort_at_exit()

    def _op(self, op: ReduceOp) -> Any:
        return getattr(self._mpi, "SUM" if op == "avg" else op.upper())

    def _finish(self, request: Any, *buffers: object) -> None:
        self._wait(request.Test, (request, buffers))

    def _wait(self, done: Callable[[], bool], held: object, *awaited: Callable[[], str]) -> None:
        try:
            self._poll(done, *awaited)
        except BaseException as error:
            _unfinished.append(held)
            if isinstance(error, self._mpi.Exception):
                raise CommunicationError(f"MPI failed on rank {self.rank}: {error}") from None
            raise


def _bytes(memory: Memory, nbytes: int) -> Array:
    assert isinstance(memory, HostMemory)
    return memory.bytes(nbytes)


def _array(memory: Memory, count: int, dtype: DType) -> Array:
    return _bytes(memory, count * dtype.itemsize).view(dtype.numpy)


def _encode(values: Array, op: ReduceOp) -> Array:
    """MPI's min and max keep or drop a NaN by rank order. So floats go as integers, among which NaN wins."""
    if op not in ("min", "max") or values.dtype.kind != "f":
        return values
    keys = _flip_negatives(values.view(f"i{values.itemsize}"))
    keys[np.isnan(values)] = getattr(np.iinfo(keys.dtype), op)
    return keys


def _decode(result: Array, reduced: Array, op: ReduceOp, size: int) -> None:
    if reduced.dtype != result.dtype:
        result.view(reduced.dtype)[:] = _flip_negatives(reduced)
    elif op == "avg":
        parts = result.view(result.real.dtype)
        with np.errstate(all="ignore"):
            parts /= size


def _flip_negatives(bits: Array) -> Array:
    """Map the bits of floats to integers that sort in the same order. It is its own inverse."""
    flipped: Array = bits ^ ((bits >> (8 * bits.itemsize - 1)) & np.iinfo(bits.dtype).max)
    return flipped
