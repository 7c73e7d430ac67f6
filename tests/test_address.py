"""The life of a DeviceAddress, and what its synchronous calls cost and need."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from oracle import assert_same
from support import need_kernels, need_pointers, whereabouts

import devaddr
from devaddr import DeviceAddress


@pytest.fixture
def cuda(device):
    if not str(device).startswith("cuda"):
        pytest.skip("needs a CUDA device")
    return device


@pytest.fixture
def calls(cuda, simulated):
    """Counts the driver's copies to and from the host, its other copies, and its launches."""
    if not simulated:
        pytest.skip("needs the simulator's counters")
    count = ctypes.CDLL("libcuda.so.1").cudasimCalls
    kinds = [("cuMemcpyHtoD", "cuMemcpyDtoH"), ("cuMemcpyDtoD", "cuMemcpyPeer"), ("cuLaunchKernel",)]
    return lambda: np.array(
        [sum(count(f"{n}{end}".encode()) for n in names for end in ("", "Async")) for names in kinds]
    )


def test_an_address_describes_itself(device):
    address = DeviceAddress([np.int64(2), 3, 4, 5], "fp16", "nc1hwc0", device=str(device), name="input")
    assert (address.shape, address.device_shape, address.nbytes) == ((2, 3, 4, 5), (2, 1, 4, 5, 16), 1280)
    assert (address.format, address.device, address.name) == ("NC1HWC0", device, "input")
    assert isinstance(address.dtype, np.dtype)
    for word in ("(2, 3, 4, 5)", "float16", "NC1HWC0", str(device), "input"):
        assert word in repr(address)
    assert address.location == "none"


@pytest.mark.parametrize(
    ("given", "name"),
    [
        *[("fp16", "float16"), ("bf16", "bfloat16"), ("half", "float16"), ("double", "float64"), ("i8", "int64")],
        *[("torch.bfloat16", "bfloat16"), ("torch.float", "float32"), ("torch.long", "int64"), (">f4", "float32")],
        *[(float, "float64"), (bool, "bool"), (np.uint16, "uint16"), (np.longlong, "int64")],
    ],
)
def test_a_dtype_has_many_names(given, name):
    assert DeviceAddress((), given, device="cpu").dtype == np.dtype(name)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_every_dtype_is_known_by_name_and_type(dtype):
    for given in (dtype, dtype.name, dtype.type):
        address = DeviceAddress((3,), given, device="cpu")
        assert (address.dtype, address.nbytes) == (dtype, 2 if oracle.bits(dtype) == 4 else 3 * dtype.itemsize)


def test_memory_is_taken_on_first_use_and_freed_at_once(device):
    assert DeviceAddress((1 << 50,), "uint8", device=device).nbytes == 1 << 50
    with DeviceAddress((1 << 18,), "float32", device=device) as address:
        address.sync_host_to_device(np.ones(1 << 18, "float32"))
        held = device.memory_stats().allocated
        assert address.location == "device"
    assert device.memory_stats().allocated <= held - (1 << 20)
    address.free()
    assert "freed" in repr(address)


def test_an_address_that_was_never_written_reads_as_zeros(device):
    def fresh():
        DeviceAddress.from_host(np.full(1024, 255, "uint8"), device=device).free()
        return DeviceAddress((5, 17), "float16", "FRACTAL_NZ", device=device)

    assert fresh().read_bytes() == bytes(1024)
    assert not fresh().sync_device_to_host(np.ones((5, 17))).any()
    target = DeviceAddress.from_host(np.ones((5, 17), "float16"), device=device)
    target.sync_device_to_device(fresh())
    assert target.read_bytes() == bytes(170)
    partly = fresh()
    partly.write_bytes(b"ab", 7)
    assert partly.read_bytes() == bytes(7) + b"ab" + bytes(1015)
    pointed = fresh()
    assert whereabouts(pointed)
    assert pointed.read_bytes() == bytes(1024)


def test_bytes_are_read_and_written_unconverted(device):
    address = DeviceAddress.from_host(np.arange(6, dtype="uint16").reshape(1, 2, 1, 3), format="NHWC", device=device)
    assert address.read_bytes().hex(" ", 2) == "0000 0300 0100 0400 0200 0500"
    address.write_bytes(bytearray(b"\x09\x00"), offset=2)
    address.write_bytes(np.array([7, 0, 8], "uint16")[::2], 8)
    assert np.asarray(address).ravel().tolist() == [0, 1, 7, 9, 4, 8]
    assert (address.read_bytes(2, 3), address.read_bytes(10), address.read_bytes(12)) == (b"\t\0\1", b"\b\0", b"")


def test_the_pointer_is_stable_and_holds_the_device_bytes(device):
    need_pointers(device)
    address = DeviceAddress((3, 5), "float16", "FRACTAL_NZ", device=device)
    pointer, values = address.ptr, oracle.noise((3, 5), "float16")
    address.sync_host_to_device(values)
    assert (address.ptr, pointer % 64) == (pointer, 0)
    if str(device) == "cpu":
        assert ctypes.string_at(pointer, address.nbytes) == oracle.image(values, "FRACTAL_NZ")


