"""`dump`, `load_dump` and the recorder."""

import ast
import gc
import os
import re
import signal
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import oracle
import pytest
from support import held_stream, run_script

import devaddr
from devaddr import DeviceAddress, Format, debug, load_dump
from devaddr.transfer import dumping

X = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)
FIXTURES = Path(__file__).parent / "fixtures"
HOSTILE = [
    "a/b:0",
    "a_b_0",
    "A_B_0",
    "../x",
    "..",
    "",
    "/etc/x",
    "n" * 400,
    "n" * 399 + "m",
    "é\0\n",
    "\ud800",
    "x#1.0",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")


def described(address):
    return address.shape, address.dtype, address.format, address.name, address.read_bytes()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        ("float16", "NC1HWC0"),
        ("bfloat16", Format("FRACTAL_Z", groups=2)),
        ("int4", "FRACTAL_NZ"),
        ("float4_e2m1fn", "DefaultFormat"),
        ("complex64", "NHWC"),
        ("bool", "DefaultFormat"),
    ],
)
def test_numpy_opens_a_dump_and_it_loads_back(device, dtype, format, raw):
    values = (3 * X).astype(getattr(ml_dtypes, dtype, dtype))
    address = DeviceAddress.from_host(values, format=format, device=device, name="x")
    assert address.dump("conv1.in", raw=raw) == Path("conv1.in.npy")
    plain = np.load("conv1.in.npy", allow_pickle=False)
    if raw:
        assert plain.tobytes() == address.read_bytes()
    else:
        assert plain.dtype.kind != "V" and plain.tolist() == values.astype(plain.dtype).tolist()
    assert described(load_dump("conv1.in", device=device)) == described(address)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_every_bit_pattern_survives_widening(device, dtype):
    size = np.dtype(getattr(ml_dtypes, dtype)).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(getattr(ml_dtypes, dtype))
    path = DeviceAddress.from_host(values, device=device).dump("all")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.load(path), values.astype(np.float32), strict=True)
    assert load_dump(path, device=device).read_bytes() == values.tobytes()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("values", [np.float32(3), np.zeros((0, 2), ml_dtypes.bfloat16), [["né", ""]]], ids=repr)
def test_scalars_empty_tensors_and_strings(device, values, raw):
    address = DeviceAddress.from_host(values, device=device)
    assert described(load_dump(address.dump("x", raw=raw), device=device)) == described(address)
    assert debug.diff("x.npy", address) and debug.stats("x.npy").count == np.size(values)


def test_an_unwritten_address_dumps_zeros_and_stays_unallocated(device):
    address = DeviceAddress(X.shape, "float16", "NC1HWC0", device=device)
    assert not np.load(address.dump("a")).any() and not np.load(address.dump("b", raw=True)).any()
    assert address.location == "none"


def test_dtype_rounds_before_it_widens(device):
    path = DeviceAddress.from_host(X, device=device).dump("x", dtype="bfloat16")
    np.testing.assert_array_equal(np.load(path), X.astype(ml_dtypes.bfloat16).astype(np.float32), strict=True)
    assert load_dump(path, device=device).dtype == ml_dtypes.bfloat16


def test_a_raw_dump_keeps_dirty_padding(device):
    address = DeviceAddress.from_host(X, "float16", "NC1HWC0", device=device)
    address.write_bytes(np.float16([7, -0.0]), offset=2 * 3)
    address.dump("raw", raw=True)
    loaded = load_dump("raw", device=device)
    assert loaded.read_bytes() == address.read_bytes()
    assert [debug.stats(x).nonzero_padding for x in (address, "raw.npy", address.dump("plain"))] == [2, 2, None]
    assert debug.stats(loaded.__copy__()).nonzero_padding == 0


@pytest.mark.parametrize("tier", ["host", "file"])
def test_offloaded_data_is_read_where_it_lies(device, tier):
    address = DeviceAddress.from_host(X, "float16", "NC1HWC0", device=device)
    address.offload(tier).wait()
    device.set_memory_limit(0)
    try:
        np.testing.assert_array_equal(np.load(address.dump("x")), X.astype(np.float16))
        with debug.Recorder("run") as recorder:
            recorder.record(address, "x")
        assert debug.diff(address, "run", rtol=0)
    finally:
        device.set_memory_limit()
    assert address.location == tier


