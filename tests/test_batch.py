"""Many tensors in few copies."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    MIB,
    PATIENCE,
    assert_holds,
    byte_number,
    driver_calls,
    held_stream,
    need_simulator,
    places,
    ramp,
    settled,
    still_running,
)

import devaddr
from devaddr import DeviceAddress, batch_to_device, batch_to_host


def test_a_mixed_batch_makes_the_round_trip(device):
    items = [
        ramp((3, 5)).T,
        ramp(7, ">i2")[::-2],
        np.broadcast_to(np.float16(2), (2, 3)),
        ramp(5).astype(ml_dtypes.bfloat16),
        np.array([1, -2, 7], ml_dtypes.int4),
        np.zeros((0, 4), np.int8),
        ramp(MIB),
        np.array(["a", "", "日本"]),
        [[True], [False]],
        2.5,
    ]
    addresses = batch_to_device(iter(items), device).wait()
    for item, address, array in zip(items, addresses, batch_to_host(addresses).wait(), strict=True):
        assert address.device is device and byte_number(address) % 64 == 0
        assert array.shape == np.shape(item) and array.dtype == address.dtype
        assert array.tolist() == address.sync_device_to_host().tolist() == np.asarray(item).tolist()


def test_an_empty_batch_is_an_empty_list(device):
    assert batch_to_device([], device).wait() == batch_to_host([], stream=device.stream()).wait() == []


def test_what_is_already_there_is_shared(device):
    values = ramp((1, 3, 2, 2), "float16")
    sources = [DeviceAddress.from_host(values, format="NC1HWC0", device=place, name="x") for place in places(device)]
    moved = batch_to_device(sources, stream=device.stream()).wait()
    assert moved[0] is sources[0]
    assert {(each.device, each.format, each.name) for each in moved} == {(device, "NC1HWC0", "x")}
    first, *others = batch_to_host([values, *sources, *moved, sources[0]]).wait()
    assert first is values
    np.testing.assert_array_equal(others, [values] * len(others))


def test_a_batch_snapshots_its_arrays(device):
    arrays = [np.ones(size, np.uint8) for size in (3, MIB)]
    with held_stream(device) as stream:
        task = batch_to_device(arrays, stream=stream)
        for array in arrays:
            array[:] = 0
        assert still_running(task)
    for address in task.wait():
        assert_holds(address, 1)


def test_a_batch_read_lies_between_the_writes_around_it(device):
    addresses = batch_to_device([np.ones(size, np.uint8) for size in (3, 5, MIB)], device).wait()
    with held_stream(device) as stream:
        addresses[0].async_host_to_device(np.full(3, 2, np.uint8), stream=stream)
        task = batch_to_host([*addresses, DeviceAddress((2,), "uint8", device=device)], stream=device.stream())
        for address in addresses:
            address.async_host_to_device(np.full(address.shape, 9, np.uint8), stream=device.stream())
            address.free()
    assert [set(np.unique(array)) for array in task.wait()] == [{2}, {1}, {1}, {0}]


def test_a_batch_read_does_not_race_with_writes_to_the_tensors_that_it_skips(device):
    settled(device)
    first, skipped, last, trailing = batch_to_device([np.uint8([value]) for value in range(4)], device).wait()
    next_block = DeviceAddress.from_host(np.uint8([7]), device=device)
    with held_stream(device) as stream:
        task = batch_to_host([first, last, next_block], stream=stream)
        skipped.async_host_to_device(np.uint8([9]), stream=stream)
        assert still_running(trailing.async_host_to_device(np.uint8([9])))  # one copy may cover it
    assert np.ravel(task.wait(PATIENCE)).tolist() == [0, 2, 7]


def test_small_tensors_share_storage_until_the_last_is_freed(device):
    before = settled(device).allocated
    *others, last = batch_to_device([np.int32([value]) for value in range(8)], device).wait()
    for address in others:
        address.free()
    assert device.memory_stats().allocated == before + 8 * 64
    assert_holds(last, [7])
    last.free()
    assert device.memory_stats().allocated == before


def test_a_batch_of_several_slabs_keeps_every_tensor_apart(device):
    arrays = [np.full(200_000 + value, value, np.uint8) for value in range(50)]
    results = batch_to_host(batch_to_device(arrays, device).wait()[::-1]).wait()
    assert all(np.array_equal(result, array) for result, array in zip(results[::-1], arrays, strict=True))


def test_a_thousand_tensors_cross_in_one_copy_each_way(device):
    need_simulator(device)
    arrays, before = list(ramp((1000, 30))), driver_calls("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync")
    np.testing.assert_array_equal(batch_to_host(batch_to_device(arrays, device).wait()).wait(), arrays)
    assert driver_calls(*before) == {name: count + 1 for name, count in before.items()}


def test_a_bad_item_is_named_and_nothing_is_allocated(device):
    before = settled(device).allocated
    with pytest.raises(devaddr.ShapeError, match="item 1"):
        batch_to_device([[1], [[1], [2, 3]]], device)
    with pytest.raises(devaddr.DTypeError, match="item 2"):
        batch_to_device([[1], ramp(MIB), np.array([None])], device)
    with pytest.raises(devaddr.DTypeError, match="item 1"):
        batch_to_device([[1], np.array(["\ud800"], object)], device)
    with pytest.raises(devaddr.ShapeError, match="item 1"):
        batch_to_host([[1], [[1], [2, 3]]])
    for wrong in ("text", {"a": [1]}, 3, np.array(3), DeviceAddress((2,), "int8", device=device)):
        with pytest.raises(devaddr.ArgumentError, match="sequence"):
            batch_to_device(wrong, device)
    assert settled(device).allocated == before


def test_a_batch_read_raises_the_failure_of_an_earlier_write(device):
    address = DeviceAddress.from_host(np.float16([1]), device=device)
    with held_stream(device) as stream:
        address.async_host_to_device(np.float32([1e6]), overflow="raise", stream=stream)
        task = batch_to_host([address])
    with pytest.raises(devaddr.CastOverflowError):
        task.wait()
