"""Exchange with PyTorch, CuPy and JAX. They use CUDA's runtime library, so these tests need a real GPU."""

import contextlib
import functools
import os

import numpy as np
import pytest
from clients import VALUES, Exchange, delay, index_of, uploaded_late
from support import PATIENCE, assert_holds, background, need_cuda, need_kernels, ramp, settled

import devaddr
from devaddr import DeviceAddress

pytestmark = pytest.mark.filterwarnings(r"default:::(torch|cupy|jax)")  # what they say of themselves is no failure


def library(name, device):
    need_cuda(device)
    need_kernels(device)
    if os.environ.get("CUDASIM") == "1":
        pytest.skip("needs a real GPU")
    return pytest.importorskip(name)


@pytest.fixture
def torch(device):
    torch = library("torch", device)
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.cuda.device(index_of(device)):
        yield torch


@pytest.fixture
def jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of every GPU
    jax = library("jax", device)
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax


class Torch:
    def __init__(self, torch):
        self._torch = torch

    @property
    def stream(self):
        return self._torch.cuda.current_stream()

    @property
    def handle(self):
        return self.stream.cuda_stream

    def from_dlpack(self, x):
        return self._torch.from_dlpack(x)

    def from_interface(self, x):
        return self._torch.as_tensor(x, device=self.stream.device)

    def tensor(self, values):
        return self._torch.tensor(values, device=self.stream.device)

    def pointer(self, tensor):
        return tensor.data_ptr()

    def increment(self, tensor):
        tensor.add_(1)

    def incremented(self, tensor):
        return tensor + 1

    def read(self, tensor):
        return tensor.cpu().numpy()

    def on(self, stream):
        return self._torch.cuda.stream(self._torch.cuda.ExternalStream(stream.handle))


@pytest.mark.usefixtures("torch")
class TestTorch(Exchange):
    @contextlib.contextmanager
    def connect(self, device, side):
        torch = library("torch", device)
        with torch.cuda.device(index_of(device)), torch.cuda.stream(torch.cuda.Stream() if side else None):
            yield Torch(torch)

    def test_a_stream_of_torch_accelerator_is_taken(self, device, client, torch):
        stream = torch.accelerator.current_stream()
        if not hasattr(stream, "native_handle"):
            pytest.skip("needs PyTorch 2.11")
        tensor = client.tensor(VALUES)
        address = DeviceAddress.from_dlpack(tensor)
        delay(device, client.handle)
        client.increment(tensor)
        np.testing.assert_array_equal(address.async_device_to_host(stream=stream).wait(), VALUES + 1)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
    def test_a_cast_on_the_gpu_rounds_as_pytorch_does(self, torch, dtype):
        values = torch.linspace(-400, 400, 10_001, device="cuda")
        ours = torch.from_dlpack(DeviceAddress.from_dlpack(values).to(dtype=dtype))
        assert ours.dtype == getattr(torch, dtype)
        assert torch.equal(ours.view(torch.uint8), values.to(ours.dtype).view(torch.uint8))

    def test_a_pinned_tensor_is_a_host_array(self, device, torch):
        pinned = torch.tensor(VALUES).pin_memory()
        assert DeviceAddress.from_dlpack(pinned).device == "cpu"
        assert_holds(DeviceAddress.from_host(pinned, device=device), VALUES)

    def test_a_graph_capture_is_refused_and_survives(self, device, torch):
        address, tensor = DeviceAddress.from_host(VALUES, device=device), torch.tensor(VALUES, device="cuda")
        graph, expected = torch.cuda.CUDAGraph(), (tensor + 1).cpu().numpy()
        with torch.cuda.graph(graph):
            for call in (
                lambda: address.async_device_to_host(stream=torch.cuda.current_stream()),
                lambda: torch.from_dlpack(address),
                lambda: DeviceAddress.from_dlpack(tensor),
            ):
                with pytest.raises((devaddr.DeviceError, BufferError), match="captur"):
                    call()
            result = tensor + 1
        graph.replay()
        np.testing.assert_array_equal(result.cpu().numpy(), expected)
        assert_holds(address, VALUES)

    def test_a_graph_capture_survives_transfers_on_another_thread(self, device, torch):
        tensor = torch.tensor(VALUES, device="cuda")
        graph, expected = torch.cuda.CUDAGraph(), (tensor + 1).cpu().numpy()
        settled(device)  # to reuse what earlier tests exported takes a wait that a capture forbids
        with torch.cuda.graph(graph):
            copied = background(lambda: np.asarray(DeviceAddress.from_host(VALUES, device=device))).result(PATIENCE)
            result = tensor + 1
        graph.replay()
        np.testing.assert_array_equal(result.cpu().numpy(), expected)
        np.testing.assert_array_equal(copied, VALUES)


