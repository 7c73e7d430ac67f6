"""The kernels of tensor.py, on float32 pointers: NumPy's on the CPU, and naive ones of its own on CUDA."""

import ctypes
import functools
import math

import numpy as np

NUMPY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "mask": lambda a, b, out: np.multiply(a, b > 0, out=out),
    "matmul": np.matmul,
    "matmul_nt": lambda a, b, out: np.matmul(a, b.T, out=out),
    "matmul_tn": lambda a, b, out: np.matmul(a.T, b, out=out),
    "sum_rows": lambda a, b, out: np.add.reduce(a, out=out),
    "half_dot": lambda a, b, out: out.fill(np.vdot(a, b) / 2),
}

# Each element of the output is a sum: how many terms it has, and the term k. A smaller `b` is repeated.
CUDA = {
    "add": ("1", "a[i] + b[i % b_size]"),
    "subtract": ("1", "a[i] - b[i % b_size]"),
    "multiply": ("1", "a[i] * b[i % b_size]"),
    "mask": ("1", "b[i] > 0 ? a[i] : 0"),
    "matmul": ("a_size / rows", "a[row * terms + k] * b[k * columns + column]"),
    "matmul_nt": ("a_size / rows", "a[row * terms + k] * b[column * terms + k]"),
    "matmul_tn": ("a_size / rows", "a[k * rows + row] * b[k * columns + column]"),
    "sum_rows": ("a_size / columns", "a[k * columns + column]"),
    "half_dot": ("a_size", "a[k] * b[k] / 2"),
}
SOURCE = """
extern "C" __global__ void {}(float* a, float* b, float* out, int a_size, int b_size, int size, int columns) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x, rows = size / columns, row = i / columns, column = i % columns;
  if (i >= size) return;
  float sum = 0;
  for (int k = 0, terms = {}; k < terms; k++) sum += {};
  out[i] = sum;
}}
"""


def launch_on_cpu(stream, kernel, pointers, shapes):
    a, b, out = map(array_at, pointers, shapes)
    NUMPY[kernel](a, b, out=out)


@functools.lru_cache(maxsize=1024)  # the pool hands out the same few pointers again and again
def array_at(pointer, shape):
    return np.ndarray(shape, np.float32, (ctypes.c_float * math.prod(shape)).from_address(pointer))


def launch_on_cuda(stream, kernel, pointers, shapes):
    from cuda.bindings import driver

    sizes = [math.prod(shape) for shape in shapes]
    arguments = (*pointers, *sizes, shapes[-1][-1]), (*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 4)
    grid, block = (math.ceil(sizes[-1] / 256), 1, 1), (256, 1, 1)
    checked(driver.cuCtxPushCurrent(checked(driver.cuStreamGetCtx(stream.handle))))
    try:
        checked(driver.cuLaunchKernel(compiled(stream.device)[kernel], *grid, *block, 0, stream.handle, arguments, 0))
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def compiled(device):
    """The kernels, loaded into the current context, which is that of `device`."""
    from cuda.bindings import driver, nvrtc

    source = "".join(SOURCE.format(name, *sum) for name, sum in CUDA.items())
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 0, []))
    ptx = bytes(checked(nvrtc.nvrtcGetPTXSize(program)))
    checked(nvrtc.nvrtcGetPTX(program, ptx))
    module = checked(driver.cuModuleLoadData(ptx))
    return {name: checked(driver.cuModuleGetFunction(module, name.encode())) for name in CUDA}


def checked(result):
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None
