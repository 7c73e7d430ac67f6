"""One rank of a test job: `main.py SCENARIO BACKEND DEVICE DIRECTORY`. It leaves what it saw in a file."""

import ctypes
import json
import os
import signal
import sys
import time
import traceback
import types
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import devaddr
from devaddr import DeviceAddress, distributed

scenario, backend, device, directory = sys.argv[1:]
warnings.simplefilter("error")
if backend == "fake-nccl":
    import fake_nccl

    fake_nccl.install()
    backend = "nccl"


def init(timeout=60, **options):
    return distributed.init(None if backend == "default" else backend, device=device, timeout=timeout, **options)


def note(group, **seen):
    Path(directory, f"{group.rank}.json").write_text(json.dumps(seen))


def failure(call):
    try:
        call()
    except devaddr.Error as error:
        return f"{type(error).__name__}: {error}"


def suite(brief=False):
    from checks import CHECKS, chosen

    passed = []
    with init() as group:
        for name in chosen(brief):
            check = CHECKS[name]
            try:
                if group.size >= getattr(check, "fewest", 1):
                    check(group)
            except BaseException:
                note(group, failed=traceback.format_exc())
                raise
            passed.append(name)
    with init(check=False) as unchecked:
        for name in ("every_reduction", "uneven_all_to_all", "a_block_is_one_operation"):
            CHECKS[name](unchecked)
        # The same bytes under another shape, which the check would refuse.
        unchecked.all_reduce(ones := DeviceAddress.from_host(np.ones((2, 3) if group.rank else 6), device=group.device))
        assert (np.asarray(ones) == group.size).all()
    uneven = failure(lambda: init(check=group.rank == 0).close())
    note(group, passed=passed, size=group.size, backend=group.backend, device=str(group.device), uneven=uneven)


def brief():
    suite(brief=True)


def late():
    """The last rank never comes. The others catch their errors, and exit as if all were well."""
    patient, group = init(), init(timeout=3)
    if group.rank == group.size - 1:
        time.sleep(600)
    address, start = DeviceAddress.from_host(np.ones(4), device=group.device), time.monotonic()
    first, queued = group.all_reduce(address), group.barrier()
    errors = [failure(first.wait), failure(queued.wait), failure(group.barrier)]
    note(group, errors=errors, seconds=time.monotonic() - start, values=np.asarray(address).tolist())
    if group.size > 2:  # so that both have left their notes before either ends the job
        (patient.recv(address, 1) if group.rank == 0 else patient.send(address, 0)).wait()
        time.sleep(600 * group.rank)


def both_send():
    sound, group = init(), init(timeout=1)
    note(group, error=failure(group.send(DeviceAddress(1, "int8", device=group.device), 1 - group.rank).wait))
    sound.barrier().wait()


def skipped():
    """A call that fails before its turn must not let the next one take its place on the other ranks."""
    from support import held_stream

    sound, group = init(), init()
    address = DeviceAddress(group.rank + 1, "float32", device=group.device)
    with held_stream(group.device) as stream:
        tasks = [group.all_reduce(address, stream=stream), group.all_reduce(address), group.barrier()]
    note(group, errors=[failure(task.wait) for task in tasks[::-1]])
    sound.barrier().wait()


def absent():
    if os.environ["PMI_RANK"] == "1":
        time.sleep(600)
    init(timeout=1)


def die(how):
    group = init(timeout=600)
    note(group, started=True)
    group.barrier().wait()
    if group.rank == 1:
        how()
    group.all_reduce(DeviceAddress(4, "float32", device=group.device)).wait()
    note(group, finished=True)


def killed():
    die(lambda: os.kill(os.getpid(), signal.SIGKILL))


def crashed():
    die(lambda: 1 / 0)


def unwaited():
    """Rank 0 exits with its broadcasts pending: one of a group that it leaves, one of a group that stays open."""
    group = init()
    with init() as left:
        first, second = (DeviceAddress.from_host(np.full(50_000, group.rank + 1), device=group.device) for _ in "12")
        for each, address in (left, first), (group, second):
            time.sleep(0.3 * group.rank)
            each.broadcast(address, 0)
        note(group, total=int(np.sum([np.asarray(first), np.asarray(second)])), backend=group.backend)
        sys.exit(0)


def meeting():
    """As far as NCCL's own start, which is replaced by a note of what it was given."""
    from devaddr.backends.cuda import nccl

    names, joined = [b"second", b"first"], []

    def call(self, function, *arguments):
        if function == "ncclGetUniqueId":
            ctypes.memmove(arguments[0], name := names.pop(), len(name))
            return 0
        _, size, name, rank, _ = arguments
        joined.append([rank, size, bytes(name).rstrip(b"\0").decode()])
        seen.update(joined=joined, device=f"cuda:{int(self._in_context.device)}")
        return 1

    seen = {}
    nccl.library, nccl.explain, nccl.Gpu.__call__ = lambda: None, lambda status: "stopped", call
    for _ in range(2):
        assert "ncclCommInitRankConfig failed" in failure(init)
    assert "mpi4py" not in sys.modules
    note(types.SimpleNamespace(rank=os.environ["RANK"]), **seen)


def large():
    count = 2**31 + 4096
    with init(timeout=200) as group:
        address, seen = DeviceAddress(count, "uint8", device=group.device), []
        places = (0, 2**31 - 1, 2**31, count - 1)
        for call in (
            lambda: group.all_reduce(address.view(count // 8, "uint64")),
            lambda: group.send(address, 0) if group.rank else group.recv(address, 1),
        ):
            for number, place in enumerate(places):
                address.write_bytes(bytes([number + 10 * group.rank + 1]), place)
            call()
            seen.append([address.read_bytes(place, 1)[0] for place in places])
    note(group, seen=seen)


globals()[scenario]()
