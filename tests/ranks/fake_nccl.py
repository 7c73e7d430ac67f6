"""A stand-in for NCCL on MPI and the CUDA driver, for running the NCCL engine where there is no GPU.

It follows NCCL's manual for nonblocking communicators: work only advances while it is polled, and
messages have no tags. It shows that the engine's logic holds, and nothing about the real library.
"""

import ctypes
import threading
import types

import numpy as np
from cuda.bindings import driver
from mpi4py import MPI

from devaddr.backends.cuda import nccl

SUCCESS, IN_PROGRESS = 0, 7
DTYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "bfloat16"]
OPS = [np.sum, np.prod, np.max, np.min, np.mean]
NAME = bytes(range(128))

comms, pending, batch = {}, {}, []
callers = {}  # by communicator: the thread that still holds the state of its last nonblocking call


def settle(comm):
    """NCCL 2.21 frees that state at the communicator's next use, which only the same thread may make."""
    assert callers.pop(comm, threading.current_thread()) is threading.current_thread()


def copy(function, *arguments):
    stream = arguments[-1]
    assert (function(*arguments), driver.cuStreamSynchronize(stream)) == ((0,), (0,))


def load(pointer, count, dtype, stream):
    array = np.empty(count, DTYPES[dtype])
    copy(driver.cuMemcpyDtoHAsync, array.ctypes.data, pointer, array.nbytes, stream)
    return array


def store(pointer, array, stream):
    copy(driver.cuMemcpyHtoDAsync, pointer, array.ctypes.data, array.nbytes, stream)


def finish(request):
    while not request.Test():
        yield True


def collective(dst, src, count, dtype, comm, stream, result):
    own = load(src, count, dtype, stream)
    rows = np.empty((comms[comm].size, count), own.dtype)
    yield from finish(comms[comm].Iallgather(own.view("u1"), rows.view("u1")))
    with np.errstate(over="ignore"):
        values = result(rows, comms[comm].rank)
    if values is not None:
        store(dst, np.ascontiguousarray(values, own.dtype), stream)


def queued(routine):
    """Its last two arguments are the communicator and the stream."""

    def call(*arguments):
        settle(arguments[-2])
        batch.append((arguments[-2], routine(*arguments)))
        return SUCCESS

    return call


@queued
def ncclAllReduce(src, dst, count, dtype, op, *on):
    return collective(dst, src, count, dtype, *on, lambda rows, rank: OPS[op](rows, 0))


@queued
def ncclReduce(src, dst, count, dtype, op, root, *on):
    return collective(dst, src, count, dtype, *on, lambda rows, rank: OPS[op](rows, 0) if rank == root else None)


@queued
def ncclReduceScatter(src, dst, count, dtype, op, *on):
    total = count * comms[on[0]].size
    return collective(dst, src, total, dtype, *on, lambda rows, rank: OPS[op](rows, 0)[rank * count :][:count])


@queued
def ncclBroadcast(src, dst, count, dtype, root, *on):
    return collective(dst, src, count, dtype, *on, lambda rows, rank: None if rank == root else rows[root])


@queued
def ncclAllGather(src, dst, count, dtype, *on):
    return collective(dst, src, count, dtype, *on, lambda rows, rank: rows)


@queued
def ncclSend(src, count, dtype, peer, comm, stream):
    yield from finish(comms[comm].Issend(load(src, count, dtype, stream).view("u1"), peer))


@queued
def ncclRecv(dst, count, dtype, peer, comm, stream):
    array = np.empty(count, DTYPES[dtype])
    yield from finish(comms[comm].Irecv(array.view("u1"), peer))
    store(dst, array, stream)


def ncclGroupStart():
    return SUCCESS


def ncclGroupEnd():
    while batch:
        comm, routine = batch.pop(0)
        pending[comm].append(routine)
        callers[comm] = threading.current_thread()
    return IN_PROGRESS


def ncclCommGetAsyncError(comm, state):
    pending[comm] = [routine for routine in pending[comm] if next(routine, False)]
    return answer(state, IN_PROGRESS if pending[comm] else SUCCESS)


def answer(pointer, value):
    pointer[0] = value
    return SUCCESS


def create(pointer, comm):
    if comm != MPI.COMM_NULL:
        pointer[0] = handle = len(comms) + 1
        comms[handle], pending[handle], callers[handle] = comm, [], threading.current_thread()
    return IN_PROGRESS


def ncclGetVersion(version):
    return answer(version, nccl.OLDEST)


def ncclGetUniqueId(name):
    ctypes.memmove(name, NAME, len(NAME))
    return SUCCESS


def ncclCommInitRankConfig(comm, size, name, rank, config):
    assert (bytes(name), config[0].blocking, size) == (NAME, 0, MPI.COMM_WORLD.size)
    return create(comm, MPI.COMM_WORLD.Split(0, rank))


def ncclCommSplit(comm, color, key, child, config):
    return create(child, comms[comm].Split(MPI.UNDEFINED if color == -1 else color, key))


def ncclCommUserRank(comm, rank):
    return answer(rank, comms[comm].rank)


def ncclCommCount(comm, size):
    settle(comm)
    return answer(size, comms[comm].size)


def ncclCommFinalize(comm):
    return IN_PROGRESS


def ncclCommDestroy(comm):
    assert not pending.pop(comm)
    return SUCCESS


def ncclCommAbort(comm):
    from mpi4py.run import set_abort_status

    pending["aborted", comm] = pending.pop(comm)  # MPI cannot cancel them
    set_abort_status(1)
    return SUCCESS


def install():
    """Calls go through ctypes, with the argument types that the real library is given."""
    functions = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(globals()[name]) for name, types in nccl.FUNCTIONS.items()
    }
    library = types.SimpleNamespace(**functions, **dict.fromkeys(nccl.EXPLANATIONS, lambda _: b"fake"))
    nccl.library = lambda: library