class Cupy:
    def __init__(self, cupy):
        self._cupy = cupy

    @property
    def stream(self):
        return self._cupy.cuda.get_current_stream()

    @property
    def handle(self):
        return self.stream.ptr

    def from_dlpack(self, x):
        return self._cupy.from_dlpack(x)

    def from_interface(self, x):
        return self._cupy.asarray(x)

    def tensor(self, values):
        return self._cupy.array(values, blocking=True)

    def pointer(self, tensor):
        return tensor.data.ptr

    def increment(self, tensor):
        tensor += 1

    def incremented(self, tensor):
        return tensor + 1

    def read(self, tensor):
        return tensor.get()

    def on(self, stream):
        streams = self._cupy.cuda
        if hasattr(streams.Stream, "from_external"):  # CuPy 14
            return streams.Stream.from_external(stream)
        return streams.ExternalStream(stream.handle)


@functools.cache
def cupy_side_stream(cupy, index):
    """Kept for good: CuPy destroys a stream with its object, and a consumer's stream must outlive its tensors."""
    with cupy.cuda.Device(index):
        return cupy.cuda.Stream(non_blocking=True)


class TestCupy(Exchange):
    @contextlib.contextmanager
    def connect(self, device, side):
        cupy, index = library("cupy", device), index_of(device)
        with cupy.cuda.Device(index), cupy_side_stream(cupy, index) if side else cupy.cuda.Stream.null:
            yield Cupy(cupy)


class TestJax:
    """Its arrays are immutable and its streams are its own, so only devaddr's side has a choice of stream."""

    @pytest.fixture
    def slowly_incremented(self, jax):
        """Its result is still pending when it returns."""

        @jax.jit
        def incremented(x):
            noise = jax.numpy.full((4096, 4096), x.mean())
            for _ in range(16):
                noise = jax.numpy.sin(noise @ noise)
            return x + (noise.max() < 2)

        return incremented

    @pytest.fixture
    def array(self, device, jax, slowly_incremented):
        (gpu,) = (gpu for gpu in jax.local_devices() if gpu.local_hardware_id == index_of(device))
        array = jax.device_put(VALUES, gpu)
        slowly_incremented(array).block_until_ready()  # compiles it
        return array

    def test_it_shares_the_memory_and_follows_a_pending_upload(self, device, jax):
        address = uploaded_late(device)
        array = jax.dlpack.from_dlpack(address)
        np.testing.assert_array_equal(np.asarray(array), VALUES)
        assert array.unsafe_buffer_pointer() == address.ptr

    @pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
    def test_an_import_follows_its_pending_work(self, device, array, slowly_incremented, side):
        address = DeviceAddress.from_dlpack(slowly_incremented(array))
        task = address.async_device_to_host(stream=device.stream() if side else None)
        np.testing.assert_array_equal(task.wait(), VALUES + 1)
        assert address.device == device

    def test_an_input_loop_reuses_no_memory_that_it_still_reads(self, device, jax, array, slowly_incremented):
        batches = (DeviceAddress.from_host(VALUES + step, device=device) for step in range(8))
        results = [slowly_incremented(jax.dlpack.from_dlpack(batch)) for batch in batches]
        for step, result in enumerate(results):
            np.testing.assert_array_equal(np.asarray(result), VALUES + step + 1)

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
    def test_a_dtype_goes_there_and_back(self, device, jax, dtype):
        values = (ramp((3, 5)) % 3).astype(dtype)
        array = jax.dlpack.from_dlpack(DeviceAddress.from_host(values, device=device))
        for result in (np.asarray(array), np.asarray(DeviceAddress.from_dlpack(array))):
            assert (result.dtype, result.shape, result.tobytes()) == (values.dtype, values.shape, values.tobytes())