def test_a_large_dump_is_streamed():
    address = DeviceAddress((12, 17, 256, 256), "bfloat16", "NC1HWC0", device="cpu")
    values = np.broadcast_to(np.arange(256, dtype=np.float32), address.shape)
    address.sync_host_to_device(values)
    tracemalloc.start()
    try:
        address.dump("x")
        assert debug.stats(address).mean == 127.5
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert np.array_equal(np.load("x.npy", "r"), values)


def test_a_failed_dump_leaves_the_old_file(device, monkeypatch):
    address = DeviceAddress.from_host(X, device=device)
    before = address.dump("x").read_bytes()
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: 0 if at else real(fd, data, at))
    with pytest.raises(OSError):
        address.dump("x")
    assert os.listdir() == ["x.npy"] and Path("x.npy").read_bytes() == before


def test_any_name_gets_a_file_of_its_own_inside_the_directory():
    os.mkdir("dumps")
    with debug.Recorder("run") as recorder:
        for number, name in enumerate(HOSTILE):
            address = DeviceAddress.from_host(number, device="cpu", name=name)
            assert address.dump("dumps").parent == Path("dumps")
            recorder.record(address)
    assert sorted(os.listdir()) == ["dumps", "run"]
    assert len({name.lower() for name in os.listdir("dumps")}) == len(HOSTILE)
    expected = {name: number for number, name in enumerate(HOSTILE)}
    for folder in ("dumps", "run"):
        assert {name: stats.min for name, stats in debug.stats(folder).items()} == expected


def test_load_dump_reads_numpys_files_and_refuses_pickles():
    np.save("f.npy", np.asfortranarray(X, ">f8"))
    np.testing.assert_array_equal(load_dump("f.npy", device="cpu"), X)
    np.save("p.npy", np.array([{}]))
    with pytest.raises(devaddr.FileFormatError, match=r"p\.npy.*pickled"):
        load_dump("p.npy", device="cpu")


def test_files_of_version_1_still_open():
    values = np.arange(-6, 6).reshape(1, 3, 2, 2)
    for name in ("dump-v1.npy", "dump-raw-v1.npy"):
        address = load_dump(FIXTURES / name, device="cpu")
        assert address.read_bytes() == oracle.image(values.astype(ml_dtypes.bfloat16), "NC1HWC0")
        assert (address.shape, address.format, address.name) == (values.shape, "NC1HWC0", "conv/1")
    for name in ("run-v1", "run-stats-v1"):
        found = {name: stats.mean for name, stats in debug.stats(FIXTURES / name).items()}
        assert list(found.items()) == [("conv/1 (step 0)", -0.5), ("bias:1 (step 0)", 2), ("conv/1 (step 1)", -0.5)]


@pytest.mark.parametrize("directory", [None, "run"])
def test_a_record_is_the_value_at_the_call(device, directory):
    address, array = DeviceAddress.from_host(X, "float16", "NC1HWC0", device=device, name="address"), X.copy()
    with debug.Recorder(directory) as recorder:
        with held_stream(device) as stream:
            address.async_host_to_device(2 * X, stream=stream)
            recorder.record(address)
            recorder.record(array[:, ::-1], "array")
            address.async_host_to_device(0 * X)
            array[:] = 0
        address.free()
    np.testing.assert_array_equal(recorder.get("address"), (2 * X).astype(np.float16), strict=True)
    np.testing.assert_array_equal(recorder.get("array"), X[:, ::-1], strict=True)


@pytest.mark.parametrize("directory", [None, "run"])
def test_steps_slots_force_and_the_previous_value(directory):
    with debug.Recorder(directory, keep_previous=True) as recorder:
        with pytest.warns(RuntimeWarning, match="dropped"):
            assert [recorder.record(1, "x"), recorder.record(2, "x")] == [True, False]
        assert recorder.record(3, "x", slot=1)
        assert recorder.get("x") == 1
        with pytest.raises(KeyError, match="before this step"):
            recorder.get("x", previous=True)
        assert recorder.step() == 1
        recorder.record(4, "x")
        recorder.record(5, "x", force=True)
        recorder.record(6, "x", graph=2)
        got = [recorder.get("x", **which) for which in ({}, {"previous": True}, {"slot": 1}, {"graph": 2})]
        assert got == [5, 1, 3, 6]
        assert [stats.max for stats in debug.stats(recorder).values()] == [1, 3, 5, 6]
    with pytest.raises(devaddr.StateError, match="closed"):
        recorder.record(1, "y")


