"""Collectives: alone in this process, and with --ranks in real jobs, which never leave the loopback interface."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks.checks import CHECKS, chosen
from support import PATIENCE, assert_holds, is_cuda, need_cuda, need_simulator, run_script
from test_interrupts import broken_into, ctrl_c

import devaddr
from devaddr import ArgumentError, DeviceAddress, DTypeError, FormatError, ShapeError, StateError, distributed
from devaddr.cli.bench import loopback

MAIN = Path(__file__).parent / "ranks" / "main.py"
EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "data_parallel.py"


@pytest.fixture
def group(device):
    with distributed.init(device=device) as group:
        yield group


@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if not hasattr(check, "fewest")])
def test_a_process_alone_is_a_group_of_one(group, name):
    assert (group.rank, group.size, group.backend) == (0, 1, "local")
    CHECKS[name](group)


def test_bad_arguments_are_refused_at_the_call(group, device):
    def new(shape=(4, 3), dtype="float32", format="DefaultFormat"):
        return DeviceAddress(shape, dtype, format, device=device)

    address, tiles, freed = new(), new((32, 32, 1, 1), format="FRACTAL_Z"), new()
    address.sync_host_to_device(np.ones((4, 3)))
    freed.free()
    for error, text, call in [
        (DTypeError, "must be a DeviceAddress, not ndarray", lambda: group.all_reduce(np.ones(3))),
        (DTypeError, "strings", lambda: group.broadcast(new(dtype="string"), 0)),
        (StateError, "freed", lambda: group.all_reduce(freed)),
        (ArgumentError, "op='mean' is not one of", lambda: group.all_reduce(address, "mean")),
        (DTypeError, "average does not fit int32", lambda: group.all_reduce(new(dtype="int32"), "avg")),
        (DTypeError, "no order", lambda: group.all_reduce(new(dtype="complex64"), "max")),
        (DTypeError, "no zero", lambda: group.all_reduce(new(dtype="float8_e8m0fnu"))),
        (ArgumentError, "src=1 is not a rank", lambda: group.broadcast(address, 1)),
        (ArgumentError, "dst=-1 is not a rank", lambda: group.reduce(address, -1)),
        (ShapeError, r"\(5, 3\), expected \(4, 3\) or \(1, 4, 3\)", lambda: group.all_gather(new((5, 3)), address)),
        (DTypeError, "is int32, expected float32", lambda: group.all_gather(new(dtype="int32"), address)),
        (FormatError, "do not convert", lambda: group.all_gather(new(format="FRACTAL_NZ"), address)),
        (ShapeError, "has 2 addresses", lambda: group.scatter(address, [new(), new()])),
        (DTypeError, "output must be", lambda: group.gather(address)),
        (FormatError, "FRACTAL_Z interleaves", lambda: group.all_gather(tiles, tiles)),
        (ShapeError, "add up to the 4 rows", lambda: group.all_to_all(new(), address, [3])),
        (ShapeError, "scalar", lambda: group.all_to_all(new(()), new(()))),
        (ShapeError, "pass the end", lambda: group.send(address, 0, offset=10, count=3)),
        (ShapeError, "two to a byte", lambda: group.recv(new(dtype="int4"), 0, offset=1)),
        (FormatError, "not contiguous in FRACTAL_Z", lambda: group.send(tiles, 0, count=3)),
        (ArgumentError, "only within grouped", lambda: group.send(address, 0)),
        (ArgumentError, "color=-1", lambda: group.split(-1)),
        (ArgumentError, "stream", lambda: group.barrier(stream="fast")),
        (ArgumentError, "backend='gloo'", lambda: distributed.init("gloo")),
        (ArgumentError, "timeout=0", lambda: distributed.init(timeout=0)),
        (devaddr.DeviceError, "NCCL needs a CUDA device", lambda: distributed.init("nccl", device="cpu")),
    ]:
        with pytest.raises(error, match=text):
            call()
    group.all_reduce(address).wait()
    assert_holds(address, 1)


def test_collectives_leave_no_memory_behind(group, device):
    before = device.memory_stats().allocated
    with DeviceAddress(1000, "float8_e5m2", device=device) as address:
        group.all_reduce(address)
    group.barrier().wait()
    assert device.memory_stats().allocated <= before


def test_ctrl_c_in_a_call_leaves_the_group_in_step():
    with distributed.init(device="cpu") as group:
        for step in itertools.count():
            reached = broken_into(group.barrier, step, ctrl_c)
            group.barrier().wait(PATIENCE)
            if not reached:
                break
    assert step > 10


def test_a_launched_process_never_carries_on_alone():
    script = """
        import sys
        sys.modules["mpi4py"] = None
        assert "devaddr.distributed" not in sys.modules
        devaddr.distributed.init()
    """
    result = run_script(script, "cpu", PMI_RANK="0", PMI_SIZE="2")
    assert "CommunicationError: MPI cannot be loaded" in result.stderr and "devaddr[mpi]" in result.stderr


@pytest.fixture
def launch(request):
    """Runs a command on a network of its own. With --ranks, what is missing for that is a failure."""
    if not request.config.getoption("ranks"):
        pytest.skip("needs --ranks")
    assert loopback.mpiexec(), "install 'devaddr[mpi]' and an MPI library"
    assert loopback.isolated(), "`unshare -n` is not allowed here"

    def launch(*command, **environment):
        command = [*loopback.isolated(), *map(str, command)]
        environment["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin
        options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **options) as process:
            try:
                output = process.communicate(timeout=4 * PATIENCE)
            finally:
                process.terminate()  # which a launcher passes on to its ranks
        return subprocess.CompletedProcess(command, process.returncode, *output)

    return launch


@pytest.fixture
def job(launch, device, tmp_path):
    """Runs a scenario of ranks/main.py, and returns the finished launcher and each rank's notes."""

    def job(scenario, size, backend="default", launcher=None):
        launcher = [loopback.mpiexec(), "-n", size, sys.executable] if launcher is None else launcher
        result = launch(*launcher, MAIN, scenario, backend, str(device).partition(":")[0], tmp_path)
        return result, [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]

    return job


