"""What devaddr promises to another library on the same GPU, written once for every library that has streams.

Each test delays a stream and then queues work there, so that a missing wait reads old values on a real GPU too.
The simulator reports a missing wait as a race, whatever is read.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    assert_holds,
    cuda,
    driver_calls,
    is_cuda,
    libcuda,
    need_cuda,
    need_kernels,
    need_simulator,
    ramp,
    settled,
    tiled,
)

import devaddr
from devaddr import DeviceAddress

SHAPE = (2, 17, 5, 6)
VALUES = ramp(SHAPE)
_DELAY = 30_000  # microseconds


def delay(device, handle):
    """What is queued next on a stream runs late. The host function needs neither the GIL nor the test's help."""
    sleep = ctypes.CDLL(None).usleep
    cuda(device, libcuda().cuLaunchHostFunc, ctypes.c_void_p(handle), sleep, ctypes.c_void_p(_DELAY))


def index_of(device):
    return int(str(device).partition(":")[2])


def uploaded_late(device, values=VALUES):
    """An address of zeros, with an upload of `values` pending on a delayed stream."""
    address, stream = DeviceAddress.from_host(np.zeros_like(values), device=device), device.stream()
    source = device.pinned_empty(values.shape, values.dtype)
    source[...] = values
    delay(device, stream.handle)
    address.async_host_to_device(source, stream=stream, hold=True)
    return address