def test_to_converts_only_what_changes(device):
    values = np.arange(120, dtype="float32").reshape(2, 3, 4, 5)
    address = DeviceAddress.from_host(values, format="NHWC", device=device, name="x")
    assert address.to() is address.to(str(device), dtype="fp32", format="nhwc") is address
    half = address.to(dtype="float16")
    assert (half.format, half.device, half.name) == ("NHWC", device, "x")
    address.free()
    assert_same(half.to(format="FRACTAL_Z").read_bytes(), oracle.image(values.astype("float16"), "FRACTAL_Z"))


def test_a_copy_goes_between_any_two_devices(device):
    before, after = oracle.before_and_after((3, 19, 5, 7), "float32", "float16")
    for other in devaddr.devices():
        for here, there in ((device, other), (other, device)):
            target = DeviceAddress(after.shape, "float16", "FRACTAL_Z", device=there)
            target.sync_device_to_device(DeviceAddress.from_host(before, format="NHWC", device=here), overflow="ignore")
            assert_same(target.read_bytes(), oracle.image(after, "FRACTAL_Z"))


def test_numpy_sees_a_copy_of_the_logical_values(device):
    values = np.arange(12, dtype="float16").reshape(1, 3, 2, 2)
    address = DeviceAddress.from_host(values, format="NC1HWC0", device=device)
    np.asarray(address)[:] = 0
    assert_same(np.asarray(address), values)
    assert_same(np.asarray(address, "float64"), values.astype("float64"))
    with pytest.raises(ValueError, match="copies"):
        np.asarray(address, copy=False)


def test_a_copy_onto_itself_changes_nothing(device):
    values = oracle.noise((2, 3, 4, 5), "float32")
    address = DeviceAddress.from_host(values, format="NC1HWC0", device=device)
    address.sync_device_to_device(address)
    assert_same(np.asarray(address), values)


def test_strings_lie_as_heads_and_then_bodies(device):
    address = DeviceAddress((2,), "string", device=device)
    assert np.asarray(address).tolist() == ["", ""]
    address.sync_host_to_device(["é", "a\0"])
    assert address.read_bytes() == np.array([32, 2, 35, 2], "<i8").tobytes() + "é\0a\0\0".encode()
    assert (address.nbytes, np.asarray(address).tolist()) == (38, ["é", "a\0"])


def test_threads_share_an_address_without_tearing(device):
    shared = DeviceAddress((4, 20, 9, 9), "float16", "NC1HWC0", device=device)

    def work(number):
        own = DeviceAddress(shared.shape, "float16", "NHWC", device=device)
        for _ in range(5):
            shared.sync_host_to_device(np.full(shared.shape, number, "float32"))
            own.sync_device_to_device(shared)
            for address in (shared, own):
                assert len(np.unique(address.sync_device_to_host())) == 1
            assert set(np.asarray(DeviceAddress.from_host([number] * 99, device=device))) == {number}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_convert_large_arrays_at_once():
    before, after = oracle.before_and_after((4, 33, 64, 65), "float32", "float16")
    expected = oracle.pack(after, "NC1HWC0")
    with ThreadPoolExecutor(4) as pool:
        for packed in pool.map(lambda _: devaddr.pack(before, "NC1HWC0", dtype="fp16", overflow="ignore"), range(12)):
            assert_same(packed, expected)


def test_each_call_works_on_a_fresh_thread(device):
    def elsewhere(function, *args, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args, **options).result()

    values = oracle.noise((3, 5), "float16")
    address = elsewhere(DeviceAddress.from_host, values, device=device)
    tiled = elsewhere(address.to, format="FRACTAL_NZ")
    elsewhere(address.free)
    assert elsewhere(tiled.read_bytes) == oracle.image(values, "FRACTAL_NZ")


def test_conversion_on_a_gpu_never_visits_the_host(cuda, calls):
    need_kernels(cuda)
    start = calls()
    source = DeviceAddress.from_host(np.ones((2, 20, 6, 6), "float32"), format="NHWC", device=cuda)
    target = DeviceAddress(source.shape, "float16", "FRACTAL_Z", device=cuda)
    uploaded = calls()
    assert (uploaded - start)[0] == 1
    target.sync_device_to_device(source, overflow="ignore")
    host_copies, _, launches = calls() - uploaded
    assert host_copies == 0 < launches
    assert (np.asarray(target) == 1).all()


def test_a_small_transfer_needs_no_kernel(cuda, calls):
    start = calls()
    address = DeviceAddress.from_host(np.ones((2, 20, 6, 6)), "float16", "NC1HWC0", device=cuda)
    assert (address.sync_device_to_host(dtype="float64") == 1).all()
    assert (calls() - start).tolist() == [2, 0, 0]


def test_empty_tensors_and_copies_onto_themselves_do_no_work(cuda, calls):
    address = DeviceAddress.from_host(np.ones((3, 3), "float16"), format="FRACTAL_NZ", device=cuda)
    start = calls()
    address.sync_device_to_device(address)
    empty = DeviceAddress.from_host(np.ones((0, 3)), "float16", "FRACTAL_NZ", device=cuda)
    assert np.asarray(empty.to(dtype="int8", format="NHWC")).shape == (0, 3)
    assert (calls() - start).tolist() == [0, 0, 0]