def torchrun(size):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={size}"]


def assert_suite_passed(result, notes, size, backend, device, brief=False):
    assert not [note for note in notes if "failed" in note], "\n".join(note.get("failed", "") for note in notes)
    assert (result.returncode, len(notes)) == (0, size), result.stderr
    assert "Traceback" not in result.stderr
    own = [str(each) for each in devaddr.devices() if str(each).partition(":")[0] == str(device).partition(":")[0]]
    for rank, note in enumerate(notes):
        assert (note["passed"], note["size"], note["backend"]) == (chosen(brief), size, backend)
        assert note["device"] == own[rank % len(own)]
        assert size == 1 or "check is True on rank 0 but False on rank" in note["uneven"]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_operation_over_mpi(job, device, size):
    brief = size != (3 if device == "cpu" else 2)  # it takes three ranks to see how sums are rounded
    assert_suite_passed(*job("brief" if brief else "suite", size), size, "mpi", device, brief)


def test_mpi_needs_no_launcher(job, device):
    if device != "cpu":
        pytest.skip("starting does not depend on the device")
    result, notes = job("unwaited", 1, "mpi", [sys.executable])
    assert (result.returncode, notes) == (0, [{"total": 100_000, "backend": "mpi"}]), result.stderr


def test_the_nccl_engine_on_a_stand_in(job, device):
    need_simulator(device)
    assert_suite_passed(*job("suite", 2, "fake-nccl"), 2, "nccl", device)


@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun"])
def test_every_operation_over_nccl(job, device, simulated, launcher):
    need_cuda(device)
    if simulated:
        pytest.skip("NCCL needs real GPUs")
    size = min(sum(map(is_cuda, devaddr.devices())), 4)
    result = job("suite", size, "nccl", torchrun(size) if launcher == "torchrun" else None)
    assert_suite_passed(*result, size, "nccl", device)


