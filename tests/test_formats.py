"""Layouts, byte for byte: every format, in both directions, from any other, at every scale."""

import hashlib
import pickle
import random

import numpy as np
import oracle
import pytest
from choices import random_format, random_shape
from oracle import AXES, PATTERNS, Spec, assert_same

import devaddr
from devaddr import DeviceAddress, Format

WIDTHS = ["int4", "uint8", "float16", "float32", "int64", "complex128"]
CASTS = [
    ("float32", "float16"),
    ("uint8", "float16"),
    ("float64", "float32"),
    ("float32", "int4"),
    ("float32", "bfloat16"),
    ("float32", "float8_e4m3fn"),
    ("int64", "int8"),
    ("float4_e2m1fn", "float32"),
    ("int16", "bool"),
    ("float16", "complex128"),
]


def dirty(shape, dtype, format, device):
    address = DeviceAddress(shape, dtype, format, device=device)
    address.write_bytes(np.full(address.nbytes, 0xFF, np.uint8))
    return address


def check_transfers(device, shape, format, src, dst=None, *, like=None, seed=0):
    """Up and down, from and into scattered host memory, over device memory that held something else."""
    dst, note = dst or src, f"{shape} {format} {src} {dst} seed {seed}"
    before, after = oracle.before_and_after(shape, src, dst, seed)
    address, packed = dirty(shape, dst, format, device), oracle.pack(after, like or format)
    assert address.device_shape == packed.shape, note
    address.sync_host_to_device(oracle.scattered(before, seed)[0] if seed else before, overflow="ignore")
    assert_same(address.read_bytes(), oracle.to_bytes(packed), note=note)
    if src != dst:
        address = DeviceAddress.from_host(before, format=format, device=device)
    if seed:
        out, memory = oracle.scattered(oracle.noise(shape, dst, 1), seed + 1)
        address.sync_device_to_host(out, overflow="ignore")
        assert_same(memory, oracle.scattered(after, seed + 1)[1], note=note)
    else:
        assert_same(address.sync_device_to_host(dtype=dst, overflow="ignore"), after, note=note)


def check_conversion(device, shape, first, second, src, dst=None, *, like=None):
    """Device to device, with set bits in the padding of both."""
    dst, note = dst or src, f"{shape} {first} {second} {src} {dst}"
    before, after = oracle.before_and_after(shape, src, dst)
    source, target = DeviceAddress(shape, src, first, device=device), dirty(shape, dst, second, device)
    data = oracle.pack(np.ones(shape, bool), first, before.dtype)
    stored = np.where(data, oracle.pack(before, first), oracle.noise(data.shape, src))
    source.write_bytes(oracle.to_bytes(stored))
    target.sync_device_to_device(source, overflow="ignore")
    assert_same(target.read_bytes(), oracle.image(after, like or second), note=note)


def test_the_catalogue_has_every_format():
    assert set(PATTERNS) <= set(devaddr.formats())


@pytest.mark.parametrize("name", PATTERNS)
def test_every_format_is_exact_at_every_width(device, name):
    rank = min(oracle.ranks(name)[-1], max(oracle.ranks(name)[0], 4))
    shape = {"FRACTAL_Z_C04": (17, 3, 3, 2), "C1HWNCoC0": (2, 17, 1, 2)}.get(name, (3, 17, 2, 3, 2)[:rank])
    for dtype in WIDTHS:
        check_transfers(device, shape, name, dtype)
        check_conversion(device, shape, "ND", name, dtype)
        check_conversion(device, shape, name, "ND", dtype)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_c0_follows_the_dtype_and_bits_survive(device, dtype):
    check_transfers(device, (2, 67, 1, 3), "NC1HWC0", dtype)
    values = oracle.noise((2, 67, 1, 3), dtype)
    assert_same(packed := devaddr.pack(values, "NC1HWC0"), oracle.pack(values, "NC1HWC0"))
    assert_same(devaddr.unpack(packed, "NC1HWC0", values.shape), values)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_size_of_zero_gives_no_bytes(device, name):
    rank = max(oracle.ranks(name)[0], 1)
    for axis in range(rank):
        if (name, axis) != ("FRACTAL_Z_C04", 1):
            shape = tuple(0 if i == axis else 3 for i in range(rank))
            check_transfers(device, shape, name, "float32", "float16")
            check_conversion(device, shape, name, "ND", "int4")
            assert devaddr.pack(np.ones(shape), name).shape == oracle.pack(np.ones(shape), name).shape


