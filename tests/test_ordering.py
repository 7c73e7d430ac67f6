"""A storage orders its own work. Each test holds the earlier operation, so that a race would show every time."""

import contextlib
import sys

import numpy as np
import pytest
from support import (
    MIB,
    PATIENCE,
    assert_holds,
    background,
    copy_kernel,
    fill_kernel,
    has_driver_queues,
    held_stream,
    need_pointers,
    places,
    ramp,
    still_running,
    tiled,
    used_elsewhere,
    whereabouts,
)

import devaddr
from devaddr import DeviceAddress


def filled(value, device, size=8):
    return DeviceAddress.from_host(np.full(size, value, np.uint8), device=device)


@pytest.mark.parametrize("in_driver", [False, True])
def test_a_read_follows_a_write_on_another_stream(device, in_driver):
    address = filled(1, device)
    with held_stream(device, in_driver) as stream:
        address.async_host_to_device(np.full(8, 2, np.uint8), stream=stream)
        read = address.async_device_to_host(stream=device.stream())
        assert still_running(read)
    assert read.wait().tolist() == [2] * 8


def test_a_write_follows_every_read_before_it(device):
    address = filled(1, device)
    with held_stream(device) as stream:
        slow = address.async_device_to_host(stream=stream)
        quick = address.async_device_to_host(stream=device.stream())
        assert quick.wait(PATIENCE).tolist() == [1] * 8  # reads do not wait for each other
        assert still_running(address.async_host_to_device(np.full(8, 2, np.uint8), stream=device.stream()))
    assert slow.wait().tolist() == [1] * 8
    assert_holds(address, 2)


@pytest.mark.parametrize("in_driver", [False, True])
def test_the_last_write_called_wins(device, in_driver):
    address = filled(1, device)
    with held_stream(device, in_driver) as stream:
        address.async_host_to_device(np.full(8, 2, np.uint8), stream=stream)
        assert still_running(address.async_host_to_device(np.full(8, 3, np.uint8), stream=device.stream()))
    assert_holds(address, 3)


def test_freed_memory_is_not_reused_under_a_pending_read(device):
    first = filled(1, device, 4096)
    with held_stream(device) as stream:
        read = first.async_device_to_host(stream=stream)
        first.free()
        second = DeviceAddress((4096,), "uint8", device=device)
        second.async_host_to_device(np.full(4096, 2, np.uint8), stream=device.stream()).wait(PATIENCE)
    assert (read.wait() == 1).all()
    assert_holds(second, 2)


def test_a_blocking_download_on_another_thread_follows_a_converting_upload(device):
    values = ramp((2, 17, 3, 3))
    address = DeviceAddress(values.shape, "float16", "NC1HWC0", device=device)
    with held_stream(device) as stream:
        address.async_host_to_device(values, stream=stream)
        read = background(address.sync_device_to_host, dtype="float32")
        assert still_running(read)
    np.testing.assert_array_equal(read.result(PATIENCE), values)
    assert address.read_bytes() == tiled(values.astype("float16")).tobytes()


def test_a_blocking_call_depends_on_its_storage_and_on_no_stream(device):
    busy, idle = filled(1, device), filled(2, device)
    with held_stream(device) as stream:
        device.default_stream.wait(busy.async_device_to_host(stream=stream))
        idle.sync_host_to_device(np.full(8, 3, np.uint8))
        assert_holds(idle, 3)
        assert_holds(busy, 1)


def test_views_wait_only_where_they_overlap(device):
    base = filled(1, device, 12)
    left, middle, right = (base.view((6,), offset=offset) for offset in (0, 3, 6))
    with held_stream(device) as stream:
        left.async_host_to_device(np.full(6, 2, np.uint8), stream=stream)
        assert_holds(right, 1)
        read = middle.async_device_to_host(stream=device.stream())
        assert still_running(read)
    assert read.wait().tolist() == [2, 2, 2, 1, 1, 1]


