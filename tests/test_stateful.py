"""Random operations over streams, threads, views and devices, against a model in NumPy.

Calls are made one after another, from several threads, while some streams are held. So the order
of the calls alone decides every result. To add an operation, add an `@operation` method.
"""

import contextlib
import math
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import pytest
from support import PATIENCE, background, copy_kernel, fill_kernel, hold, places, settled, tiled

import devaddr
from devaddr import DeviceAddress

SHAPES = [(1, 3, 2, 2), (2, 17, 1, 3)]
DTYPES = ["float16", "float32"]
C0 = 16
FORMATS = {"DefaultFormat": "DefaultFormat", "NHWC": "NHWC", "NC1HWC0": devaddr.Format("NC1HWC0", c0=C0)}
MOST_TENSORS = 10
TIGHT = 2048  # bytes: room for the two largest storages, which one kernel may need at once
OPERATIONS = []


def operation(weight):
    def register(method):
        OPERATIONS.extend([method] * weight)
        return method

    return register


def laid_out(values, format):
    return {"NHWC": lambda x: x.transpose(0, 2, 3, 1), "NC1HWC0": tiled}.get(format, np.asarray)(values).ravel()


def stored_size(shape, format):
    return laid_out(np.zeros(shape), format).size


@dataclass(eq=False)
class Tensor:
    address: DeviceAddress
    shape: tuple
    format: str
    memory: np.ndarray  # flat; the model of a view is a slice of its base's

    def get(self):
        numbers = laid_out(np.arange(1, math.prod(self.shape) + 1).reshape(self.shape), self.format)
        return self.memory[np.argsort(numbers)[-math.prod(self.shape) :]].reshape(self.shape)

    def set(self, values):
        self.memory[:] = laid_out(values, self.format)