@pytest.mark.parametrize("name", [*AXES, "FRACTAL_NZ", "NCHW", "NCDHW"])
def test_a_shape_of_lower_rank_gains_axes_and_reads_back_as_it_was(device, name):
    for rank in range(len(AXES.get(name, "NCHW"))):
        check_transfers(device, (3, 18, 2, 5)[:rank], name, "float16")
    for axes in ("NC", "CH", "HW", "NW", "NCHW") if name in AXES else ():
        check_transfers(device, (3, 4), Format(name, axes=axes), "float16")


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((32, 1, 3, 3), 32), ((34, 1, 1, 2), 17), ((24, 4, 2, 1), 2), ((35, 6, 1, 1), 7), ((64, 32, 1, 1), 4)],
)
@pytest.mark.parametrize("dtype", ["int4", "uint8", "float16"])
def test_groups_lie_on_block_diagonals(device, shape, groups, dtype):
    for name, full in (("FRACTAL_Z", shape), ("FRACTAL_Z_3D", (*shape, 2))):
        for format in (Format(name, groups=groups), Format(name, groups=groups, c0=8)):
            check_transfers(device, full, format, dtype)
            check_conversion(device, full, format, name, dtype)
            check_conversion(device, full, name, format, dtype)


def test_sizes_are_known_before_any_allocation(device):
    address = DeviceAddress((1, 2048), "float16", "FRACTAL_NZ", device=device)
    assert (address.device_shape, address.nbytes, address.location) == ((128, 1, 16, 16), 65536, "none")
    depthwise = Format("FRACTAL_Z", groups=32)
    assert depthwise.device_shape((32, 1, 3, 3), "float16") == (18, 1, 16, 16)
    assert depthwise.device_shape((32, 1, 3, 3), "int8") == (9, 2, 16, 32)


def test_four_bit_values_lie_two_to_a_byte_low_nibble_first(device):
    address = DeviceAddress.from_host([[1, -2, 3], [-8, 7, 0], [5, 6, -1]], "int4", device=device)
    assert address.read_bytes().hex() == "e18307650f"
    assert address.sync_device_to_host(dtype="int8").tolist() == [[1, -2, 3], [-8, 7, 0], [5, 6, -1]]


def test_padding_is_zero_in_a_reused_block(device):
    shape = (1, 17, 9, 5)
    with dirty(shape, "float16", "NC1HWC0", device) as old:
        assert old.read_bytes() == b"\xff" * 2880
    address = DeviceAddress.from_host(np.ones(shape), "float16", "NC1HWC0", device=device)
    assert np.count_nonzero(np.frombuffer(address.read_bytes(), "u2") == 0) == 675


def test_a_format_is_stored_and_never_guessed_from_strides(device):
    for shape in [(1, 3, 32, 32), (2, 1, 4, 4), (2, 3, 1, 1), (2, 3, 4, 5)]:
        before, after = oracle.before_and_after(shape, "float32", "float16")
        address = DeviceAddress.from_host(np.nan_to_num(after), format="NHWC", device=device)
        for copy in (address.to("cpu"), address.to("cpu").to(dtype="float32").to(device)):
            assert copy.format == "NHWC"
        check_conversion(device, before.shape, "NHWC", "DefaultFormat", "float16")


@pytest.mark.parametrize(
    ("tag", "pattern"),
    [
        ("nCw4c", "n (c a:4) w -> n c w a"),
        ("nCdhw32c", "n (c a:32) d h w -> n c d h w a"),
        ("NChw16n16c", "(n a:16) (c b:16) h w -> n c h w a b"),
        ("Ohwi8o", "(o a:8) i h w -> o h w i a"),
        ("IOhw16o16i", "(o a:16) (i b:16) h w -> i o h w a b"),
        ("OIw2i8o4i", "(o b:8) (i a:2 c:4) w -> o i w a b c"),
        ("gOIhw4o8i2o", "g (o a:4 c:2) (i b:8) h w -> g o i h w a b c"),
        ("Goidhw3g", "(g a:3) o i d h w -> g o i d h w a"),
    ],
)
def test_any_blocked_onednn_tag_is_a_format(device, tag, pattern):
    shape = (17, 9, 5, 2, 1, 2)[: len(tag.split(next(filter(str.isdigit, tag)))[0])]
    check_transfers(device, shape, tag, "float16", like=pattern)
    check_conversion(device, shape, "ND", tag, "uint8", like=pattern)


