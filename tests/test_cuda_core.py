"""Exchange with cuda.core. It needs only the driver, so it is a real client under the simulator too."""

import contextlib
import functools
import os

import numpy as np
import pytest
from clients import VALUES, Exchange, delay, index_of
from support import assert_holds, cuda, need_cuda, need_kernels

from devaddr import DeviceAddress

core = pytest.importorskip("cuda.core", minversion="1.0", exc_type=ImportError)
StridedMemoryView = pytest.importorskip("cuda.core.utils").StridedMemoryView

SOURCE = """
extern "C" __global__ void increment(float* out, const float* in, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = in[i] + 1;
}
"""
THREADS = 256


@functools.cache
def increment_kernel(index):
    """A driver may refuse PTX from a later NVRTC, and the simulator runs nothing else."""
    target, arch = ("ptx", "compute_75") if os.environ.get("CUDASIM") == "1" else ("cubin", None)
    options = core.ProgramOptions(arch=arch or f"sm_{core.Device(index).arch}")
    return core.Program(SOURCE, "c++", options).compile(target).get_kernel("increment")


class Tensor:
    """A view, and the stream that it is used on. cuda.core keeps the two apart, and leaves ordering to its caller."""

    def __init__(self, view, stream):
        self.view, self._stream = view, stream  # dropped in this order: a consumer's stream must outlive its view

    def __dlpack_device__(self):
        return self.view.__dlpack_device__()

    def __dlpack__(self, *, stream, max_version=None):
        core.Stream.from_handle(stream).wait(self._stream)
        return self.view.__dlpack__(stream=-1, max_version=max_version)

    @property
    def __cuda_array_interface__(self):
        view = self.view
        layout = {"shape": view.shape, "typestr": view.dtype.str, "data": (view.ptr, False)}
        return layout | {"version": 3, "stream": int(self._stream.handle)}


class Client:
    def __init__(self, device, side):
        self._device, self._gpu = device, core.Device(index_of(device))
        self._gpu.set_current()
        options = core.StreamOptions(nonblocking=True)
        self.stream = self._gpu.create_stream(options=options) if side else core.LEGACY_DEFAULT_STREAM

    @property
    def handle(self):
        return int(self.stream.handle)

    def from_dlpack(self, x):
        return Tensor(StridedMemoryView.from_dlpack(x, self.handle), self.stream)

    def from_interface(self, x):
        return Tensor(StridedMemoryView.from_cuda_array_interface(x, self.handle), self.stream)

    def _empty(self, like):
        buffer = self._gpu.allocate(like.size * like.dtype.itemsize, stream=self.stream)
        return Tensor(StridedMemoryView.from_buffer(buffer, like.shape, dtype=like.dtype), self.stream)

    def tensor(self, values):
        tensor = self._empty(values)
        cuda(self._device, "cuMemcpyHtoDAsync", tensor.view.ptr, values.ctypes.data, values.nbytes, self.handle)
        self.stream.sync()
        return tensor

    def pointer(self, tensor):
        return tensor.view.ptr

    def _launch(self, out, source):
        config = core.LaunchConfig(grid=-(-out.size // THREADS), block=THREADS)
        kernel = increment_kernel(self._gpu.device_id)
        core.launch(self.stream, config, kernel, out.ptr, source.ptr, np.uint32(out.size))

    def increment(self, tensor):
        self._launch(tensor.view, tensor.view)

    def incremented(self, tensor):
        result = self._empty(tensor.view)
        self._launch(result.view, tensor.view)
        return result

    def read(self, tensor):
        view = tensor.view
        steps = view.strides or [int(np.prod(view.shape[axis + 1 :])) for axis in range(len(view.shape))]
        span = np.empty(1 + sum((size - 1) * step for size, step in zip(view.shape, steps)), view.dtype)
        cuda(self._device, "cuMemcpyDtoHAsync", span.ctypes.data, view.ptr, span.nbytes, self.handle)
        self.stream.sync()
        return np.lib.stride_tricks.as_strided(span, view.shape, [step * span.itemsize for step in steps])

    @contextlib.contextmanager
    def on(self, stream):
        own, self.stream = self.stream, self._gpu.create_stream(stream)
        try:
            yield
        finally:
            self.stream = own


class TestCudaCore(Exchange):
    @contextlib.contextmanager
    def connect(self, device, side):
        from cuda.bindings import driver

        _, previous = driver.cuCtxGetCurrent()
        try:
            yield Client(device, side)
        finally:
            driver.cuCtxSetCurrent(previous)

    def test_a_buffer_is_imported_as_bytes(self, device, client):
        buffer = core.Device(index_of(device)).allocate(64, stream=client.stream)
        buffer.fill(7, stream=client.stream)
        client.stream.sync()
        assert DeviceAddress.from_dlpack(buffer).read_bytes() == bytes([7] * 64)

    def test_a_read_follows_two_consumers_on_streams_of_their_own(self, device, client):
        address, clients = DeviceAddress.from_host(VALUES, device=device), [client, Client(device, side=True)]
        halves = [each.from_dlpack(address[half]) for half, each in enumerate(clients)]
        for each, half in zip(clients, halves):
            delay(device, each.handle)
            each.increment(half)
        assert_holds(address, VALUES + 1)

    def test_a_consumer_may_close_its_stream_once_it_has_dropped_its_tensor(self, device):
        need_cuda(device)
        need_kernels(device)
        address = DeviceAddress.from_host(VALUES, device=device)
        with self.connect(device, side=True) as client:
            delay(device, client.handle)
            client.increment(client.from_dlpack(address))
            client.stream.close()
        assert_holds(address, VALUES + 1)
