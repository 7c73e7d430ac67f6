"""Pools, pinned memory, and what a long run of transfers costs."""

import gc
import sys

import numpy as np
import pytest
from support import (
    MIB,
    OUT_OF_MEMORY,
    PATIENCE,
    assert_holds,
    background,
    byte_number,
    driver_calls,
    eventually,
    has_driver_queues,
    held,
    held_stream,
    libcuda,
    need_cuda,
    need_simulator,
    places,
    ramp,
    settled,
    still_running,
    tiled,
    whereabouts,
)

import devaddr
from devaddr import DeviceAddress

COSTLY_CALLS = (
    "cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemHostAlloc", "cuMemHostRegister", "cuMemFree", "cuMemFreeAsync",
    "cuMemFreeHost", "cuCtxSynchronize", "cuStreamCreate", "cuModuleLoadData",
)  # fmt: skip


def test_statistics_follow_first_use_free_and_empty_cache(device):
    before = settled(device)
    address = DeviceAddress((3 * MIB,), "uint8", device=device)
    assert device.memory_stats() == before
    address.write_bytes(b"\1")
    during = device.memory_stats()
    assert during.allocated == before.allocated + 3 * MIB <= min(during.peak, during.reserved)
    address.free()
    after = device.memory_stats()
    assert (after.allocated, after.peak, after.reserved) == (before.allocated, during.peak, during.reserved)
    device.empty_cache()
    assert held(device.memory_stats()) == held(before)


def test_statistics_are_read_by_name_so_that_they_can_gain_fields(device):
    stats = device.memory_stats()
    with pytest.raises(TypeError):
        iter(stats)
    with pytest.raises(AttributeError):
        stats.peak = 0


def test_live_blocks_are_aligned_and_apart(device):
    random, live = np.random.default_rng(0), {}
    for step in range(200):
        size = int(random.choice([1, 63, 257, 5000, 600_000]))
        live[step] = DeviceAddress.from_host(np.full(size, step, np.uint8), device=device)
        assert byte_number(live[step]) % 64 == 0
        if len(live) > 20:
            assert_holds(live.pop(victim := random.choice(list(live))), victim)


def test_a_reused_block_shows_nothing_of_its_last_owner(device):
    values = ramp((1, 17, 9, 5), "float16")
    with DeviceAddress.from_host(np.full(tiled(values).nbytes, 0xFF, np.uint8), device=device) as dirty:
        pointer = whereabouts(dirty)
    address = DeviceAddress(values.shape, "float16", "NC1HWC0", device=device)
    address.async_host_to_device(values)
    assert whereabouts(address) == pointer and address.read_bytes() == tiled(values).tobytes()


def test_memory_goes_back_when_the_last_pending_copy_ends(device):
    before = settled(device).allocated
    with held_stream(device) as stream:
        DeviceAddress((4096,), "uint8", device=device).async_host_to_device(np.ones(4096, np.uint8), stream=stream)
        assert device.memory_stats().allocated == before + 4096
    assert eventually(lambda: device.memory_stats().allocated == before)