@pytest.mark.parametrize("seed", range(12))
def test_a_registered_pattern_is_a_format(device, seed):
    rng, left, factors = random.Random(seed), [], []
    for axis in "xyz":
        inner = {f"{axis}{i}": rng.choice([1, 2, 3, 4, 5]) for i in range(rng.randrange(3))}
        left.append(f"({' '.join([axis, *(f'{name}:{size}' for name, size in inner.items())])})")
        factors += [axis, *inner]
    rng.shuffle(factors)
    pattern, name = f"... {' '.join(left)} -> ({' '.join(factors[:2])}) ... {' '.join(factors[2:])}", f"RANDOM_{seed}"
    devaddr.register_format(name, pattern)
    assert name in devaddr.formats()
    for dtype in ("int4", "float32"):
        shape = random_shape(rng, rng.choice([3, 4]), 1000)
        check_transfers(device, shape, name, dtype, like=Spec(pattern), seed=seed)
        check_conversion(device, shape, "FRACTAL_NZ", name, dtype, like=Spec(pattern))


def test_a_format_is_an_immutable_value():
    plain, grouped = Format("fractal_z"), Format("FRACTAL_Z", groups=2)
    assert (plain.name, plain, hash(plain)) == ("FRACTAL_Z", "FRACTAL_Z", hash("FRACTAL_Z"))
    assert grouped not in (plain, "FRACTAL_Z", Format("FRACTAL_Z", groups=2, c0=8))
    assert pickle.loads(pickle.dumps(grouped)) == grouped
    with pytest.raises(AttributeError):
        grouped.groups = 3


@pytest.mark.parametrize("batch", range(10))
def test_any_format_converts_to_any_other(device, simulated, batch):
    slow = simulated and str(device) != "cpu"
    for seed in range(100 * batch, 100 * batch + (8 if slow else 30)):
        rng, most = random.Random(seed), 3000 if slow else 30000
        shape = random_shape(rng, rng.choice([0, 1, 2, 3, 4, 4, 4, 4, 5, 5]), most)
        dtypes = rng.choice([*zip(WIDTHS), *CASTS[: 4 if slow else None]])
        check_conversion(device, shape, *(random_format(rng, shape, 30 * most) for _ in "ab"), *dtypes)


@pytest.mark.parametrize("batch", range(10))
def test_any_strides_reach_any_format(device, simulated, batch):
    slow = simulated and str(device) != "cpu"
    for seed in range(100 * batch + 1, 100 * batch + (8 if slow else 30)):
        rng, most = random.Random(seed), 3000 if slow else 30000
        shape = random_shape(rng, rng.choice([1, 2, 3, 4, 4, 4, 5]), most)
        dtypes = rng.choice([*zip(WIDTHS), *CASTS[: 4 if slow else None]])
        check_transfers(device, shape, random_format(rng, shape, 30 * most), *dtypes, seed=seed)


@pytest.mark.parametrize("seed", range(40))
def test_a_host_array_may_be_in_any_format_with_the_c0_of_the_address(device, seed):
    rng = random.Random(seed)
    shape, (src, dst) = random_shape(rng, 4, 2000), rng.choice([*CASTS[:4], ("int4", "int4")])
    own, host = (random_format(rng, shape, 50000) for _ in "ab")
    before, after = oracle.before_and_after(shape, src, dst, seed)
    address = dirty(shape, dst, own, device)
    given = oracle.scattered(oracle.pack(before, host, dst), seed)[0]
    address.sync_host_to_device(given, host_format=host, overflow="ignore")
    assert_same(address.read_bytes(), oracle.image(after, own))
    expected = oracle.pack(after, host)
    out, memory = oracle.scattered(oracle.noise(expected.shape, dst), seed)
    assert address.sync_device_to_host(out, host_format=host) is out
    assert_same(memory, oracle.scattered(expected, seed)[1])


