"""`init`: reads the launcher's environment variables, and chooses the engine."""

from __future__ import annotations

import itertools
import numbers
import os
import sys
from datetime import timedelta
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from devaddr.distributed import mpi
from devaddr.distributed.engine import Engine
from devaddr.distributed.errors import CommunicationError
from devaddr.distributed.group import ProcessGroup, wait_for_ranks
from devaddr.distributed.local import LocalEngine
from devaddr.distributed.wire import host_copy
from devaddr.errors import ArgumentError
from devaddr.runtime import registry
from devaddr.runtime.device import Device
from devaddr.runtime.registry import DeviceLike

_DEFAULT_TIMEOUT = 600.0

# The variables for rank, size and local rank. Inner launchers come first: torchrun may run under srun.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpiexec", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)

_rendezvous = itertools.count()


class _Launch(NamedTuple):
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def init(
    backend: Literal["mpi", "nccl"] | None = None,
    *,
    device: DeviceLike = None,
    timeout: float | timedelta | None = None,
    check: bool = True,
) -> ProcessGroup:
    """Join the processes that the launcher started. Every one of them must call this.

    The default backend is MPI under `mpiexec` and NCCL under `torchrun`; a process alone needs neither.
    A `device` with no index, like the default one, stands for this rank's own among those of its kind.
    No wait for another rank lasts longer than `timeout`, by default 600 seconds. With `check`, ranks
    compare their calls before any data moves.
    """
    if backend not in (None, "mpi", "nccl"):
        raise ArgumentError(f"backend={backend!r} is not 'mpi', 'nccl' or None")
    launch, seconds = _launch(), _seconds(timeout)
    own = _own_device(device, launch.local_rank)
    group = ProcessGroup(_engine(backend, launch, own, seconds), own, bool(check))
    wait_for_ranks(group)
    return group


def _launch() -> _Launch:
    for launcher, rank, size, local_rank in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            texts = os.environ[rank], os.environ[size], os.environ.get(local_rank, os.environ[rank])
            if not all(map(str.isdecimal, texts)) or int(texts[0]) >= int(texts[1]):
                raise ArgumentError(f"{rank}, {size} and {local_rank} are {texts}, which is no rank of a job")
            return _Launch(launcher, *map(int, texts))
    return _Launch()


def _seconds(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return _DEFAULT_TIMEOUT
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"timeout={timeout!r} is not a positive number of seconds")
    return min(float(seconds), 1e9)


def _own_device(spec: DeviceLike, local_rank: int) -> Device:
    device = registry.device(spec)
    if ":" in str(os.environ.get("DEVADDR_DEVICE", "") if spec is None else spec):
        return device
    kind = str(device).partition(":")[0]
    return registry.device(f"{kind}:{local_rank % registry.probe(kind)[0]}")


def _engine(backend: str | None, launch: _Launch, device: Device, timeout: float) -> Engine:
    under_mpi = launch.launcher != "torchrun" and (
        launch.size > 1 or "PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules
    )
    if backend == "mpi" or (backend is None and under_mpi):
        return _mpi_world(launch, timeout)
    if backend is None and launch.size == 1:
        return LocalEngine(0, 1, device, timeout)

    from devaddr.distributed import nccl

    if not under_mpi:
        from_first = partial(_through_store, launch, timeout) if launch.size > 1 else bytes
        return nccl.world(launch.rank, launch.size, device, timeout, from_first)
    helper = _mpi_world(launch, timeout)
    try:
        engine = nccl.world(helper.rank, helper.size, device, timeout, partial(_through_mpi, helper))
    except BaseException as error:
        helper.abort(str(error))
        raise
    helper.close()
    return engine


def _mpi_world(launch: _Launch, timeout: float) -> Engine:
    if launch.launcher == "torchrun" and launch.size > 1 and not {"PMI_RANK", "PMIX_RANK"} & os.environ.keys():
        raise CommunicationError("MPI does not start under torchrun; use mpiexec, or backend='nccl'")
    engine = mpi.world(timeout, launched=launch.size > 1)
    if engine.size < launch.size:
        raise CommunicationError(
            f"{launch.launcher} started {launch.size} ranks, but MPI sees {engine.size}; "
            "use the launcher of the MPI library that mpi4py loads"
        )
    return engine


def _through_mpi(engine: Engine, data: bytes) -> bytes:
    memory = host_copy(data)
    engine.broadcast(memory, len(data), 0)
    return memory.bytes(len(data)).tobytes()


def _through_store(launch: _Launch, timeout: float, data: bytes) -> bytes:
    key = f"devaddr/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rendezvous)}"
    try:
        store = _store(timeout)
        if launch.rank == 0:
            store.set(key, data)
        store.wait([key], timedelta(seconds=timeout))
        return bytes(store.get(key))
    except (ImportError, RuntimeError, ValueError) as error:
        raise CommunicationError(f"rank {launch.rank} did not meet rank 0 through torchrun's store: {error}") from None


@cache  # where rank 0 serves the store, it must outlive the call
def _store(timeout: float) -> Any:
    from torch.distributed import rendezvous

    return next(rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