def test_first_writes_to_two_views_keep_each_other_and_the_zeros_between(device):
    filled(255, device, 6).free()
    base = DeviceAddress((6,), "uint8", device=device)
    with held_stream(device) as stream:
        base.view((2,)).async_host_to_device(np.uint8([1, 2]), stream=stream)
        base.view((2,), offset=4).async_host_to_device(np.uint8([3, 4]), stream=device.stream())
    assert_holds(base, [1, 2, 0, 0, 3, 4])


@pytest.mark.parametrize("converting", [False, True])
def test_copies_are_ordered_between_every_pair_of_devices(device, converting):
    values = ramp((2, 5, 3, 2))
    dtype, format = ("float16", "NC1HWC0") if converting else ("float32", "DefaultFormat")
    for here in places(device):
        for there in places(device):
            src = DeviceAddress(values.shape, "float32", device=here)
            dst = DeviceAddress(values.shape, dtype, format, device=there)
            with held_stream(here) as stream:
                src.async_host_to_device(values, stream=stream)
                dst.async_device_to_device(src, stream=there.stream())
                src.async_host_to_device(-values, stream=here.stream())
                read = dst.async_device_to_host(stream=there.stream())
            np.testing.assert_array_equal(read.wait(), values)
            assert_holds(src, -values)


@pytest.mark.parametrize("in_driver", [False, True])
def test_a_stream_orders_the_host_memory_that_its_own_copies_share(device, in_driver):
    first, second, relay = filled(7, device), filled(0, device), np.zeros(8, np.uint8)
    with held_stream(device, in_driver) as stream:
        first.async_device_to_host(relay, stream=stream)
        second.async_host_to_device(relay[:], stream=stream, hold=True)
    assert_holds(second, 7)


def test_a_kernel_runs_between_the_operations_around_it(device):
    src, dst, own = filled(1, device), filled(0, device), device.stream()

    def launch():
        with src.use(own, "r") as source, dst.use(own, "w") as target:
            copy_kernel(own, target, source, 8)
        src.async_host_to_device(np.full(8, 3, np.uint8), stream=device.stream())

    with held_stream(device, in_driver=True) as stream:
        src.async_host_to_device(np.full(8, 2, np.uint8), stream=stream)
        launched = background(launch)
        if has_driver_queues(device):
            launched.result(PATIENCE)  # the stream waits, not the host
        else:
            assert still_running(launched)
    launched.result(PATIENCE)
    assert_holds(dst, 2)
    assert_holds(src, 3)


def test_a_kernel_still_queued_holds_back_readers_and_reuse(device):
    if not has_driver_queues(device):
        pytest.skip("needs a device with queues")
    address, other = filled(1, device), DeviceAddress((8,), "uint8", device=device)
    with held_stream(device, in_driver=True) as stream:
        with address.use(stream, "w") as pointer:
            fill_kernel(stream, pointer, 2, 8)
        read = address.async_device_to_host(stream=device.stream())
        address.free()
        other.async_host_to_device(np.full(8, 3, np.uint8))
        assert still_running(read)
    assert read.wait().tolist() == [2] * 8 and whereabouts(other) != pointer
    assert_holds(other, 3)


def test_use_blocks_the_host_behind_a_copy_that_needs_the_host(device):
    address, own = filled(1, device, MIB), device.stream()
    result = filled(0, device, MIB)

    def launch():
        with address.use(own, "r") as source, result.use(own, "w") as target:
            copy_kernel(own, target, source, MIB)

    with held_stream(device, in_driver=True) as stream:
        address.async_host_to_device(np.full(MIB, 2, np.uint8), stream=stream, hold=True)
        launched = background(launch)
        assert still_running(launched)
    launched.result(PATIENCE)
    assert_holds(result, 2)


def test_a_kernel_follows_what_its_stream_was_told_to_wait_for(device):
    other, own = filled(0, device), device.stream()

    def launch():
        with other.use(own, "w") as pointer:
            fill_kernel(own, pointer, 5, 8)
        return other.sync_device_to_host()

    with held_stream(device) as stream:
        own.wait(stream.record())
        launched = background(launch)
        assert still_running(launched)
    assert launched.result(PATIENCE).tolist() == [5] * 8


