"""Which addresses a limit moves: loops, random access, `evictable`, and `memory_snapshot`."""

import itertools
import json
import os
import random
from collections import OrderedDict

import numpy as np
import pytest
from support import PATIENCE, assert_holds, eventually, fill_kernel, need_pointers, settled, used_elsewhere

import devaddr
from devaddr import DeviceAddress, OutOfMemoryError

SIZE = 4096


@pytest.fixture(autouse=True)
def no_limit_afterwards(device):
    assert settled(device).allocated == 0, "an earlier test left an address behind"
    yield
    device.set_memory_limit()


@pytest.fixture
def fetched(device, tmp_path):
    """Runs a call, and returns the bytes that it copied for the addresses named w0, w1 and so on."""

    def run(call, *args):
        with devaddr.trace(path := tmp_path / "trace.json"):
            call(*args)
            device.synchronize(PATIENCE)
        copies = [event["args"] for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "copy"]
        return sum(copy["bytes"] for copy in copies if str(copy.get("name")).startswith("w"))

    return run


def weights(device, sizes):
    """They start on the host and are only read, so an eviction copies nothing."""
    made = [
        DeviceAddress((size,), "uint8", device=device, name=f"w{n}", location="host") for n, size in enumerate(sizes)
    ]
    for n, address in enumerate(made):
        address[...] = n % 251
    return made


def read_each(addresses):
    for address in addresses:
        with address.use(mode="r"):
            pass


def layers(addresses):
    """Each makes a new activation from the last, and all use one table."""
    device = addresses[0].device
    x = DeviceAddress.empty((8,), "uint8", device=device)
    for weight in addresses[1:]:
        for reads in ((x, weight), (x, addresses[0])):
            with devaddr.use(reads=reads, writes=(x := DeviceAddress.empty((8,), "uint8", device=device),)):
                pass


ORDERS = {  # each with how often it goes over the weights
    "a loop": (read_each, 1),
    "with activations": (layers, 1),
    "tied ends": (lambda addresses: read_each([*addresses, addresses[0]]), 1),
    "forward and backward": (lambda addresses: read_each([*addresses, *reversed(addresses)]), 2),
    "by prefetch": (lambda addresses: [address.prefetch().wait(PATIENCE) for address in addresses], 1),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("count", "share", "spread"), [(6, 0.7, 1), (24, 0.95, 1), (24, 0.5, 1), (40, 0.8, 4)])
def test_a_loop_fetches_little_more_than_what_does_not_fit(device, fetched, order, count, share, spread):
    sizes = [SIZE * random.Random(n).randint(1, spread) for n in range(count)]
    total, limit, (step, directions) = sum(sizes), int(share * sum(sizes)), ORDERS[order]
    device.set_memory_limit(limit)
    addresses = weights(device, sizes)
    passes = [fetched(step, addresses) for _ in range(5)]
    assert passes[0] >= total
    assert max(passes[2:]) <= directions * (1.2 * (total - limit) + 2 * max(sizes)), passes
    assert device.memory_stats().peak <= limit
    for n, address in enumerate(addresses):
        assert_holds(address, np.full(address.shape, n))


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_of_very_uneven_sizes_with_a_changing_number_of_temporaries_keeps_the_bound(device, fetched, seed):
    def step():
        for address in addresses:
            read_each(
                [address, *(DeviceAddress((8,), "uint8", device=device) for _ in range(draw.randrange(seed + 1)))]
            )

    draw = random.Random(seed)
    sizes = [SIZE * draw.choice([1, 1, 2, 8, 16]) for _ in range(60)]
    device.set_memory_limit(limit := sum(sizes) * 9 // 10)
    addresses = weights(device, sizes)
    assert max([fetched(step) for _ in range(6)][2:]) <= 1.2 * (sum(sizes) - limit) + 2 * max(sizes)


def test_lru_never_adapts(device, fetched):
    device.set_memory_limit(9 * SIZE, policy="lru")
    addresses = weights(device, [SIZE] * 10)
    assert [fetched(read_each, addresses) for _ in range(4)] == [10 * SIZE] * 4
    with pytest.raises(devaddr.ArgumentError, match="'adaptive' or 'lru'"):
        device.set_memory_limit(policy="mru")


@pytest.mark.parametrize("backward", [False, True])
def test_what_a_loop_needs_next_arrives_while_the_block_before_it_is_open(device, backward):
    device.set_memory_limit(6 * SIZE)
    addresses = weights(device, [SIZE] * 12)
    order = addresses + addresses[-2:0:-1] * backward
    read_each(order * 3)
    for address, upcoming in itertools.pairwise(order):
        with address.use(mode="r"):
            assert eventually(lambda: upcoming.location == "device")  # noqa: B023


@pytest.mark.parametrize("skew", [0, 1])
def test_random_access_fetches_no_more_than_lru(device, fetched, skew):
    order = random.Random(skew).choices(range(24), [1 / (n + 1) ** skew for n in range(24)], k=300)
    cache, misses = OrderedDict(), 0
    for n in order:
        misses += cache.pop(n, True)
        cache[n] = False
        if len(cache) > 12:
            cache.popitem(last=False)
    device.set_memory_limit(12 * SIZE)
    addresses = weights(device, [SIZE] * 24)
    assert SIZE * misses // 2 < fetched(read_each, [addresses[n] for n in order]) <= SIZE * misses


def test_a_new_loop_takes_over_the_memory_of_the_old_one(device, fetched):
    device.set_memory_limit(12 * SIZE)
    addresses = weights(device, [SIZE] * 30)
    read_each(addresses[:16] * 4)
    assert [fetched(read_each, addresses[16:]) for _ in range(4)][-1] <= 4 * SIZE
    assert {address.location for address in addresses[:16]} == {"host"}


def test_a_stray_use_and_a_freed_member_do_not_end_a_loop(device, fetched):
    device.set_memory_limit(28 * SIZE)
    stray, *addresses = weights(device, [SIZE] * 33)
    read_each([stray, *addresses * 3, *addresses[:9], stray, *addresses[9:]])
    addresses.pop(20).free()
    assert max(fetched(read_each, addresses) for _ in range(3)) <= 7 * SIZE


def test_a_loop_that_writes_loses_nothing(device):
    need_pointers(device)
    device.set_memory_limit(5 * SIZE, 2 * SIZE)
    addresses = weights(device, [SIZE] * 10)
    for step in range(5):
        for address in addresses:
            with address.use() as pointer:
                fill_kernel(device.default_stream, pointer + step, 200 + step, 1)
    for n, address in enumerate(addresses):
        assert_holds(address, [200, 201, 202, 203, 204] + [n] * (SIZE - 5))


def test_a_fetch_ahead_that_fails_is_tried_again_by_the_use(device, monkeypatch, caplog):
    device.set_memory_limit(4 * SIZE, 0)
    addresses = weights(device, [SIZE] * 8)
    read_each(addresses * 3)
    device.synchronize(PATIENCE)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="spill file"):
        patch.setattr(os, "preadv", lambda *_: os.close(-1))
        read_each(addresses)
    device.synchronize(PATIENCE)
    read_each(addresses)
    assert_holds(addresses[5], np.full(SIZE, 5))
    assert not caplog.records