def test_filters():
    with debug.Recorder("run", names=["conv*", re.compile("bias$")], steps=range(1, 10**12, 2)) as recorder:
        for _ in range(4):
            for name in ("fc.bias", "relu", "conv1"):
                recorder.record(X, name)
            recorder.step()
    assert list(debug.stats("run")) == [f"{name} (step {step})" for step in (1, 3) for name in ("fc.bias", "conv1")]


def test_statistics_alone_are_kept_and_compared():
    with debug.Recorder("run", stats_only=True) as recorder:
        recorder.record(X, "x")
    assert recorder.get("x") == debug.stats("run")["x"] == debug.stats(X)
    assert not list(Path().rglob("*.npy"))
    assert debug.diff("run", {"x": X.astype(np.float16)})
    assert "max is" in str(debug.diff("run", {"x": 2 * X}))
    journal = Path("run/rank_0/devaddr-run.jsonl")
    journal.write_text(journal.read_text() + '{"place": {"na')
    assert list(debug.stats("run")) == ["x"]
    journal.write_text('{"version": 2}\n')
    with pytest.raises(devaddr.FileFormatError, match="upgrade"):
        debug.stats("run")


def test_ranks_and_runs_do_not_overwrite_each_other(monkeypatch):
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        with debug.Recorder("run") as recorder:
            recorder.record(rank, "x")
    with pytest.raises(devaddr.ArgumentError, match="holds a run already"):
        debug.Recorder("run")
    assert {name: stats.max for name, stats in debug.stats("run").items()} == {"x (rank 0)": 0, "x (rank 1)": 1}


def test_a_slow_disk_holds_the_caller_back(monkeypatch):
    gate, real, array = threading.Event(), dumping.write, np.zeros(600, np.uint8)
    monkeypatch.setattr("devaddr.debug.recorder.IN_MEMORY", 1500)
    monkeypatch.setattr(dumping, "write", lambda *args: gate.wait(30) and real(*args))
    with debug.Recorder("run") as recorder:
        assert recorder.record(array, "a") and recorder.record(array, "b")
        third = threading.Thread(target=recorder.record, args=(array, "c"))
        third.start()
        third.join(0.05)
        waited = third.is_alive()
        gate.set()
        third.join()
        recorder.record(np.ones(2000, np.uint8), "too large to copy")
    assert waited and [stats.max for stats in debug.stats("run").values()] == [0, 0, 0, 1]


def test_a_failed_write_is_raised():
    recorder = debug.Recorder("run")
    Path("run/rank_0/step_0").touch()
    recorder.record(X, "x")
    with pytest.raises(OSError, match="step_0"):
        recorder.close()


def test_a_killed_run_opens_up_to_its_last_whole_tensor():
    source = """
        import os, signal
        recorder = devaddr.debug.Recorder("run")
        recorder.record(np.ones(3), "whole")
        recorder.get("whole")
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        recorder.record(np.ones(3), "torn")
        recorder.close()
    """
    assert run_script(source, "cpu").returncode == -signal.SIGKILL
    assert list(debug.stats("run")) == ["whole"]


def test_tensors_of_torch_are_recorded():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True).transpose(1, 2)
    with debug.Recorder() as recorder:
        recorder.record(tensor, "t")
    np.testing.assert_array_equal(recorder.get("t"), X.astype(ml_dtypes.bfloat16).swapaxes(1, 2), strict=True)
    assert debug.diff(tensor, X.swapaxes(1, 2))


def test_a_dump_loads_though_a_finalizer_parses_python_in_the_middle_of_its_header(tmp_path):
    path, parsed = DeviceAddress.from_host([1, 2], device="cpu").dump(tmp_path / "x"), []

    def parse_once(phase, _):
        if not parsed and sys._getframe(1).f_code is ast.parse.__code__:
            parsed.append(ast.parse("[[1]]"))

    thresholds = gc.get_threshold()
    gc.callbacks.append(parse_once), gc.set_threshold(5)
    try:
        assert np.asarray(load_dump(path, device="cpu")).tolist() == [1, 2]
    finally:
        gc.callbacks.remove(parse_once), gc.set_threshold(*thresholds)