def test_pinned_arrays_are_not_rounded_to_a_power_of_two(device):
    before = settled(device).pinned
    array = device.pinned_empty((33, MIB // 2), "bf16")
    assert (array.shape, array.dtype.name, array.ctypes.data % 64) == ((33, MIB // 2), "bfloat16", 0)
    row = array[32]
    del array
    device.empty_cache()
    row[:] = 1  # a view keeps the memory
    assert device.memory_stats().pinned - before == (33 * MIB if has_driver_queues(device) else 0)
    del row
    device.empty_cache()
    assert device.memory_stats().pinned == before


def test_pinned_empty_checks_its_arguments(device):
    assert device.pinned_empty((0, 3), "float32").shape == (0, 3)
    assert device.pinned_empty((), "int4").shape == ()
    with pytest.raises(devaddr.ShapeError):
        device.pinned_empty((-1,), "float32")
    with pytest.raises(devaddr.DTypeError):
        device.pinned_empty((1,), "string")


def test_out_of_memory_names_the_size_and_leaves_the_device_usable(device):
    huge = DeviceAddress((1 << 50,), "uint8", device=device)
    with pytest.raises(devaddr.OutOfMemoryError, match=f"{1 << 50} bytes.*{device}.*allocated.*reserved"):
        huge.write_bytes(b"\1")
    assert huge.location == "none"
    assert_holds(DeviceAddress.from_host([1, 2], device=device), [1, 2])


def test_a_full_device_drops_its_cache_and_tries_again(device):
    need_simulator(device)
    settled(device)
    calls = driver_calls("cuMemAlloc", "cuMemAllocFromPoolAsync")
    DeviceAddress((2 * MIB,), "uint8", device=device).write_bytes(b"\1")
    cached = device.memory_stats().reserved
    (in_use,) = (name for name, count in driver_calls(*calls).items() if count > calls[name])
    libcuda().cudasimFail(in_use.encode(), 1, OUT_OF_MEMORY)
    address = DeviceAddress((3 * MIB,), "uint8", device=device)
    address.write_bytes(b"\1")
    assert address.read_bytes(0, 2) == b"\1\0"
    assert device.memory_stats().reserved == cached + MIB


def test_pageable_transfers_use_a_few_chunks_of_staging(device):
    need_cuda(device)
    values, before = np.arange(16 * MIB, dtype=np.int32), settled(device).pinned
    assert np.array_equal(DeviceAddress.from_host(values, device=device).sync_device_to_host(), values)
    assert 0 < device.memory_stats().pinned - before <= 16 * MIB


def test_pinned_memory_is_copied_directly(device):
    need_simulator(device)
    source, out = (device.pinned_empty((9 * MIB,), "uint8") for _ in range(2))
    source[:] = 7
    address, pinned = DeviceAddress(source.shape, "uint8", device=device), settled(device).pinned
    before = driver_calls("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync")
    address.async_host_to_device(source, hold=True)
    assert (address.async_device_to_host(out).wait() == 7).all()
    assert driver_calls(*before) == {name: count + 1 for name, count in before.items()}
    assert device.memory_stats().pinned == pinned


def test_repeated_transfers_allocate_nothing_and_never_wait_for_the_device(device):
    need_simulator(device)
    small, large, stream = ramp((2, 5, 3, 2)), ramp(MIB + 1), device.stream()

    def transfers():
        for values, dtype, format in ((small, "float16", "NC1HWC0"), (large, "float32", "DefaultFormat")):
            with DeviceAddress.from_host(values, dtype, format, device=device) as address:
                address.async_host_to_device(values, stream=stream).wait()
                address.async_host_to_device(values, stream=stream, hold=True).wait()
                address.async_device_to_host(stream=stream).wait()
                assert_holds(address.to(places(device)[-1], dtype="float32", format="DefaultFormat"), values)

    transfers()
    before = driver_calls(*COSTLY_CALLS)
    for _ in range(3):
        transfers()
    assert driver_calls(*COSTLY_CALLS) == before


def test_memory_is_flat_over_many_transfers(device, request):
    values, stream = ramp((2, 5, 3, 2)), device.stream()

    def after(transfers):
        for _ in range(transfers // 4):
            address = DeviceAddress(values.shape, "float16", "NHWC", device=device)
            address.async_host_to_device(values, stream=stream)
            address.async_host_to_device(values, hold=True).add_done_callback(lambda _: None)
            address.async_device_to_host(stream=stream).wait()
            assert_holds(address, values)
        del address
        device.synchronize()
        gc.collect()
        return device.memory_stats(), sys.getallocatedblocks()

    stats, objects = after(200)
    later_stats, later_objects = after(100_000 if request.config.getoption("large") else 800)
    assert later_stats == stats
    assert later_objects - objects < 150  # fewer than one for each round


def test_a_producer_that_outruns_the_device_waits(device):
    values, tasks = np.ones(32 * MIB, np.uint8), []
    address, pinned = DeviceAddress(values.shape, "uint8", device=device), settled(device).pinned

    def produce():
        for step in range(10):
            values[-1] = step
            tasks.append(address.async_host_to_device(values, stream=stream))

    with held_stream(device) as stream:
        producer = background(produce)
        assert eventually(lambda: len(tasks) == 7)  # the hold takes a little of the backlog too
        assert still_running(producer) and len(tasks) * values.nbytes <= 256 * MIB
        assert device.memory_stats().pinned - pinned <= 256 * MIB
    producer.result(PATIENCE)
    assert address.read_bytes(values.size - 2) == bytes([1, 9])
    address.free()
    device.empty_cache()


def test_one_copy_larger_than_the_backlog_does_not_wait_for_room(device):
    source = np.broadcast_to(np.uint8(3), (257 * MIB,))
    with DeviceAddress(source.shape, "uint8", device=device) as address:
        address.async_host_to_device(source, stream=device.stream(), hold=True).wait(PATIENCE)
        assert address.read_bytes(source.size - 1) == b"\3"
    device.empty_cache()


def test_weights_are_loaded_into_few_allocations_and_freed_one_by_one(device, tmp_path):
    arrays = {f"layer{index}": np.full(600_000, index, np.uint8) for index in range(20)}
    path = tmp_path / "model.safetensors"
    devaddr.save_weights(path, {name: DeviceAddress.from_host(array, device="cpu") for name, array in arrays.items()})
    before = settled(device).allocated
    weights = devaddr.load_weights(path, device=device)
    assert set(np.diff(sorted(map(byte_number, weights.values())))) == {600_064}
    weights.pop("layer7").free()
    assert device.memory_stats().allocated == before + 19 * 600_064
    for name, weight in weights.items():
        assert_holds(weight, arrays[name])
