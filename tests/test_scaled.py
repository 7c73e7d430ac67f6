"""Scaled addresses: the rules, views, every kind of copy, order, failures and stored formats."""

import copy
import json
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import oracle
import pytest
import support
from oracle import assert_same
from scaled_oracle import Scheme, dequantize, encode, quantize, rounded

import devaddr
from devaddr import DeviceAddress, Scaling, cli, debug, distributed

FIXTURES = Path(__file__).parent / "fixtures"
E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
FP8 = Scheme(E4M3, (4, 8))
BY_ROW = Scheme("int8", (None,), "bfloat16")
BY_TENSOR = Scheme(E4M3, (None, None))
INT4 = Scheme("uint4", (8,), "float16", "minmax")
MXFP4 = Scheme(E2M1, (8,), E8M0, "floor")
MXFP8 = Scheme("float8_e5m2", (8,), E8M0, "ceil")
NVFP4 = Scheme(E2M1, (4,), E4M3, "nvfp4")
SCHEMES = [FP8, BY_ROW, BY_TENSOR, INT4, MXFP4, MXFP8, NVFP4]
PARTS = ("values", "scales", "zero_points", "tensor_scale")

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda each: f"{each.values}-{each.block}-{each.rule}")


@pytest.fixture(params=[None, 40], ids=["one window", "small windows"])
def windows(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("devaddr.transfer.scaled.conversion.WINDOW", request.param)


def normal(shape, seed=0, dtype="float32"):
    """Of widely different sizes, so that a scale of the wrong block shows."""
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape)).astype(dtype)


def scaled(scheme, array, device, format="DefaultFormat", **options):
    return DeviceAddress.from_host(array, scheme.values, format, device=device, scaling=scheme.scaling(), **options)


def blank(scheme, shape, device, **options):
    return DeviceAddress(shape, scheme.values, device=device, scaling=scheme.scaling(), **options)


def assert_parts(address, expected):
    __tracebackhide__ = True
    assert [name for name in PARTS if getattr(address, name)] == list(expected)
    for name, part in expected.items():
        assert_same(np.asarray(getattr(address, name)), part, any_nan=part.dtype not in oracle.INTS, note=name)


def assert_reads(address, expected):
    __tracebackhide__ = True
    assert_same(address.sync_device_to_host(), np.asarray(expected), any_nan=True)


@every_scheme
def test_a_write_follows_the_rule_and_a_read_gives_the_real_values(any_device, scheme, windows):
    for shape, dtype in ((8, 16), "bfloat16"), ((2, 7, 13), "float32"):
        x = normal(shape, dtype=dtype)
        x[..., 4:, :8] = 0
        address, expected = scaled(scheme, x, any_device), quantize(scheme, x)
        assert (address.shape, address.dtype, address.scaling) == (shape, scheme.values, scheme.scaling())
        assert_parts(address, expected)
        assert_reads(address, real := dequantize(scheme, **expected))
        assert_same(address.sync_device_to_host(dtype=dtype), real.astype(dtype))


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((), ()),
        ((5,), ()),
        ((0, 4), (None,)),
        ((3, 5, 1), (2, 4)),
        ((4, 3, 3, 3), (None, None, None)),
        ((3, 2, 3, 2, 5), (None,) * 5),
        ((3, 5, 3, 5), (2, 2, 2, 2)),
        ((2, 3, 2, 5, 6), (2, 1, 2, 4)),
    ],
)
def test_blocks_of_any_rank(device, shape, block, windows):
    for scheme in FP8._replace(block=block), INT4._replace(block=block):
        x = normal(shape)
        address = scaled(scheme, x, device)
        assert_parts(address, quantize(scheme, x))
        assert_reads(address, rounded(scheme, x))


@pytest.mark.parametrize("scheme", [FP8, INT4, NVFP4], ids=lambda each: each.rule)
def test_the_parts_take_any_format_with_zero_padding(any_device, scheme, windows):
    x, expected = normal((5, 19)), quantize(scheme, normal((5, 19)))
    scaling = scheme.scaling(format="SCALES_128X4")
    address = DeviceAddress((5, 19), scheme.values, "FRACTAL_NZ", device=any_device, scaling=scaling)
    address.values.write_bytes(b"\xff" * address.values.nbytes)
    address.sync_host_to_device(x)
    assert_same(address.values.read_bytes(), oracle.image(expected["values"], oracle.Spec("FRACTAL_NZ")))
    assert_same(address.scales.read_bytes(), oracle.image(expected["scales"], oracle.Spec("SCALES_128X4")))
    assert address.nbytes == sum(getattr(address, name).nbytes for name in expected)
    tiles = oracle.pack(dequantize(scheme, **expected), oracle.Spec("COL32"))
    assert_same(address.sync_device_to_host(np.full_like(tiles, 9), host_format="COL32"), tiles)
    assert_parts(address.to(format="COL32"), expected)


