"""Automatic spill: under `set_memory_limit`, and when the device runs out."""

import errno
import os

import numpy as np
import pytest
from support import (
    PATIENCE,
    assert_holds,
    background,
    held_stream,
    need_pointers,
    need_simulator,
    run_script,
    settled,
    still_running,
    used_elsewhere,
    whereabouts,
)

from devaddr import DeviceAddress, OutOfMemoryError, batch_to_device

UNIT = 4096


@pytest.fixture
def limit(device):
    """`set_memory_limit` in units, on a device that holds nothing."""
    assert settled(device).allocated == 0, "an earlier test left an address behind"

    def set_limit(*units, **options):
        device.set_memory_limit(*(None if count is None else count * UNIT for count in units), **options)

    yield set_limit
    device.set_memory_limit()


def filled(device, byte, units=1):
    return DeviceAddress.from_host(np.full(units * UNIT, byte, np.uint8), device=device, name=f"tensor{byte}")


def where(*addresses):
    return " ".join(address.location for address in addresses)


def assert_numbered(addresses):
    assert [set(address.read_bytes()) for address in addresses] == [{byte} for byte in range(len(addresses))]


def test_the_least_recently_used_go_to_the_host_and_on_to_a_file(device, limit):
    limit(2, 2)
    a, b = filled(device, 0), filled(device, 1)
    a.read_bytes()
    c = filled(device, 2)
    assert where(a, b, c) == "device host device"
    d = filled(device, 3)
    b.read_bytes()
    e = filled(device, 4)
    assert where(a, b, c, d, e) == "file host host device device"
    stats = device.memory_stats()
    assert (stats.allocated, stats.peak, stats.offloaded_host, stats.offloaded_file) == (*[2 * UNIT] * 3, UNIT)
    d.prefetch().wait(PATIENCE)  # which counts as a use
    a.prefetch().wait(PATIENCE)
    assert where(a, b, c, d, e) == "device file host device host"
    assert_numbered([a, b, c, d, e])


def test_a_limit_holds_at_once_restarts_peak_and_replaces_the_last(device, limit):
    addresses = [filled(device, byte) for byte in range(4)]
    limit(1, 1)
    assert (where(*addresses), device.memory_stats().peak) == ("file file host device", UNIT)
    limit(None, 0)
    addresses[0].prefetch().wait(PATIENCE)
    assert (where(*addresses), device.memory_stats().peak) == ("device file file device", 2 * UNIT)
    assert_numbered(addresses)


def test_a_new_limit_waits_for_pending_work_in_either_tier(device, limit):
    addresses = [filled(device, 0), filled(device, 1)]
    addresses[0].offload().wait(PATIENCE)
    with held_stream(device) as stream:
        reads = [address.async_device_to_host(stream=stream) for address in addresses]
        limiting = background(limit, 0, 0)
        assert still_running(limiting)
    limiting.result(PATIENCE)
    assert where(*addresses) == "file file" and [set(read.wait()) for read in reads] == [{0}, {1}]


def test_a_refused_limit_leaves_the_old_one(device, limit, tmp_path):
    need_pointers(device)
    limit(2)
    anchored = filled(device, 0)
    assert anchored.ptr
    with pytest.raises(OutOfMemoryError, match=r"cannot limit.*tensor0 \(4096 bytes; its ptr was taken\)"):
        limit(0)
    with pytest.raises(FileNotFoundError):
        limit(9, directory=tmp_path / "missing")
    for bad in (-1, "1GB", True, float("nan"), 0.5):
        with pytest.raises(ValueError, match="number of bytes"):
            device.set_memory_limit(host=bad)
    assert where(anchored, filled(device, 1), filled(device, 2)) == "device host device"


def test_sizes_count_rounded_up_to_256(device, limit):
    device.set_memory_limit(767)
    assert where(*(DeviceAddress.from_host(np.uint8(1), device=device) for _ in range(3))) == "host device device"