def test_torchrun_carries_the_name_of_an_nccl_group(job, device):
    need_simulator(device)
    result, notes = job("meeting", 2, launcher=torchrun(2))
    assert result.returncode == 0, result.stderr
    assert notes == [{"joined": [[rank, 2, "first"], [rank, 2, "second"]], "device": f"cuda:{rank}"} for rank in (0, 1)]


@pytest.mark.parametrize("backend", ["mpi", "fake-nccl"])
def test_a_late_rank_ends_in_errors_and_an_aborted_job(job, device, backend):
    if backend != "mpi":
        need_simulator(device)
    size = 3 if device == "cpu" else 2
    result, notes = job("late", size, backend)
    assert result.returncode != 0 and len(notes) == size - 1, result.stderr
    for rank, note in enumerate(notes):
        first, *later = note["errors"]
        assert first.startswith(f"CommunicationError: all_reduce: rank {rank} of {size} timed out after 3 s")
        assert all("the group is broken: all_reduce failed" in error for error in later)
        assert 3 <= note["seconds"] < PATIENCE and note["values"] == [1] * 4


@pytest.mark.parametrize("how", ["killed", "crashed"])
def test_a_dead_rank_ends_the_job(job, how):
    result, notes = job(how, 2)
    assert result.returncode != 0 and notes == [{"started": True}] * 2
    assert how == "killed" or "ZeroDivisionError" in result.stderr


def test_two_ranks_that_both_send_are_told_so(job):
    result, notes = job("both_send", 2)
    assert len(notes) == 2, result.stderr
    for rank, note in enumerate(notes):
        assert note["error"].startswith("CommunicationError: send: ")
        assert f"(rank {1 - rank} made the same call)" in note["error"]


def test_a_rank_that_skipped_a_call_goes_no_further(job):
    result, notes = job("skipped", 2)
    assert len(notes) == 2, result.stderr
    for note in notes:
        assert "out of step" in note["errors"][0] and all("shape is (1,)" in error for error in note["errors"][1:])


def test_a_rank_that_never_starts_ends_the_job(job, device):
    if device != "cpu":
        pytest.skip("starting does not depend on the device")
    result, _ = job("absent", 2)
    assert result.returncode != 0 and "Timeout (0:00:01)" in result.stderr


def test_a_rank_finishes_its_operations_before_it_exits(job):
    result, notes = job("unwaited", 2)
    assert (result.returncode, notes) == (0, [{"total": 100_000, "backend": "mpi"}] * 2), result.stderr


def test_more_than_two_gibibytes(job, device, request):
    if device != "cpu" and not request.config.getoption("large"):
        pytest.skip("needs --large")
    result, notes = job("large", 2)
    expected = {"seen": [[12, 14, 16, 18], [11, 12, 13, 14]]}
    assert (result.returncode, notes) == (0, [expected] * 2), result.stderr


def test_the_example_trains_as_one_process_does(launch, device, tmp_path):
    for size, launcher in ((1, []), (4, [loopback.mpiexec(), "-n", 4])):
        result = launch(*launcher, sys.executable, EXAMPLE, tmp_path / f"{size}.npz", DEVADDR_DEVICE=str(device))
        assert result.returncode == 0, result.stderr
        first, *_, last = (float(line.split()[-1]) for line in result.stdout.splitlines())
        assert last < first / 4
    with np.load(tmp_path / "1.npz") as alone, np.load(tmp_path / "4.npz") as together:
        assert len(alone) == 4
        for name in alone:
            np.testing.assert_allclose(together[name], alone[name], rtol=1e-9, atol=1e-12)


def test_the_benchmark_runs(launch, device):
    if device != "cpu":
        pytest.skip("its peers run on cpu")
    result = launch(sys.executable, "-m", "devaddr", "bench", "distributed", "--quick", "--json", "--device", device)
    assert result.returncode == 0, result.stderr
    cases = json.loads(result.stdout)["suites"]["distributed"]["cases"]
    assert set(cases["all_reduce"]["ratios"]) == {"mpi4py", *["gloo"] * bool(importlib.util.find_spec("torch"))}
    assert set(cases["grouped"]["ratios"]) == {"one by one"}
