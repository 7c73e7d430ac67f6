"""A wrong call is refused with an error that names the cause, and changes nothing."""

import numpy as np
import pytest
from support import whereabouts

import devaddr
from devaddr import (
    ArgumentError,
    DeviceAddress,
    DeviceError,
    DTypeError,
    Format,
    FormatError,
    ShapeError,
    pack,
    unpack,
)

SHAPE = (2, 3, 4, 5)
ONES = np.ones(SHAPE, "float32")


@pytest.mark.parametrize(
    ("name", "builtin"),
    {
        "ShapeError": ValueError,
        "FormatError": ValueError,
        "ArgumentError": ValueError,
        "FileFormatError": ValueError,
        "DTypeError": TypeError,
        "CastOverflowError": OverflowError,
        "OutOfMemoryError": MemoryError,
        "DeviceError": RuntimeError,
        "StateError": RuntimeError,
    }.items(),
)
def test_an_error_is_ours_and_the_expected_builtin(name, builtin):
    assert {devaddr.Error, builtin} <= set(getattr(devaddr, name).__mro__)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((2, -1), "int8"), ShapeError, "negative"),
        (((2, 1.5), "int8"), ShapeError, "integers"),
        ((None, "int8"), ShapeError, "None"),
        (((1,) * 99, "int8"), ShapeError, "rank 99"),
        (((1 << 32, 1 << 32), "int8"), ShapeError, "overflows"),
        (((1 << 61,), "float32"), ShapeError, "overflows"),
        (((1 << 60, 1, 1, 1), "int8", "NC1HWC0"), ShapeError, "overflows"),
        (((0, 1 << 70), "int8"), ShapeError, "overflows"),
        ((SHAPE, "flaot16"), DTypeError, "flaot16.*float16"),
        ((SHAPE, None), DTypeError, "None"),
        ((SHAPE, object), DTypeError, "object"),
        ((SHAPE, "datetime64[s]"), DTypeError, "datetime64"),
        ((SHAPE, [("a", "i4")]), DTypeError, "unsupported"),
        ((SHAPE, "int8", "FRACTAL_ZN"), FormatError, "FRACTAL_ZN.*did you mean 'FRACTAL_N?Z'"),
        ((SHAPE, "int8", None), FormatError, "None"),
        ((SHAPE, "int8", "nchw4c"), FormatError, "unknown"),
        ((SHAPE, "int8", "nChw0c"), FormatError, "unknown"),
        ((SHAPE, "string", "NC1HWC0"), FormatError, "string"),
        (((*SHAPE, 6), "int8", "NHWC"), FormatError, "rank 5.*NHWC.*rank 4"),
        (((3, 4, 5), "int8", "nChw8c"), FormatError, "rank 3.*rank 4"),
        (((4, 5), "int8", "CHW4"), FormatError, "rank 2.*rank 3"),
        (((1, 5, 1, 1), "int8", "FRACTAL_Z_C04"), FormatError, "1 to 4 channels"),
        (((1, 0, 1, 1), "int8", "FRACTAL_Z_C04"), FormatError, "1 to 4 channels"),
        *[
            (((n, c, 1, 1), "int8", Format("FRACTAL_Z", groups=2)), FormatError, "groups=2")
            for n, c in [(3, 1), (0, 1), (2, 0)]
        ],
        *[(((2, 3), "int8", Format("NHWC", axes=axes)), FormatError, "axes") for axes in ("CN", "CC", "N", "ND")],
    ],
)
def test_an_address_that_cannot_exist_is_refused(device, arguments, error, message):
    with pytest.raises(error, match=message):
        DeviceAddress(*arguments, device=device)


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:-1", "cpu:1", 1.5])
def test_a_missing_device_is_never_replaced_by_another(name):
    with pytest.raises(DeviceError, match=str(name)):
        DeviceAddress(SHAPE, "int8", device=name)