def test_a_host_limit_sends_an_offload_on_to_a_file(device, limit):
    limit(None, 1)
    addresses = [filled(device, 0), filled(device, 1), filled(device, 2, units=2)]
    for address in addresses:
        address.offload("host").wait(PATIENCE)
    assert where(*addresses) == "file host file"
    assert_numbered(addresses)


def test_spare_host_copies_go_before_offloaded_data(device, limit):
    limit(None, 2)
    a, b, c = addresses = [filled(device, byte) for byte in range(3)]
    for move in (a.offload, b.offload, b.prefetch, c.offload):
        move().wait(PATIENCE)
    assert where(a, b, c) == "host device host"
    b.offload().wait(PATIENCE)
    assert_numbered(addresses)


def test_what_cannot_move_stays_and_is_named_in_the_error(device, limit):
    need_pointers(device)
    limit(7)
    in_use, exported, known, idle = (filled(device, byte, units) for byte, units in enumerate([1, 2, 3, 1]))
    capsule, pointer = exported.__dlpack__(), known.ptr
    with in_use.use():
        idle.read_bytes()
        newcomer = filled(device, 4)
        assert where(in_use, exported, known, idle, newcomer) == "device device device host device"
        holders = r"tensor2 \(12288 bytes; its ptr was taken\), tensor1 \(8192 .* exported .*tensor0 \(4096 .* in use\)"
        with pytest.raises(OutOfMemoryError, match=holders):
            filled(device, 5, units=2)
    del capsule
    assert where(filled(device, 5, units=4), in_use, exported) == "device host host" and known.ptr == pointer
    assert_numbered([in_use, exported, known, idle, newcomer])


def test_a_tensor_larger_than_the_limit_evicts_nothing(device, limit):
    limit(2)
    small = filled(device, 0)
    with pytest.raises(OutOfMemoryError, match="the limit is 8192 bytes"):
        filled(device, 1, units=3)
    assert small.location == "device"


def test_without_spill_nothing_moves_unasked(device, limit):
    limit(1, 1, spill=False)
    a = filled(device, 0)
    with pytest.raises(OutOfMemoryError, match=r"tensor0.*spill=False"):
        filled(device, 1)
    a.offload()  # not waited for: the next allocation does that
    b = filled(device, 1)
    for refused in (a.prefetch, b.offload().wait):
        with pytest.raises(OutOfMemoryError):
            refused()
    assert where(a, b) == "host device"
    assert_numbered([a, b])


@pytest.mark.parametrize("access", ["ptr", "__cuda_array_interface__"])
def test_a_refused_pointer_does_not_anchor_the_address(device, limit, access):
    need_pointers(device)
    address = filled(device, 0)
    limit(0)
    with pytest.raises((OutOfMemoryError, AttributeError)):
        getattr(address, access)
    limit(0, 0)
    assert address.location == "file"


def test_a_failed_spill_gives_the_cause_and_loses_nothing(device, limit, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    limit(1, 1)
    addresses = [filled(device, 0), filled(device, 1)]
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match=r"spilling failed.*No space left"):
        patch.setattr(os, "pwrite", full)
        filled(device, 2)
    assert where(*addresses) == "host device"
    assert_numbered([*addresses, filled(device, 2)])


def test_a_busy_address_is_passed_over(device, limit):
    limit(2)
    busy, idle = filled(device, 0), filled(device, 1)
    with held_stream(device) as stream:
        busy.async_device_to_host(stream=stream)
        idle.read_bytes()
        assert where(filled(device, 2), busy, idle) == "device device host"


def test_an_allocation_waits_for_a_pending_read_of_its_victim(device, limit):
    limit(1)
    victim = filled(device, 0)
    with held_stream(device) as stream:
        read = victim.async_device_to_host(stream=stream)
        newcomer = background(filled, device, 1)
        assert still_running(newcomer)
    assert_numbered([victim, newcomer.result(PATIENCE)])
    assert set(read.wait()) == {0} and victim.location == "host"