def interface_only(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


class Exchange:
    """A subclass has `connect(device, side)`, a context manager that gives a client of its library.

    The client works on its default stream, or with `side` on a non-blocking one. It has:

    `stream`, `handle`      that stream, as the library's object and as an integer
    `from_dlpack(x)`        a tensor that shares the memory of `x`
    `from_interface(x)`     the same through `__cuda_array_interface__`
    `tensor(values)`        a tensor of the library's own
    `pointer(tensor)`
    `increment(tensor)`     queues a kernel that adds 1 in place
    `incremented(tensor)`   queues one that writes the sums to a new tensor
    `read(tensor)`          the values, after the work on the stream
    `on(stream)`            a context manager within which it works on a stream of devaddr
    """

    @pytest.fixture(params=["default stream", "side stream"])
    def side(self, request):
        return request.param == "side stream"

    @pytest.fixture
    def client(self, device, side):
        need_cuda(device)
        need_kernels(device)
        with self.connect(device, side) as client:
            # Loading a kernel or growing a pool may wait for the whole device, which would hide a missing wait.
            client.increment(tensor := client.tensor(VALUES))
            client.read(client.incremented(tensor))
            np.asarray(uploaded_late(device).to(dtype="float16", format="NC1HWC0"))
            yield client
            cuda(device, "cuCtxSynchronize")

    def test_a_consumer_shares_the_memory_and_follows_a_pending_upload(self, device, client):
        address = uploaded_late(device)
        tensor = client.from_dlpack(address)
        np.testing.assert_array_equal(client.read(tensor), VALUES)
        assert client.pointer(tensor) == address.ptr

    @pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
    @pytest.mark.parametrize("how", ["blocking", "async", "converting", "view"])
    def test_a_read_follows_the_consumers_kernel(self, device, client, how, dropped):
        address = DeviceAddress.from_host(VALUES, device=device)
        tensor = client.from_dlpack(address)
        delay(device, client.handle)
        client.increment(tensor)
        if dropped:
            del tensor
        if how == "blocking":
            assert_holds(address, VALUES + 1)
        elif how == "async":
            np.testing.assert_array_equal(address.async_device_to_host(stream=device.stream()).wait(), VALUES + 1)
        elif how == "converting":
            assert (
                address.to(dtype="float16", format="NC1HWC0").read_bytes() == tiled(VALUES + 1).astype("f2").tobytes()
            )
        else:
            assert_holds(address[1], VALUES[1] + 1)

    def test_reads_and_kernels_take_turns_while_the_tensor_lives(self, device, client):
        address = DeviceAddress.from_host(VALUES, device=device)
        tensor = client.from_dlpack(address)
        for turn in (1, 2, 3):
            delay(device, client.handle)
            client.increment(tensor)
            assert_holds(address, VALUES + turn)

    @pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
    def test_a_write_waits_for_the_consumers_read(self, device, client, dropped):
        address = DeviceAddress.from_host(VALUES, device=device)
        tensor = client.from_dlpack(address)
        delay(device, client.handle)
        result = client.incremented(tensor)
        if dropped:
            del tensor
        address.sync_host_to_device(-VALUES)
        np.testing.assert_array_equal(client.read(result), VALUES + 1)

    def test_an_offload_follows_the_kernel_of_a_consumer_that_has_left(self, device, client):
        address = DeviceAddress.from_host(VALUES, device=device)
        tensor = client.from_dlpack(address)
        delay(device, client.handle)
        client.increment(tensor)
        del tensor
        address.offload().wait()
        assert_holds(address, VALUES + 1)

    def test_an_input_loop_reuses_no_memory_that_a_kernel_still_reads(self, device, client):
        results = []
        for step in range(8):
            tensor = client.from_dlpack(DeviceAddress.from_host(VALUES + step, device=device))
            delay(device, client.handle)
            results.append(client.incremented(tensor))
            del tensor
        for step, result in enumerate(results):
            np.testing.assert_array_equal(client.read(result), VALUES + step + 1)

    def test_an_input_loop_never_waits_for_the_whole_device(self, device, client):
        need_simulator(device)
        batch = np.zeros(1 << 16, np.float32)
        settled(device)
        before = driver_calls("cuCtxSynchronize")
        for _ in range(40):
            client.increment(client.from_dlpack(DeviceAddress.from_host(batch, device=device)))
        assert driver_calls("cuCtxSynchronize") == before

    def test_an_import_shares_the_memory_and_follows_the_producers_kernel(self, device, client):
        tensor = client.tensor(VALUES)
        delay(device, client.handle)
        client.increment(tensor)
        address = DeviceAddress.from_dlpack(tensor)
        assert_holds(address.to(dtype="float16", format="NC1HWC0"), VALUES + 1)
        assert (address.device, address.ptr) == (device, client.pointer(tensor))

    def test_a_read_of_an_import_follows_later_kernels(self, device, client, side):
        tensor = client.tensor(VALUES)
        address = DeviceAddress.from_dlpack(tensor)
        delay(device, client.handle)
        client.increment(tensor)
        # A producer names no stream, so devaddr knows only of the default one.
        task = address.async_device_to_host(stream=client.stream if side else None)
        np.testing.assert_array_equal(task.wait(), VALUES + 1)

    def test_an_import_keeps_its_tensor_until_the_last_copy_ends(self, device, client):
        address, stream = DeviceAddress.from_dlpack(client.tensor(VALUES)), device.stream()
        delay(device, stream.handle)
        task = address.async_device_to_host(stream=stream)
        del address
        successor = client.tensor(-VALUES)
        np.testing.assert_array_equal(task.wait(), VALUES)
        np.testing.assert_array_equal(client.read(successor), -VALUES)

    def test_use_orders_the_librarys_kernel_after_a_write_to_its_tensor(self, device, client):
        tensor = client.tensor(np.zeros_like(VALUES))
        address = DeviceAddress.from_dlpack(tensor)
        address.async_device_to_device(uploaded_late(device), stream=device.stream())
        with address.use(client.stream):
            client.increment(tensor)
        assert_holds(address, VALUES + 1)

    def test_the_library_works_on_a_stream_of_devaddr(self, device, client):
        address, stream = uploaded_late(device), device.stream()
        with client.on(stream):
            assert client.handle == stream.handle
            client.increment(client.from_dlpack(address))
        assert_holds(address, VALUES + 1)

    def test_a_consumer_of_the_array_interface_is_ordered_both_ways(self, device, client, side):
        address = uploaded_late(device)
        tensor = client.from_interface(interface_only(address))
        delay(device, client.handle)
        client.increment(tensor)
        # The interface gives a consumer no way to name its stream.
        task = address.async_device_to_host(stream=client.stream if side else None)
        np.testing.assert_array_equal(task.wait(), VALUES + 1)

    def test_an_object_with_only_the_array_interface_is_imported(self, device, client, side):
        tensor = client.tensor(VALUES)
        delay(device, client.handle)
        client.increment(tensor)
        producer = interface_only(tensor)
        if side and producer.__cuda_array_interface__.get("stream") is None:  # PyTorch names none
            client.read(tensor)
        address = DeviceAddress.from_dlpack(producer)
        assert_holds(address, VALUES + 1)
        assert (address.device, address.ptr) == (device, client.pointer(tensor))

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
    def test_a_dtype_goes_there_and_back(self, device, client, dtype):
        values = (VALUES % 3).astype(dtype)
        tensor = client.from_dlpack(DeviceAddress.from_host(values, device=device))
        np.testing.assert_array_equal(client.read(tensor), values, strict=True)
        np.testing.assert_array_equal(np.asarray(DeviceAddress.from_dlpack(tensor)), values, strict=True)

    def test_strides_go_there_and_back(self, device, client):
        address = DeviceAddress.from_host(VALUES, format="NHWC", device=device)
        assert DeviceAddress.from_dlpack(client.from_dlpack(address)).format == "NHWC"
        for index in (np.s_[:], np.s_[1:, 2:9, ::2]):
            tensor = client.from_dlpack(address[index])
            np.testing.assert_array_equal(client.read(tensor), VALUES[index])
            assert_holds(DeviceAddress.from_dlpack(tensor), VALUES[index])

    @pytest.mark.parametrize("protocol", ["dlpack", "interface"])
    def test_a_tensor_of_a_second_gpu_stays_there(self, device, client, side, protocol):
        others = [other for other in devaddr.devices() if is_cuda(other) and other != device]
        if not others:
            pytest.skip("needs two GPUs")
        with self.connect(others[0], side) as second:
            tensor = second.tensor(VALUES)
            second.read(tensor)
            address = DeviceAddress.from_dlpack(tensor if protocol == "dlpack" else interface_only(tensor))
            assert address.device == others[0]
            with pytest.raises(devaddr.DeviceError, match=f"is on {others[0]}, not on {device}"):
                DeviceAddress.from_pointer(second.pointer(tensor), SHAPE, "float32", device=device)
            shared = second.from_dlpack(address)
            delay(others[0], second.handle)
            second.increment(shared)
            assert_holds(address.to(device), VALUES + 1)