def test_the_environment_names_the_default_device(device, monkeypatch):
    monkeypatch.setenv("DEVADDR_DEVICE", str(device))
    assert DeviceAddress(SHAPE, "int8").device is device
    monkeypatch.setenv("DEVADDR_DEVICE", "cuda:99")
    with pytest.raises(DeviceError, match="DEVADDR_DEVICE"):
        devaddr.device()


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *[("FRACTAL_Z", "groups", value) for value in (0, -1, 1.5, None)],
        *[("FRACTAL_NZ", "c0", value) for value in (0, -8, "8")],
        *[("NC1HWC0", "groups", 2), ("NHWC", "c0", 8), ("NC1HWC0_C04", "c0", 8), ("NHWC", "axes", 1)],
    ],
)
def test_a_bad_format_option_is_named(name, option, value):
    with pytest.raises(FormatError, match=option):
        Format(name, **{option: value})


@pytest.mark.parametrize(
    "pattern",
    [
        "a b",
        "a b -> a",
        "a -> a b",
        "a a -> a",
        "a -> a a",
        "(a b) -> a b",
        "(a b:0) -> a b",
        "(a b:2 -> a b",
        "... a -> a",
        3,
    ],
)
def test_a_bad_pattern_registers_nothing(pattern):
    with pytest.raises(FormatError, match="bad pattern"):
        devaddr.register_format("BROKEN", pattern)
    assert "BROKEN" not in devaddr.formats()


def test_a_format_name_keeps_its_meaning():
    devaddr.register_format("nhwc", "n c h w -> n h w c")
    with pytest.raises(FormatError, match="already"):
        devaddr.register_format("nhwc", "n c h w -> n w h c")
    assert Format("NHWC").device_shape(SHAPE, "int8") == (2, 4, 5, 3)