@pytest.mark.parametrize("tier", ["device", "host"])
def test_no_limit_moves_an_address_that_is_not_evictable(device, tier):
    kept, other = (DeviceAddress.from_host(np.full(SIZE, n, "u1"), device=device, name=f"a{n}") for n in (1, 2))
    assert kept.evictable
    kept[2:].evictable = False
    if tier == "host":
        kept.offload().wait(PATIENCE)
    with pytest.raises(OutOfMemoryError, match=r"a1 \(4096 bytes; it is not evictable"):
        device.set_memory_limit(0, 0)
    assert (kept.evictable, kept.location, device.memory_stats().offloaded_host) == (
        False,
        tier,
        SIZE * (tier == "host"),
    )
    kept.evictable = True
    device.set_memory_limit(0, 0)
    assert (kept.location, other.location) == ("file", "file")
    assert_holds(kept, np.full(SIZE, 1))


def test_an_address_that_can_never_fit_is_named_with_a_way_out(device):
    device.set_memory_limit(SIZE)
    swap = DeviceAddress((4, SIZE), "uint8", device=device, name="swap", location="file")
    with pytest.raises(OutOfMemoryError, match=r"for 'swap'.*copy\(\) fetches a slice"):
        read_each([swap[0]])
    read_each([swap[0].copy()])


def test_a_string_tensor_keeps_its_settings_through_a_write(device):
    words = DeviceAddress.from_host(["a"], device=device)
    words.evictable, words.name = False, "words"
    words.sync_host_to_device(["longer"])
    assert [(record.name, record.held_by) for record in device.memory_snapshot()] == [("words", "it is not evictable")]


def test_a_snapshot_says_who_holds_the_memory_and_why(device):
    need_pointers(device)
    names = "idle", "on host", "in file", "exported", "pointer", "used"
    made = {name: DeviceAddress.from_host(np.ones(1000 * (n + 1), "u1"), device=device) for n, name in enumerate(names)}
    for name, address in made.items():
        address.name = name
    made["idle"][1:].name = "a view"
    made["on host"].offload(), made["in file"].offload("file")
    capsule = made["exported"].__dlpack__()
    foreign = DeviceAddress.from_pointer(made["pointer"].ptr, (7,), "uint8", device=device)
    device.synchronize(PATIENCE)
    with used_elsewhere(made["used"], "r"):
        records = device.memory_snapshot()
    assert [(record.name, record.nbytes, record.location, record.held_by) for record in records] == [
        ("used", 6000, "device", "in use"),
        ("pointer", 5000, "device", "its ptr was taken"),
        ("exported", 4000, "device", "it is exported to another library"),
        ("in file", 3000, "file", None),
        ("on host", 2000, "host", None),
        ("idle", 1000, "device", None),
        (None, 7, "device", "its memory belongs to another library, or is shared between processes"),
    ]
    lines = str(records).splitlines()
    assert lines[:2] == ["NAME      BYTES  LOCATION  HELD BY", "used      6,000  device    in use"] and len(lines) == 8
    del capsule, foreign
    with pytest.raises(devaddr.ArgumentError, match="not a string"):
        made["idle"].name = 3
