"""Streams, tasks, and the host buffers of asynchronous copies."""

import asyncio
import contextlib
import gc
import signal
import threading
import warnings
import weakref

import numpy as np
import pytest
from support import (
    GLANCE,
    MIB,
    PATIENCE,
    assert_holds,
    background,
    eventually,
    held_stream,
    hold,
    places,
    ramp,
    settled,
    still_running,
    tiled,
)

import devaddr
from devaddr import DeviceAddress


@pytest.fixture
def address(device):
    return DeviceAddress.from_host(np.float32([1, 2, 3]), device=device)


@pytest.mark.parametrize("in_driver", [False, True])
def test_all_three_calls_return_before_their_copy_runs(device, address, in_driver):
    other, out = DeviceAddress.from_host(np.zeros(3, np.float32), device=device), np.zeros(3, np.float32)
    with held_stream(device, in_driver) as stream:
        tasks = [
            address.async_host_to_device(np.float32([4, 5, 6]), stream=stream),
            other.async_device_to_device(address, stream=stream),
            other.async_device_to_host(out, stream=stream),
        ]
        with pytest.raises(TimeoutError):
            tasks[-1].wait(GLANCE)
        assert not any(task.done() for task in tasks) and not out.any()
        assert repr(tasks[0]) == "<Task running>"
    assert tasks[2].wait() is out and out.tolist() == [4, 5, 6]
    assert [task.wait(0) for task in tasks[:2]] == [None, None]


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_async_calls_cast_and_change_formats(device, pinned, held):
    values = ramp((2, 17, 3, 2))
    empty = device.pinned_empty if pinned else np.empty
    source, out = empty((2, 3, 2, 17), "float32"), empty((2, 17, 3, 4), "float32")
    source[...], out[...] = values.transpose(0, 2, 3, 1), -1
    first = DeviceAddress(values.shape, "float16", "NC1HWC0", device=device)
    second = DeviceAddress(values.shape, "float32", "NHWC", device=device)
    first.async_host_to_device(source, host_format="NHWC", hold=held)
    second.async_device_to_device(first)
    second.async_device_to_host(out[..., ::2]).wait()
    np.testing.assert_array_equal(out[..., ::2], values)
    assert (out[..., 1::2] == -1).all()
    assert first.read_bytes() == tiled(values.astype("float16")).tobytes()
    np.testing.assert_array_equal(first.async_device_to_host(dtype="float64", host_format="NHWC").wait(), source)


@pytest.mark.parametrize("held", [False, True])
def test_copies_of_many_chunks_arrive_whole_between_all_places(device, held):
    values = np.arange(9 * MIB + 5, dtype=np.int32)[::-1]
    last = DeviceAddress(values.shape, "int32", device=device)
    last.async_host_to_device(values, hold=held)
    for place in reversed(places(device)):
        last, src = DeviceAddress(values.shape, "int32", device=place), last
        last.async_device_to_device(src)
    assert np.array_equal(last.async_device_to_host().wait(), values)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors_travel_too(device, shape):
    first, second = (DeviceAddress(shape, "float32", device=device) for _ in range(2))
    first.async_host_to_device(np.full(shape, 5, np.float32))
    second.async_device_to_device(first)
    np.testing.assert_array_equal(second.async_device_to_host().wait(), np.full(shape, 5, np.float32), strict=True)


@pytest.mark.parametrize("pinned", [False, True])
def test_the_source_may_change_as_soon_as_the_call_returns(device, address, pinned):
    source = (device.pinned_empty if pinned else np.empty)((3,), "float32")
    source[:] = 7
    with held_stream(device, in_driver=True) as stream:
        address.async_host_to_device(source, stream=stream)
        source[:] = 0
    assert_holds(address, 7)


def test_a_held_source_is_read_only_until_its_last_copy_ends(device, address):
    source, other = np.full(3, 7, np.float32), DeviceAddress((3,), "float32", device=device)
    with held_stream(device) as stream:
        slow = address.async_host_to_device(source, stream=stream, hold=True)
        other.async_host_to_device(source, stream=device.stream(), hold=True).wait(PATIENCE)
        with pytest.raises(ValueError, match="read-only"):
            source[0] = 0
    slow.wait()
    source[0] = 0
    assert_holds(address, 7)


def test_hold_leaves_the_flag_as_it_was_even_when_the_call_is_refused(address):
    frozen, good = np.frombuffer(bytes(12), np.float32), np.ones(3, np.float32)
    address.async_host_to_device(frozen, hold=True).wait()
    with pytest.raises(devaddr.ArgumentError):
        address.async_host_to_device(good, hold=True, overflow="never")
    assert good.flags.writeable and not frozen.flags.writeable


