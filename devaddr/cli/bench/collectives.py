"""Collectives on two ranks of this machine. Each case starts a job that runs this module."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from devaddr import DeviceAddress, distributed
from devaddr.cli.bench import loopback
from devaddr.cli.bench.measure import Call, Case, Options, Result, check
from devaddr.distributed import ProcessGroup
from devaddr.errors import Error

_RANKS, _ROUNDS, _TIMEOUT = 2, 15, 120


def why_not(options: Options) -> str | None:
    return None if loopback.mpiexec() else "it needs mpi4py and mpiexec: pip install 'devaddr[mpi]' mpich"


def all_reduce(group: ProcessGroup, options: Options, directory: str) -> Result:
    from mpi4py import MPI

    ramp = (np.arange((1 << 20 if options.quick else 64 << 20) // 4) % 1000).astype(np.float32)
    address, bare = DeviceAddress.from_host(ramp + group.rank, device=group.device), ramp + group.rank
    results: dict[str, Any] = {"devaddr": address, "mpi4py": bare}
    ways: dict[str, Call] = {
        "devaddr": lambda: group.all_reduce(address).wait(),
        "mpi4py": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bare),
    }
    if has_torch := importlib.util.find_spec("torch") is not None:
        import torch.distributed

        torch.set_num_threads(options.threads)
        store = f"file://{directory}/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=group.rank, world_size=group.size)
        results["gloo"] = torch.from_numpy(bare.copy())
        ways["gloo"] = partial(torch.distributed.all_reduce, results["gloo"])
    for name, way in ways.items():
        way()
        check(name, np.asarray(results[name]), ramp * group.size + sum(range(group.size)))
    times = _best_times(ways, options)
    if has_torch:
        torch.distributed.destroy_process_group()
    return Result(times.pop("devaddr"), times, {})


def grouped(group: ProcessGroup, options: Options, directory: str) -> Result:
    sizes = np.random.default_rng(0).integers(16, 257, 20 if options.quick else 500)
    arrays = [np.arange(size, dtype=np.float32) for size in sizes]
    addresses = [DeviceAddress.from_host(array, device=group.device) for array in arrays]

    def one_by_one() -> None:
        for task in [group.all_reduce(address) for address in addresses]:
            task.wait()

    def as_one() -> None:
        with group.grouped() as task:
            for address in addresses:
                group.all_reduce(address)
        task.wait()

    ways = {"devaddr": as_one, "one by one": one_by_one}
    for done, (name, way) in enumerate(ways.items(), 1):
        way()
        for address, array in zip(addresses, arrays):
            check(name, np.asarray(address), array * group.size**done)
    times = _best_times(ways, options)
    return Result(times.pop("devaddr"), {}, times)


def _best_times(ways: Mapping[str, Call], options: Options) -> dict[str, float]:
    """Ranks must make the same calls, so rounds are counted, not timed. The slowest rank sets the time."""
    from mpi4py import MPI

    best = dict.fromkeys(ways, math.inf)
    for _ in range(1 if options.quick else _ROUNDS):
        for name, way in ways.items():
            MPI.COMM_WORLD.Barrier()
            start = time.perf_counter()
            way()
            best[name] = min(best[name], MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    return best


def _launch(case: str, options: Options) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        program = [sys.executable, "-m", __name__, case, json.dumps(options), directory]
        command = [*(loopback.isolated() or ()), loopback.mpiexec() or "mpiexec", "-n", str(_RANKS), *program]
        job = subprocess.run(
            command, env=os.environ | {"MPIEXEC_TIMEOUT": str(_TIMEOUT)}, capture_output=True, text=True
        )
    if job.returncode:
        raise Error(f"the job failed with status {job.returncode}:\n{job.stderr.strip()}")
    return Result(*json.loads(job.stdout.splitlines()[-1]))


_PROGRAMS: dict[str, Callable[[ProcessGroup, Options, str], Result]] = {"all_reduce": all_reduce, "grouped": grouped}
CASES: dict[str, Case] = {name: partial(_launch, name) for name in _PROGRAMS}

if __name__ == "__main__":
    settings = Options(*json.loads(sys.argv[2]))
    with distributed.init("mpi", device=settings.device, timeout=_TIMEOUT) as world:
        result = _PROGRAMS[sys.argv[1]](world, settings, sys.argv[3])
        if world.rank == 0:
            print(json.dumps(result))
