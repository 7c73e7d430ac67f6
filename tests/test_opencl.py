"""What only OpenCL has: pyopencl's queues as streams, and copies to devices of other kinds."""

import weakref
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
from support import MIB, PATIENCE, assert_holds, fill_kernel, held_stream, hold, is_opencl, opencl, ramp, still_running

import devaddr
from devaddr import DeviceAddress


@pytest.fixture
def cl(device):
    if not is_opencl(device):
        pytest.skip("needs OpenCL")
    return opencl()


@pytest.mark.parametrize("shape", [(2, 19, 5, 7), (3, 19, 160, 161)])
def test_copies_to_and_from_every_other_device_keep_the_bytes(cl, device, shape):
    values = ramp(shape)
    ours = DeviceAddress.from_host(values, "float16", "NC1HWC0", device=device)
    for other in devaddr.devices():
        theirs = DeviceAddress(shape, "float16", "NC1HWC0", device=other)
        back = DeviceAddress(shape, "float32", "NHWC", device=device)
        theirs.async_device_to_device(ours, stream=device.stream())
        back.async_device_to_device(theirs, stream=other.stream())
        assert back.read_bytes() == oracle.image(values, "NHWC")
        assert theirs.read_bytes() == oracle.image(values.astype("float16"), "NC1HWC0")


def test_a_pyopencl_queue_is_a_stream(cl, device):
    address = DeviceAddress.from_host(np.zeros(8, np.uint8), device=device)
    own = SimpleNamespace(device=device, handle=cl.CommandQueue(device.default_stream.handle.context))
    with hold(own, in_driver=True):
        with address.use(own.handle, "w") as position:
            fill_kernel(own, position, 3, 8)
        read = address.async_device_to_host()
        assert still_running(read)
    assert read.wait(PATIENCE).tolist() == [3] * 8


def test_a_queue_that_cannot_be_a_stream_is_refused(cl, device):
    address, context = DeviceAddress((1,), "int8", device=device), device.default_stream.handle.context
    refused = {"not a devaddr stream": 1, "another OpenCL context": cl.CommandQueue(cl.Context(context.devices))}
    if context.devices[0].queue_properties & (unordered := cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE):
        refused["out of order"] = cl.CommandQueue(context, properties=unordered)
    for message, stream in refused.items():
        with pytest.raises(devaddr.Error, match=message):
            address.async_device_to_host(stream=stream)


def test_a_stalled_copy_holds_up_no_other_queue_nor_the_arrays_of_later_ones(cl, device):
    stalled, source = DeviceAddress((8,), "uint8", device=device), device.pinned_empty((MIB,), "uint8")
    source[:], alive = 5, weakref.ref(source)
    with held_stream(device, in_driver=True) as stream:
        task = stalled.async_host_to_device(np.ones(8, np.uint8), stream=stream)
        assert_holds(DeviceAddress.from_host(source, device=device), 5)
        del source
        assert alive() is None and still_running(task)
    assert_holds(stalled, 1)