@pytest.mark.parametrize("tier", ["device", "host", "file"])
def test_the_other_end_is_anything_anywhere(device, tier, windows):
    x = normal((6, 20))
    real = rounded(FP8, x)
    for place in support.places(device):
        address = blank(FP8, x.shape, device, location=tier)
        source = DeviceAddress.from_host(x.T, "float64", "FRACTAL_NZ", device=place)
        source.offload(tier).wait() if tier != "device" else None
        address.sync_device_to_device(source.permute(1, 0))
        target = DeviceAddress(x.shape, "float16", "COL32", device=place, location=tier)
        target.sync_device_to_device(address)
        assert_same(target.read_bytes(), oracle.image(real.astype("float16"), oracle.Spec("COL32")))
        assert address.location == address.scales.location == tier
    address.sync_host_to_device(x.astype(">f4")[::-1])
    assert_reads(address, rounded(FP8, x[::-1]))
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    assert_same(address.sync_device_to_host(unaligned), rounded(FP8, x[::-1]))


def random_index(rng, shape):
    def along(size):
        start, stop = sorted(rng.integers(0, size + 1, 2).tolist())
        step = int(rng.choice([1, 1, 1, 2, 3, 4, 9]))
        return [slice(None), int(rng.integers(size)), slice(start, stop, step), slice(stop, start, -step)][
            rng.integers(4)
        ]

    index = [along(size) for size in shape]
    index.insert(rng.integers(len(index) + 1), None) if rng.integers(4) == 0 else None
    return (*index, ...)


@pytest.mark.parametrize("scheme", [FP8, BY_ROW, INT4, NVFP4], ids=lambda each: each.values)
def test_any_view_reads_as_that_of_the_real_values(device, scheme, windows):
    rng, x = np.random.default_rng(1), normal((3, 21, 27))
    whole, real = scaled(scheme, x, device), rounded(scheme, x)
    for turn in range(25):
        whole.offload("file") if turn == 20 else None
        index = random_index(rng, x.shape)
        view, expected = whole[index], real[index]
        axes = rng.permutation(expected.ndim)
        view, expected = view.permute(*axes), expected.transpose(axes)
        if turn % 5 == 0 and expected.size:
            index = random_index(rng, expected.shape)
            shape = (2, *expected[index].shape)
            view, expected = view[index].broadcast_to(shape), np.broadcast_to(expected[index], shape)
        assert view.dtype == scheme.values
        assert_reads(view, expected)
        assert_reads(view.copy(), expected)


def test_a_view_along_blocks_has_parts_and_one_that_cuts_them_says_so(device):
    x = normal((2, 8, 20))
    address, parts = scaled(FP8, x, device), quantize(FP8, x)
    view = address[1, 4:, 8:].permute(1, 0)
    assert view.scaling == Scaling((8, 4)) and address[0].scaling == address.scaling
    for each in view, view.copy(), copy.deepcopy(view), pickle.loads(pickle.dumps(view)):
        assert_parts(each, {"values": parts["values"][1, 4:, 8:].T, "scales": parts["scales"][1, 1:, 1:].T})
    cut = address[..., 3:12]
    assert_same(np.asarray(cut.values), parts["values"][..., 3:12])
    with pytest.raises(devaddr.ShapeError, match="cuts blocks"):
        _ = cut.scales
    for each in cut.copy(), pickle.loads(pickle.dumps(cut)):
        assert each.scaling is None and each.dtype == "float32"
        assert_reads(each, rounded(FP8, x)[..., 3:12])
    assert address.reshape(2, 1, 8, 20).shape == (2, 1, 8, 20)
    for shape in (16, 20), (2, 8, 4, 5), (2, 20, 8):
        with pytest.raises(devaddr.ShapeError, match="split or merge"):
            address.reshape(shape)


def test_a_slice_in_a_file_reads_little_more_than_its_part(device, monkeypatch):
    scheme, x = Scheme(E4M3, (16, 128)), normal((2048, 2048))
    address = scaled(scheme, x, device)
    address.offload("file").wait()
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(preadv(*args)) or sizes[-1])
    assert_reads(address[1000:1010], rounded(scheme, x[992:1024])[8:18])
    assert 0 < sum(sizes) < address.nbytes // 8 and address.location == "file"


