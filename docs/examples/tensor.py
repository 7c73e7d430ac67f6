"""A tiny tensor class. Its storage is a `DeviceAddress`, and it launches its own kernel through `use()`."""

import ctypes
import functools
import math

import numpy as np

import devaddr
from devaddr import DeviceAddress

SOURCE = b"""
extern "C" __global__ void add(float* out, const float* a, const float* b, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a[i] + b[i];
}
"""


def add_on_cpu(stream, pointers, count):
    out, a, b = (np.ctypeslib.as_array((ctypes.c_float * count).from_address(pointer)) for pointer in pointers)
    np.add(a, b, out=out)


def add_on_cuda(stream, pointers, count):
    from cuda.bindings import driver

    context = checked(driver.cuStreamGetCtx(stream.handle))
    checked(driver.cuCtxPushCurrent(context))
    try:
        arguments = (*pointers, count), (*[ctypes.c_void_p] * 3, ctypes.c_longlong)
        grid, block = (math.ceil(count / 256), 1, 1), (256, 1, 1)
        checked(driver.cuLaunchKernel(compiled(stream.device), *grid, *block, 0, stream.handle, arguments, 0))
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def compiled(device):
    """The kernel, loaded into the current context, which is that of `device`."""
    from cuda.bindings import driver, nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(SOURCE, b"add.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 0, []))
    ptx = bytes(checked(nvrtc.nvrtcGetPTXSize(program)))
    checked(nvrtc.nvrtcGetPTX(program, ptx))
    return checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(ptx)), b"add"))


def checked(result):
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None


class Tensor:
    def __init__(self, storage):
        self.storage = storage

    @classmethod
    def of(cls, values, device=None):
        """Returns before the upload has run."""
        storage = DeviceAddress(np.shape(values), "float32", device=device)
        storage.async_host_to_device(values)
        return cls(storage)

    def __add__(self, other):
        shape, device = self.storage.shape, self.storage.device
        if (other.storage.shape, other.storage.device) != (shape, device):
            raise ValueError("the tensors differ in shape or device")
        result, stream = DeviceAddress(shape, "float32", device=device), compute_stream(device)
        launch = add_on_cpu if device == "cpu" else add_on_cuda
        # The kernel follows both uploads, and its operands may be dropped before it has run.
        with result.use(stream, "w") as out, self.storage.use(stream, "r") as a, other.storage.use(stream, "r") as b:
            if count := math.prod(shape):
                launch(stream, (out, a, b), count)
        return Tensor(result)

    def numpy(self):
        return self.storage.sync_device_to_host()


@functools.cache
def compute_stream(device: devaddr.Device):
    return device.stream()


if __name__ == "__main__":
    x = Tensor.of([[1.0, 2.0], [3.0, 4.0]])
    print((x + x + Tensor.of(np.full((2, 2), 0.5))).numpy().tolist())
