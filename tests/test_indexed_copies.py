"""`index_copy` and `batch_copy`, against NumPy, between all devices, tiers, dtypes and formats."""

import errno
import mmap
import os
import random

import numpy as np
import oracle
import pytest
from choices import random_shape, random_view
from oracle import assert_same
from support import (
    MIB,
    assert_holds,
    driver_calls,
    held_stream,
    is_cuda,
    libcuda,
    need_kernels,
    need_simulator,
    needs_writable_from_dlpack,
    places,
    ramp,
    settled,
    still_running,
)
from test_scale import calls_in
from test_views import CASTS, SEED, TIERS, Model, holding, random_model

import devaddr
from devaddr import CastOverflowError, CastOverflowWarning, DeviceAddress, DTypeError, ShapeError, batch_copy

COPIES = "cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"


def calls_of(call):
    before = driver_calls(*COPIES)
    call().wait()
    return [count - before[name] for name, count in driver_calls(*COPIES).items()]


@pytest.mark.parametrize("seed", range(6))
def test_index_copy_is_numpys_assignment(any_device, simulated, seed):
    rng = random.Random(SEED + seed)
    for _ in range(5 if simulated else 20):
        dtype, given = rng.choice(CASTS)
        model = random_model(rng, random_shape(rng, rng.randint(1, 4), 1500), dtype, any_device)
        view, expected = model.address, model.values
        if rng.random() < 0.5 and (part := random_view(rng, view, expected))[1].ndim:
            view, expected = part
        axis = rng.randrange(-expected.ndim, expected.ndim)
        size = expected.shape[axis]
        to = rng.sample(range(size), rng.randint(0, size)) if rng.random() < 0.7 else None
        count, shape = size if to is None else len(to), list(expected.shape)
        shape[axis] = rng.randint(1, 20) if (gathers := rng.random() < 0.7) else count
        of = [rng.randrange(-shape[axis], shape[axis]) for _ in range(count)] if gathers else None
        before, after = oracle.before_and_after(shape, given, dtype, rng.randrange(1000))
        source = holding(rng, before, any_device)
        assert view.index_copy(source, dst_index=to, src_index=of, axis=axis, overflow="ignore").wait() is None
        whole = slice(None)
        np.moveaxis(expected, axis, 0)[whole if to is None else to] = np.moveaxis(after, axis, 0)[
            of if gathers else whole
        ]
        model.check(f"{model.address} {view} {source} {to} {of} {axis}")


