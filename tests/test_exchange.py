"""Sharing memory and streams with other libraries."""

import contextlib
import ctypes
import pickle
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    MIB,
    PATIENCE,
    assert_holds,
    background,
    copy_kernel,
    cuda,
    driver_calls,
    eventually,
    fill_kernel,
    has_pointers,
    held_stream,
    hold,
    is_cuda,
    libcuda,
    need_cuda,
    need_pointers,
    need_simulator,
    places,
    ramp,
    settled,
    still_running,
    tiled,
)

import devaddr
from devaddr import DeviceAddress

TORCH_DTYPES = ["bool", "int64", "uint16", "float16", "bfloat16", "complex64", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Producer:
    """Another library's tensor, which lends the memory of `source`."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


def fields(capsule):
    """The pointer and the flags of a DLPack 1.x capsule."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    *_, flags, pointer = (ctypes.c_uint64 * 5).from_address(get(capsule, b"dltensor_versioned"))
    return pointer, flags


def foreign_stream(device):
    return SimpleNamespace(device=device, handle=int(cuda(device, "cuStreamCreate", 1)))


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_numpy_shares_memory_both_ways(wrap):
    array = ramp((2, 3))
    address = DeviceAddress.from_dlpack(wrap(array))
    address.sync_host_to_device(-array)
    exported = np.from_dlpack(wrap(address))
    assert exported.ctypes.data == array.ctypes.data == address.ptr
    assert exported.tolist() == array.tolist() == (-ramp((2, 3))).tolist()


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1)])
def test_scalars_and_empty_tensors_are_exchanged(device, shape):
    need_pointers(device)
    address = DeviceAddress.from_dlpack(Producer(DeviceAddress.from_host(ramp(shape), device=device)))
    np.testing.assert_array_equal(np.from_dlpack(address, device="cpu"), ramp(shape), strict=True)


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_torch_shares_memory_both_ways(torch, dtype):
    tensor = torch.tensor([[0, 1, 2], [3, 4, 0]]).to(getattr(torch, dtype))
    address = DeviceAddress.from_dlpack(tensor)
    assert address.dtype.name == dtype and address.sync_device_to_host().tolist() == tensor.tolist()
    back = torch.from_dlpack(address)
    assert (back.data_ptr(), back.dtype, back.shape) == (tensor.data_ptr(), tensor.dtype, tensor.shape)


def test_channels_last_is_nhwc_both_ways(torch):
    values = ramp((2, 3, 4, 5))
    tensor = torch.from_dlpack(DeviceAddress.from_host(values, format="NHWC", device="cpu"))
    assert tensor.is_contiguous(memory_format=torch.channels_last) and tensor.tolist() == values.tolist()
    address = DeviceAddress.from_dlpack(tensor.requires_grad_())
    assert address.format == "NHWC"
    assert_holds(address, values)


def test_torch_tensors_are_host_arrays_of_async_calls(torch, device):
    source, out = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T, torch.zeros(3, 2, dtype=torch.bfloat16)
    address = DeviceAddress((3, 2), "bfloat16", device=device)
    address.async_host_to_device(source, hold=True)
    assert address.async_device_to_host(out).wait() is out and torch.equal(out, source)
    assert_holds(devaddr.batch_to_device([source], device).wait()[0], source.float().numpy())


def test_a_lazily_conjugated_tensor_is_read_right_and_never_shared_as_a_copy(torch):
    tensor = torch.tensor([1 + 2j]).conj()
    assert_holds(DeviceAddress.from_host(tensor, device="cpu"), [1 - 2j])
    with pytest.raises(devaddr.ArgumentError, match="resolve_conj"):
        DeviceAddress.from_dlpack(tensor)


def test_any_dense_order_is_shared():
    array = ramp((2, 3, 4))
    address = DeviceAddress.from_dlpack(array.transpose(2, 0, 1))
    assert address.ptr == array.ctypes.data
    assert_holds(pickle.loads(pickle.dumps(address)), array.transpose(2, 0, 1))
    with pytest.raises(devaddr.DTypeError, match="from_host"):
        DeviceAddress.from_dlpack([1, 2])


def test_read_only_memory_stays_read_only():
    address = DeviceAddress.from_dlpack(np.frombuffer(b"\1\2", np.uint8))
    for write in (address.sync_host_to_device, address.view((2,)).async_host_to_device, address.write_bytes):
        with pytest.raises(devaddr.StateError, match="read-only"):
            write(np.uint8([3, 4]))
    with pytest.raises(BufferError, match="read-only"):
        address.__dlpack__()
    exported = np.from_dlpack(address)
    assert exported.tolist() == [1, 2] and not exported.flags.writeable