@pytest.mark.parametrize("channels", range(2, 18))
def test_few_channels_interleave_and_come_apart(channels):
    for dtypes in [*zip(WIDTHS), *CASTS[:2]]:
        for name in ("NHWC", "NC1HWC0", "CHW4"):
            check_transfers("cpu", (2, channels, 23, 29), name, *dtypes)


@pytest.mark.parametrize(
    ("shape", "format", "src", "dst", "seed"),
    [
        ((5, 61, 83, 89), "NHWC", "float32", "float32", 0),
        ((8, 64, 64, 72), "NC1HWC0", "float32", "float16", 0),
        ((3, 3, 301, 299), "NC1HWC0", "float32", "float16", 0),
        ((7, 3, 509, 511), "NHWC", "uint8", "float16", 0),
        ((500, 520, 3, 3), "FRACTAL_Z", "float32", "float16", 0),
        ((1000, 100, 5, 5), Format("FRACTAL_Z", groups=10), "float16", "float16", 0),
        ((2, 1030, 1100), "FRACTAL_NZ", "float32", "bfloat16", 0),
        ((2560, 2592), "FRACTAL_NZ", "uint8", "uint8", 0),
        ((3, 7, 641, 643), "HWCN", "int4", "int4", 0),
        ((1_200_003,), "ND", "float64", "float32", 0),
        ((3, 37, 71, 67), "NHWC", "int64", "int64", 3),
        ((300_001,), "ND", "complex128", "complex128", 4),
        ((1030, 1050), "COL32_2R_4R4", "float32", "float32", 6),
    ],
    ids=str,
)
def test_tensors_of_many_tiles_threads_and_windows_are_exact(device, simulated, shape, format, src, dst, seed):
    if simulated and str(device) != "cpu" and src == "uint8" != dst:
        shape = (3, *shape[1:])  # still two windows, which a kernel widens
    check_transfers(device, shape, format, src, dst, seed=seed)


@pytest.mark.parametrize("shape", [(2501, 530), (70, 20005)])
def test_tall_and_wide_matrices_are_exact_though_their_tiles_go_in_bands(shape):
    values = oracle.noise(shape, "float16")
    packed = devaddr.pack(values, "FRACTAL_NZ")
    assert packed.tobytes() == bytes(oracle.image(values, "FRACTAL_NZ"))
    assert_same(devaddr.unpack(packed, "FRACTAL_NZ", shape), values)


@pytest.mark.parametrize("format", ["ND", "HWCN", "FRACTAL_Z"])
def test_windows_are_cut_right_along_reversed_axes(device, format):
    values = oracle.noise((31, 47, 29, 27), "float32")
    for axes in (0, 1, (2, 3), None):
        out = np.zeros_like(values)
        address = DeviceAddress.from_host(np.flip(values, axes), format=format, device=device)
        assert_same(address.read_bytes(), oracle.image(np.flip(values, axes), format))
        address.sync_device_to_host(np.flip(out, axes))
        assert_same(out, values)


def test_odd_rows_of_four_bits_in_a_tensor_that_just_fits_one_window(device):
    check_transfers(device, (2, 2**22 - 1), "ND", "int4")


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_the_bytes_do_not_depend_on_the_number_of_threads(threads):
    code = f"""
        import hashlib, numpy as np, devaddr
        devaddr.set_num_threads({threads})
        values = (np.arange(5 * 37 * 99 * 101) % 13).astype("float32").reshape(5, 37, 99, 101)
        for dtype, format in ("float16", "NC1HWC0"), ("uint4", "HWCN"):
            address = devaddr.DeviceAddress.from_host(values, dtype, format, device="cpu")
            print(hashlib.sha256(address.read_bytes()).hexdigest())
    """
    values = (np.arange(5 * 37 * 99 * 101) % 13).astype("uint8").reshape(5, 37, 99, 101)
    images = oracle.image(values.astype("float16"), "NC1HWC0"), oracle.image(values.view("uint4"), "HWCN")
    assert oracle.run_python(code).split() == [hashlib.sha256(image).hexdigest() for image in images]
