"""A driver error at each call of a transfer: the right exception, and no leak, hang or wrong value."""

import contextlib
import gc

import numpy as np
import pytest
from support import (
    MIB,
    OUT_OF_MEMORY,
    PATIENCE,
    assert_holds,
    driver_calls,
    held,
    held_stream,
    libcuda,
    need_simulator,
    places,
    ramp,
    run_script,
    used_elsewhere,
)

import devaddr
from devaddr import DeviceAddress

UNKNOWN = 999
ALLOCATIONS = ("cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemHostAlloc")
CALLS = (
    *ALLOCATIONS, "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync", "cuMemcpyPeerAsync", "cuMemsetD8Async",
    "cuLaunchKernel", "cuEventRecord", "cuEventSynchronize", "cuStreamSynchronize", "cuStreamWaitEvent",
    "cuPointerGetAttributes",
)  # fmt: skip
SMALL, CHUNKED = (2, 5, 3, 2), (1, 1, 1, MIB + 1)


def finish(result):
    return result.wait(PATIENCE) if isinstance(result, devaddr.Task) else result


def in_use(devices):
    """Bytes that cannot be given back. The collector is not run: a failure must not need it."""
    for each in devices:
        each.synchronize(PATIENCE)
        each.empty_cache()
    return [size for stats in map(devaddr.Device.memory_stats, devices) for size in held(stats)]


def failures(prepare, calls):
    """Yield (state, call, code) with each driver call that follows `prepare()` set to fail in turn.

    The first two rounds fail nothing: one fills the caches, and one counts the calls.
    """
    yield prepare(), None, None
    state = prepare()
    before = driver_calls(*calls)
    yield state, None, None
    for call, total in driver_calls(*calls).items():
        for nth in range(1, total - before[call] + 1):
            for code in (UNKNOWN, OUT_OF_MEMORY) if call in ALLOCATIONS else (UNKNOWN,):
                state = prepare()
                libcuda().cudasimFail(call.encode(), nth, code)
                yield state, call, code


@pytest.mark.parametrize("timing", ["sync", "async"])
@pytest.mark.parametrize("route", ["upload", "held upload", "download", "copy", "peer copy"])
@pytest.mark.parametrize(("shape", "dtype", "format"), [(SMALL, "float16", "NC1HWC0"), (CHUNKED, "float32", "NCHW")])
def test_a_driver_error_at_any_call_of_a_transfer_is_raised(device, shape, dtype, format, route, timing):
    need_simulator(device)
    if (route, timing) == ("held upload", "sync"):
        pytest.skip("only async uploads hold")
    values, devices = ramp(shape), places(device)
    source = DeviceAddress.from_host(values, device=devices[-1] if route == "peer copy" else device)
    before = in_use(devices)

    def prepare():
        address = DeviceAddress(shape, dtype, format, device=device)
        if route == "download":
            address.sync_host_to_device(values)
        for each in devices:
            each.empty_cache()
        return address

    def transfer(address):
        if route == "download":
            return getattr(address, f"{timing}_device_to_host")(dtype="float32")
        if "copy" in route:
            return getattr(address, f"{timing}_device_to_device")(source)
        return getattr(address, f"{timing}_host_to_device")(values, **({"hold": True} if "held" in route else {}))

    for address, call, code in failures(prepare, CALLS):
        if code == UNKNOWN:
            with pytest.raises(devaddr.DeviceError, match=f"{call} failed"):
                finish(transfer(address))
            with contextlib.suppress(devaddr.StateError):  # all of the old values, or a refusal
                assert np.array_equal(address.sync_device_to_host(), values * (route == "download")), call
        result = finish(transfer(address))
        if call:
            assert np.array_equal(address.sync_device_to_host() if result is None else result, values), call
        assert values.flags.writeable
        address.free()
    assert call
    assert all(now <= then for now, then in zip(in_use(devices), before))  # earlier garbage may have gone


