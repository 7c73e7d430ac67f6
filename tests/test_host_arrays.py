"""Whatever NumPy or DLPack can view is a source, and if it can be written, an `out`."""

import array

import numpy as np
import oracle
import pytest
from oracle import assert_same

import devaddr
from devaddr import DeviceAddress

SOURCES = {
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "broadcast rows": np.broadcast_to(np.arange(70, dtype="float32"), (3, 33, 70)),
    "broadcast columns": np.broadcast_to(np.arange(33, dtype="int16")[:, None], (3, 33, 70)),
    "broadcast scalar": np.broadcast_to(np.float64(3), (2, 40, 9)),
    "flipped": np.flip([1, 34]),
    "big-endian": np.array([1.0, 1.5], ">f8"),
    "overlapping": np.lib.stride_tricks.sliding_window_view(np.arange(99, dtype="uint8"), 40),
    "overlapping, transposed": np.lib.stride_tricks.sliding_window_view(np.arange(250, dtype="uint8"), 40)[::5].T,
    "BGR to CHW": np.arange(40 * 50 * 3, dtype="int16").reshape(40, 50, 3)[..., ::-1].transpose(2, 0, 1),
    "broadcast long columns": np.broadcast_to(np.arange(5, dtype="int16")[:, None], (3, 5, 300)),
    "field": np.array([(i, i / 2) for i in range(50)], [("a", "u1"), ("b", "<f8")])["b"],
    "read-only and unaligned": np.frombuffer(b"\0" + np.arange(99, dtype="float32").tobytes(), "float32", offset=1),
    "list": [[1, 2], [3, 4]],
    "number": 2.5,
    "numpy scalar": np.float32(7),
    "buffer": array.array("h", [1, -2, 3]),
    "memoryview": memoryview(bytes(range(20)))[::2],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_gives_its_logical_values(device, kind):
    values = np.asarray(SOURCES[kind])
    values = values.astype(values.dtype.name, order="C")
    assert_same(np.asarray(DeviceAddress.from_host(SOURCES[kind], device=device)), values)
    for format in ("NHWC", "FRACTAL_NZ"):
        expected = oracle.pack(values.astype("float16"), format)
        assert_same(devaddr.pack(SOURCES[kind], format, dtype="float16"), expected)
        address = DeviceAddress.from_host(SOURCES[kind], "float16", format, device=device)
        assert_same(address.read_bytes(), expected.tobytes())


@pytest.mark.parametrize("dtype", [dtype for dtype in oracle.DTYPES if dtype.itemsize > 1], ids=str)
def test_either_byte_order_works_on_either_side(device, dtype):
    values = oracle.noise((5, 37), dtype)
    halves = values.view(f"u{oracle.part(dtype).itemsize}")
    swapped = halves.byteswap().view(dtype.newbyteorder())
    address = DeviceAddress.from_host(swapped, format="FRACTAL_NZ", device=device)
    assert_same(address.read_bytes(), oracle.image(values, "FRACTAL_NZ"))
    assert_same(address.sync_device_to_host(np.zeros_like(swapped)).tobytes(), swapped.tobytes())
    wide = oracle.cast(values, "complex128")[0]
    assert_same(devaddr.pack(swapped, "ND", dtype="complex128"), wide, any_nan=True)


def test_a_strided_out_keeps_its_gaps(device):
    whole = np.full((2, 6), -1, "int32")
    DeviceAddress.from_host(np.arange(6).reshape(2, 3), device=device).sync_device_to_host(whole[:, ::2])
    assert whole.tolist() == [[0, -1, 1, -1, 2, -1], [3, -1, 4, -1, 5, -1]]


@pytest.mark.parametrize("seed", range(20))
def test_pack_and_unpack_take_and_fill_any_strides(seed):
    src, dst = [("float32", "float16"), ("int4", "int4"), ("int64", "float64"), ("complex64",) * 2][seed % 4]
    before, after = oracle.before_and_after((3, 35, 9, 13), src, dst, seed)
    expected = oracle.pack(after, "FRACTAL_Z")
    out, memory = oracle.scattered(oracle.noise(expected.shape, dst), seed)
    assert devaddr.pack(oracle.scattered(before, seed + 20)[0], "FRACTAL_Z", out=out, overflow="ignore") is out
    assert_same(memory, oracle.scattered(expected, seed)[1])
    back, memory = oracle.scattered(oracle.noise(after.shape, dst), seed + 40)
    assert devaddr.unpack(out, "FRACTAL_Z", after.shape, out=back) is back
    assert_same(memory, oracle.scattered(after, seed + 40)[1])


@pytest.mark.parametrize(("format", "step"), [("ND", 1), ("ND", -2), ("NHWC", 1), ("FRACTAL_NZ", 1)])
def test_a_tensor_that_no_cache_holds_goes_there_and_back_at_an_odd_address(format, step):
    values = np.random.default_rng(0).integers(2048, size=(5, 33, 161, 197 * abs(step)), dtype="int16")
    source = values.astype("float32")[..., ::step]
    packed = devaddr.pack(source, format, dtype="float16")
    assert_same(packed, oracle.pack(source.astype("float16"), format))
    room = np.full(source.size + 8, -1, "float32")
    devaddr.unpack(packed, format, source.shape, out=room[3:-5].reshape(source.shape))
    assert_same(room, np.pad(source.reshape(-1), (3, 5), constant_values=-1))


def test_out_may_overlap_the_source():
    values = np.arange(160_000, dtype="int32").reshape(400, 400)
    square, line = values.copy(), values.ravel().copy()
    devaddr.pack(square.T, "ND", out=square)
    assert_same(square, values.T)
    devaddr.pack(line[:-1], "ND", out=line[1:])
    assert_same(line[1:], values.ravel()[:-1])
    assert not np.shares_memory(devaddr.pack(values, "ND"), values)


def test_a_read_only_memmap_is_a_source_but_no_out(device, tmp_path):
    np.save(path := tmp_path / "values.npy", np.arange(12.0))
    mapped, before = np.load(path, mmap_mode="r"), path.read_bytes()
    assert np.asarray(DeviceAddress.from_host(mapped, device=device)).tolist() == list(range(12))
    ones = DeviceAddress.from_host(np.ones(12), device=device)
    with pytest.raises(devaddr.ArgumentError, match="read-only"):
        ones.sync_device_to_host(mapped)
    assert path.read_bytes() == before
    ones.sync_device_to_host(np.load(path, mmap_mode="r+")).flush()
    assert np.load(path).tolist() == [1] * 12


def test_a_scalar_and_one_element_stand_for_each_other(device):
    for format in ("ND", "NC1HWC0", "FRACTAL_NZ"):
        scalar, single = (DeviceAddress(shape, "int32", format, device=device) for shape in ((), (1,)))
        scalar.sync_host_to_device([5])
        single.sync_device_to_device(scalar)
        assert (np.asarray(scalar).tolist(), np.asarray(single).tolist()) == (5, [5])
        single.sync_host_to_device(6)
        scalar.sync_device_to_device(single)
        assert scalar.sync_device_to_host(np.zeros(1, "int32")).tolist() == [6]
        assert single.sync_device_to_host(np.zeros((), "int32")).tolist() == 6


def test_an_object_with_only_dlpack_is_a_source_and_an_out(device):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    values, out = np.arange(24.0).reshape(4, 6)[::-1, 1::2], np.zeros((3, 4)).T
    address = DeviceAddress.from_host(Foreign(values), device=device)
    address.sync_device_to_host(Foreign(out))
    assert_same(out, values)
    out.flags.writeable = False
    with pytest.raises(devaddr.ArgumentError, match="read-only"):
        address.sync_device_to_host(Foreign(out))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool", "int64", "complex64"])
def test_a_pytorch_tensor_is_a_source_and_an_out(device, name):
    torch = pytest.importorskip("torch")
    dtype, values = getattr(torch, name), (np.arange(24) % 7).reshape(2, 3, 4)
    address = DeviceAddress.from_host(torch.tensor(values).to(dtype).permute(2, 0, 1)[1:], device=device)
    expected = values.transpose(2, 0, 1)[1:].astype(name)
    assert_same(np.asarray(address), expected)
    out = torch.zeros(3, 2, 3, dtype=dtype)
    assert address.sync_device_to_host(out, dtype=dtype) is out
    assert_same(out.view(torch.uint8).numpy().tobytes(), expected.tobytes())


def test_lazy_pytorch_tensors_give_their_values(device):
    torch = pytest.importorskip("torch")
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for tensor in (conjugate, conjugate.imag, torch.nn.Parameter(torch.ones(2)), torch.ones(0, 3), torch.tensor(2)):
        assert np.asarray(DeviceAddress.from_host(tensor, device=device)).tolist() == tensor.tolist()


def test_a_list_of_large_integers_keeps_every_bit(device):
    values = [14695981039346656037, 5, 2**64 - 1]
    assert np.asarray(DeviceAddress.from_host(values, "uint64", device=device, overflow="raise")).tolist() == values


@pytest.mark.parametrize(
    ("values", "cause"),
    [([2**63, -1], "both -1"), ([2**64], str(2**64)), ([1, None], "None"), (None, "None"), ([1, "a"], "strings and")],
)
def test_python_values_that_no_dtype_holds_are_named(values, cause):
    with pytest.raises(devaddr.DTypeError, match=cause):
        DeviceAddress.from_host(values, device="cpu")


def test_a_tensor_with_no_values_in_memory_is_refused():
    torch = pytest.importorskip("torch")
    released = torch.ones(100)[10:]
    released.untyped_storage().resize_(0)
    for tensor in (released, torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(devaddr.ArgumentError):
            devaddr.pack(tensor, "ND")


def test_a_repeated_pack_is_checked_like_the_first():
    values, out = np.arange(16, dtype="float32").reshape(2, 2, 2, 2), np.empty((2, 2, 2, 2), "float16")
    for _ in range(2):
        for source in (values, values.T, values.astype(">f4"), values.astype("int32")):
            assert np.array_equal(devaddr.pack(source, "NHWC", out=out), source.transpose(0, 2, 3, 1))
            assert np.array_equal(devaddr.pack(source, "HWCN", out=out), source.transpose(2, 3, 1, 0))
            for shape in (source.shape, list(source.shape)):
                assert np.array_equal(devaddr.unpack(source, "NHWC", shape, out=out), source.transpose(0, 3, 1, 2))
        with pytest.warns(devaddr.CastOverflowWarning):
            assert np.isinf(devaddr.pack(values + 1e6, "NHWC", out=out)).all()
        assert (devaddr.pack(values + 1e6, "NHWC", out=out, overflow="saturate") == 65504).all()
        devaddr.pack(values, "NHWC", out=out, overflow="raise")
        with pytest.raises(devaddr.CastOverflowError):
            devaddr.pack(values + 1e6, "NHWC", out=out, overflow="raise")
        with pytest.raises(devaddr.DTypeError):
            devaddr.pack(values, "NHWC", dtype="int8", out=out)
    out.flags.writeable = False
    with pytest.raises(devaddr.ArgumentError, match="read-only"):
        devaddr.pack(values, "NHWC", out=out)
    large = np.arange(1 << 18, dtype="int32").reshape(1, 64, 64, 64)
    expected = devaddr.pack(large, "NHWC", out=np.empty_like(large))
    assert np.array_equal(devaddr.pack(large, "NHWC", out=large), expected)
