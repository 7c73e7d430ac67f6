"""Slices, permutations, reshapes and broadcasts, against NumPy, in every format, dtype and tier."""

import copy
import os
import pickle
import random

import numpy as np
import oracle
import pytest
from choices import random_format, random_index, random_reshape, random_shape, random_view
from oracle import assert_same
from support import (
    MIB,
    assert_holds,
    byte_number,
    driver_calls,
    held_stream,
    need_kernels,
    need_pointers,
    need_simulator,
    needs_writable_from_dlpack,
    places,
    ramp,
    settled,
    still_running,
)

import devaddr
from devaddr import CastOverflowError, CastOverflowWarning, DeviceAddress, DTypeError, ShapeError, StateError, debug

SEED = int(os.environ.get("DEVADDR_TEST_SEED", 0))
TIERS = ["device", "host", "file"]
# What an address holds, and what is written to it. On a GPU, each pair takes a compilation.
CASTS = [("float16", "float32"), ("int4", "float32"), ("int4", "int4"), ("float32", "float32"), ("uint8", "uint8")]
MORE_CASTS = [("complex128", "float16"), ("complex64", "complex64"), ("bool", "int16"), ("float32", "float4_e2m1fn")]


class Model:
    """An address whose padding is not zero, and the values that it should hold."""

    def __init__(self, shape, dtype, format, device, tier="device", seed=0):
        self.format, self.values = format, oracle.noise(shape, dtype, seed).copy()
        self.address = DeviceAddress(shape, dtype, format, device=device, location=tier)
        self.junk = oracle.noise(self.address.device_shape, dtype, seed + 1)
        self.is_value = oracle.pack(np.ones(shape, bool), format, blocked_for=dtype)
        self.address.write_bytes(self.image())

    def image(self):
        stored = self.junk.copy()
        stored[self.is_value] = oracle.pack(self.values, self.format)[self.is_value]
        data = bytearray(oracle.to_bytes(stored))
        if oracle.bits(stored.dtype) == 4 and stored.size % 2:
            data[-1] |= 0xA0
        return bytes(data)

    def check(self, note=""):
        assert_same(self.address.read_bytes(), self.image(), note=note)


def random_model(rng, shape, dtype, device):
    format = random_format(rng, shape, 60_000)
    return Model(shape, dtype, format, rng.choice(places(device)), rng.choice(TIERS), rng.randrange(1000))


def holding(rng, values, device):
    """An address with these values: in any format and tier, and perhaps a view with gaps and reversed axes."""
    steps = [rng.choice([1, 1, 2, -1]) for _ in values.shape]
    shape = tuple(size * abs(step) for size, step in zip(values.shape, steps))
    index = (*(slice(None, None, step) for step in steps), ...)
    whole = np.zeros(shape, values.dtype)
    whole[index] = values
    format = "DefaultFormat" if whole.ndim > 5 or not whole.size else random_format(rng, shape, 200_000)
    address = DeviceAddress(shape, values.dtype, format, device=rng.choice(places(device)), location=rng.choice(TIERS))
    address.sync_host_to_device(whole)
    return address[index]


def check_chain(rng, device, dtype, given):
    shape = random_shape(rng, rng.randint(0, 5), 1500)
    model = random_model(rng, shape, dtype, device)
    view, expected = random_view(rng, model.address, model.values)
    note = f"{model.address} {view}"
    assert_same(view.sync_device_to_host(), expected, note=note)
    assert_same(view.copy().read_bytes(), oracle.to_bytes(expected), note=note)
    before, after = oracle.before_and_after(expected.shape, given, dtype, rng.randrange(1000))
    way = rng.randrange(4)
    if way == 0:
        view.sync_host_to_device(oracle.scattered(before, rng.randrange(1000))[0], overflow="ignore")
    elif way == 1:
        view.async_host_to_device(before, overflow="ignore")
    elif way == 2:
        view.async_device_to_device(holding(rng, before, device), overflow="ignore")
    else:
        kept = tuple(slice(rng.choice([None, 1])) for _ in before.shape)
        view[...] = holding(rng, after := after[(*kept, ...)], device)
    expected[...] = after
    model.check(f"{note} way {way}")


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_views_read_and_write_like_numpy(any_device, simulated, seed):
    rng = random.Random(SEED + seed)
    for _ in range(6 if simulated else 25):
        check_chain(rng, any_device, *rng.choice(CASTS + MORE_CASTS * (not simulated)))