def test_a_driver_error_at_any_call_of_a_batch_is_raised(device):
    need_simulator(device)
    arrays, before = [ramp(3), ramp(5), ramp(MIB // 8)], in_use([device])

    def round_trip():
        return finish(devaddr.batch_to_host(finish(devaddr.batch_to_device(arrays, device))))

    # How many events a batch needs depends on which of its copies have ended, so those calls are left out.
    for _, call, code in failures(device.empty_cache, (*ALLOCATIONS, "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync")):
        if code == UNKNOWN:
            with pytest.raises(devaddr.DeviceError, match=f"{call} failed"):
                round_trip()
            device.synchronize(PATIENCE)
        np.testing.assert_equal(round_trip(), arrays)
    gc.collect()  # a failed task, its error and the frames of its `wait` are a cycle, which holds the batch
    assert all(now <= then for now, then in zip(in_use([device]), before))


def test_a_write_that_failed_midway_is_unreadable_until_it_is_written_again(device):
    need_simulator(device)
    values = ramp(CHUNKED)
    address, other = (DeviceAddress.from_host(values, device=device) for _ in range(2))
    libcuda().cudasimFail(b"cuMemcpyHtoDAsync", 2, UNKNOWN)
    address.async_host_to_device(-values, hold=True)
    with pytest.raises(devaddr.DeviceError, match="cuMemcpyHtoDAsync"):
        address.sync_device_to_host()  # nobody waited for the task
    for read in (address.read_bytes, address.async_device_to_host, lambda: other.async_device_to_device(address)):
        with pytest.raises(devaddr.StateError, match="failed midway"):
            finish(read())
    address.async_device_to_device(other)
    assert_holds(address, values)


def damaged(device):
    address = DeviceAddress.from_host(ramp(6), device=device)
    libcuda().cudasimFail(b"cuMemcpyHtoDAsync", 1, UNKNOWN)
    with pytest.raises(devaddr.DeviceError):
        address.view(3).sync_host_to_device(ramp(3))
    return address


def test_damage_is_not_hidden_by_work_elsewhere_in_the_storage(device):
    need_simulator(device)
    address = damaged(device)
    with used_elsewhere(address.view(3, offset=12), "r"), pytest.raises(devaddr.StateError, match="failed midway"):
        address.sync_device_to_host()


def test_a_use_block_that_raises_repairs_nothing(device):
    need_simulator(device)
    address = damaged(device)
    with pytest.raises(ZeroDivisionError), address.use(mode="w"):
        raise ZeroDivisionError
    with pytest.raises(devaddr.StateError, match="failed midway"):
        address.sync_device_to_host()


def test_memory_that_was_exported_comes_back_though_the_wait_for_its_consumer_failed_once(device):
    need_simulator(device)
    before = in_use([device])
    DeviceAddress.from_host(ramp(MIB), device=device).__dlpack__()
    device.synchronize(PATIENCE)
    libcuda().cudasimFail(b"cuCtxSynchronize", 1, UNKNOWN)
    with pytest.raises(devaddr.DeviceError, match="cuCtxSynchronize"):
        device.empty_cache()
    assert all(now <= then for now, then in zip(in_use([device]), before))


def test_a_repair_that_is_still_queued_counts_for_the_reads_behind_it(device):
    need_simulator(device)
    address = DeviceAddress.from_host(ramp(3), device=device)
    libcuda().cudasimFail(b"cuMemcpyHtoDAsync", 1, UNKNOWN)
    with pytest.raises(devaddr.DeviceError):
        address.sync_host_to_device(ramp(3))
    with held_stream(device, in_driver=True) as stream:
        address.async_host_to_device(-ramp(3), stream=stream)
        read = address.async_device_to_host()
    assert read.wait().tolist() == [-1, -2, -3]


def test_after_a_sticky_error_every_call_says_so_and_cpu_still_works(device):
    need_simulator(device)
    script = """
        import ctypes
        address = DeviceAddress.from_host([1, 2])
        ctypes.CDLL("libcuda.so.1").cudasimFail(b"cuEventSynchronize", 1, 700)
        for call in (address.async_device_to_host().wait, address.sync_device_to_host, device.synchronize):
            try:
                call()
            except devaddr.DeviceError as error:
                print("ILLEGAL_ADDRESS" in str(error))
        print(np.asarray(DeviceAddress.from_host([1, 2], device="cpu")))
    """
    result = run_script(script, device)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\nTrue\nTrue\n[1 2]\n", "")


def test_a_copy_that_fails_behind_a_failed_event_does_not_run_after_later_writes(device):
    need_simulator(device)
    stream = device.stream()
    source, first, second, target = (DeviceAddress.from_host(ramp(3), device=device) for _ in range(4))
    task = first.async_device_to_device(source, stream=stream)
    second.async_device_to_device(source, stream=stream)
    libcuda().cudasimFail(b"cuEventSynchronize", 1, UNKNOWN)
    with pytest.raises(devaddr.DeviceError):
        task.wait()
    with pytest.raises(devaddr.DeviceError):
        target.async_device_to_device(source, stream=stream).wait()
    target.sync_host_to_device(-ramp(3))
    stream.synchronize(PATIENCE)
    assert_holds(target, -ramp(3))