def test_no_exit_shows_blocked_bytes_in_the_logical_shape(device):
    values = ramp((1, 3, 2, 2), "float16")
    address = DeviceAddress.from_host(values, format="NC1HWC0", device=device)
    for logical in (address.sync_device_to_host(), np.asarray(address), pickle.loads(pickle.dumps(address))):
        np.testing.assert_array_equal(np.asarray(logical), values, strict=True)
    shared = [DeviceAddress.from_dlpack(Producer(address))] if has_pointers(device) else []
    for raw in (np.from_dlpack(address, device="cpu"), *shared):
        np.testing.assert_array_equal(np.asarray(raw), tiled(values), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e8m0fnu", "float4_e2m1fn", "int4", "float6_e2m3fn"])
def test_small_types_keep_their_bits_through_a_capsule(device, dtype):
    need_pointers(device)
    source = DeviceAddress((4,), dtype, device=device)
    source.write_bytes(data := bytes(range(1, 1 + source.nbytes)))
    address = DeviceAddress.from_dlpack(Producer(source))
    assert (address.dtype, address.shape, address.ptr, address.read_bytes()) == (source.dtype, (4,), source.ptr, data)


def test_a_consumer_that_cannot_be_told_of_padding_is_refused():
    address = DeviceAddress((4,), "int2", device="cpu")
    for version in (None, (0, 8), (1, 0)):
        with pytest.raises(BufferError, match=r"DLPack 1\.1"):
            address.__dlpack__(max_version=version)
    assert fields(address.__dlpack__(max_version=(2, 0))) == (address.ptr, 4)


def test_pinned_and_managed_memory_is_imported(device):
    need_pointers(device)
    producer = Producer(source := DeviceAddress.from_host([1, 2], device=device))
    for kind in {1: (3, 11), 2: (13,)}.get(source.__dlpack_device__()[0], ()):
        producer.__dlpack_device__ = lambda kind=kind: (kind, source.__dlpack_device__()[1])
        address = DeviceAddress.from_dlpack(producer)
        assert (address.device, address.ptr) == (device, source.ptr)


def test_torch_exports_with_the_tensors_gpu_current(torch, monkeypatch):
    current = []

    class OnAnotherGpu(torch.Tensor):
        is_cuda = True

        def __dlpack__(self, **options):
            assert current, "PyTorch refuses to export from a device that is not the current one"
            return super().__dlpack__(**options)

    @contextlib.contextmanager
    def device_of(tensor):
        current.append(tensor)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    assert_holds(DeviceAddress.from_dlpack(torch.ones(2).as_subclass(OnAnotherGpu)), 1)
    assert not current


def test_an_export_keeps_its_memory_after_free_even_if_nobody_consumes_it(device):
    need_pointers(device)
    before = settled(device).allocated
    with DeviceAddress.from_host(np.uint8([1, 2]), device=device) as address:
        unused, consumer = address.__dlpack__(), DeviceAddress.from_dlpack(Producer(address))
    DeviceAddress.from_host(np.uint8([9, 9]), device=device)
    assert_holds(consumer, [1, 2])
    del consumer
    device.synchronize()
    assert device.memory_stats().allocated == before + 256
    del unused
    assert eventually(lambda: device.memory_stats().allocated == before)


def test_an_import_keeps_its_producer_until_the_last_copy_ends():
    array = ramp(3)
    alive = weakref.ref(array)
    with held_stream(devaddr.device("cpu")) as stream:
        read = DeviceAddress.from_dlpack(array).async_device_to_host(stream=stream)
        del array
        assert alive() is not None
    assert read.wait().tolist() == [1, 2, 3] and eventually(lambda: alive() is None)


def test_an_export_to_the_host_waits_for_pending_writes(device):
    address = DeviceAddress((3,), "float32", device=device)
    with held_stream(device) as stream:
        address.async_host_to_device(ramp(3), stream=stream)
        export = background(np.from_dlpack, address, device="cpu")
        assert still_running(export)
    assert export.result(PATIENCE).tolist() == [1, 2, 3]


def test_a_copy_is_flagged_and_impossible_requests_are_buffer_errors(device):
    need_pointers(device)
    address = DeviceAddress.from_host(ramp(3), device=device)
    assert fields(address.__dlpack__(max_version=(1, 0))) == (address.ptr, 0)
    pointer, flags = fields(address.__dlpack__(max_version=(1, 0), copy=True))
    assert pointer != address.ptr and flags == 2
    impossible = [{"stream": 0}, {"stream": "x"}, {"dl_device": (4, 0)}]
    for options in [*impossible, {"dl_device": (1, 0), "copy": False} if is_cuda(device) else {"stream": 1}]:
        with pytest.raises(BufferError):
            address.__dlpack__(**options)


def test_an_export_makes_the_consumers_stream_wait_and_not_the_host(device):
    need_cuda(device)
    address, result = (DeviceAddress.from_host(np.zeros(8, np.uint8), device=device) for _ in range(2))
    consumer, target = foreign_stream(device), result.ptr
    with held_stream(device, in_driver=True) as stream:
        address.async_host_to_device(np.full(8, 5, np.uint8), stream=stream)
        capsule = address.__dlpack__(stream=consumer.handle, max_version=(1, 0))
        copy_kernel(consumer, target, fields(capsule)[0], 8)
    cuda(device, "cuStreamSynchronize", consumer.handle)
    assert_holds(result, 5)


def test_an_import_follows_the_producers_pending_work(device):
    need_cuda(device)
    source = DeviceAddress.from_host(np.zeros(8, np.uint8), device=device)
    with held_stream(device, in_driver=True) as stream:
        source.async_host_to_device(np.full(8, 5, np.uint8), stream=stream)
        read = DeviceAddress.from_dlpack(Producer(source)).async_device_to_host(stream=device.stream())
        assert still_running(read)
    assert read.wait().tolist() == [5] * 8


def test_exported_memory_is_not_reused_under_the_consumers_kernels(device):
    need_cuda(device)
    settled(device)
    address, consumer = DeviceAddress.from_host(np.zeros(MIB, np.uint8), device=device), foreign_stream(device)
    capsule = address.__dlpack__(stream=consumer.handle, max_version=(1, 0))
    device.synchronize()
    with hold(consumer, in_driver=True):
        fill_kernel(consumer, fields(capsule)[0], 9, MIB)
        del address, capsule
        successor = background(DeviceAddress.from_host, np.ones(MIB, np.uint8), device=device)
        still_running(successor)
    cuda(device, "cuStreamSynchronize", consumer.handle)
    assert_holds(successor.result(PATIENCE), 1)


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_read_follows_the_kernels_of_a_consumer(device, named, dropped):
    need_cuda(device)
    address = DeviceAddress.from_host(np.zeros(8, np.uint8), device=device)
    consumer = foreign_stream(device) if named else SimpleNamespace(device=device, handle=1)
    capsules = [address.__dlpack__(stream=consumer.handle, max_version=(1, 0))]
    assert_holds(address, 0)
    fill_kernel(consumer, fields(capsules[0])[0], 9, 8)
    del capsules[:dropped]
    assert_holds(address, 9)


def test_a_consumer_may_destroy_its_stream_just_before_it_drops_its_tensor(device):
    need_cuda(device)
    address, consumer = DeviceAddress.from_host(np.zeros(8, np.uint8), device=device), foreign_stream(device)
    capsule = address.__dlpack__(stream=consumer.handle, max_version=(1, 0))
    fill_kernel(consumer, fields(capsule)[0], 9, 8)
    cuda(device, "cuStreamDestroy", consumer.handle)
    del capsule
    assert address.async_device_to_host().wait().tolist() == [9] * 8
    device.synchronize(PATIENCE)


def test_a_stream_that_cupy_names_lives_as_long_as_the_export(device, monkeypatch):
    need_cuda(device)

    class Stream:
        ptr = foreign_stream(device).handle

    streams = [Stream()]
    alive, address = weakref.ref(streams[0]), DeviceAddress.from_host([1], device=device)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(get_current_stream=streams.pop)))
    capsule = address.__dlpack__(stream=Stream.ptr)
    assert capsule and not streams and alive()