@pytest.mark.parametrize("tier", ["device", "file"])
@pytest.mark.parametrize("scheme", [BY_ROW, INT4, MXFP4], ids=lambda each: each.values)
def test_a_cache_is_written_one_position_at_a_time(any_device, scheme, tier):
    cache, expected = blank(scheme, (2, 5, 3, 13), any_device, location=tier), np.zeros((2, 5, 3, 13), np.float32)
    assert_reads(cache, expected)
    for index, value in [
        (np.s_[:, 3], normal((2, 3, 13))),
        (np.s_[:, ::-4], normal((2, 2, 3, 13), 1)),
        (np.s_[1, 1], normal(13, 2)),
        (np.s_[0, 2, 1], 2.5),
    ]:
        cache[index] = DeviceAddress.from_host(value, device=any_device) if np.ndim(value) == 3 else value
        expected[index] = rounded(scheme, np.broadcast_to(value, expected[index].shape))
        assert_reads(cache, expected)
    cache[0, 1].fill(-3).wait()
    assert_reads(cache[0, 1], rounded(scheme, np.full((3, 13), -3)))


def test_a_write_covers_whole_blocks(device, windows):
    x, y = normal((10, 20)), normal((6, 12), 1)
    address = scaled(FP8, x, device)
    for index in np.s_[1:4], np.s_[:3], np.s_[:, 8:15], np.s_[::2], np.s_[4, :8]:
        with pytest.raises(devaddr.ShapeError, match="whole blocks"):
            address[index] = 0
    with pytest.raises(devaddr.StateError, match="read-only"):
        address.broadcast_to((2, 10, 20)).fill(0)
    address.permute(1, 0)[8:, :3:-1] = y.T
    x[:3:-1, 8:] = y
    assert_parts(address, quantize(FP8, x))


def test_a_partial_write_keeps_the_tensor_scale(device):
    x, y = normal((3, 8)), normal(8, 1) / 8
    address = blank(NVFP4, x.shape, device)
    address[0] = y
    assert np.asarray(address.tensor_scale) == 1
    assert_reads(address[0], rounded(NVFP4, y, np.float32(1)))
    address[...] = x
    expected, scale = rounded(NVFP4, x), quantize(NVFP4, x)["tensor_scale"][()]
    address[1], expected[1] = y, rounded(NVFP4, y, scale)
    with pytest.raises(devaddr.CastOverflowError, match="tensor scale"):
        address[2].sync_host_to_device(y + 1000, overflow="raise")
    assert_reads(address, expected)
    with pytest.warns(devaddr.CastOverflowWarning, match="tensor scale"):
        address[2] = y + 1000
    assert_reads(address[2], rounded(NVFP4, y + 1000, scale))


def test_with_no_rule_a_write_uses_the_scales_that_are_there(any_device, windows):
    scheme, x = Scheme("int8", (2, 8), rule=None), normal((4, 16))
    address, scales = blank(scheme, x.shape, any_device), np.float32([[0.5, 0.01], [0.25, 3]])
    with pytest.raises(devaddr.StateError, match=r"write \.scales first"):
        address.sync_host_to_device(x)
    address.scales[...] = scales
    address.sync_host_to_device(x)
    values = encode(scheme, x, scales.repeat(2, 0).repeat(8, 1), 0)
    assert_parts(address, {"values": values, "scales": scales})


def test_a_cache_with_calibrated_scales_is_written_within_a_block(device):
    scheme, keys = Scheme(E4M3, (None, 1, None), rule=None), normal((2, 2, 16))
    cache, other = blank(scheme, (9, 2, 16), device), blank(scheme, (2, 2, 16), device)
    scales, values = np.float32([[[0.25], [0.03]]]), np.zeros(cache.shape, E4M3)
    cache.scales[...], other.scales[...] = scales, 1
    cache[3::4] = other[...] = keys
    values[3::4] = encode(scheme, keys, scales, 0)
    cache[:2], values[:2] = other, encode(scheme, np.asarray(other), scales, 0)
    assert_parts(cache, {"values": values, "scales": scales})
    with pytest.raises(devaddr.ShapeError, match="whole blocks"):
        blank(scheme._replace(block=(8,)), (16,), device)[4:12] = 0


