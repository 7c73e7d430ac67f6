"""Every dtype to every other, against exact arithmetic."""

import ctypes
import platform
import warnings
from fractions import Fraction

import numpy as np
import oracle
import pytest
from oracle import COMPLEX, DTYPES, FLOATS, assert_same

import devaddr
from devaddr import CastOverflowError, CastOverflowWarning, DeviceAddress


def on_host(values, dst):
    def convert(overflow):
        return devaddr.pack(values, "ND", dtype=dst, overflow=overflow)

    return convert


def on_device(device):
    """Only bytes cross to and from the host, so that the device does the cast."""

    def prepare(values, dst):
        source, target = (DeviceAddress(values.shape, dtype, device=device) for dtype in (values.dtype, dst))
        source.write_bytes(oracle.to_bytes(values))

        def convert(overflow):
            target.sync_device_to_device(source, overflow=overflow)
            return oracle.from_bytes(target.read_bytes(), dst, values.size)

        return convert

    return prepare


def check_policies(prepare, src, dst):
    values, note = oracle.probes(src, dst), f"from {src} to {dst}"
    expected, overflowed = oracle.cast(values, dst)
    convert, free = prepare(values, dst), src != dst
    if not overflowed.any():
        for policy in ("warn", "ignore", "saturate", "raise"):
            assert_same(convert(policy), expected, any_nan=free, note=f"{note}, {policy}")
        return
    saturated = expected.copy()
    saturated[overflowed] = oracle.cast(values[overflowed], dst, saturate=True)[0]
    assert_same(convert("ignore"), expected, any_nan=True, note=note)
    assert_same(convert("saturate"), saturated, any_nan=True, note=f"{note}, saturating")
    with pytest.warns(CastOverflowWarning) as caught:
        assert_same(convert("warn"), expected, any_nan=True, note=note)
    assert len(caught) == 1
    with pytest.raises(CastOverflowError, match=rf"index \({overflowed.argmax()},\)"):
        convert("raise")
    assert_same(prepare(values[~overflowed], dst)("raise"), expected[~overflowed], any_nan=True, note=note)


EDGES = [0.9, 65520, 2**31, 2**51, 2**63, float.fromhex("0x1.ffp127"), float.fromhex("0x1.ffffffp127"), np.inf, np.nan]


@pytest.mark.parametrize("dst", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int64"])
@pytest.mark.parametrize("src", ["float64", "float32"])
def test_a_value_at_the_edge_of_a_quick_kernel_is_right_with_no_worse_one_beside_it(src, dst):
    with np.errstate(over="ignore"):
        edges = np.array([*EDGES, *np.negative(EDGES)]).astype(src)
        edges = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 2 * edges)])
    for edge in edges:
        values = np.array([1, edge, -2], src)
        expected, overflowed = oracle.cast(values, dst)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_same(devaddr.pack(values, "ND", dtype=dst), expected, any_nan=True, note=repr(edge))
        assert len(caught) == overflowed.any(), edge
        saturated = devaddr.pack(values, "ND", dtype=dst, overflow="saturate")
        assert_same(saturated, oracle.cast(values, dst, saturate=True)[0], any_nan=True, note=repr(edge))