REFUSED = [
    (lambda a, o: a.sync_host_to_device(np.ones((2, 4, 5, 3))), ShapeError, r'\(2, 4, 5, 3\).*host_format="NHWC"'),
    (lambda a, o: a.sync_host_to_device(ONES.ravel()), ShapeError, r"\(120,\).*\(2, 3, 4, 5\)"),
    (lambda a, o: a.sync_host_to_device(1), ShapeError, "broadcast"),
    (lambda a, o: a.sync_host_to_device([[1], [1, 2]]), ShapeError, "rectangular"),
    (lambda a, o: a.sync_host_to_device(ONES, host_format="NHWC"), ShapeError, r"\(2, 4, 5, 3\)"),
    (lambda a, o: a.sync_host_to_device(ONES, host_format="NHCW"), FormatError, "NHCW"),
    (lambda a, o: a.sync_host_to_device(ONES + 1j), DTypeError, "complex64"),
    (lambda a, o: a.sync_host_to_device(ONES.astype(str)), DTypeError, "string"),
    (lambda a, o: a.sync_host_to_device(ONES.astype(object)), DTypeError, "'O'|object"),
    (lambda a, o: a.sync_host_to_device(ONES, overflow="clip"), ArgumentError, "clip.*saturate"),
    (lambda a, o: a.sync_host_to_device(ONES, overflow=["warn"]), ArgumentError, "overflow"),
    (lambda a, o: a.sync_device_to_host(o[:1]), ShapeError, r"out has shape \(1, 3, 4, 5\)"),
    (lambda a, o: a.sync_device_to_host(o, dtype="int8"), DTypeError, "float32.*int8"),
    (lambda a, o: a.sync_device_to_host(o.tolist()), ArgumentError, "list"),
    (lambda a, o: a.sync_device_to_host(np.broadcast_to(o, SHAPE)), ArgumentError, "read-only"),
    (lambda a, o: a.sync_device_to_host(np.ndarray(SHAPE, "f4", o, 0, (0, 80, 20, 4))), ArgumentError, "overlap"),
    (lambda a, o: a.sync_device_to_host(o, overflow=None), ArgumentError, "overflow"),
    (lambda a, o: a.sync_device_to_host(dtype="string"), DTypeError, "string"),
    (lambda a, o: a.sync_device_to_device(ONES), DTypeError, "sync_host_to_device"),
    (lambda a, o: a.sync_device_to_device(DeviceAddress((120,), "f2", device=a.device)), ShapeError, r"\(120,\)"),
    (lambda a, o: a.sync_device_to_device(DeviceAddress(SHAPE, "c8", device=a.device)), DTypeError, "complex"),
    (lambda a, o: a.sync_device_to_device(a, overflow="clip"), ArgumentError, "clip"),
    (lambda a, o: a.write_bytes(bytes(1281)), ShapeError, "1281.*1280"),
    (lambda a, o: a.write_bytes(b"ab", 1279), ShapeError, "1279"),
    (lambda a, o: a.write_bytes(b"ab", -2), ShapeError, "negative"),
    (lambda a, o: a.write_bytes("ab"), DTypeError, "str"),
    (lambda a, o: a.read_bytes(1281), ShapeError, "1281"),
    (lambda a, o: a.read_bytes(0, 1 << 70), ShapeError, "1280"),
    (lambda a, o: a.read_bytes(0.5), ArgumentError, "offset"),
    (lambda a, o: a.to("tpu"), DeviceError, "unknown device 'tpu'"),
    (lambda a, o: a.to("float32"), DeviceError, "dtype="),
    (lambda a, o: a.to(np.float32), DeviceError, "dtype="),
    (lambda a, o: a.to("NHWC"), DeviceError, "format="),
    (lambda a, o: a.to(Format("NC1HWC0", c0=8)), DeviceError, "format="),
    (lambda a, o: a.to(0), DeviceError, "unknown device '0'"),
    (lambda a, o: a.to(overflow="clip"), ArgumentError, "clip"),
    (lambda a, o: a.to(dtype="string"), devaddr.Error, "string"),
    (lambda a, o: pack(ONES, "NHWC", out=o), ShapeError, r"\(2, 4, 5, 3\)"),
    (lambda a, o: pack(ONES + 1j, "ND", out=o), DTypeError, "complex"),
    (lambda a, o: pack(["a"], "ND"), DTypeError, "string"),
    (lambda a, o: unpack(ONES, "NC1HWC0", SHAPE, out=o), ShapeError, r"\(2, 1, 4, 5, 16\)"),
    (lambda a, o: unpack(ONES, "ND", (1 << 40, 1 << 40)), ShapeError, "overflows"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_a_refused_call_names_the_cause_and_changes_nothing(device, call, error, message):
    out = np.full(SHAPE, 9, "float32")
    written, untouched = (DeviceAddress(SHAPE, "float16", "NC1HWC0", device=device) for _ in "ab")
    written.sync_host_to_device(7 * ONES)
    for address in (written, untouched):
        with pytest.raises(error, match=message):
            call(address, out)
    assert (np.asarray(written) == 7).all()
    assert (out == 9).all()
    assert untouched.location == "none"


def test_a_size_that_no_machine_has_is_out_of_memory(device):
    huge = DeviceAddress((1 << 58,), "uint8", device=device)
    for call in (
        lambda: whereabouts(huge),
        lambda: huge.write_bytes(b"a"),
        huge.read_bytes,
        huge.sync_device_to_host,
        lambda: pack(np.ones((1, 1)), Format("FRACTAL_NZ", c0=1 << 50)),
    ):
        with pytest.raises(devaddr.OutOfMemoryError):
            call()
    assert huge.location == "none"
    assert np.asarray(DeviceAddress.from_host([1], device=device)).tolist() == [1]


def test_a_freed_address_refuses_every_use(device):
    freed, other = (DeviceAddress.from_host(ONES, device=device) for _ in "ab")
    freed.free()
    for call in (
        lambda: freed.ptr,
        lambda: freed.sync_host_to_device(ONES),
        lambda: freed.sync_device_to_device(other),
        lambda: freed.sync_device_to_device(freed),
        lambda: other.sync_device_to_device(freed),
        lambda: freed.write_bytes(b""),
        lambda: np.asarray(freed),
        *(freed.sync_device_to_host, freed.read_bytes, freed.to, freed.__enter__),
    ):
        with pytest.raises(devaddr.StateError, match="freed"):
            call()