def test_without_nvrtc_the_host_converts_with_one_warning(cuda):
    code = """
        import sys, warnings
        import numpy as np
        from cuda.bindings import nvrtc

        def missing(*args):
            raise RuntimeError("Failure finding libnvrtc.so")

        for name in dir(nvrtc):
            if name.startswith("nvrtc") and not isinstance(getattr(nvrtc, name), type):
                setattr(nvrtc, name, missing)
        sys.path.insert(0, sys.argv[2])
        import oracle
        from devaddr import DeviceAddress

        for seed in range(12):  # the host converts these anyway, so there is nothing to warn of
            values = oracle.noise((3, 19, 5, 7), "int4" if seed % 3 else "float32", seed)
            address = DeviceAddress.from_host(oracle.scattered(values, seed)[0], format="NC1HWC0", device=sys.argv[1])
            oracle.assert_same(address.read_bytes(), oracle.image(values, "NC1HWC0"))
            out, memory = oracle.scattered(np.zeros_like(values), seed)
            address.sync_device_to_host(out)
            oracle.assert_same(memory, oracle.scattered(values, seed)[1])
        with warnings.catch_warnings(record=True, action="always") as caught:
            for shape, src, dst in [
                ((3, 19, 5, 7), "float32", "float16"),
                ((3, 19, 5, 7), "int4", "int4"),
                ((3, 19, 5, 7), "float32", "int4"),
                ((3, 17, 223, 211), "int64", "int64"),
            ]:
                before, after = oracle.before_and_after(shape, src, dst)
                source = DeviceAddress.from_host(before, format="HWCN", device=sys.argv[1])
                target = DeviceAddress(shape, dst, "NC1HWC0", device=sys.argv[1])
                target.write_bytes(np.full(target.nbytes, 255, "uint8"))
                target.sync_device_to_device(source, overflow="ignore")
                oracle.assert_same(target.read_bytes(), oracle.image(after, "NC1HWC0"))
                oracle.assert_same(np.asarray(target), after)
        assert target.nbytes > 32 << 20
        print(*(warning.message for warning in caught), sep="\\n")
    """
    (warning,) = oracle.run_python(code, cuda, os.path.dirname(__file__)).splitlines()
    assert "NVRTC" in warning
    assert "pip install" in warning


@pytest.mark.parametrize("setup", ["pass", "sys.modules['cuda'] = None"], ids=["no GPU", "no cuda-python"])
def test_without_cuda_the_default_is_the_cpu_and_naming_it_is_an_error(setup):
    code = f"""
        import sys
        import devaddr
        assert "cuda.bindings.driver" not in sys.modules
        {setup}
        address = devaddr.DeviceAddress.from_host([1, 2], "bf16", "NC1HWC0")
        print(address.device, address.sync_device_to_host(dtype="int8"))
        try:
            devaddr.device("cuda")
        except devaddr.DeviceError as error:
            print(error)
    """
    env = {key: value for key, value in os.environ.items() if key not in ("DEVADDR_DEVICE", "LD_LIBRARY_PATH")}
    result, error = oracle.run_python(code, env=env | {"CUDA_VISIBLE_DEVICES": ""}).splitlines()
    assert result == "cpu [1 2]"
    assert "cuda:0 is not available" in error


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_transfer_takes_under_64_mib_of_extra_memory(device, tmp_path):
    code = """
        import re, sys
        import numpy as np
        import devaddr

        def peak():
            with open("/proc/self/status") as status:
                return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) >> 10

        values = np.full((6, 64, 256, 256), 3, "float32")
        address = devaddr.DeviceAddress(values.shape, "int32", "NC1HWC0", device=sys.argv[1])
        devaddr.DeviceAddress.from_host([1], device=sys.argv[1]).to(format="NC1HWC0")  # loads any compiler
        for offset in range(0, address.nbytes, 1 << 20):
            address.write_bytes(values[0, :4], offset)
        start = peak()
        address.sync_host_to_device(values[::-1], overflow="raise")
        values[:] = 0
        address.sync_device_to_host(values[:, ::-1])
        devaddr.save_weights(sys.argv[2], {"x": address})
        print(values.min(), values.max(), peak() - start)
    """
    low, high, extra = map(float, oracle.run_python(code, device, path := tmp_path / "x").split())
    path.unlink()
    assert (low, high) == (3, 3)
    assert extra < 64


def test_to_follows_the_overflow_policy(device):
    address = DeviceAddress.from_host([1e6, 1], "float32", device=device)
    assert np.asarray(address.to(dtype="float16", overflow="saturate")).tolist() == [65504, 1]
    with pytest.raises(devaddr.CastOverflowError):
        address.to(dtype="float16", overflow="raise")
    with pytest.warns(devaddr.CastOverflowWarning):
        address.to(dtype="float16")