def test_an_allocation_is_not_stuck_on_work_behind_its_own_use_block(device, limit):
    limit(2)
    mine, other = filled(device, 0), filled(device, 1)

    def allocate_within_use():
        with mine.use(device.stream()):
            mine.offload()
            other.async_device_to_host(stream=stream)
            return filled(device, 2)

    with held_stream(device) as stream:
        newcomer = background(allocate_within_use)
        assert still_running(newcomer)
        with pytest.raises(TimeoutError):
            newcomer.result(0.2)  # by now it has seen that the offload cannot end
    assert_numbered([mine, other, newcomer.result(PATIENCE)])


def test_threads_that_want_the_same_address_share_its_room(device, limit):
    limit(1)
    wanted, other = filled(device, 0), filled(device, 1)
    with used_elsewhere(other, "r"):
        pointers = [background(whereabouts, wanted) for _ in range(2)]
        assert all(map(still_running, pointers))
    assert [pointer.result(PATIENCE) for pointer in pointers] == [whereabouts(wanted)] * 2


def test_threads_under_a_tight_limit_keep_their_values(device, limit):
    def churn(seed):
        random, stream = np.random.default_rng(seed), device.stream()
        addresses = [DeviceAddress((UNIT,), "uint8", device=device) for _ in range(3)]
        expected = [0] * 3
        for step, (index, action) in enumerate(random.integers(0, (3, 6), (150, 2))):
            address = addresses[index]
            if action < 2:
                address.async_host_to_device(np.full(UNIT, step, np.uint8), stream=stream)
                expected[index] = step
            elif action < 4:
                address.prefetch() if action == 2 else address.offload(["host", "file"][step % 2])
            elif action == 4:
                with address.use(stream):
                    assert address.location == "device"
            else:
                assert_holds(address, expected[index])
        assert [set(address.read_bytes()) for address in addresses] == [{value} for value in expected]

    limit(2, 2)
    for thread in [background(churn, seed) for seed in range(4)]:
        thread.result(PATIENCE)
    assert device.memory_stats().peak == 2 * UNIT
    stats = settled(device)
    assert (stats.allocated, stats.offloaded_host, stats.offloaded_file) == (0, 0, 0)


def test_a_device_that_runs_out_spills_with_no_limit_set(device):
    need_simulator(device)
    script = """
        addresses = [DeviceAddress.from_host(np.full(20 << 20, byte, np.uint8)) for byte in range(5)]
        print(*(address.location for address in addresses))
        pointers = [address.ptr for address in addresses[:3]]
        try:
            addresses[3].prefetch()
        except devaddr.OutOfMemoryError as error:
            print("its ptr was taken" in str(error))
        print(all(address.read_bytes() == bytes([byte]) * (20 << 20) for byte, address in enumerate(addresses)))
    """
    done = run_script(script, device, CUDASIM_MEMORY=str(64 << 20))
    assert (done.stdout, done.stderr) == ("host host device device device\nTrue\nTrue\n", "")


def test_a_batch_fits_a_limit_that_each_item_fits(device, limit):
    limit(8)
    addresses = batch_to_device([np.full(UNIT, byte, np.uint8) for byte in range(40)], device).wait()
    assert [address.read_bytes() for address in addresses] == [bytes([byte]) * UNIT for byte in range(40)]


def test_freeing_a_view_leaves_the_pointer_of_its_base_valid(device, limit):
    need_pointers(device)
    limit(2)
    base = filled(device, 1)
    pointer = base.ptr
    for view in base.view((UNIT,)), base[:], DeviceAddress.from_dlpack(base):
        view.free()
    with base.reshape(2, -1) as view:
        assert view.ptr == pointer
    others = [filled(device, 9), filled(device, 9)]
    assert [each.location for each in (base, *others)] == ["device", "host", "device"]
