"""Ten times the usual count of things, and the extreme ranks. Cost is counted in calls, which no load can blur."""

import sys

import numpy as np
import pytest
from support import MIB, PATIENCE, assert_holds, held_stream, ramp, settled, used_elsewhere

import devaddr
from devaddr import DeviceAddress

ROW = ramp(4)


def calls_in(function):
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_work_pending_on_other_views_does_not_slow_a_write():
    whole = DeviceAddress.from_host(np.zeros((1000, 4), "float32"), device="cpu")
    with held_stream(whole.device) as stream:

        def write(row):
            whole.view(4, offset=16 * row).async_host_to_device(ROW + row, stream=stream)

        whole.async_device_to_host(stream=stream)
        write(0)
        first = calls_in(lambda: write(1))
        for row in range(2, 999):
            write(row)
        assert calls_in(lambda: write(999)) < 2 * first
    assert_holds(whole, ROW + np.arange(1000)[:, None])


def test_addresses_that_cannot_move_do_not_slow_an_eviction():
    cpu, kept, costs = devaddr.device("cpu"), [], []
    settled(cpu)
    try:
        for count in (10, 1000):
            cpu.set_memory_limit()
            kept += [address for _ in range(count) if (address := DeviceAddress.from_host(ROW, device=cpu)).ptr]
            victim = DeviceAddress.from_host(ROW, device=cpu)
            cpu.set_memory_limit(cpu.memory_stats().allocated)
            costs.append(calls_in(lambda: DeviceAddress.from_host(ROW, device=cpu)))
            assert victim.location == "host"
    finally:
        cpu.set_memory_limit()
    assert costs[1] < 2 * costs[0]


def test_hundreds_of_streams_can_wait_at_once():
    address = DeviceAddress.from_host(ROW, device="cpu")
    with used_elsewhere(address, "w"):
        reads = [address.async_device_to_host(stream=address.device.stream()) for _ in range(200)]
    np.testing.assert_array_equal([read.wait(PATIENCE) for read in reads], [ROW] * 200)


@pytest.mark.parametrize("shape", [(), (1,) * 27 + (2, 1, 3, 1, 2)])
def test_the_lowest_and_the_highest_rank_go_everywhere(device, shape, tmp_path):
    values = ramp(shape)
    address = DeviceAddress(shape, "float32", device=device)
    address.async_host_to_device(np.array(values, order="F"))
    address.offload("file")
    devaddr.save_weights(tmp_path / "w", {"w": address})
    copies = [
        address.to(format="FRACTAL_NZ"),
        address.view(shape),
        devaddr.load_dump(address.dump(tmp_path / "a"), device=device),
        devaddr.load_weights(tmp_path / "w", device=device)["w"],
        *devaddr.batch_to_device([values], device).wait(PATIENCE),
    ]
    for found in devaddr.batch_to_host(copies).wait(PATIENCE):
        np.testing.assert_array_equal(found, values, strict=True)


def test_a_higher_rank_is_refused():
    for make in (lambda shape: DeviceAddress(shape, "uint8"), lambda shape: devaddr.pack(np.ones(shape), "ND")):
        with pytest.raises(devaddr.ShapeError, match="rank 33"):
            make((1,) * 33)


def test_queued_reads_and_partial_writes_do_not_slow_the_next(device):
    whole = DeviceAddress.from_host(np.zeros((300, 4), "float32"), device=device)
    with held_stream(device) as stream:

        def step(row):
            whole.view(4, offset=16 * row).async_host_to_device(ROW + row, stream=stream)
            return whole.async_device_to_host(stream=stream)

        step(0)
        first = calls_in(lambda: step(1))
        reads = [step(row) for row in range(2, 299)]
        assert calls_in(lambda: step(299)) < 2 * first
    assert [read.wait(PATIENCE)[:, 0].argmax() for read in reads] == list(range(2, 299))


@pytest.mark.parametrize("small", [8, 100_000])
def test_small_addresses_between_growing_ones_do_not_keep_their_segments(device, small):
    before, kept = settled(device), []
    for step in range(20):
        with DeviceAddress.empty(3 * MIB + 4096 * step, "uint8", device=device).use():
            pass
        device.synchronize(PATIENCE)
        kept.append(DeviceAddress.from_host(np.ones(small, "uint8"), device=device))
    assert settled(device).reserved <= before.reserved + 2 * MIB


def test_a_pattern_is_planned_up_to_the_stated_complexity_and_refused_past_it(own_backends):
    def register(axes):
        left, right = " ".join(f"(a{i} b{i}:2)" for i in range(axes)), " ".join(f"b{i} a{i}" for i in range(axes))
        devaddr.register_format(f"Split{axes}", f"{left} -> {right}")

    register(8)
    values = ramp((3,) * 8, "uint8")
    np.testing.assert_array_equal(devaddr.unpack(devaddr.pack(values, "Split8"), "Split8", values.shape), values)
    with pytest.raises(devaddr.FormatError, match="multiply to 512, and at most 256"):
        register(9)


def test_offloads_that_wait_their_turn_do_not_slow_an_allocation():
    def cost(count):
        settled(device := devaddr.device("cpu"))
        device.set_memory_limit((count + 1) * 256)
        try:
            with held_stream(device) as stream:
                addresses = [DeviceAddress.from_host(ROW, device=device) for _ in range(count + 1)]
                for address in addresses[1:]:
                    address.async_device_to_host(stream=stream), address.offload()
                return calls_in(lambda: DeviceAddress.from_host(ROW, device=device))
        finally:
            device.set_memory_limit()

    assert cost(700) < 1.5 * cost(70)
