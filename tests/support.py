"""Helpers for tests of asynchronous work. They use only devaddr's public names."""

import contextlib
import ctypes
import functools
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import devaddr
from devaddr import DeviceAddress

MIB = 1 << 20
PATIENCE = 60  # seconds, after which a wait counts as a hang
GLANCE = 0.02  # seconds given to something that must not happen
OUT_OF_MEMORY = 2  # the CUDA driver's code
FAKE_CUDA = os.path.join(os.path.dirname(os.path.abspath(__file__)), "fake_cuda")

_libc = ctypes.CDLL(None)
_semaphores = []  # the driver may use one after its test has ended


def is_cuda(device):
    return str(device).startswith("cuda")


def need_cuda(device):
    if not is_cuda(device):
        pytest.skip("needs CUDA")


def is_opencl(device):
    return str(device).startswith("opencl")


def has_driver_queues(device):
    """Whether `hold(..., in_driver=True)` can stop the device's own queue."""
    return is_cuda(device) or is_opencl(device)


@functools.cache
def has_pointers(device):
    return isinstance(whereabouts(DeviceAddress((1,), "uint8", device=device)), int)


def need_pointers(device):
    """DLPack needs them too."""
    if not has_pointers(device):
        pytest.skip("needs a device with pointers")


def whereabouts(address):
    """The pointer, or else the (buffer, offset), once the data is on the device."""
    try:
        return address.ptr
    except devaddr.DeviceError as error:
        assert "has no pointers" in str(error)
    with address.use() as position:
        pass
    address.device.synchronize(PATIENCE)  # the loan ends in the background
    return position


def byte_number(address):
    """The pointer, or else the offset in the buffer."""
    return getattr(where := whereabouts(address), "offset", where)


def fake_driver():
    """The module of the fake CUDA driver, if this process runs on it."""
    return sys.modules.get("fake_driver")


def is_simulated():
    # The simulator sets CUDASIM to 1; outside it, that may be its path.
    return os.environ.get("CUDASIM") == "1" or bool(fake_driver())


def need_simulator(device):
    if not (is_cuda(device) and is_simulated()):
        pytest.skip("needs the CUDA simulator, or --fake-cuda")


def need_fake(device):
    if not (is_cuda(device) and fake_driver()):
        pytest.skip("needs --fake-cuda")


def need_kernels(device):
    if is_cuda(device) and fake_driver():
        pytest.skip("the fake CUDA driver runs no kernels")


def places(device):
    """The devices that a test of `device` moves data between: itself, `cpu`, and a second of its kind."""
    if device == "cpu":
        return [device]
    kind = str(device).partition(":")[0]
    siblings = [other for other in devaddr.devices() if str(other).startswith(kind) and other is not device]
    return [device, devaddr.device("cpu"), *siblings[:1]]


@functools.cache
def libcuda():
    return ctypes.CDLL("libcuda.so.1")


def opencl():
    return pytest.importorskip("pyopencl")


def driver_calls(*names):
    """How often the simulator or the fake has seen each of these calls."""
    return {name: libcuda().cudasimCalls(name.encode()) for name in names}


def cuda(device, name, *args):
    """Call the driver in the primary context of `device`, as another library would."""
    from cuda.bindings import driver

    _, context = driver.cuDevicePrimaryCtxRetain(int(str(device).partition(":")[2]))
    driver.cuCtxPushCurrent(context)
    try:
        status, *results = getattr(driver, name)(*args) if isinstance(name, str) else (name(*args),)
    finally:
        driver.cuCtxPopCurrent()
    assert status == 0, (name, status)
    return results[0] if results else None


def fill_kernel(stream, pointer, byte, nbytes):
    """A caller's own kernel, launched on `stream`."""
    if is_cuda(stream.device):
        cuda(stream.device, "cuMemsetD8Async", pointer, byte, nbytes, stream.handle)
    elif is_opencl(stream.device):
        opencl().enqueue_fill_buffer(stream.handle, pointer.buffer, np.uint8(byte), pointer.offset, nbytes)
    else:
        need_pointers(stream.device)
        ctypes.memset(pointer, byte, nbytes)


def copy_kernel(stream, dst, src, nbytes):
    if is_cuda(stream.device):
        cuda(stream.device, "cuMemcpyDtoDAsync", dst, src, nbytes, stream.handle)
    elif is_opencl(stream.device):
        offsets = {"dst_offset": dst.offset, "src_offset": src.offset}
        opencl().enqueue_copy(stream.handle, dst.buffer, src.buffer, byte_count=nbytes, **offsets)
    else:
        need_pointers(stream.device)
        ctypes.memmove(dst, src, nbytes)