def test_a_loop_of_exports_does_not_wait_for_the_device(device):
    need_simulator(device)
    before, batch = settled(device).reserved, np.ones(MIB, np.uint8)
    waits = driver_calls("cuCtxSynchronize")["cuCtxSynchronize"]
    for _ in range(200):
        address = DeviceAddress.empty(MIB, "uint8", device=device)
        address.async_host_to_device(batch)
        address.__dlpack__()
    assert driver_calls("cuCtxSynchronize")["cuCtxSynchronize"] - waits <= 4
    assert device.memory_stats().reserved - before <= 3 * device.memory_stats().peak + 82 * MIB


def test_the_cuda_array_interface_describes_finished_data(device):
    address = DeviceAddress((2, 3, 4, 5), "float16", "NHWC", device=device)
    task = address.async_host_to_device(ramp(address.shape))
    assert not hasattr(DeviceAddress((1,), "bfloat16", device=device), "__cuda_array_interface__")
    if not is_cuda(device):
        assert not hasattr(address, "__cuda_array_interface__")
        return
    interface = address.__cuda_array_interface__
    assert task.done()
    assert interface == {
        "version": 3,
        "shape": (2, 3, 4, 5),
        "typestr": "<f2",
        "strides": (120, 2, 30, 6),
        "data": (address.ptr, False),
        "stream": None,
    }
    empty = DeviceAddress((0,), "int8", device=device).__cuda_array_interface__
    assert (empty["data"], empty["strides"]) == ((0, False), None)