def test_views_of_every_dtype(device, simulated):
    rng = random.Random(SEED)
    for dtype in oracle.DTYPES[:: 5 if simulated else 1]:
        check_chain(rng, device, dtype, dtype)


def test_views_of_every_format():
    rng = random.Random(SEED)
    for name in oracle.PATTERNS:
        rank = oracle.ranks(name)[-1]
        shape = [(35,), (19, 37), (2, 19, 37), (19, 37, 2, 3), (2, 19, 37, 2, 3)][rank - 1]
        shape = (19, 3, 5, 3) if name == "FRACTAL_Z_C04" else shape
        model = Model(shape, "int16", name, "cpu")
        for _ in range(6):
            view, expected = random_view(rng, model.address, model.values)
            assert_same(np.asarray(view), expected, note=name)
            view[...] = expected[...] = oracle.noise(expected.shape, "int16", rng.randrange(1000))
        model.check(name)


def test_shapes_and_strides_are_numpys():
    rng = random.Random(SEED)
    for _ in range(400):
        array = np.zeros(random_shape(rng, rng.randint(0, 4), 5000), "int16")
        address = DeviceAddress.from_dlpack(array)
        for _ in range(2):
            index = random_index(rng, array.shape)
            axes = rng.sample(range(array[index].ndim), array[index].ndim)
            address, array = address[index].permute(*axes), array[index].transpose(axes)
        if array.size:
            if np.shares_memory(reshaped := array.reshape(shape := random_reshape(rng, array.shape)), array):
                address, array = address.reshape(shape), reshaped
            else:
                with pytest.raises(ShapeError, match=r"copy\(\)"):
                    address.reshape(shape)
            assert all(a == b or size == 1 for size, a, b in zip(array.shape, address.strides, array.strides))
            assert address.ptr == array.ctypes.data
        found = address.shape, address.ndim, address.size, address.nbytes, address.is_contiguous
        assert found == (array.shape, array.ndim, array.size, array.nbytes, array.flags.c_contiguous)


def test_a_view_of_a_blocked_format_has_strides_only_where_they_are_right():
    values = ramp((2, 40, 3, 5))
    address = DeviceAddress.from_host(values, format="NC1HWC0", device="cpu")
    assert (address.strides, address[:, 10:20].strides, address.is_contiguous) == (None, None, False)
    for index in np.s_[:, 16:32], np.s_[:, 3::16], np.s_[1, 39], np.s_[::-1, 5:0:-2, :, ::-1]:
        shared = np.from_dlpack(address[index])
        assert_same(shared, values[index])
        assert shared.strides == address[index].strides
    assert_holds(address.reshape(2, 4, 10, -1), values.reshape(2, 4, 10, 15))
    with pytest.raises(ShapeError, match=r"copy\(\)"):
        address.reshape(-1)
    assert_holds(address[...].copy().reshape(-1), values.ravel())
    assert DeviceAddress((2, 3, 4, 5), "float16", "NHWC").strides == (120, 2, 30, 6)
    assert DeviceAddress((2, 4), "int4").strides is None and DeviceAddress((2, 4), "int4").is_contiguous


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (3, "index 3 is out of range for axis 0 of size 3"),
        ((0, -5), "index -5 is out of range for axis 1"),
        (2**70, "out of range"),
        ((0, 0, 0), "too many indices"),
        ((..., ...), "only one"),
        (slice(None, None, 0), "not zero"),
        (slice(0.5), "needs integers"),
        (1.0, "not float"),
        ("a", "not str"),
        ((None,) * 31, "more than 32 axes"),
        *[(fancy, "index_copy") for fancy in ([0, 1], np.array([0]), np.ones(3, bool), True, np.True_, (0, [1]))],
    ],
)
def test_a_bad_index_is_an_index_error(index, message):
    address = DeviceAddress((3, 4), "int8", device="cpu")
    for attempt in (lambda: address[index], lambda: address.__setitem__(index, 1)):
        with pytest.raises(IndexError, match=message) as caught:
            attempt()
        assert isinstance(caught.value, devaddr.Error)
    assert address.location == "none"