needs_writable_from_dlpack = pytest.mark.skipif(
    not np.from_dlpack(np.zeros(1)).flags.writeable, reason="this NumPy's from_dlpack gives only read-only arrays"
)


def background(function, *args, **options):
    """Call `function` on a new thread, and return its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def used_elsewhere(address, mode, stream=None):
    """Another thread keeps `address.use()` open for the length of the block."""
    entered, leave = threading.Event(), threading.Event()

    def keep_open():
        with address.use(stream, mode):
            entered.set()
            leave.wait()

    holder = background(keep_open)
    try:
        assert entered.wait(PATIENCE)
        yield
    finally:
        leave.set()
        holder.result(PATIENCE)


@contextlib.contextmanager
def hold(stream, in_driver=False):
    """Nothing that is given to `stream` within the block runs before the block ends.

    The stream waits for a read that another thread's `use()` block holds back. With `in_driver`, a
    CUDA or OpenCL stream waits in the driver instead, so that copies are queued on it and chained by
    events. The CUDA simulator then stops other streams too: the block must wait for none, nor allocate.
    """
    if in_driver and is_cuda(stream.device):
        _semaphores.append(semaphore := (ctypes.c_int64 * 8)())
        _libc.sem_init(semaphore, 0, 0)
        cuda(stream.device, libcuda().cuLaunchHostFunc, ctypes.c_void_p(stream.handle), _libc.sem_wait, semaphore)
        try:
            yield stream
        finally:
            _libc.sem_post(semaphore)
    elif in_driver and is_opencl(stream.device):
        cl = opencl()
        cl.enqueue_barrier(stream.handle, wait_for=[gate := cl.UserEvent(stream.handle.context)])
        try:
            yield stream
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
    else:
        byte = np.zeros(1, np.uint8)  # not from the pool, so that statistics do not see it
        gate = DeviceAddress.from_pointer(byte.ctypes.data, (1,), "uint8", device="cpu", owner=byte)
        with used_elsewhere(gate, "w"):
            stream.wait(gate.async_device_to_host(stream=gate.device.stream()))
            yield stream


def held_stream(device, in_driver=False):
    """A new stream, held for the length of a `with` block."""
    return hold(device.stream(), in_driver)


def still_running(pending):
    """Whether a task or a future stays unfinished when it is given a moment."""
    try:
        pending.wait(GLANCE) if isinstance(pending, devaddr.Task) else pending.result(GLANCE)
    except TimeoutError:
        return True
    return False


def eventually(condition):
    """Whether `condition()` comes true with no call to devaddr."""
    deadline = time.monotonic() + PATIENCE / 6
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())


def settled(device):
    """The statistics of `device`, once earlier tests have left nothing behind."""
    device.synchronize(PATIENCE)
    gc.collect()
    device.empty_cache()
    return device.memory_stats()


def held(stats):
    """Every figure of a `MemoryStats` but the peak."""
    return [size for name, size in vars(stats).items() if name != "peak"]


def python_path(path):
    """A PYTHONPATH under which a new process has the fake driver too."""
    return os.pathsep.join(filter(None, [FAKE_CUDA, path and str(path)]))


def run_python(*args, device, **environment):
    """Run Python with `device` as its default, and return the finished process."""
    environment = {**os.environ, "DEVADDR_DEVICE": str(device), **environment}
    if fake_driver():
        environment["PYTHONPATH"] = python_path(environment.get("PYTHONPATH"))
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE)


def run_script(source, device, **environment):
    prelude = "import numpy as np, devaddr\nfrom devaddr import DeviceAddress\ndevice = devaddr.device()\n"
    return run_python("-c", prelude + textwrap.dedent(source), device=device, **environment)


def ramp(shape, dtype="float32"):
    """Values that differ from their neighbours, and that every dtype in these tests holds exactly."""
    return np.resize(np.arange(1, 102).astype(dtype), shape)


def tiled(array, c0=16):
    """NCHW as NC1HWC0."""
    n, c, h, w = array.shape
    padded = np.pad(array, [(0, 0), (0, -c % c0), (0, 0), (0, 0)])
    return np.ascontiguousarray(padded.reshape(n, -1, c0, h, w).transpose(0, 1, 3, 4, 2))


def assert_holds(address, expected):
    np.testing.assert_array_equal(address.sync_device_to_host(), expected)