def partner(src):
    """One target for each source, such that every dtype is a target too."""
    family = COMPLEX if src in COMPLEX else [dtype for dtype in DTYPES if dtype not in COMPLEX]
    return family[(family.index(src) - len(family) // 2 + 1) % len(family)]


@pytest.mark.parametrize("src", DTYPES, ids=str)
def test_pack_rounds_once_under_every_policy(src):
    for dst in DTYPES:
        if oracle.castable(src, dst):
            check_policies(on_host, src, dst)


@pytest.mark.parametrize("src", DTYPES, ids=str)
def test_a_device_rounds_once_under_every_policy(device, simulated, request, src):
    # A pair costs the simulator a compilation; the cpu device runs the engine that `pack` has just covered.
    everything = request.config.getoption("large") or not (simulated or str(device) == "cpu")
    for dst in DTYPES if everything else [partner(src)]:
        if oracle.castable(src, dst):
            check_policies(on_device(device), src, dst)


@pytest.mark.parametrize(
    ("src", "dst"), [("float64", "int4"), ("float4_e2m1fn", "int64"), ("uint4", "complex128"), ("float64", "uint8")]
)
def test_a_device_casts_between_the_narrowest_and_the_widest(device, src, dst):
    check_policies(on_device(device), np.dtype(src), np.dtype(dst))


@pytest.mark.parametrize("src", [dtype for dtype in DTYPES if dtype not in COMPLEX], ids=str)
def test_a_lone_overflow_is_noticed_wherever_it_lies(src):
    rng = np.random.default_rng(0)
    for dst in DTYPES:
        values = oracle.noise((200,), src)
        if src in FLOATS:
            with np.errstate(all="ignore"):
                values[:4] = np.array([np.nan, np.inf, -np.inf, 0]).astype(src)
        overflowed = oracle.cast(values, dst)[1]
        for value in values[overflowed][:4] if not overflowed.all() else []:
            array, at = np.resize(values[~overflowed], 131), rng.integers(131)
            array[at] = value
            with pytest.raises(CastOverflowError, match=rf"index \({at},\)"):
                devaddr.pack(array, "ND", dtype=dst, overflow="raise")
            with pytest.warns(CastOverflowWarning):
                devaddr.pack(array, "ND", dtype=dst)


@pytest.mark.parametrize("src", ["float64", "int64", "uint64"])
@pytest.mark.parametrize("dst", ["float8_e4m3fn", "float8_e5m2", "float6_e3m2fn", "bfloat16"])
def test_the_oracle_picks_the_nearest_fraction(src, dst):
    values = np.random.default_rng(0).choice(oracle.probes(np.dtype(src), np.dtype(dst)), 300)
    results, overflowed = oracle.cast(values, dst)
    for value, code, skip in zip(values.tolist(), results.view(f"u{results.itemsize}"), overflowed):
        near = oracle.widen((code + np.arange(-1, 2)).astype(code.dtype).view(dst))
        if not skip and np.isfinite(near).all() and near[1]:
            lower, own, upper = (abs(Fraction(x) - Fraction(value)) for x in near.tolist())
            assert own < min(lower, upper) or (own == min(lower, upper) and code % 2 == 0)


@pytest.mark.parametrize(
    ("src", "value", "dst", "expected"),
    [
        ("float64", 1 + 2**-11 + 2**-30, "float16", 1.0009765625),
        ("float64", 1 + 2**-8 + 2**-30, "bfloat16", 1.0078125),
        ("int32", 2**30 + 2**22 + 1, "bfloat16", 2**30 + 2**23),
        ("int64", 2**60 + 2**36 + 1, "float32", 2**60 + 2**37),
    ],
)
def test_no_cast_rounds_twice(device, src, value, dst, expected):
    values = np.full(70, value, src)
    assert set(oracle.widen(np.asarray(DeviceAddress.from_host(values, dst, device=device)))) == {expected}
    assert set(oracle.widen(on_device(device)(values, np.dtype(dst))("raise"))) == {expected}


def test_float8_overflows_to_nan_with_one_warning_at_the_callers_line(device):
    values = np.array([448, 464, 465, 1000], "float32")
    with pytest.warns(CastOverflowWarning) as caught:
        address = DeviceAddress.from_host(values, "float8_e4m3fn", device=device)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(address.sync_device_to_host(dtype="float32"), [448, 448, np.nan, np.nan])
    address.sync_host_to_device(values, overflow="saturate")
    assert address.sync_device_to_host(dtype="float32").tolist() == [448] * 4


def test_a_transfer_of_many_windows_warns_once(device):
    values = np.ones(5 << 20, "float32")
    values[:: 1 << 19] = 1e9
    with pytest.warns(CastOverflowWarning) as caught:
        address = DeviceAddress.from_host(values, "float16", device=device)
    assert len(caught) == 1
    assert np.flatnonzero(np.asarray(address).view("u2") == 0x7C00).tolist() == list(range(0, 5 << 20, 1 << 19))


@pytest.mark.parametrize("format", ["ND", "HWCN", "FRACTAL_Z"])
def test_raise_names_the_first_logical_index_and_changes_nothing(device, format):
    values = np.ones((3, 20, 4, 5), "float32")
    values[1, 19, 3, 4], values[2, 0, 0, 0] = 70000, 80000
    source = DeviceAddress.from_host(values, format=format, device=device)
    target = DeviceAddress.from_host(np.full(values.shape, 7, "float16"), format="NC1HWC0", device=device)
    out, packed = np.full(values.shape, 7, "float16"), oracle.pack(values, format)
    for attempt in (
        lambda: target.sync_host_to_device(np.asfortranarray(values), overflow="raise"),
        lambda: target.sync_host_to_device(packed, host_format=format, overflow="raise"),
        lambda: target.sync_device_to_device(source, overflow="raise"),
        lambda: source.sync_device_to_host(out, overflow="raise"),
        lambda: devaddr.unpack(packed, format, values.shape, out=out, overflow="raise"),
    ):
        with pytest.raises(CastOverflowError, match=r"70000.*\(1, 19, 3, 4\).*float16"):
            attempt()
        assert (out == 7).all()
        assert (np.asarray(target) == 7).all()


def test_padding_is_never_cast(device):
    values = np.full((1, 3, 2, 2), 2, "float32")
    source = DeviceAddress(values.shape, "float32", "NC1HWC0", device=device)
    source.write_bytes(np.where(oracle.pack(values, "NC1HWC0"), 2, np.float32(1e30)))
    assert (source.sync_device_to_host(dtype="int8", overflow="raise") == 2).all()
    assert_same(source.to(dtype="float16").read_bytes(), oracle.image(values.astype("float16"), "NC1HWC0"))
    scales = DeviceAddress.from_host(values, "float8_e8m0fnu", "NC1HWC0", device=device, overflow="raise")
    assert_same(scales.read_bytes(), oracle.image(values.astype("float8_e8m0fnu"), "NC1HWC0"))


def test_any_nonzero_bool_byte_is_true(device):
    flags = np.arange(256, dtype="uint8").view(bool)
    for dst in DTYPES:
        assert_same(devaddr.pack(flags, "ND", dtype=dst, overflow="ignore"), oracle.cast(flags, dst)[0], any_nan=True)
    assert on_device(device)(flags, np.dtype("uint8"))("raise").tolist() == [0] + [1] * 255


def test_complex_to_real_is_refused(device):
    for src in COMPLEX:
        for dst in ("float32", "int8", "bool"):
            with pytest.raises(devaddr.DTypeError, match="imaginary"):
                DeviceAddress((2,), src, device=device).to(dtype=dst)


def test_a_warning_turned_into_an_error_leaves_the_address_usable(device):
    address = DeviceAddress((2,), "int8", device=device)
    with warnings.catch_warnings(action="error"), pytest.raises(CastOverflowWarning):
        address.sync_host_to_device([1, 300])
    address.sync_host_to_device([3, 4])
    assert np.asarray(address).tolist() == [3, 4]


@pytest.fixture
def careless_arithmetic():
    """A function that turns on flush-to-zero and rounding towards zero in this thread, and one that undoes it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("sets MXCSR through the fenv_t of x86-64 Linux")
    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    careless = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0xE040)
    yield lambda: libm.fesetenv(careless), lambda: libm.fesetenv(saved)
    libm.fesetenv(saved)


@pytest.mark.parametrize("count", [99, 1 << 19])
@pytest.mark.parametrize(("src", "dst"), [("float64", "float32"), ("float32", "float64"), ("float32", "bfloat16")])
def test_the_callers_floating_point_mode_is_ignored_and_kept(careless_arithmetic, src, dst, count):
    turn_on, turn_off = careless_arithmetic
    values, tiny = np.array([1e-40, -3e-39, 0.1], src), np.array([1e-40], "float32")
    values, expected = np.resize(values, count), np.resize(oracle.cast(values, dst)[0], count)
    turn_on()
    results = devaddr.pack(values, "ND", dtype=dst), DeviceAddress.from_host(values[:99], dst, device="cpu")
    doubled = (tiny + tiny).tobytes()
    turn_off()
    assert doubled == bytes(4)
    assert_same(results[0], expected)
    assert_same(np.asarray(results[1]), expected[:99])
