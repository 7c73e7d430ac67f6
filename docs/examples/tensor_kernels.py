"""The kernels of tensor.py, on float32 pointers and strides: NumPy's on the CPU, and naive ones of its own on CUDA."""

import ctypes
import functools
import math
import types

import numpy as np

NUMPY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "mask": lambda a, b, out: np.multiply(a, b > 0, out=out),
    "matmul": np.matmul,
    "sum_rows": lambda a, b, out: np.add.reduce(a, out=out),
    "half_dot": lambda a, b, out: out.fill(np.vdot(a, b) / 2),
}

# Each element of the output is a sum: how many terms it has, and the term k. An axis of size 1 is repeated.
CUDA = {
    "add": ("1", "a(row, column) + b(row, column)"),
    "subtract": ("1", "a(row, column) - b(row, column)"),
    "multiply": ("1", "a(row, column) * b(row, column)"),
    "mask": ("1", "b(row, column) > 0 ? a(row, column) : 0"),
    "matmul": ("a.columns", "a(row, k) * b(k, column)"),
    "sum_rows": ("a.rows", "a(k, column)"),
    "half_dot": ("a.rows * a.columns", "a(k / a.columns, k % a.columns) * b(k / a.columns, k % a.columns) / 2"),
}
MATRIX = """
struct Matrix {
  char* first;
  int rows, columns, row_stride, column_stride;
  __device__ float& operator()(int row, int column) const {
    return *(float*)(first + (rows > 1) * row * row_stride + (columns > 1) * column * column_stride);
  }
};
"""
KERNEL = """
extern "C" __global__ void {}(Matrix a, Matrix b, Matrix out) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / out.columns, column = i % out.columns;
  if (row >= out.rows) return;
  float sum = 0;
  for (int k = 0; k < {}; k++) sum += {};
  out(row, column) = sum;
}}
"""


class Matrix(ctypes.Structure):
    _fields_ = [("first", ctypes.c_void_p), ("shape", ctypes.c_int * 2), ("strides", ctypes.c_int * 2)]


def launch_on_cpu(stream, kernel, pointers, addresses):
    (a, b, out), (at_a, at_b, at_out) = addresses, pointers
    operands = array_at(at_a, a.shape, a.strides), array_at(at_b, b.shape, b.strides)
    NUMPY[kernel](*operands, out=array_at(at_out, out.shape, None))


@functools.lru_cache(maxsize=1024)  # the pool hands out the same few pointers again and again
def array_at(pointer, shape, strides):
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "strides": strides, "typestr": "<f4"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def launch_on_cuda(stream, kernel, pointers, addresses):
    from cuda.bindings import driver

    matrices = (Matrix(at, (1, *each.shape)[-2:], (0, *each.strides)[-2:]) for at, each in zip(pointers, addresses))
    arguments = tuple(matrices), (None,) * 3
    grid, block = (math.ceil(addresses[-1].size / 256), 1, 1), (256, 1, 1)
    checked(driver.cuCtxPushCurrent(checked(driver.cuStreamGetCtx(stream.handle))))
    try:
        checked(driver.cuLaunchKernel(compiled(stream.device)[kernel], *grid, *block, 0, stream.handle, arguments, 0))
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def compiled(device):
    """The kernels, loaded into the current context, which is that of `device`."""
    from cuda.bindings import driver, nvrtc

    source = MATRIX + "".join(KERNEL.format(name, *sum) for name, sum in CUDA.items())
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    about, gpu = driver.CUdevice_attribute, checked(driver.cuCtxGetDevice())
    parts = about.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, about.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    arch = int("".join(str(checked(driver.cuDeviceGetAttribute(part, gpu))) for part in parts))
    # A cubin, since a driver refuses the PTX of a newer compiler; but PTX for a GPU that the compiler does not know.
    is_known = arch in checked(nvrtc.nvrtcGetSupportedArchs())
    options, kind = ([f"-arch=sm_{arch}".encode()], "CUBIN") if is_known else ([], "PTX")
    checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
    image = bytes(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, image))
    module = checked(driver.cuModuleLoadData(image))
    return {name: checked(driver.cuModuleGetFunction(module, name.encode())) for name in CUDA}


def checked(result):
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None
