"""While another library captures a CUDA graph, a call either works beside it or is refused before any harm."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import MIB, PATIENCE, assert_holds, cuda, fill_kernel, need_fake, settled

import devaddr
from devaddr import DeviceAddress

OLD, NEW = np.full(8, 1, np.uint8), np.full(8, 2, np.uint8)
GLOBAL = 0  # the strictest mode of capture, and PyTorch's default


@pytest.fixture(autouse=True)
def on_the_fake(device):
    need_fake(device)
    settled(device)


@pytest.fixture
def address(device):
    return DeviceAddress.from_host(OLD, device=device)


def foreign_stream(device, blocking=False):
    handle = int(cuda(device, "cuStreamCreate", not blocking))
    return SimpleNamespace(device=device, handle=handle, __cuda_stream__=lambda: (0, handle))


@pytest.fixture(params=["ours", "foreign"])
def stream(device, request):
    return device.stream() if request.param == "ours" else foreign_stream(device)


@contextlib.contextmanager
def capturing(stream, kernels=0):
    """The capture must end valid, with no nodes but the block's `kernels`."""
    device, handle = stream.device, stream.handle
    cuda(device, "cuStreamBeginCapture", handle, GLOBAL)
    try:
        yield
    finally:
        graph = cuda(device, "cuStreamEndCapture", handle)
    from cuda.bindings import driver

    assert driver.cuGraphGetNodes(graph)[2] == kernels


def refused():
    return pytest.raises(devaddr.DeviceError, match=r"capturing a CUDA graph|graph is being captured")


def assert_unharmed(address, stream, expected=OLD):
    assert_holds(address, expected)
    address.async_host_to_device(NEW, stream=stream).wait(PATIENCE)
    assert_holds(address, NEW)


ASYNC_COPIES = {
    "upload": lambda address, other, stream: address.async_host_to_device(NEW, stream=stream),
    "held upload": lambda address, other, stream: address.async_host_to_device(NEW, stream=stream, hold=True),
    "download": lambda address, other, stream: address.async_device_to_host(stream=stream),
    "copy": lambda address, other, stream: address.async_device_to_device(other, stream=stream),
    "batch upload": lambda address, other, stream: devaddr.batch_to_device([NEW], address.device, stream=stream),
    "batch download": lambda address, other, stream: devaddr.batch_to_host([address, other], stream=stream),
}
BLOCKING_CALLS = {
    "upload": lambda address: address.sync_host_to_device(NEW),
    "download": lambda address: address.sync_device_to_host(),
    "copy": lambda address: address.to(dtype="int8"),
    "write_bytes": lambda address: address.write_bytes(NEW),
    "read_bytes": lambda address: address.read_bytes(),
    "ptr": lambda address: address.ptr,
}


@pytest.mark.parametrize("call", ASYNC_COPIES)
def test_an_async_copy_on_a_capturing_stream_is_refused(device, address, stream, call):
    other = DeviceAddress.from_host(NEW, device=device)
    with capturing(stream), refused():
        ASYNC_COPIES[call](address, other, stream)
    assert NEW.flags.writeable
    assert_unharmed(address, stream)


def test_record_on_a_capturing_stream_is_refused(device, address):
    stream = device.stream()
    with capturing(stream), refused():
        stream.record()
    stream.record().wait(PATIENCE)
    assert_unharmed(address, stream)


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_blocking_call_that_must_follow_our_capturing_stream_is_refused(device, address, call):
    stream = device.stream()
    with address.use(stream, "w") as pointer:
        fill_kernel(stream, pointer, 7, 8)
    with capturing(stream), refused():
        BLOCKING_CALLS[call](address)
    assert_unharmed(address, stream, 7)


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_blocking_call_that_must_follow_a_capturing_consumer_is_refused(address, stream, call):
    pointer, capsule = address.ptr, address.__dlpack__(stream=stream.handle)
    fill_kernel(stream, pointer, 7, 8)
    with capturing(stream), refused():
        BLOCKING_CALLS[call](address)
    assert_unharmed(address, stream, 7)
    del capsule