def test_an_open_block_holds_back_only_conflicting_work_of_other_threads(device):
    address = filled(1, device)
    with used_elsewhere(address, "r", device.stream()):
        assert_holds(address, 1)
        write = background(address.sync_host_to_device, np.full(8, 2, np.uint8))
        assert still_running(write)
    write.result(PATIENCE)
    assert_holds(address, 2)


def test_within_its_own_block_a_thread_follows_the_kernels_launched_so_far(device):
    address, stream = filled(1, device), device.stream()
    with address.use(stream) as pointer:
        fill_kernel(stream, pointer, 2, 8)
        assert_holds(address, 2)
        fill_kernel(stream, pointer, 3, 8)
        assert address.async_device_to_host().wait().tolist() == [3] * 8
        with address.use(stream, "r") as again:
            assert again == pointer


def test_waiting_for_work_that_waits_for_ones_own_block_raises(device):
    address = filled(1, device)
    with address.use():
        read = background(address.async_device_to_host, stream=device.stream()).result(PATIENCE)
        with pytest.raises(devaddr.StateError, match="deadlock"):
            read.wait()
    assert read.wait().tolist() == [1] * 8


def test_a_block_that_raises_or_frees_its_address_leaves_things_in_order(device):
    address, stream = filled(1, device), device.stream()
    with pytest.raises(KeyError), address.use(stream) as pointer:
        fill_kernel(stream, pointer, 2, 8)
        raise KeyError
    assert background(address.sync_device_to_host).result(PATIENCE).tolist() == [2] * 8
    with address.use(stream) as pointer:
        address.free()
        other = filled(3, device)
        fill_kernel(stream, pointer, 4, 8)
    stream.synchronize()
    assert_holds(other, 3)


def test_a_kernel_finds_zeros_in_an_address_that_was_never_written(device):
    dst, stream = filled(9, device), device.stream()
    filled(255, device).free()
    with DeviceAddress((8,), "uint8", device=device).use(stream, "r") as source, dst.use(stream) as target:
        copy_kernel(stream, target, source, 8)
    assert_holds(dst, 0)


def test_ptr_waits_for_pending_work(device):
    need_pointers(device)
    address = filled(1, device)
    before = address.ptr
    with held_stream(device) as stream:
        address.async_device_to_host(stream=stream)
        pointer = background(lambda: address.ptr)
        assert still_running(pointer)
    assert pointer.result(PATIENCE) == before


def test_use_refuses_an_unknown_mode(device):
    with pytest.raises(devaddr.ArgumentError, match="mode='x'"), filled(1, device).use(mode="x"):
        pass


def test_a_queued_write_outlives_the_refusal_of_the_one_before(device):
    address = DeviceAddress((1,), "int8", device=device)
    with held_stream(device) as stream:
        refused = address.async_host_to_device([300], overflow="raise", stream=stream)
        good = address.async_host_to_device([3], stream=stream)
    good.wait()
    with pytest.raises(OverflowError):
        refused.wait()
    assert address.sync_device_to_host().tolist() == [3]


def test_an_async_write_survives_the_end_of_a_blocking_read_in_its_middle(device):
    address = DeviceAddress.from_host(np.zeros(4), device=device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(used_elsewhere(address, "w"))
        read = background(address.sync_device_to_host)
        assert still_running(read)

        def let_the_read_end(frame, event, _):
            if event == "call" and frame.f_code.co_name == "record_for_kept_task":
                stack.close(), read.result(PATIENCE)

        sys.setprofile(let_the_read_end)
        try:
            task = address.async_host_to_device(np.ones(4))
        finally:
            sys.setprofile(None)
        assert read.done()
    task.wait(PATIENCE)
    assert (read.result().sum(), address.sync_device_to_host().sum()) == (0, 4)