def test_a_dropped_source_lives_until_its_copy_ends_and_no_longer(device):
    first, second = (DeviceAddress((1000,), "float32", device=device) for _ in range(2))
    with held_stream(device) as stream:
        source = np.ones(1000, np.float32)
        alive = weakref.ref(source)
        first.async_host_to_device(source, stream=stream, hold=True)
        del source
        second.sync_host_to_device(np.full(1000, 2, np.float32))
        assert alive() is not None
    assert eventually(lambda: alive() is None)
    assert_holds(first, 1)


def test_a_download_ends_though_its_address_task_and_stream_are_dropped(device):
    memory = np.zeros(3, np.float32)
    with held_stream(device) as stream:
        out = memory[:]
        alive = weakref.ref(out)
        DeviceAddress.from_host(np.float32([1, 2, 3]), device=device).async_device_to_host(out, stream=stream)
        del out, stream
        assert alive() is not None
    assert eventually(lambda: alive() is None)
    assert memory.tolist() == [1, 2, 3]


def test_a_finished_task_does_not_keep_its_source(address):
    source = np.ones(3, np.float32)
    alive, task = weakref.ref(source), address.async_host_to_device(source, hold=True)
    del source
    task.wait()
    assert alive() is None


def test_callbacks_run_in_order_on_our_thread_and_may_call_devaddr(device, address, caplog):
    seen = []

    def note(task):
        seen.append((task.wait().tolist(), address.async_device_to_host().wait().tolist()))
        assert threading.current_thread().name.startswith("devaddr")

    with held_stream(device) as stream:
        for value in (4, 5):
            address.async_host_to_device(np.full(3, value, np.float32), stream=stream)
            task = address.async_device_to_host(stream=stream)
            task.add_done_callback(lambda _: 1 / 0)
            task.add_done_callback(note)
        assert not seen
    assert eventually(lambda: len(seen) == 2)
    assert seen == [([4] * 3, [5] * 3), ([5] * 3, [5] * 3)]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


def test_a_callback_on_a_finished_task_runs_at_once_in_the_caller(address):
    task, seen = address.async_device_to_host(), []
    task.wait()
    task.add_done_callback(lambda done: seen.append((done, threading.current_thread())))
    assert seen == [(task, threading.current_thread())]


def test_a_slow_callback_holds_up_no_copy(device, address):
    leave = threading.Event()
    with held_stream(device) as stream:
        stream.record().add_done_callback(lambda _: leave.wait(PATIENCE))
    try:
        assert address.async_device_to_host(stream=stream).wait(PATIENCE / 2).tolist() == [1, 2, 3]
    finally:
        leave.set()


def test_await_leaves_the_loop_free_and_survives_cancellation(device, address):
    async def main():
        with held_stream(device) as stream:
            task = address.async_device_to_host(stream=stream)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task, GLANCE)
        return await task

    assert asyncio.run(main()).tolist() == [1, 2, 3]