def test_shared_memory_is_not_read_while_a_capture_forbids_the_legacy_stream(device, address):
    capsule, stream = address.__dlpack__(), foreign_stream(device, blocking=True)
    with capturing(stream), refused():
        address.sync_device_to_host()
    assert_unharmed(address, stream)
    del capsule


def test_an_async_copy_that_must_follow_a_capturing_consumer_does_no_harm(device, address, stream):
    pointer, capsule, elsewhere = address.ptr, address.__dlpack__(stream=stream.handle), device.stream()
    fill_kernel(stream, pointer, 7, 8)
    with capturing(stream), refused():
        address.async_host_to_device(NEW, stream=elsewhere).wait(PATIENCE)
    assert_unharmed(address, elsewhere, 7)
    del capsule


def test_an_export_may_be_dropped_during_a_capture(address, stream):
    pointer, capsule = address.ptr, address.__dlpack__(stream=stream.handle)
    fill_kernel(stream, pointer, 7, 8)
    with capturing(stream):
        del capsule
        gc.collect()
    assert_unharmed(address, stream, 7)


def test_memory_whose_export_was_dropped_during_a_capture_is_not_reused_under_its_consumer(device, stream):
    address = DeviceAddress.from_host(np.zeros(MIB, np.uint8), device=device)
    pointer, capsule = address.ptr, address.__dlpack__(stream=stream.handle)
    fill_kernel(stream, pointer, 7, MIB)
    with capturing(stream):
        del address, capsule
        successor = DeviceAddress.from_host(np.ones(MIB, np.uint8), device=device)
    cuda(device, "cuStreamSynchronize", stream.handle)
    assert_holds(successor, 1)


def test_the_device_is_not_waited_for_while_a_stream_of_ours_captures(device):
    DeviceAddress.from_host(np.ones(MIB, np.uint8), device=device).__dlpack__()
    with capturing(device.stream()):
        device.empty_cache()
        kept = device.memory_stats().reserved
    assert settled(device).reserved <= kept - MIB


def test_an_import_is_refused_before_its_producer_makes_our_stream_join(device, address, monkeypatch):
    stream, asked = foreign_stream(device), []

    class Tensor:
        def __dlpack_device__(self):
            return address.__dlpack_device__()

        def __dlpack__(self, **options):
            asked.append(options)
            return address.__dlpack__(**options)

    def is_capturing():
        return bool(int(cuda(device, "cuStreamIsCapturing", stream.handle)))

    torch = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=is_capturing))
    monkeypatch.setitem(sys.modules, "torch", torch)
    with capturing(stream), refused():
        DeviceAddress.from_dlpack(Tensor())
    assert not asked
    assert_holds(DeviceAddress.from_dlpack(Tensor()), OLD)


def test_kernels_launched_through_use_on_our_stream_are_captured(device, address):
    stream = device.stream()
    with capturing(stream, kernels=1), address.use(stream, "rw") as pointer:
        fill_kernel(stream, pointer, 7, 8)
    assert_unharmed(address, stream)


def test_use_is_refused_if_its_capturing_stream_would_have_to_wait(device, address):
    stream, other = device.stream(), DeviceAddress.from_host(NEW, device=device)
    address.async_device_to_device(other, stream=device.stream())
    with capturing(stream), refused(), address.use(stream):
        pass
    assert_unharmed(address, stream, NEW)


def test_a_copy_from_before_the_capture_ends_during_it(device, stream):
    values = np.ones(20 * MIB, np.uint8)  # so that the host has work until its end
    address = DeviceAddress(values.shape, values.dtype, device=device)
    task = address.async_host_to_device(values, stream=stream, hold=True)
    with capturing(stream):
        task.wait(PATIENCE)
    assert_holds(address, 1)


def test_transfers_on_other_streams_work_beside_a_capture(device, stream):
    values = np.arange(MIB, dtype=np.int32)
    with capturing(stream):
        address = DeviceAddress.from_host(values, device=device)
        address.async_host_to_device(-values, stream=device.stream()).wait(PATIENCE)
        assert_holds(address, -values)
        address.free()