def test_a_copy_moves_the_parts_unless_the_scaling_differs(device, windows):
    x = normal((6, 16))
    parts = quantize(NVFP4, x) | {"tensor_scale": np.array(0.3, np.float32)}  # which no write would give
    given = {name: DeviceAddress.from_host(part, device=device) for name, part in parts.items()}
    address, real = DeviceAddress.from_parts(scaling=NVFP4.scaling(), **given), dequantize(NVFP4, **parts)
    assert address.to(device) is address.to(dtype=E2M1, scaling=NVFP4.scaling()) is address
    for place in support.places(device):
        target = blank(NVFP4, x.shape, place)
        target.async_device_to_device(address).wait()
        (batched,) = devaddr.batch_to_device([address], place).wait()
        for each in target, batched, address.to(place, format="FRACTAL_NZ"):
            assert_parts(each, parts)
        assert_parts(address.to(place, dtype="uint4", scaling=INT4.scaling()), quantize(INT4, real))
    swizzled = address.to(scaling=NVFP4.scaling(format="SCALES_128X4"))
    assert swizzled.scales.format == "SCALES_128X4"
    assert_parts(swizzled, parts)
    plain = address.to(dtype="bfloat16")
    assert [getattr(plain, name) for name in ("scaling", *PARTS)] == [None] * 5
    assert_reads(plain, real.astype("bfloat16"))
    assert_parts(plain.to(dtype=E4M3, scaling=FP8.scaling()), quantize(FP8, real.astype("bfloat16")))


def test_overlapping_ends_act_as_if_through_a_temporary(device, windows):
    x = normal((12, 24))
    address, real = scaled(FP8, x, device), rounded(FP8, x)
    address[4:], real[4:] = address[:8], real[:8].copy()
    assert_reads(address, real)
    address[4:], real[4:] = address[1:9], rounded(FP8, real[1:9])
    assert_reads(address, real)
    address[...] = address.values
    assert_reads(address, rounded(FP8, quantize(FP8, real)["values"]))


def test_from_parts_shares_parts_as_checkpoints_have_them(any_device, own_backends, windows):
    devaddr.register_format("BY_EIGHT", "n (k1 v:8) -> k1 n v")
    scheme, x = Scheme("uint4", (8,), "float16", None), normal((6, 24))
    stored = quantize(INT4, x)
    values = DeviceAddress.from_host(stored["values"], format="BY_EIGHT", device=any_device)
    scales = DeviceAddress.from_host(stored["scales"].T, device=any_device).permute(1, 0)
    eight = DeviceAddress.from_host(8, "uint4", device=any_device).broadcast_to((6, 3))
    divisor = DeviceAddress.from_host([3], "float32", device=any_device)
    values.offload("file").wait(), scales.offload("file").wait()
    address = DeviceAddress.from_parts(values, scheme.scaling(), scales, eight, tensor_divisor=divisor)
    assert address.values is values and address.scales is scales
    real = dequantize(scheme, stored["values"], stored["scales"], np.full((6, 3), 8), tensor_divisor=3)
    assert_reads(address[1:, 5:].permute(1, 0), real[1:, 5:].T)
    assert_reads(pickle.loads(pickle.dumps(address.to("cpu"))), real)
    assert values.location == scales.location == "file"
    values[0] = 8
    values.free()
    assert not np.asarray(address)[0].any()
    for shape in (), (1,):
        one = DeviceAddress.from_host(np.full(shape, 0.5, "bfloat16"), device=any_device)
        address = DeviceAddress.from_parts(address.values, Scaling((None, None), "bfloat16"), one)
        assert_reads(address[1:], stored["values"][1:].astype(np.float32) / 2)


@pytest.mark.parametrize("scheme", [FP8, BY_TENSOR, INT4, NVFP4], ids=lambda each: f"{each.rule}-{each.block}")
def test_a_value_that_is_not_finite_is_an_overflow(device, scheme, windows):
    x, bad = normal((8, 16)), normal((8, 16), 1)
    bad[5, 9], bad[7, 0] = np.inf, np.nan
    address = scaled(scheme, x, device)
    for source in bad, DeviceAddress.from_host(bad, device=device):
        write = address.async_host_to_device if source is bad else address.async_device_to_device
        with pytest.raises(devaddr.CastOverflowError, match=r"index \(5, 9\) is inf"):
            write(source, overflow="raise").wait()
        assert_parts(address, quantize(scheme, x))
    with pytest.warns(devaddr.CastOverflowWarning, match="not finite"):
        address.sync_host_to_device(bad)
    assert_parts(address, quantize(scheme, bad))
    assert_reads(scaled(scheme, bad, device, overflow="ignore"), rounded(scheme, bad))