STREAM_STYLES = {
    "PyTorch": lambda handle: SimpleNamespace(cuda_stream=handle, wait_event=None),
    "torch.Stream": lambda handle: SimpleNamespace(native_handle=handle, wait_event=None),
    "CuPy": lambda handle: SimpleNamespace(ptr=handle, wait_event=None),
    "cuda.core": lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
}


@pytest.mark.parametrize("style", STREAM_STYLES)
@pytest.mark.parametrize("size", [8, MIB])
def test_a_copy_on_a_foreign_stream_follows_the_work_on_it(device, style, size):
    need_cuda(device)
    address, foreign = DeviceAddress.from_host(np.zeros(size, np.uint8), device=device), foreign_stream(device)
    with hold(foreign, in_driver=True):
        stream = STREAM_STYLES[style](foreign.handle)
        task = address.async_host_to_device(np.ones(size, np.uint8), stream=stream, hold=True)
        assert still_running(task)
    assert_holds(address, 1)
    for other in places(device)[2:]:
        with pytest.raises(devaddr.DeviceError, match="does not belong"):
            DeviceAddress((1,), "uint8", device=other).async_device_to_host(stream=stream)


def test_a_consumer_may_destroy_its_stream_while_it_waits(device):
    need_cuda(device)
    address, consumer = DeviceAddress.from_host(np.zeros(8, np.uint8), device=device), foreign_stream(device)
    with held_stream(device, in_driver=True) as stream:
        address.async_host_to_device(np.ones(8, np.uint8), stream=stream)
        address.__dlpack__(stream=consumer.handle)
        cuda(device, "cuStreamDestroy", consumer.handle)
        waiting = background(device.synchronize)
        assert still_running(waiting)
    waiting.result(PATIENCE)


def test_the_legacy_default_stream_is_a_foreign_stream_too(device):
    need_cuda(device)
    address, legacy = DeviceAddress((8,), "uint8", device=device), STREAM_STYLES["PyTorch"](0)
    with address.use(legacy, "w") as pointer:
        fill_kernel(SimpleNamespace(device=device, handle=0), pointer, 3, 8)
    assert address.async_device_to_host(stream=legacy).wait().tolist() == [3] * 8


def test_the_default_stream_of_another_gpu_is_refused(device):
    need_cuda(device)
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, 0), device_index=int(str(device)[5:]) + 1)
    with pytest.raises(devaddr.DeviceError, match="does not belong"):
        DeviceAddress((1,), "uint8", device=device).async_device_to_host(stream=stream)


def test_the_per_thread_stream_is_the_callers_even_when_a_copy_fails(device):
    need_simulator(device)
    address, own = (
        DeviceAddress.from_host(np.zeros(8, np.uint8), device=device),
        SimpleNamespace(device=device, handle=2),
    )
    with address.use(2, "w") as pointer:
        fill_kernel(own, pointer, 3, 8)
    assert address.async_device_to_host(stream=2).wait().tolist() == [3] * 8
    device.synchronize()
    with hold(own, in_driver=True):
        libcuda().cudasimFail(b"cuEventSynchronize", 1, 999)
        task = address.async_host_to_device(np.ones(8, np.uint8), stream=2)
        with pytest.raises(TimeoutError):  # its staging is not let go while the copy is queued
            task.wait(0.2)
    with pytest.raises(devaddr.DeviceError, match="cuEventSynchronize"):
        task.wait()


def test_what_is_no_stream_never_reaches_the_driver(device):
    need_cuda(device)
    address = DeviceAddress.from_host([1], device=device)
    for stream in (7, -1, 1 << 64, True, address, SimpleNamespace(ptr=address.ptr)):
        with pytest.raises(devaddr.ArgumentError, match="is not a devaddr, PyTorch"):
            address.async_device_to_host(stream=stream)


def test_memory_that_another_library_pinned_is_not_staged(device):
    need_simulator(device)
    pointer = int(cuda(device, "cuMemHostAlloc", 9 * MIB, 0))
    source = np.ctypeslib.as_array((ctypes.c_uint8 * (9 * MIB)).from_address(pointer))
    source[:] = 7
    before = driver_calls("cuMemcpyHtoDAsync")["cuMemcpyHtoDAsync"]
    address = DeviceAddress.from_host(source, device=device)
    assert driver_calls("cuMemcpyHtoDAsync") == {"cuMemcpyHtoDAsync": before + 1}
    cuda(device, "cuMemFreeHost", pointer)
    assert_holds(address, 7)