@pytest.mark.parametrize("tier", TIERS)
def test_pages_of_one_pool_change_places_as_if_through_a_temporary(any_device, tier):
    model = Model((6, 20, 18), "float32", "FRACTAL_NZ", any_device, tier)
    model.address.index_copy(model.address, dst_index=np.uint8([0, 1, 5]), src_index=range(1, -2, -1))
    model.values[[0, 1, 5]] = model.values[[1, 0, -1]]
    model.check()
    batch_copy([model.address[2], model.address[3]], [model.address[3], model.address[2]])
    model.values[[2, 3]] = model.values[[3, 2]]
    model.check()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("shape", "axis"), [((40, 150_001), 0), ((3, 5 * MIB // 2 + 1), 0), ((30, 40, 3001), 1)])
def test_large_pages_cross_in_several_windows(any_device, simulated, request, tier, shape, axis):
    if "kernel" in request.node.name or (simulated and (tier, shape[0]) != ("host", 40)):
        pytest.skip("too slow for a pretend kernel")
    values = oracle.noise(shape, "uint16")
    order = np.random.default_rng(0).permutation(shape[axis])[: max(shape[axis] // 2, 2)]
    cache, swap = (
        DeviceAddress.from_host(values, device=any_device),
        DeviceAddress(shape, "uint16", device=any_device, location=tier),
    )
    swap.index_copy(cache, dst_index=order, src_index=order[::-1], axis=axis)
    cache.fill(0)
    cache.index_copy(swap, dst_index=order[::-1], src_index=order, axis=axis)
    kept = np.isin(np.arange(shape[axis]), order).reshape([-1] + [1] * (len(shape) - axis - 1))
    assert cache.read_bytes() == (values * kept).tobytes()


def test_many_short_rows_are_gathered(device, simulated):
    table, rng = ramp((1000, 3)) + np.arange(1000, dtype="float32")[:, None], np.random.default_rng(0)
    index = rng.integers(0, 1000, 300 if simulated else 200_000)
    rows = DeviceAddress.empty((len(index), 3), "float32", device=device)
    rows.index_copy(DeviceAddress.from_host(table, device=device), src_index=index)
    assert_holds(rows, table[index])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dst_index": [0, 4], "src_index": [0, 1]}, IndexError, "dst_index has 4, which is out of range for size 4"),
        ({"dst_index": [0], "src_index": [-7]}, IndexError, "src_index has -7"),
        ({"dst_index": [0], "src_index": np.uint64([2**64 - 1])}, IndexError, "out of range"),
        ({"dst_index": [0], "src_index": [2**70]}, IndexError, "out of range|integers"),
        ({"dst_index": [3, 1, -1], "src_index": [0, 1, 2]}, IndexError, "dst_index has 3 twice"),
        ({"src_index": [0.0, 1.0, 2.0, 3.0]}, IndexError, "integers"),
        ({"src_index": [True] * 6}, IndexError, "mask"),
        ({"src_index": [[0, 1], [2, 3]]}, IndexError, "integers"),
        ({"src_index": [[0, 1], 2]}, IndexError, "integers"),
        ({"src_index": [0, 1]}, ShapeError, "2 slices of src cannot fill 4"),
        ({}, ShapeError, "6 slices"),
        ({"axis": 1}, ShapeError, "but for axis 1"),
        ({"axis": 2}, IndexError, "axis 2 is out of range"),
        ({"src_index": range(4), "overflow": "wrap"}, ValueError, "overflow"),
    ],
)
def test_bad_indices_are_refused(options, error, message):
    target, source = DeviceAddress((4, 2), "int8", device="cpu"), DeviceAddress.from_host(ramp((6, 2)), device="cpu")
    with pytest.raises(error, match=message) as caught:
        target.index_copy(source, **options)
    assert isinstance(caught.value, devaddr.Error) and target.location == "none"


@pytest.mark.parametrize("tier", TIERS)
def test_only_the_pages_that_are_copied_can_overflow(any_device, tier):
    source = DeviceAddress((4, 3), "float32", device=any_device, location=tier)
    source[:] = [[1], [1e9], [2], [3]]
    target = DeviceAddress((2, 3), "float16", device=any_device)
    target.index_copy(source, src_index=[3, 0], overflow="raise").wait()
    with pytest.raises(CastOverflowError, match=r"1000000000\.0"):
        target.index_copy(source, src_index=[2, 1], overflow="raise").wait()
    with pytest.raises(CastOverflowError, match=r"pair 1: 1000000000.0 at index \(0,\)"):
        batch_copy(list(target), [source[2], source[1]], overflow="raise").wait()
    assert_holds(target, [[3] * 3, [1] * 3])
    source_rows = [source[2], source[1]]
    for copy in lambda: target.index_copy(source, src_index=[2, 1]), lambda: batch_copy(list(target), source_rows):
        with pytest.warns(CastOverflowWarning, match="float32 to float16"):
            copy().wait()
    batch_copy(list(target), source_rows, overflow="saturate").wait()
    assert_holds(target, [[2] * 3, [65504] * 3])


def test_indexed_copies_take_their_place_in_the_order(device):
    cache, swap = DeviceAddress.from_host(ramp((4, 2)), device=device), DeviceAddress((2, 2), "float32", device=device)
    index, array, out = np.array([3, 1]), np.ones(2, "float32"), np.zeros(2, "float32")
    with held_stream(device) as stream:
        swap.index_copy(cache, src_index=index, stream=stream)
        task = batch_copy([cache[3], out], [array, swap[0]], stream=stream)
        index[:], array[:] = 0, 0
        assert still_running(read := cache.async_device_to_host(stream=device.stream()))
    assert task.wait() is None and out.tolist() == [7, 8] and read.wait()[3].tolist() == [1, 1]
    assert_holds(swap, [[7, 8], [3, 4]])


@pytest.mark.parametrize("seed", range(4))
def test_batch_copy_is_a_copy_of_each_pair(any_device, simulated, seed):
    rng = random.Random(SEED + seed)
    models, arrays, destinations, sources = [], [], [], []
    for _ in range(4 if simulated else 12):
        dtype, given = rng.choice(CASTS)
        model = random_model(rng, random_shape(rng, rng.randint(1, 4), 400), dtype, any_device)
        axis = rng.randrange(model.values.ndim)
        rows = [(*[slice(None)] * axis, at, ...) for at in range(model.values.shape[axis])]
        before, after = oracle.before_and_after(model.values.shape, given, dtype, rng.randrange(1000))
        source = rng.choice([before, holding(rng, before, any_device)])
        for row in rng.sample(rows, min(len(rows), 5)):
            if rng.random() < 0.7:
                destinations.append(model.address[row])
                model.values[row] = after[row]
            else:
                destinations.append(oracle.scattered(np.zeros_like(after[row]), rng.randrange(1000))[0])
                arrays.append((destinations[-1], after[row]))
            sources.append(source[row])
        models.append(model)
    batch_copy(destinations, sources, overflow="ignore").wait()
    for model in models:
        model.check(model.address)
    for array, expected in arrays:
        assert_same(array.astype(expected.dtype), expected)


@pytest.mark.parametrize("format", ["DefaultFormat", "FRACTAL_NZ"])
def test_a_batch_of_whole_addresses_of_many_sizes(any_device, format):
    arrays = [ramp((size % 3 + 1, size)) for size in range(24)] + [np.float32(3), ramp((2, MIB // 8))]
    addresses = [DeviceAddress(x.shape, "float32", format, device=any_device) for x in arrays]
    batch_copy(addresses, arrays)
    others = [DeviceAddress(x.shape, "float32", device=places(any_device)[-1]) for x in arrays]
    batch_copy(others, addresses)
    batch_copy(outs := [np.empty_like(x) for x in arrays], others).wait()
    for array, address, out in zip(arrays, addresses, outs):
        assert address.read_bytes() == oracle.image(np.asarray(array), format)
        assert_same(out, np.asarray(array))


def test_a_bad_pair_is_named_and_nothing_is_written(device):
    a, b = (DeviceAddress((4,), "int8", device=device) for _ in "ab")
    ones, text = np.ones(4, "int8"), DeviceAddress.from_host(["x"] * 4)
    for destinations, sources, error, message in [
        ([a, b], [ones], ShapeError, "1 sources cannot fill 2"),
        ([a, b], [ones, ones[:3]], ShapeError, "pair 1: the source has shape"),
        ([a, b], [ones, a[:3]], ShapeError, "pair 1: the source has shape"),
        ([a, b], [ones, ones * 1j], DTypeError, "pair 1"),
        ([a, text], [ones, text], DTypeError, "pair 1: a string"),
        ([a, [0] * 4], [ones, b], ValueError, "pair 1: out must be"),
        ([a[:3], a[2:]], [ones[:3], ones[:2]], ValueError, "overlap"),
        ([a[::2], a[::2]], [ones[:2], ones[:2]], ValueError, "overlap"),
        (a, b, ValueError, "expected a sequence"),
    ]:
        with pytest.raises(error, match=message):
            batch_copy(destinations, sources)
    assert (a.location, b.location) == ("none", "none") and batch_copy([], []).wait() is None


def test_pages_take_one_launch_and_cross_the_bus_in_one_copy(device):
    need_simulator(device)
    need_kernels(device)
    values, pages = ramp((2, 100, 16, 20)), list(range(99, 35, -1))
    for format in "DefaultFormat", "FRACTAL_NZ":
        cache = DeviceAddress.from_host(values, format=format, device=device)
        near, far = (DeviceAddress((2, 64, 16, 20), "float32", device=device, location=at) for at in TIERS[:2])
        near.fill(0).wait()
        # One upload is the table of offsets.
        assert calls_of(lambda: near.index_copy(cache, src_index=pages, axis=1)) == [1, 1, 0, 0]  # noqa: B023
        assert calls_of(lambda: far.index_copy(cache, src_index=pages, axis=1)) == [1, 1, 1, 0]  # noqa: B023
        assert calls_of(lambda: cache.index_copy(far, dst_index=pages, axis=1)) == [1, 2, 0, 0]  # noqa: B023
        arrays = np.zeros((64, 2, 16, 20), "float32")
        assert calls_of(lambda: batch_copy(list(arrays), [cache[:, at] for at in pages])) == [1, 1, 1, 0]  # noqa: B023
        for found in np.asarray(near), np.asarray(far), arrays.swapaxes(0, 1):
            assert_same(found, values[:, pages])


def test_a_batch_of_many_sizes_takes_few_copies(device):
    need_simulator(device)
    need_kernels(device)
    settled(device)  # so that the new addresses share a segment
    small = [ramp((size,)) for size in range(1, 200)]
    addresses = [DeviceAddress(x.shape, x.dtype, device=device) for x in small]
    launches, uploads, *_ = calls_of(lambda: batch_copy(addresses, small))
    assert launches <= 16 and uploads <= 4


def test_pages_on_disk_move_about_their_own_bytes(device, written, monkeypatch):
    page, pages = 92_160, np.random.default_rng(0).permutation(200)[:16]
    values = oracle.noise((16, page), "float32")
    pool = DeviceAddress((200, page), "float32", device=device, location="file")
    pool.fill(1).wait()
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: read.append(len(into[0])) or preadv(fd, into, at))
    written.clear()
    cache = DeviceAddress.from_host(values, device=device)
    pool.index_copy(cache, dst_index=pages).wait()
    assert values.nbytes <= sum(written) <= 1.15 * values.nbytes and sum(read) <= 0.2 * values.nbytes
    read.clear()
    cache.index_copy(pool, src_index=pages[::-1]).wait()
    assert values.nbytes <= sum(read) <= 1.15 * values.nbytes
    assert cache.read_bytes() == values[::-1].tobytes()


def test_short_runs_on_disk_move_their_sectors_and_cross_the_bus_together(device, written, monkeypatch, simulated):
    need_kernels(device)
    values, pages = oracle.noise((6, 16, 1536), "float32"), np.random.default_rng(0).permutation(120)[:16]
    pool = DeviceAddress((6, 120, 1536), "float32", device=device, location="file")
    pool.fill(1).wait()
    cache = DeviceAddress.from_host(values, device=device)
    written.clear()
    out, back = (
        lambda: pool.index_copy(cache, dst_index=pages, axis=1),
        lambda: cache.index_copy(pool, src_index=pages[::-1], axis=1),
    )
    for copy in out, back:
        if simulated and is_cuda(device):
            launches, *copies = calls_of(copy)
            assert launches == 1 and sum(copies) <= 3
        else:
            copy().wait()
    assert values.nbytes <= sum(written) <= 2.2 * values.nbytes
    assert cache.read_bytes() == values[:, ::-1].tobytes()


def test_a_batch_that_fails_leaves_a_file_as_it_was(any_device, monkeypatch):
    pool, swap = (DeviceAddress((100, 8), "int8", device=any_device, location=tier) for tier in ("device", "file"))
    pool.fill(1), swap.fill(2).wait()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwrite", full)
        batch_copy([pool[0], swap[0], swap[99]], [swap[5], pool[1], pool[2]]).wait()
    assert_holds(swap, 2)
    assert_holds(pool[1:], 1)


@needs_writable_from_dlpack
def test_a_batch_reads_first_also_where_two_storages_are_the_same_memory():
    address = DeviceAddress.from_host([[0, 1], [2, 3]], device="cpu")
    array = np.from_dlpack(address)
    for alias, expected in (array, [[2, 3], [0, 1]]), (DeviceAddress.from_dlpack(array), [[0, 1], [2, 3]]):
        batch_copy([alias[0], alias[1]], [address[1], address[0]]).wait()
        assert array.tolist() == expected


def test_rows_of_a_blocked_table_are_gathered_without_a_plan_for_each():
    values = ramp((2000, 40))
    table = DeviceAddress.from_host(values, format="FRACTAL_NZ", device="cpu")

    def cost(count):
        rows = DeviceAddress((count, 40), "float32", device="cpu")
        calls = calls_in(lambda: rows.index_copy(table, src_index=np.arange(count)[::-1]).wait())
        assert_holds(rows, values[:count][::-1])
        return calls

    assert cost(20) * 2 > cost(2000)


def test_a_batch_may_have_its_temporary_between_its_destinations():
    swap = DeviceAddress((2, 4), "float32", device="cpu", location="file")
    swap[:] = [[1], [2]]
    on_heap, mapped = np.empty(4, "float32"), np.frombuffer(mmap.mmap(-1, 16), "float32")
    batch_copy([on_heap, mapped, swap[0]], [swap[0], swap[1], np.full(4, 3)]).wait()
    pages = DeviceAddress((2, 4), "float32", device="cpu", location="host")
    batch_copy([on_heap, mapped, *pages], [*swap, on_heap, mapped]).wait()
    assert (on_heap[0], mapped[0], np.asarray(pages)[:, 0].tolist()) == (3, 2, [1, 2])


def test_any_write_that_leaves_no_gap_repairs_a_failed_one(device):
    need_simulator(device)
    source = DeviceAddress.from_host(ramp((4, 8)), device=device)
    for write, expected in [
        (lambda address: address[::-1].sync_device_to_device(source), ramp((4, 8))[::-1]),
        (lambda address: address.index_copy(source, dst_index=[1, 0, 2, 3]).wait(), ramp((4, 8))[[1, 0, 2, 3]]),
    ]:
        address = source.copy()
        libcuda().cudasimFail(b"cuMemcpyHtoDAsync", 1, 999)
        with pytest.raises(devaddr.DeviceError):
            address.sync_host_to_device(ramp((4, 8)))
        address[:, ::7] = 0
        with pytest.raises(devaddr.StateError, match="failed midway"):
            address[0].sync_device_to_host()
        write(address)
        assert_holds(address, expected)