@pytest.mark.parametrize("dtype", ["float16", "int16"])
def test_the_cast_of_a_read_follows_the_overflow_policy(device, dtype, windows):
    x = normal((8, 16))
    x[6, 11] = 1e6
    address, out = scaled(FP8, x, device), np.ones(x.shape, dtype)
    with pytest.raises(devaddr.CastOverflowError, match=rf"index \(6, 11\) does not fit {dtype}"):
        address.sync_device_to_host(out, overflow="raise")
    assert (out == 1).all()
    with pytest.warns(devaddr.CastOverflowWarning, match=dtype):
        address.async_device_to_host(out).wait()
    assert_same(address.sync_device_to_host(out, overflow="saturate"), oracle.cast(rounded(FP8, x), dtype, True)[0])


@pytest.mark.parametrize("in_driver", [False, True])
def test_a_read_on_another_stream_sees_all_parts_of_a_pending_write(device, in_driver):
    x, y = normal((8, 16)), normal((8, 16), 1) * 100
    address, source = scaled(INT4, x, device), DeviceAddress.from_host(y, device=device)
    before, after = (DeviceAddress.from_host(x, device=device) for _ in range(2))
    before.sync_device_to_device(address), scaled(INT4, source, device).sync_device_to_device(source)  # compiles
    other = device.stream()
    with support.held_stream(device, in_driver) as stream:
        before.async_device_to_device(address, stream=stream, overflow="ignore")
        write = address.async_device_to_device(source, stream=other, overflow="ignore")
        after.async_device_to_device(address, stream=stream, overflow="ignore")
        assert not write.done()
    assert_reads(before, rounded(INT4, x))
    assert_reads(after, rounded(INT4, y))


def test_an_async_write_snapshots_its_source_and_outlives_free(device):
    address, x = blank(MXFP4, (4, 16), device), normal((4, 16))
    expected, before = rounded(MXFP4, x), support.settled(device).allocated
    with support.held_stream(device) as stream:
        address.async_host_to_device(x, stream=stream)
        x[:] = 0
        read, scales = address.async_device_to_host(stream=stream), address.scales.async_device_to_host()
        view = address[1]
        assert support.still_running(scales)
        address.free()
    assert_same(read.wait(), expected)
    assert_reads(view, expected[1])
    view.free()
    assert support.settled(device).allocated == before
    with pytest.raises(devaddr.StateError, match="freed"):
        _ = address.scales


def test_a_copy_within_a_gpu_is_one_kernel_that_the_caller_only_queues(device):
    support.need_simulator(device), support.need_kernels(device)
    x = normal((2, 3, 8, 32), dtype="bfloat16")
    address, plain = blank(MXFP4, x.shape, device), DeviceAddress.from_host(x, device=device)
    for dst, src in (address, plain), (plain, address):
        dst.sync_device_to_device(src)
        with support.held_stream(device, in_driver=True) as stream:
            launches = support.driver_calls("cuLaunchKernel")["cuLaunchKernel"]
            dst.async_device_to_device(src, stream=stream, overflow="ignore")
            assert support.driver_calls("cuLaunchKernel")["cuLaunchKernel"] == launches + 1
    assert_reads(plain, rounded(MXFP4, x).astype("bfloat16"))