def test_bad_shapes_and_axes_are_refused():
    address = DeviceAddress((3, 4), "int8", device="cpu")
    for call, message in [
        (lambda: address.permute(0), "not a permutation"),
        (lambda: address.permute(1, -1), "not a permutation"),
        (lambda: address.permute(0, 2), "axis 2 is out of range"),
        (lambda: address.permute(0, 1.0), "axes are integers"),
        (lambda: address.reshape(5, -1), "12 elements"),
        (lambda: address.reshape(-1, -1), "12 elements"),
        (lambda: address.reshape(-2, -6), "negative"),
        (lambda: address[:0].reshape(0, -1), "0 elements"),
        (lambda: address.broadcast_to((3, 8)), "cannot be broadcast"),
        (lambda: address.broadcast_to((4,)), "cannot be broadcast"),
        (lambda: address.__setitem__(0, np.ones(3)), "cannot be broadcast"),
        (lambda: address.fill([1, 2, 3, 4]), "takes a scalar"),
        (lambda: DeviceAddress((1,), "int8", location="disk"), "location='disk'"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert isinstance(caught.value, devaddr.Error)
    strings = DeviceAddress.from_host(["a", "b"], device="cpu")
    for call in (lambda: strings[0], lambda: strings.fill("c"), lambda: address.__setitem__(0, strings)):
        with pytest.raises(DTypeError, match="string"):
            call()
    with pytest.raises(DTypeError):
        address[0] = 1j


def test_an_address_is_a_sequence_that_is_always_true():
    address = DeviceAddress.from_host(ramp((3, 2)), device="cpu")
    assert [np.asarray(row).tolist() for row in address] == ramp((3, 2)).tolist()
    assert len(address) == 3 and address[:0] and address[0, 0] and address[np.int8(-1)].shape == (2,)
    assert len({address[0], address[0], address}) == 3
    with pytest.raises(TypeError):
        _ = 2 in address
    for call in (len, list):
        with pytest.raises(TypeError, match="no length"):
            call(address[0, 0])
    with pytest.raises(devaddr.ArgumentError, match=r"reads=\(x,\)"):
        devaddr.use(reads=address)


@pytest.mark.parametrize("tier", TIERS)
def test_assignment_broadcasts_and_acts_as_if_through_a_temporary(any_device, tier):
    model = Model((20, 18), "float32", "FRACTAL_NZ", any_device, tier)
    address, values = model.address, model.values
    for to, of in [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:, ::-1], np.s_[:]),
        (np.s_[:], np.s_[7]),
        (np.s_[:, 3], np.s_[:, 4]),
        (np.s_[2], np.s_[None, None, 3, ::-1]),
    ]:
        address[to], values[to] = address[of], values[of].copy()
        model.check(to)
    address[:18], values[:18] = address[:18].permute(1, 0), values[:18].T.copy()
    for to, value in (np.s_[::2], 3), (np.s_[1, 1], -0.5), (np.s_[:, :2], [1, 2]), (np.s_[3], np.ones((1, 1, 18))):
        address[to] = values[to] = value
    model.check()
    assert address.location == tier


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_fill_writes_the_values_of_a_view(any_device, tier, dtype):
    model = Model((5, 19, 3, 3), dtype, "NC1HWC0", any_device, tier)
    for value, index in enumerate([np.s_[...], np.s_[1:, 2::3], np.s_[0, 3, 1, 1], np.s_[:0]]):
        assert model.address[index].fill(value).wait() is None
        model.values[index] = value
        model.check()
    model.address.fill(-2).wait()
    assert_same(model.address.read_bytes(), oracle.image(np.full(model.values.shape, -2, dtype), "NC1HWC0"))


