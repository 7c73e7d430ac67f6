"""`trace` and `DEVADDR_TRACE`."""

import itertools
import json

import numpy as np
import pytest
from support import MIB, assert_holds, need_cuda, need_kernels, ramp, run_script

import devaddr
from devaddr import DeviceAddress


def events(path, kind=None):
    """Each with the name of its track."""
    found = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in found if event["ph"] == "M"}
    timed = [{**event, "track": tracks[event["tid"]]} for event in found if event["ph"] != "M"]
    return [event for event in timed if kind in (None, event["cat"])]


def test_a_trace_shows_allocations_copies_and_kernels_by_stream(device, tmp_path):
    need_kernels(device)
    values, first, second = ramp((2, 5, 3, 2)), device.stream(), device.stream()
    with devaddr.trace(path := tmp_path / "trace.json"):
        src = DeviceAddress(values.shape, "float32", device=device, name="input")
        dst = DeviceAddress(values.shape, "float16", "NHWC", device=device, name="output")
        src.async_host_to_device(values, stream=first)
        dst.async_device_to_device(src, stream=second).wait()
        src.free()
    assert_holds(dst, values)

    def on(stream):
        return [(each["name"], each["args"]["bytes"]) for each in events(path) if each["track"] in repr(stream)]

    assert on(first) == [("copy input", 240)] and on(second) == [("kernel output", 120)]
    named = [each["args"] for each in events(path, "allocate") if each["args"]["name"]]
    assert named == [{"bytes": 240, "name": "input"}, {"bytes": 120, "name": "output"}]
    assert (f"{device} memory", 256) in [(each["track"], each["args"]["bytes"]) for each in events(path, "free")]


def test_a_batch_is_traced_both_ways(device, tmp_path):
    with devaddr.trace(path := tmp_path / "trace.json"):
        devaddr.batch_to_host(devaddr.batch_to_device([ramp(16), ramp(16)], device).wait()).wait()
    assert sum(each["args"]["bytes"] for each in events(path, "copy")) == 2 * 128


def test_the_spans_of_a_track_never_overlap(device, tmp_path):
    with devaddr.trace(path := tmp_path / "trace.json"):
        address = DeviceAddress.from_host(values := ramp(3 * MIB), device=device)
        assert np.array_equal(address.async_device_to_host().wait(), values)
    assert sum(each["args"]["bytes"] for each in events(path, "copy")) >= 2 * values.nbytes
    spans = sorted((each["tid"], each["ts"], each["dur"]) for each in events(path) if each["ph"] == "X")
    for (track, start, duration), (next_track, next_start, _) in itertools.pairwise(spans):
        assert duration >= 0 and (track != next_track or start + duration <= next_start + 1e-3)


@pytest.mark.parametrize(("host", "own"), [("float32", "float16"), ("float16", "float32")])
def test_the_smaller_representation_crosses_the_bus(device, tmp_path, host, own):
    need_cuda(device)
    need_kernels(device)
    values = ramp(40_000, host)
    with devaddr.trace(path := tmp_path / "trace.json"):
        result = DeviceAddress.from_host(values, own, device=device).sync_device_to_host(dtype=host)
    assert np.array_equal(result, values)
    assert [each["args"]["bytes"] for each in events(path, "copy")] == [80_000] * 2


def test_traces_nest_and_survive_an_exception(device, tmp_path):
    outer, inner = tmp_path / "outer.json", tmp_path / "inner.json"
    with pytest.raises(KeyError), devaddr.trace(outer):
        with devaddr.trace(inner):
            DeviceAddress.from_host(ramp(3), device=device, name="both")
        DeviceAddress.from_host(ramp(3), device=device, name="outer")
        raise KeyError
    assert {each["args"]["name"] for each in events(inner, "copy")} == {"both"}
    assert {each["args"]["name"] for each in events(outer, "copy")} == {"both", "outer"}


def test_a_bad_path_fails_before_the_block(tmp_path):
    with pytest.raises(FileNotFoundError), devaddr.trace(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")


def test_the_environment_variable_traces_a_whole_process_and_marks_nvtx_ranges(device, tmp_path):
    (tmp_path / "nvtx.py").write_text("def start_range(text, domain): return domain, text\nend_range = print\n")
    script = f"""
        import os, sys
        sys.path.insert(0, {str(tmp_path)!r})
        print(os.getpid())
        DeviceAddress((3,), "int8", name="last").async_host_to_device(np.ones(3, "int8"), hold=True)
    """
    result = run_script(script, device, DEVADDR_TRACE=str(tmp_path / "trace-{pid}.json"))
    pid, *ranges = result.stdout.splitlines()
    assert result.stderr == "" and "('devaddr', 'copy last')" in ranges
    assert [each["name"] for each in events(tmp_path / f"trace-{pid}.json", "copy")] == ["copy last"]


def test_a_bad_path_in_the_environment_does_not_stop_the_program(tmp_path):
    result = run_script("print('ran')", "cpu", DEVADDR_TRACE=str(tmp_path / "missing" / "trace.json"))
    assert (result.returncode, result.stdout) == (0, "ran\n") and "DEVADDR_TRACE" in result.stderr