@pytest.mark.parametrize("blocking", [False, True])
def test_ctrl_c_ends_a_wait_and_leaves_the_work_running(device, address, blocking):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with held_stream(device) as stream:
            task = address.async_host_to_device(np.float32([4, 5, 6]), stream=stream)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(GLANCE, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
                address.sync_host_to_device(np.zeros(3, np.float32)) if blocking else task.wait()
            read = address.async_device_to_host()
            assert still_running(read)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert read.wait(PATIENCE).tolist() == [4, 5, 6]


def test_a_stream_waits_for_a_task_of_any_device(device, address):
    for place in places(device):
        follower = device.stream()
        with held_stream(place) as stream:
            follower.wait(stream.record())
            read = address.async_device_to_host(stream=follower)
            assert still_running(read)
            device.stream().synchronize(PATIENCE)
        assert read.wait(PATIENCE).tolist() == [1, 2, 3]


def test_synchronize_times_out_and_then_covers_all_earlier_work(device, address):
    with held_stream(device) as stream:
        task = address.async_device_to_host(stream=stream)
        for waiter in (stream, device):
            with pytest.raises(TimeoutError):
                waiter.synchronize(GLANCE)
    device.synchronize()
    assert task.done()


def test_no_stream_means_the_devices_own_default(device, address):
    assert device.default_stream.handle not in (0, 1, 2)
    with hold(device.default_stream):
        task = address.async_device_to_host()
        assert still_running(task)
    assert task.wait().tolist() == [1, 2, 3]


@pytest.mark.parametrize("call", ["snapshot", "hold", "download", "copy"])
def test_overflow_is_reported_by_wait(device, call):
    values = np.float32([1, 1e6, 3])
    src, dst = DeviceAddress.from_host(values, device=device), DeviceAddress.from_host(np.ones(3, "f2"), device=device)
    out = np.ones(3, np.float16)

    def start(overflow):
        if call == "download":
            return src.async_device_to_host(out, overflow=overflow)
        if call == "copy":
            return dst.async_device_to_device(src, overflow=overflow)
        return dst.async_host_to_device(values, overflow=overflow, hold=call == "hold")

    def result():
        return (out if call == "download" else dst.sync_device_to_host()).tolist()

    task = start("raise")
    with pytest.raises(devaddr.CastOverflowError, match=r"index \(1,\)"):
        task.wait()
    assert result() == [1, 1, 1] and values.flags.writeable
    task = start("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        task.wait()
        task.wait()
    assert [(each.category, each.filename) for each in caught] == [(devaddr.CastOverflowWarning, __file__)]
    assert result() == [1, np.inf, 3]
    start("saturate").wait()
    assert result() == [1, 65504, 3]


def test_a_failure_that_nobody_waited_for_is_raised_by_the_next_use(device):
    address = DeviceAddress.from_host(np.float16([1]), device=device)
    address.async_host_to_device(np.float32([1e6]), overflow="raise")
    with pytest.raises(devaddr.CastOverflowError):
        address.sync_device_to_host()
    assert_holds(address, 1)


def test_a_failure_that_nothing_can_raise_is_logged(device, caplog):
    DeviceAddress((1,), "float16", device=device).async_host_to_device(np.float32([1e6]), overflow="raise")
    assert eventually(lambda: "does not fit float16" in caplog.text)


def test_bad_arguments_are_refused_by_the_call_itself(device, address):
    task = address.async_device_to_host()
    for error, call in [
        (devaddr.ShapeError, lambda: address.async_host_to_device(np.zeros(4))),
        (devaddr.DTypeError, lambda: address.async_host_to_device(np.zeros(3, complex))),
        (devaddr.DTypeError, lambda: address.async_device_to_device(np.zeros(3))),
        (devaddr.ArgumentError, lambda: address.async_device_to_host(np.frombuffer(bytes(12), "f4"))),
        (devaddr.ArgumentError, lambda: address.async_device_to_host(stream="fast")),
        (devaddr.ArgumentError, lambda: task.wait("soon")),
        (devaddr.ArgumentError, lambda: task.wait(float("nan"))),
        (devaddr.ArgumentError, lambda: task.add_done_callback(None)),
        (devaddr.ArgumentError, lambda: device.stream().wait(device.stream())),
    ]:
        with pytest.raises(error):
            call()
    for other in places(device)[1:]:
        with pytest.raises(devaddr.DeviceError, match=f"belongs to {other}"):
            address.async_device_to_host(stream=other.stream())
    assert_holds(address, [1, 2, 3])


def test_four_threads_of_uploads_with_callbacks_finish(device, request):
    count, ended = 10_000 if request.config.getoption("large") else 300, []

    def produce(stream):
        address = DeviceAddress((4,), "int32", device=device)
        for step in range(count):
            task = address.async_host_to_device(np.full(4, step, np.int32), stream=stream, hold=step % 2 == 0)
            task.add_done_callback(lambda task: ended.append(task.wait()))
        return address.sync_device_to_host().tolist()

    producers = [background(produce, stream) for stream in (None, None, device.stream(), device.stream())]
    assert [producer.result(4 * PATIENCE) for producer in producers] == [[count - 1] * 4] * 4
    assert eventually(lambda: len(ended) == 4 * count)


def test_a_callback_can_await_a_task_of_its_own_stream(device, address):
    async def read():
        return await address.async_device_to_host(stream=stream)

    found = []
    with held_stream(device) as stream:
        stream.record().add_done_callback(lambda _: found.append(asyncio.run(read()).tolist()))
    assert eventually(lambda: found == [[1, 2, 3]])


def test_very_short_time_outs_return(device):
    with held_stream(device) as stream:
        task = stream.record()
        for nanoseconds in range(0, 60_000, 200):
            with pytest.raises(TimeoutError):
                task.wait(nanoseconds * 1e-9)


def test_a_warning_that_is_raised_keeps_no_memory_until_a_collection(device):
    def overflow():
        address = DeviceAddress(MIB, "float16", device=device)
        address.async_host_to_device(np.full(MIB, 1e9, "float32")).wait()

    before = settled(device).allocated
    gc.disable()
    try:
        with warnings.catch_warnings(action="error"), contextlib.suppress(devaddr.CastOverflowWarning):
            overflow()
        assert eventually(lambda: device.memory_stats().allocated == before)
    finally:
        gc.enable()


def test_overflow_is_reported_from_every_window_of_a_file(any_device):
    source = DeviceAddress((5000,), "float32", device=any_device, location="file")
    source[-1] = 1e9
    with pytest.warns(devaddr.CastOverflowWarning):
        source.to(dtype="float16")