def test_fill_takes_no_memory_of_the_tensors_size(device):
    need_kernels(device)
    before = settled(device)
    address = DeviceAddress((6 * MIB,), "uint8", device=device)
    address.fill(7).wait()
    stats = device.memory_stats()
    assert stats.reserved + stats.pinned - before.reserved - before.pinned <= 11 * MIB
    assert address.read_bytes() == b"\7" * address.nbytes


def test_a_first_write_to_a_part_leaves_zeros_around_it(any_device):
    DeviceAddress.from_host(np.full((4, 64), 9, "int32"), device=any_device).free()
    address, expected = DeviceAddress((4, 64), "int32", device=any_device), np.zeros((4, 64), "int32")
    assert_holds(address[:, ::9], expected[:, ::9])
    address[::3, ::63] = expected[::3, ::63] = 1  # from its first byte to its last
    assert_holds(address, expected)


@pytest.mark.parametrize("tier", TIERS)
def test_overflow_in_a_view_is_found_at_its_own_index(any_device, tier):
    source = DeviceAddress((4, 40), "float32", "FRACTAL_NZ", device=any_device, location=tier)
    source[2, 20] = 1e9
    target = DeviceAddress((4, 40), "float16", device=any_device)
    target[:, 1::2].sync_device_to_device(source[:, 1::2], overflow="raise")
    with pytest.raises(CastOverflowError, match=r"1000000000.0 at index \(1, 10\)"):
        target[:, ::2].sync_device_to_device(source[::-1, ::2], overflow="raise")
    assert not np.asarray(target).any()
    with pytest.warns(CastOverflowWarning):
        target[0] = source[2]
    with pytest.warns(CastOverflowWarning):
        target[1].fill(1e9).wait()


def test_a_broadcast_view_is_read_only(device):
    base = DeviceAddress.from_host(ramp((1, 4)), device=device)
    view = base.broadcast_to((2, 3, 4))
    assert_holds(view, np.broadcast_to(ramp((1, 4)), (2, 3, 4)))
    assert view.strides == (0, 0, 4)
    for each in view, view[0, 0], view[0, 0].view((4,)), DeviceAddress.from_dlpack(view):
        for write in [
            lambda: each.sync_host_to_device(np.zeros(each.shape, "float32")),  # noqa: B023
            lambda: each.__setitem__(0, 0),  # noqa: B023
            lambda: each.fill(0),  # noqa: B023
            lambda: each.use(mode="w"),  # noqa: B023
            lambda: devaddr.batch_copy([each], [np.zeros(each.shape)]),  # noqa: B023
        ]:
            with pytest.raises(StateError, match="read-only"):
                write()
    with pytest.raises(StateError, match="read-only"):
        view[0, 0].write_bytes(b"x")
    base[0, 0] = 9
    view.copy()[0] = 0
    assert np.asarray(view)[:, :, 0].tolist() == [[9] * 3] * 2


def test_use_gives_the_first_element(device):
    address = DeviceAddress.from_host(ramp((4, 6)), device=device)
    start = byte_number(address)
    assert byte_number(address[2:, ::-2]) == start + 4 * 17
    with devaddr.use(reads=(address, address[::-1]), writes=(address[1],)) as pointers:
        assert [getattr(each, "offset", each) - start for each in pointers] == [0, 72, 24]


def test_calls_that_need_strides_or_dense_bytes_point_to_copy(device):
    plain, tiled = (DeviceAddress((20, 40), "float32", format, device=device) for format in ("ND", "FRACTAL_NZ"))
    packed = DeviceAddress((4, 8), "int4", device=device)
    for view in plain[:, :3], plain.permute(1, 0), tiled[:, 10:30], packed[0, :3]:
        for call in (view.read_bytes, lambda: view.write_bytes(b"x"), lambda: view.view((1,))):  # noqa: B023
            with pytest.raises(ShapeError, match=r"copy\(\)"):
                call()
        assert len(view.copy().read_bytes()) == view.nbytes
    for view in tiled[:, 10:30], packed[:, :4], packed[0, 1:]:
        for call in (view.use, lambda: devaddr.use(reads=(view,))):  # noqa: B023
            with pytest.raises(ShapeError, match=r"copy\(\)"):
                call()
    assert plain[2:4].read_bytes() == bytes(320) and byte_number(packed[1:]) == byte_number(packed) + 4
    need_pointers(device)
    with pytest.raises(BufferError, match=r"copy\(\)"):
        tiled[:, 10:30].__dlpack__()
    assert not hasattr(tiled[:, 10:30], "__cuda_array_interface__")


