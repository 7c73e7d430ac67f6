"""The fake CUDA driver keeps the rules that other tests count on, and a plain `pytest` runs some tests on it."""

import ctypes
import signal
from pathlib import Path

import pytest
from support import background, fake_driver, need_fake, run_python, run_script

QUICK = ["fake_cuda", "cuda_capture", "ordering", "exchange"]
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def test_a_quick_part_of_the_suite_passes_on_the_fake(request):
    if request.config.getoption("device"):
        pytest.skip("runs when no device is named")
    pytest.importorskip("cuda.bindings")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in QUICK]
    options = ["--fake-cuda", "-p", "no:cacheprovider", "-k", "not torch"]  # which takes seconds to import
    result = run_python("-m", "pytest", *options, *files, device="cuda:0")
    assert result.returncode == 0, result.stdout + result.stderr


class Driver:
    """A call returns its result, or raises with the name of its error."""

    def __getattr__(self, name):
        from cuda.bindings import driver

        def call(*args):
            status, *results = getattr(driver, f"cu{name}")(*args)
            if status:
                raise RuntimeError(status.name)
            return int(results[-1]) if results else None

        return call


@pytest.fixture
def cu(device):
    need_fake(device)
    driver = Driver()
    driver.CtxPushCurrent(driver.DevicePrimaryCtxRetain(0))
    yield driver
    driver.CtxPopCurrent()


def fails(error):
    return pytest.raises(RuntimeError, match=f"{error}$")


def read(cu, pointer, stream):
    byte = ctypes.c_uint8()
    cu.MemcpyDtoHAsync(ctypes.addressof(byte), pointer, 1, stream)
    return byte.value


def recorded(cu, stream):
    cu.EventRecord(event := cu.EventCreate(0), stream)
    return event


def test_work_runs_only_when_something_waits_for_it(cu):
    pointer, writer, reader = cu.MemAlloc(1), cu.StreamCreate(1), cu.StreamCreate(1)
    cu.MemsetD8Async(pointer, 7, 1, writer)
    event = recorded(cu, writer)
    cu.MemsetD8Async(pointer, 8, 1, writer)
    assert read(cu, pointer, reader) not in (0, 7, 8)
    cu.StreamWaitEvent(reader, event, 0)
    assert read(cu, pointer, reader) == 7
    cu.CtxSynchronize()
    assert read(cu, pointer, reader) == 8
    cu.MemFree(pointer)


@pytest.mark.parametrize("blocking", [False, True])
def test_only_blocking_streams_are_ordered_with_the_legacy_stream(cu, blocking):
    pointer, stream = cu.MemAlloc(1), cu.StreamCreate(not blocking)
    for byte, writer, reader in ((7, 0, stream), (8, stream, 1)):
        cu.MemsetD8Async(pointer, byte, 1, writer)
        assert (read(cu, pointer, reader) == byte) == blocking
        cu.CtxSynchronize()
    cu.MemFree(pointer)


def test_work_on_freed_memory_is_a_fault(cu):
    pointer = cu.MemAlloc(1)
    with fails("INVALID_VALUE"):
        cu.MemsetD8Async(pointer, 7, 2, 0)
    cu.MemsetD8Async(pointer, 7, 1, 0)
    cu.MemFree(pointer)
    cu.CtxSynchronize()
    assert "was freed" in fake_driver().faults.pop()


def test_a_new_process_has_the_fake_and_cannot_read_device_memory(cu, device):
    script = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        address = DeviceAddress.from_host([1, 2])
        print(address.device, np.asarray(address), flush=True)
        ctypes.string_at(address.ptr, 1)
    """
    result = run_script(script, device)
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, f"{device} [1 2]\n")


HARM = {
    "stream sync": ("UNSUPPORTED", lambda cu, stream, earlier: cu.StreamSynchronize(stream)),
    "device sync": ("UNSUPPORTED", lambda cu, stream, earlier: cu.CtxSynchronize()),
    "event sync": ("CAPTURED_EVENT", lambda cu, stream, earlier: cu.EventSynchronize(recorded(cu, stream))),
    "wait for earlier work": ("ISOLATION", lambda cu, stream, earlier: cu.StreamWaitEvent(stream, earlier, 0)),
    "legacy stream": ("IMPLICIT", lambda cu, stream, earlier: recorded(cu, 1)),
}


@pytest.mark.parametrize("harm", HARM)
def test_what_invalidates_a_capture_in_every_mode(cu, harm):
    error, call = HARM[harm]
    earlier = recorded(cu, stream := cu.StreamCreate(0))
    cu.StreamBeginCapture(stream, RELAXED)
    with fails(error):
        call(cu, stream, earlier)
    with fails("INVALIDATED"):
        cu.StreamEndCapture(stream)


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_a_wait_in_another_thread_breaks_a_global_capture_unless_that_thread_opts_out(cu, mode):
    event, stream = recorded(cu, 1), cu.StreamCreate(1)
    cu.StreamBeginCapture(stream, GLOBAL)
    error = background(lambda: (cu.ThreadExchangeStreamCaptureMode(mode), cu.EventSynchronize(event))).exception()
    assert bool(error) == (mode == GLOBAL) == (cu.StreamIsCapturing(stream) == 2)
    fake_driver().cuStreamEndCapture(stream)


@pytest.mark.parametrize("rejoins", [False, True])
def test_a_stream_that_waits_for_a_captured_event_joins_the_capture(cu, rejoins):
    pointer, origin, other = cu.MemAlloc(1), cu.StreamCreate(1), cu.StreamCreate(1)
    cu.StreamBeginCapture(origin, GLOBAL)
    cu.StreamWaitEvent(other, recorded(cu, origin), 0)
    cu.MemsetD8Async(pointer, 7, 1, other)
    assert cu.StreamIsCapturing(other)
    if rejoins:
        cu.StreamWaitEvent(origin, recorded(cu, other), 0)
        assert cu.GraphGetNodes(cu.StreamEndCapture(origin)) == 1
    else:
        with fails("UNJOINED"):
            cu.StreamEndCapture(origin)
    assert read(cu, pointer, other) != 7
    cu.MemFree(pointer)