class Machine:
    def __init__(self, devices, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.streams = {device: [device.stream() for _ in range(3)] for device in devices}
        self.threads = [ThreadPoolExecutor(1) for _ in range(3)]
        self.holds = contextlib.ExitStack()
        self.tensors, self.tasks, self.reads = [], [], []

    def pick(self, options):
        return self.random.choice(list(options))

    def stream(self, *tensors):
        return self.pick(self.streams[self.pick(tensors).address.device])

    def call(self, function, *args, **options):
        """On some thread. A call that blocks has had its chance to run too early when the streams are let go."""
        future = self.pick(self.threads).submit(function, *args, **options)
        if wait([future], timeout=0.005).not_done:
            self.holds.close()
        return future.result(PATIENCE)

    def start(self, function, *args, **options):
        self.tasks.append(self.call(function, *args, **options))
        return self.tasks[-1]

    def host_array(self, tensor):
        shape, dtype = tensor.shape, self.pick(DTYPES)
        array = tensor.address.device.pinned_empty(shape, dtype) if self.pick([0, 1]) else np.empty(shape, dtype)
        array[...] = self.values.integers(1, 2000, shape)
        return array

    @operation(3)
    def create(self, _=None):
        shape, dtype, format = self.pick(SHAPES), self.pick(DTYPES), self.pick(FORMATS)
        address = DeviceAddress(shape, dtype, FORMATS[format], device=self.pick(self.streams))
        self.tensors.append(Tensor(address, shape, format, np.zeros(stored_size(shape, format), dtype)))

    @operation(3)
    def view(self, base):
        shape, format = self.pick(SHAPES), self.pick(FORMATS)
        if (size := stored_size(shape, format)) <= base.memory.size:
            start = self.random.randint(0, base.memory.size - size)
            address = base.address.view(shape, format=FORMATS[format], offset=start * base.memory.itemsize)
            self.tensors.append(Tensor(address, shape, format, base.memory[start : start + size]))

    @operation(1)
    def free(self, tensor):
        self.tensors.remove(tensor)
        if self.pick([0, 1]):  # or else it is only dropped
            self.call(tensor.address.free)

    @operation(3)
    def hold_a_stream(self, tensor):
        self.holds.enter_context(hold(self.stream(tensor), in_driver=self.pick([False, True])))

    @operation(1)
    def let_go(self, _):
        self.holds.close()

    @operation(1)
    def wait_for_a_task(self, tensor):
        if self.tasks:
            self.call(self.stream(tensor).wait, self.pick(self.tasks[-4:]))

    @operation(1)
    def write(self, tensor):
        tensor.set(array := self.host_array(tensor))
        self.call(tensor.address.sync_host_to_device, array)

    @operation(6)
    def write_later(self, tensor):
        tensor.set(array := self.host_array(tensor))
        held = self.pick([False, True])
        self.start(tensor.address.async_host_to_device, array, stream=self.stream(tensor), hold=held)
        if not held:
            array[...] = -1

    @operation(1)
    def read(self, tensor):
        np.testing.assert_array_equal(self.call(tensor.address.sync_device_to_host), tensor.get())

    @operation(1)
    def read_bytes(self, tensor):
        assert self.call(tensor.address.read_bytes) == tensor.memory.tobytes()

    @operation(6)
    def read_later(self, tensor):
        target = self.pick([{"out": self.host_array(tensor)}, {"dtype": self.pick(DTYPES)}])
        task = self.start(tensor.address.async_device_to_host, stream=self.stream(tensor), **target)
        self.reads.append((task, tensor.get()))

    @operation(6)
    def copy(self, dst):
        src = self.pick(other for other in self.tensors if other.shape == dst.shape)
        if src.format == dst.format and src.memory.ctypes.data == dst.memory.ctypes.data:
            return  # onto itself, which leaves what a view wrote into the padding
        dst.set(src.get())
        if self.pick(range(4)):
            self.start(dst.address.async_device_to_device, src.address, stream=self.stream(dst, src))
        else:
            self.call(dst.address.sync_device_to_device, src.address)

    @operation(1)
    def clear_with_a_kernel(self, tensor):
        def launch(stream):
            with tensor.address.use(stream, "w") as pointer:
                fill_kernel(stream, pointer, 0, tensor.memory.nbytes)

        tensor.memory[:] = 0
        self.call(launch, self.stream(tensor))

    @operation(1)
    def clone_with_a_kernel(self, src):
        def launch(stream):
            with devaddr.use(stream, reads=[src.address], writes=[address]) as (source, target):
                copy_kernel(stream, target, source, src.memory.nbytes)

        address = DeviceAddress.empty(src.shape, src.memory.dtype, FORMATS[src.format], device=src.address.device)
        self.call(launch, self.stream(src))
        self.tensors.append(Tensor(address, src.shape, src.format, src.memory.copy()))

    @operation(1)
    def write_a_batch(self, tensor):
        arrays = [self.host_array(tensor) for _ in range(3)]
        task = self.start(devaddr.batch_to_device, arrays, stream=self.stream(tensor))
        for address, array in zip(self.call(task.wait), arrays):
            self.tensors.append(Tensor(address, tensor.shape, "DefaultFormat", array.flatten()))

    @operation(2)
    def read_a_batch(self, tensor):
        batch = [tensor, *self.random.choices(self.tensors, k=3)]
        task = self.start(devaddr.batch_to_host, [each.address for each in batch], stream=self.stream(tensor))
        self.reads.append((task, [each.get() for each in batch]))

    @operation(3)
    def offload(self, tensor):
        self.start(tensor.address.offload, self.pick(["host", "file"]))

    @operation(3)
    def prefetch(self, tensor):
        self.start(tensor.address.prefetch)

    def run(self, steps):
        try:
            for _ in range(steps):
                while len(self.tensors) < 3:
                    self.create()
                chosen = Machine.free if len(self.tensors) > MOST_TENSORS else self.pick(OPERATIONS)
                chosen(self, self.pick(self.tensors))
            for tensor in self.tensors:
                self.read_bytes(tensor)
        finally:
            self.holds.close()
            for thread in self.threads:
                thread.shutdown()
        for task in self.tasks:
            task.wait(PATIENCE)
        for task, expected in self.reads:
            np.testing.assert_equal(task.wait(), expected)


FIRST_SEED = int(os.environ.get("DEVADDR_TEST_SEED", "0"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 3))
def test_every_operation_sees_those_called_before_it(device, seed, request):
    devices = places(device)
    before = [settled(each).allocated for each in devices]
    Machine(devices, seed).run(5000 if request.config.getoption("large") else 400)
    assert [settled(each).allocated for each in devices] == before


def test_threads_that_share_everything_never_hang_or_see_half_a_write(device, request):
    """Here the calls themselves race, so only this is known: each tensor holds one value throughout."""
    addresses = [DeviceAddress((3000,), "int32", device=device) for _ in range(2)]
    streams = [device.stream() for _ in range(2)]

    def launch(address, stream):
        with address.use(stream, "w") as pointer:
            fill_kernel(stream, pointer, 1, address.nbytes)

    calls = [
        lambda a, b, stream, values: a.sync_host_to_device(values),
        lambda a, b, stream, values: a.async_host_to_device(values, stream=stream),
        lambda a, b, stream, values: a.sync_device_to_device(b),
        lambda a, b, stream, values: a.async_device_to_device(b, stream=stream),
        lambda a, b, stream, values: a.sync_device_to_host(),
        lambda a, b, stream, values: a.async_device_to_host(stream=stream).wait(),
        lambda a, b, stream, values: devaddr.batch_to_host([a, b], stream=stream).wait()[0],
        lambda a, b, stream, values: launch(a, stream),
        lambda a, b, stream, values: stream.wait(a.async_device_to_host(stream=stream)),
    ]

    def work(seed):
        pick = random.Random(seed).choice
        for step in range(5000 if request.config.getoption("large") else 250):
            result = pick(calls)(pick(addresses), pick(addresses), pick(streams), np.full(3000, step, np.int32))
            assert not isinstance(result, np.ndarray) or result.min() == result.max()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for worker in [background(work, seed) for seed in range(4)]:
            worker.result(2 * PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    device.synchronize(PATIENCE)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 2))
def test_spilling_under_a_tight_limit_changes_no_result(device, seed, request):
    devices = places(device)
    before = [settled(each) for each in devices]
    try:
        for each, stats in zip(devices, before):
            each.set_memory_limit(stats.allocated + TIGHT, host=1024)
        Machine(devices, seed).run(5000 if request.config.getoption("large") else 400)
        assert all(each.memory_stats().peak <= stats.allocated + TIGHT for each, stats in zip(devices, before))
    finally:
        for each in devices:
            each.set_memory_limit()
    for each, stats in zip(devices, before):
        after = settled(each)
        assert (after.allocated, after.offloaded_host, after.offloaded_file) == (stats.allocated, 0, 0)