@pytest.mark.parametrize("format", ["DefaultFormat", "FRACTAL_NZ"])
@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_what_is_stored_of_a_view_holds_its_values_only(device, tmp_path, format, dtype):
    values = ramp((40, 70), "int8") % 7
    base = DeviceAddress.from_host(values, dtype, format, device=device)
    for index in np.s_[::-3, 5:69:2], np.s_[0, :5], np.s_[3]:
        view, expected = base[index], values[index].astype(dtype)
        devaddr.save_weights(tmp_path / "w.safetensors", {"w": view})
        for stored in [
            pickle.loads(pickle.dumps(view)),
            copy.deepcopy(view),
            view.to(format="DefaultFormat"),
            devaddr.load_weights(tmp_path / "w.safetensors")["w"],
            devaddr.load_dump(view.dump(tmp_path / "values")),
            devaddr.load_dump(view.dump(tmp_path / "raw", raw=True)),
            *devaddr.batch_to_device([view], "cpu").wait()[: device != "cpu"],
        ]:
            assert (stored.shape, stored.read_bytes()) == (expected.shape, oracle.to_bytes(expected))
        assert_same(devaddr.batch_to_host([view, base]).wait()[0], expected)
        assert view.to(device) is view
        assert debug.diff(view, expected).passed and debug.stats(view).max == values[index].max()
        with debug.Recorder(run := tmp_path / f"run{expected.size}") as recorder:
            recorder.record(view, "view")
        assert_same(np.asarray(devaddr.load_dump(next(run.rglob("*.npy")))), expected)