def test_offload_moves_every_part_and_a_limit_does_not_stop_a_read(device):
    x = normal((64, 1024))
    scheme = INT4._replace(block=(256,))
    address = scaled(scheme, x, device)
    parts = address.values, address.scales, address.zero_points
    for tier, move in (
        ("host", address.offload),
        ("device", address.prefetch),
        ("file", lambda: address.offload("file")),
    ):
        assert move().wait() is None
        assert [each.location for each in (address, *parts)] == [tier] * 4
    device.set_memory_limit(support.settled(device).allocated + address.nbytes // 2)
    try:
        assert_reads(address, rounded(scheme, x))
    finally:
        device.set_memory_limit()


def test_no_copy_takes_a_temporary_of_the_full_size(device, monkeypatch):
    monkeypatch.setattr("devaddr.transfer.scaled.conversion.WINDOW", 1 << 15)
    x, scheme = np.ones((512, 1024), np.float64), NVFP4._replace(block=(16,))
    address, other = blank(scheme, x.shape, device), blank(Scheme(E4M3, (None, None)), x.shape, device)
    sizes, allocate = [], devaddr.runtime.pipeline.Pipeline.scratch
    monkeypatch.setattr(
        "devaddr.runtime.pipeline.Pipeline.scratch", lambda *args, **kw: sizes.append(args[1]) or allocate(*args, **kw)
    )
    tracemalloc.start()
    address.sync_host_to_device(x, overflow="raise")
    other.sync_device_to_device(address)
    other.sync_device_to_host(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(sizes) <= 8 << 15 and peak < x.size * 2 and (x == 1).all()


def test_a_failed_write_to_a_file_leaves_all_parts_as_they_were(device, monkeypatch):
    x = normal((8, 16))
    address = scaled(INT4, x, device)
    address.offload("file").wait()
    calls, pwrite = [], os.pwrite

    def fail_third(*args):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")
        return pwrite(*args)

    with monkeypatch.context() as patch, pytest.raises((OSError, devaddr.Error), match="No space"):
        patch.setattr(os, "pwrite", fail_third)
        address.sync_host_to_device(x * 3)
    assert_parts(address, quantize(INT4, x))


def test_a_write_that_fails_midway_is_not_read_as_values(device, monkeypatch):
    monkeypatch.setattr("devaddr.transfer.scaled.conversion.WINDOW", 1 << 18)
    x = np.ones((512, 1024), np.float32)
    address, source = scaled(BY_ROW, x, device), DeviceAddress.from_host(x * 2, device=device)
    source.offload("file").wait()
    done, preadv = [], os.preadv

    def fail_after_half(*args):
        if sum(done) >= x.nbytes // 2:
            raise OSError(5, "Input/output error")
        return done.append(preadv(*args)) or done[-1]

    with monkeypatch.context() as patch, pytest.raises((OSError, devaddr.Error), match="Input/output"):
        patch.setattr(os, "preadv", fail_after_half)
        address.sync_device_to_device(source)
    with pytest.raises(devaddr.StateError, match="failed midway"):
        address.sync_device_to_host()
    address.sync_device_to_device(source)
    assert_reads(address[:2], rounded(BY_ROW, x[:2] * 2))


def test_indexed_copies_move_pages_of_parts_or_convert_them(any_device):
    x, keys = normal((6, 2, 16)), normal((3, 2, 16), 1)
    cache, swap = scaled(INT4, x, any_device), blank(INT4, (2, 2, 16), any_device, location="host")
    swap.index_copy(cache, dst_index=[1, 0], src_index=[2, 5]).wait()
    assert_parts(swap, quantize(INT4, x[[5, 2]]))
    cache.index_copy(DeviceAddress.from_host(keys, device=any_device), dst_index=[4, 0, 1]).wait()
    x[[4, 0, 1]] = keys
    cache.index_copy(cache, dst_index=[0, 3], src_index=[3, 0]).wait()
    x[[0, 3]] = x[[3, 0]]
    assert_parts(cache, quantize(INT4, x))
    out = DeviceAddress((6, 2, 3), "float32", device=any_device)
    out.index_copy(cache, src_index=[9, 9, 2], axis=2).wait()
    assert_reads(out, rounded(INT4, x)[..., [9, 9, 2]])
    with pytest.raises(devaddr.ShapeError, match="whole blocks"):
        cache.index_copy(out, dst_index=[0, 1, 2], axis=2)


def test_batches_take_scaled_addresses(device):
    x, y, out = normal((4, 16)), normal((4, 16), 1), np.zeros((4, 16), np.float32)
    a, b, plain = scaled(FP8, x, device), blank(MXFP4, x.shape, device), DeviceAddress(x.shape, "int8", device=device)
    devaddr.batch_copy([a, b, out, plain], [y, a, a, np.ones(x.shape)]).wait()
    expected = [rounded(FP8, y), rounded(MXFP4, rounded(FP8, x))[1:, 3], np.ones(x.shape, np.int8)]
    assert_same(out, rounded(FP8, x))
    bad = np.full(x.shape, np.nan)
    with pytest.raises(devaddr.CastOverflowError):
        devaddr.batch_copy([a, b], [x, bad], overflow="raise").wait()
    with pytest.raises(devaddr.ArgumentError, match="overlap"):
        devaddr.batch_copy([a, a.scales], [x, np.ones((1, 2))])
    for got, wanted in zip(devaddr.batch_to_host([a, b[1:, 3], plain]).wait(), expected, strict=True):
        assert_same(got, wanted)


def test_whatever_needs_bytes_points_to_the_parts(device):
    address = scaled(FP8, normal((4, 8)), device)
    with distributed.init(device=device) as group:
        for call in (
            lambda: address.ptr if support.has_pointers(device) else address.use(),
            address.use,
            lambda: devaddr.use(reads=(address,)),
            lambda: address[0].use(mode="r"),
            address.read_bytes,
            lambda: address.write_bytes(b"1"),
            lambda: address.view((4,)),
            lambda: address.__dlpack__(copy=True),
            lambda: DeviceAddress.from_dlpack(address),
            lambda: group.all_reduce(address),
        ):
            with pytest.raises(devaddr.ArgumentError, match=r"\.values and \.scales") as caught:
                call()
            assert isinstance(caught.value, BufferError)
    assert not hasattr(address, "__cuda_array_interface__") and address.strides is None
    assert "scaling=Scaling((4, 8), 'float32', 'absmax')" in repr(address)


def test_a_scaling_is_a_value():
    scaling = Scaling([1, np.int64(32)], "fp8_e8m0fnu", "ceil", format="SCALES_128X4")
    assert (scaling.block, scaling.dtype, scaling.rule, scaling.format) == ((1, 32), E8M0, "ceil", "SCALES_128X4")
    assert {scaling: 1}[pickle.loads(pickle.dumps(scaling))] and scaling != Scaling((1, 32), E8M0, "ceil")
    assert Scaling(32) == Scaling((32,))
    with pytest.raises(AttributeError):
        scaling.rule = None


@pytest.mark.parametrize(
    ("dtype", "arguments", "error", "message"),
    [
        (E4M3, [(0,)], devaddr.ShapeError, "below 1"),
        (E4M3, [None], devaddr.ShapeError, "a block is"),
        (E4M3, [(1.5,)], devaddr.ShapeError, "a block is"),
        (E4M3, [(1, 1, 1)], devaddr.ShapeError, "more axes"),
        (E4M3, [(8,), "int8"], devaddr.DTypeError, "scales are floats"),
        (E4M3, [(8,), "float64"], devaddr.DTypeError, "scales are floats"),
        (E4M3, [(8,), "float32", "max"], devaddr.ArgumentError, "not one of"),
        (E4M3, [(8,), E8M0], devaddr.DTypeError, "'floor' or 'ceil'"),
        (E4M3, [(8,), "float32", "minmax"], devaddr.DTypeError, "integer values"),
        (E4M3, [(8,), E4M3, "nvfp4"], devaddr.DTypeError, "needs float4"),
        ("uint8", [(8,)], devaddr.DTypeError, "signed values"),
        ("int8", [(8,), E8M0, "floor"], devaddr.DTypeError, "float values"),
        *((dtype, [(8,)], devaddr.DTypeError, "at most 8 bits") for dtype in ("float16", "bool", "string", E8M0)),
    ],
)
def test_a_scaling_that_cannot_work_is_refused(dtype, arguments, error, message):
    with pytest.raises(error, match=message):
        DeviceAddress((4, 8), dtype, scaling=Scaling(*arguments))


def test_parts_that_do_not_belong_together_are_refused(device):
    def part(shape, dtype="float32", **options):
        return DeviceAddress(shape, dtype, **{"device": device} | options)

    good = {"values": part((4, 20), "int8"), "scaling": Scaling((8,)), "scales": part((4, 3))}
    cases = [
        ({"scales": part((4, 2))}, devaddr.ShapeError, r"expected \(4, 3\)"),
        ({"scales": part((4, 3), "float16")}, devaddr.DTypeError, "expected float32"),
        ({"scales": None}, devaddr.DTypeError, "scales must be a DeviceAddress"),
        ({"values": DeviceAddress.from_parts(**good)}, devaddr.DTypeError, "no scaling"),
        ({"scaling": (8,)}, devaddr.ArgumentError, "devaddr.Scaling"),
        ({"scaling": Scaling((8,), format="SCALES_128X4")}, devaddr.FormatError, "DefaultFormat"),
        ({"zero_points": part((4, 3), "uint8")}, devaddr.DTypeError, "expected int8"),
        ({"values": part((4, 20), E4M3), "zero_points": part((4, 3), E4M3)}, devaddr.DTypeError, "integer values"),
        ({"tensor_scale": part((2,))}, devaddr.ShapeError, "tensor_scale has shape"),
        ({"tensor_scale": part(()), "tensor_divisor": part(())}, devaddr.ArgumentError, "not both"),
    ]
    cases += [({"scales": part((4, 3), device="cpu")}, devaddr.DeviceError, "on cpu")] * (device != "cpu")
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            DeviceAddress.from_parts(**good | change)
    with pytest.raises(devaddr.DTypeError, match="imaginary"):
        DeviceAddress.from_parts(**good).sync_host_to_device(np.ones((4, 20), complex))
    with pytest.raises(devaddr.ArgumentError, match="shared"):
        DeviceAddress((4, 8), "int8", scaling=Scaling((8,)), shared=True)


@pytest.mark.parametrize("scheme", [INT4, NVFP4], ids=lambda each: each.rule)
def test_pickles_and_raw_dumps_keep_the_parts(device, scheme, tmp_path):
    x, scaling = normal((5, 19)), scheme.scaling(format="SCALES_128X4")
    address = DeviceAddress.from_host(x, scheme.values, "FRACTAL_NZ", device=device, name="w", scaling=scaling)
    buffers = []
    for each in (
        pickle.loads(pickle.dumps(address, 4)),
        pickle.loads(pickle.dumps(address, 5, buffer_callback=buffers.append), buffers=buffers),
        devaddr.load_dump(address.dump(tmp_path, raw=True), device=device),
    ):
        assert (each.name, each.format, each.scaling, each.device) == ("w", "FRACTAL_NZ", scaling, device)
        assert_parts(each, quantize(scheme, x))


def test_other_dumps_hold_the_real_values_at_version_1(device, tmp_path, windows):
    x = normal((9, 21))
    address, real = scaled(FP8, x, device), rounded(FP8, x)
    for view, expected in (address, real), (address[1:, 3:].permute(1, 0), real[1:, 3:].T):
        assert_same(np.load(path := view.dump(tmp_path / "a")), expected)
        assert b'"version":1' in path.read_bytes()
        assert_reads(devaddr.load_dump(view.dump(tmp_path / "b", dtype="bfloat16")), expected.astype("bfloat16"))
    assert_same(np.load(view.dump(tmp_path / "c", raw=True)), expected)


def test_the_files_of_version_2_still_load_and_damaged_ones_are_refused(tmp_path):
    x = support.ramp((3, 10)) - 9
    pickled, dumped = ((FIXTURES / name).read_bytes() for name in ("pickle-v2.pkl", "dump-raw-v2.npy"))
    assert_parts(pickle.loads(pickled), quantize(INT4, x))
    assert_parts(devaddr.load_dump(FIXTURES / "dump-raw-v2.npy"), quantize(NVFP4, x))
    assert scaled(NVFP4, x, "cpu", name="w").dump(tmp_path, raw=True).read_bytes() == dumped
    state = pickle.loads(pickled).__getstate__()
    assert state["version"] == 2
    for damage in {"version": 3}, {"bytes": b"short"}, {"parts": {}}, {"scaling": None}:
        with pytest.raises(devaddr.FileFormatError):
            DeviceAddress.__new__(DeviceAddress).__setstate__(state | damage)
    for old, new in (b'n":2', b'n":3'), (b"[4]", b"[5]"), (b"[3,10]", b"[9,10]"), (b"tensor_scale", b"tensor_other"):
        (path := tmp_path / "damaged.npy").write_bytes(dumped.replace(old, new))
        with pytest.raises(devaddr.FileFormatError, match=r"damaged\.npy"):
            devaddr.load_dump(path)


@pytest.mark.parametrize("in_memory", [1 << 20, 0], ids=["small", "large"])
def test_the_debugger_sees_the_real_values(device, tmp_path, capsys, monkeypatch, in_memory):
    for module in "values", "recorder":
        monkeypatch.setattr(f"devaddr.debug.{module}.IN_MEMORY", in_memory)
    x = normal((9, 21))
    address, real = scaled(MXFP4, x, device, name="w"), rounded(MXFP4, x)
    assert debug.stats(address) == debug.stats(real)
    assert debug.diff(address[1:, 2:], x[1:, 2:]) == debug.diff(real[1:, 2:], x[1:, 2:])
    for options in {}, {"directory": tmp_path / "run", "raw": True}:
        with debug.Recorder(**options) as recorder:
            recorder.record(address)
        assert_same(recorder.get("w"), real)
    path = str(address.dump(tmp_path, raw=True))
    np.save(tmp_path / "real.npy", real)
    assert cli.main(["inspect", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][0]["max"] == real.max()
    assert cli.main(["diff", path, str(tmp_path / "real.npy")]) == 0
    assert cli.main(["convert", path, str(tmp_path / "wide.npy"), "--dtype", "float64"]) == 0
    assert_same(np.load(tmp_path / "wide.npy"), real.astype(np.float64))


def test_a_fill_with_infinity_warns_as_any_other_write_does(device):
    address = DeviceAddress((2, 32), "float8_e4m3fn", device=device, scaling=Scaling((32,)))
    with pytest.warns(devaddr.CastOverflowWarning, match="not finite"):
        address.fill(np.inf).wait()
    assert np.isnan(address).all()