@needs_writable_from_dlpack
def test_dlpack_carries_strides_both_ways():
    array = ramp((6, 8))
    for view in array[::2, 1:5], array[::-1, ::-3], array.T[2:]:
        address = DeviceAddress.from_dlpack(view)
        assert (address.strides, address.ptr) == (view.strides, view.ctypes.data)
        expected = np.where(np.isin(np.arange(48), (view.ctypes.data - array.ctypes.data) // 4 + offsets(view)), 0, 1)
        array[...] = 1
        address.fill(0).wait()
        assert array.ravel().tolist() == expected.tolist()
        back = np.from_dlpack(address)
        assert (back.strides, back.ctypes.data, back.flags.writeable) == (view.strides, view.ctypes.data, True)
    repeated = DeviceAddress.from_dlpack(np.lib.stride_tricks.as_strided(array, (5, 8), (0, 4)))
    assert_holds(repeated, np.broadcast_to(array[0], (5, 8)))
    assert not np.from_dlpack(repeated).flags.writeable
    with pytest.raises(StateError, match="read-only"):
        repeated.fill(0)


def offsets(array):
    return sum(index * stride // array.itemsize for index, stride in zip(np.indices(array.shape), array.strides))


def test_views_are_shared_with_pytorch():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(24.0).reshape(4, 6)
    address = DeviceAddress.from_dlpack(tensor[:, 1::2])
    address[0] = torch.tensor(-1.0)
    torch.from_dlpack(address[1:].permute(1, 0)).zero_()
    assert tensor[:, 1::2].tolist() == [[-1] * 3] + [[0] * 3] * 3 and tensor[3, 4] == 22
    assert_holds(address[torch.tensor(0)], [-1] * 3)
    for index in torch.tensor([0]), torch.tensor(True):
        with pytest.raises(IndexError, match="index_copy"):
            address[index]


def test_views_order_themselves_and_outlive_their_base(device):
    base = DeviceAddress.from_host(np.zeros((4, 4), "int32"), device=device)
    column, row, apart = base[:3, 1], base[2], base[3]
    with held_stream(device) as stream:
        column.fill(5, stream=stream)
        read = row.async_device_to_host(stream=device.stream())
        assert still_running(read)
        assert_holds(apart, [0] * 4)
        base.free()
    assert read.wait().tolist() == [0, 5, 0, 0]
    assert_holds(column, [5] * 3)
    with pytest.raises(StateError, match="freed"):
        base[0]


@pytest.mark.parametrize("tier", ["host", "file"])
def test_an_address_that_starts_offloaded_may_be_larger_than_the_device(device, tier):
    before = settled(device)
    device.set_memory_limit(MIB)
    try:
        rows = 64 if tier == "host" else 1 << 20
        pool = DeviceAddress.empty((rows, 64 << 10), "float32", device=device, location=tier)
        pool[-2, ::5] = 3
        assert (pool.location, device.memory_stats().allocated) == (tier, before.allocated)
        assert_holds(pool[-3:, :6].copy(), [[0] * 6, [3, 0, 0, 0, 0, 3], [0] * 6])
    finally:
        device.set_memory_limit()


@pytest.mark.parametrize("tier", TIERS)
def test_large_views_cross_in_several_windows(any_device, tier, simulated, request):
    if simulated or "kernel" in request.node.name:
        pytest.skip("too slow for a pretend kernel")
    values = oracle.noise((3, 700, 4001), "uint16").copy()
    address = DeviceAddress(values.shape, "uint16", device=any_device, location=tier)
    address.sync_host_to_device(values)
    for index in np.s_[:, ::-1, 1:], np.s_[::2, 5:], np.s_[:, ::100, 7]:
        assert_holds(address[index], values[index])
        other = address[index].copy()
        other[0] = 1
        address[index], values[index][0] = other, 1
        assert address.read_bytes() == values.tobytes()


def test_a_part_of_a_file_moves_about_its_own_bytes(device, written, monkeypatch):
    values = oracle.noise((64, 256 << 10), "uint8").copy()
    address = DeviceAddress(values.shape, "uint8", device=device, location="file")
    address.sync_host_to_device(values)
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: read.append(len(into[0])) or preadv(fd, into, at))
    written.clear()
    address[::8, 1000:101_000] = values[::8, 1000:101_000] = 0
    assert 800_000 <= sum(written) <= 1_100_000 and sum(read) <= 600_000
    read.clear()
    assert_holds(address[3::16, :100_000], values[3::16, :100_000])
    assert 400_000 <= sum(read) <= 550_000
    assert address.read_bytes() == values.tobytes()


def test_many_partial_writes_do_not_fill_the_disk(tmp_path):
    (device := devaddr.device("cpu")).set_memory_limit(directory=tmp_path)
    try:
        address, values = DeviceAddress((2 * MIB,), "uint8", device=device, location="file"), np.zeros(2 * MIB, "uint8")
        for step in range(1, 60):
            address[step << 15 :] = values[step << 15 :] = step  # which leaves a sector of each earlier write current
        assert_holds(address, values)
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        assert 0 < sum(os.stat(link).st_size for link in links if str(tmp_path) in os.path.realpath(link)) < 20 * MIB
    finally:
        device.set_memory_limit()


def test_a_strided_copy_is_one_launch_and_crosses_the_bus_in_one_copy(device):
    need_simulator(device)
    need_kernels(device)
    names = "cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"
    values = ramp((576, 96))
    source, target = (DeviceAddress.from_host(values, device=device) for _ in "ab")
    for call, expected in [
        (lambda: source[:, 32:64].copy(), [1, 0, 0, 0]),
        (lambda: target[::-2, ::-1].sync_device_to_device(source[:288]), [1, 0, 0, 0]),
        (lambda: source.permute(1, 0).copy(), [1, 0, 0, 0]),
        (lambda: target[:, 5].sync_host_to_device(values[:, 0]), [1, 1, 0, 0]),
        (lambda: np.asarray(source[:, 32:64]), [1, 0, 1, 0]),
        (lambda: target.fill(1).wait(), [1, 1, 0, 0]),
    ]:
        before = driver_calls(*names)
        call()
        assert [count - before[name] for name, count in driver_calls(*names).items()] == expected
    assert_holds(target, np.ones_like(values))
