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
from dataclasses import dataclass, replace

import numpy as np
import pytest
from choices import random_index, random_view
from support import PATIENCE, background, copy_kernel, fill_kernel, hold, places, settled, tiled

import devaddr
from devaddr import DeviceAddress

SHAPES = [(1, 3, 2, 2), (2, 17, 1, 3)]
DTYPES = ["float16", "float32"]
C0 = 16
FORMATS = {"DefaultFormat": "DefaultFormat", "NHWC": "NHWC", "NC1HWC0": devaddr.Format("NC1HWC0", c0=C0)}
MOST_TENSORS = 10
MOST_VALUES = 400  # of a broadcast
TIGHT = 2048  # bytes: room for the two largest storages, which one kernel may need at once
OPERATIONS = []


def operation(weight, *needs):
    """The method is given a tensor whose attributes in `needs` are true."""

    def register(method):
        OPERATIONS.extend([(method, needs)] * weight)
        return method

    return register


def laid_out(values, format):
    return {"NHWC": lambda x: x.transpose(0, 2, 3, 1), "NC1HWC0": tiled}.get(format, np.asarray)(values).ravel()


def stored_size(shape, format):
    return laid_out(np.zeros(shape), format).size


@dataclass(eq=False)
class Tensor:
    address: DeviceAddress
    format: str | None  # None: its values are not laid out in `memory` as in any format
    memory: np.ndarray  # flat; the model of a view is a slice of its base's
    places: np.ndarray  # the index in `memory` of each value
    writable: bool = True

    @classmethod
    def whole(cls, address, shape, format, memory):
        numbers = laid_out(np.arange(1, math.prod(shape) + 1).reshape(shape), format)
        return cls(address, format, memory, np.argsort(numbers)[-math.prod(shape) :].reshape(shape))

    @property
    def shape(self):
        return self.places.shape

    @property
    def size(self):
        return self.places.size

    def part(self, address, places):
        """The model of `address`, a view of the values at `places`."""
        flat = places.ravel()
        is_contiguous = bool((np.diff(flat) == 1).all())
        assert (address.shape, address.is_contiguous) == (places.shape, is_contiguous)
        if is_contiguous and flat.size:
            memory = self.memory[flat[0] : flat[-1] + 1]
            return Tensor(address, "DefaultFormat", memory, np.asarray(places - flat[0]), self.writable)
        return Tensor(address, None, self.memory, places, self.writable)

    def __getitem__(self, index):
        return self.part(self.address[index], self.places[index])

    def permute(self, axes):
        return self.part(self.address.permute(axes), self.places.transpose(axes))

    def broadcast_to(self, shape):
        return replace(self.part(self.address.broadcast_to(shape), np.broadcast_to(self.places, shape)), writable=False)

    def get(self):
        return np.asarray(self.memory[self.places])

    def set(self, values):
        if self.format:
            self.memory[:] = 0  # the padding
        self.memory[self.places] = values

    def copy_from(self, src):
        onto_itself = self.format == src.format and self.memory.ctypes.data == src.memory.ctypes.data
        if not (self.format and onto_itself):  # which leaves what a view wrote into the padding
            self.set(src.get())


class Machine:
    def __init__(self, devices, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.streams = {device: [device.stream() for _ in range(3)] for device in devices}
        self.threads = [ThreadPoolExecutor(1) for _ in range(3)]
        self.holds = contextlib.ExitStack()
        self.tensors, self.tasks, self.reads, self.outputs = [], [], [], []

    def pick(self, options):
        return self.random.choice(list(options))

    def tensor(self, *needs):
        while not (fit := [tensor for tensor in self.tensors if all(getattr(tensor, need) for need in needs)]):
            self.create()
        return self.pick(fit)

    def source(self, shape):
        """A view of some tensor, which is permuted, cut and, where it is too small, broadcast to `shape`."""
        tensor = self.tensor("size")
        tensor = tensor[(None,) * (len(shape) - len(tensor.shape)) + (...,)]
        spare, by_size = len(tensor.shape) - len(shape), np.argsort(tensor.shape)
        tensor = tensor.permute([*by_size[:spare], *by_size[spare:][np.argsort(np.argsort(shape))]])
        index = [self.random.randrange(size) for size in tensor.shape[:spare]]
        for size, wanted in zip(tensor.shape[spare:], shape):
            length = wanted if wanted <= size else 1
            start = self.random.randint(0, size - length)
            index.append(slice(start, start + length))
        tensor = tensor[(*index, ...)][(*(slice(None, None, self.pick([1, 1, -1])) for _ in shape), ...)]
        return tensor if tensor.shape == shape else tensor.broadcast_to(shape)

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

    @operation(4)
    def create(self, _=None):
        shape, dtype, format = self.pick(SHAPES), self.pick(DTYPES), self.pick(FORMATS)
        device, location = self.pick(self.streams), self.pick(["device", "device", "host", "file"])
        address = self.call(DeviceAddress, shape, dtype, FORMATS[format], device=device, location=location)
        assert address.location in {"device": ["none"], "host": ["host", "file"], "file": ["file"]}[location]
        self.tensors.append(Tensor.whole(address, shape, format, np.zeros(stored_size(shape, format), dtype)))

    @operation(3, "format")
    def view(self, base):
        shape, format = self.pick(SHAPES), self.pick(FORMATS)
        if (size := stored_size(shape, format)) <= base.memory.size:
            start = self.random.randint(0, base.memory.size - size)
            address = base.address.view(shape, format=FORMATS[format], offset=start * base.memory.itemsize)
            view = Tensor.whole(address, shape, format, base.memory[start : start + size])
            self.tensors.append(replace(view, writable=base.writable))

    @operation(6, "size")
    def strided_view(self, base):
        address, places = random_view(self.random, base.address, base.places)
        if address is not base.address:
            self.tensors.append(base.part(address, places))

    @operation(1, "size")
    def broadcast(self, base):
        shape = (self.pick([1, 2]), *(self.pick([1, 3]) if size == 1 else size for size in base.shape))
        if math.prod(shape) <= MOST_VALUES:
            self.tensors.append(view := base.broadcast_to(shape))
            with pytest.raises(devaddr.StateError, match="read-only"):
                self.call(view.address.fill, 1)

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

    @operation(1, "writable")
    def write(self, tensor):
        tensor.set(array := self.host_array(tensor))
        self.call(tensor.address.sync_host_to_device, array)

    @operation(6, "writable")
    def write_later(self, tensor, stream=None):
        tensor.set(array := self.host_array(tensor))
        held = self.pick([False, True])
        self.start(tensor.address.async_host_to_device, array, stream=stream or self.stream(tensor), hold=held)
        if not held:
            array[...] = -1

    @operation(1)
    def read(self, tensor):
        np.testing.assert_array_equal(self.call(tensor.address.sync_device_to_host), tensor.get())

    @operation(1, "format")
    def read_bytes(self, tensor):
        assert self.call(tensor.address.read_bytes) == tensor.memory.tobytes()

    @operation(6)
    def read_later(self, tensor, stream=None):
        target = self.pick([{"out": self.host_array(tensor)}, {"dtype": self.pick(DTYPES)}])
        task = self.start(tensor.address.async_device_to_host, stream=stream or self.stream(tensor), **target)
        self.reads.append((task, tensor.get()))

    @operation(6, "writable")
    def copy(self, dst):
        src = self.pick([self.source(dst.shape), *(other for other in self.tensors if other.shape == dst.shape)])
        dst.copy_from(src)
        if self.pick(range(4)):
            self.start(dst.address.async_device_to_device, src.address, stream=self.stream(dst, src))
        else:
            self.call(dst.address.sync_device_to_device, src.address)

    @operation(3, "writable")
    def assign(self, tensor):
        dst = tensor[index := random_index(self.random, tensor.shape)]
        shape = tuple(self.pick([size, size, 1]) for size in dst.shape[self.pick([0, 0, 1]) :])
        src = self.source(shape)
        array, scalar = self.host_array(src), self.random.randrange(2000)
        value, values = self.pick([(src.address, src.get()), (array, array), (scalar, scalar)])
        dst.set(values)
        self.call(tensor.address.__setitem__, index, value)

    @operation(3, "writable")
    def fill(self, tensor, stream=None):
        tensor.set(value := self.random.randrange(2000))
        self.start(tensor.address.fill, value, stream=stream or self.stream(tensor))

    @operation(4, "writable", "shape", "size")
    def index_copy(self, dst, stream=None):
        axis = self.random.randrange(len(dst.shape))
        size, src_size = dst.shape[axis], self.pick([dst.shape[axis], 2, 3])
        src = self.source((*dst.shape[:axis], src_size, *dst.shape[axis + 1 :]))
        count = self.random.randint(0, size)
        to = [at - self.pick([0, size]) for at in self.random.sample(range(size), count)]
        of = self.random.choices(range(-src_size, src_size), k=count)
        dst.memory[dst.places.take(to, axis)] = src.get().take(of, axis)
        stream = stream or self.stream(dst, src)
        self.start(dst.address.index_copy, src.address, dst_index=to, src_index=of, axis=axis, stream=stream)

    @operation(3, "writable")
    def batch_copy(self, tensor, stream=None):
        """It writes two storages at most, since all must fit within `TIGHT`."""
        targets = [tensor]
        if tensor.shape and self.pick([0, 1]):  # views that lie between each other
            axis = self.random.randrange(len(tensor.shape))
            targets = [tensor[(slice(None),) * axis + (slice(first, None, 3),)] for first in range(2)]
        if not np.shares_memory((other := self.tensor("writable")).memory, tensor.memory):
            targets.append(other)
        sources, read = [self.source(target.shape) for target in targets], self.pick(self.tensors)
        out, expected, values = self.host_array(read), read.get(), [source.get() for source in sources]
        given = [self.pick([source.address, source.address, array.copy()]) for source, array in zip(sources, values)]
        for target, array in zip(targets, values):
            target.set(array)
        destinations, stream = [target.address for target in targets], stream or self.stream(*targets, read)
        self.start(devaddr.batch_copy, [*destinations, out], [*given, read.address], stream=stream)
        self.outputs.append((out, expected))
        for source in given:
            if isinstance(source, np.ndarray):
                source[...] = -1

    @operation(5, "writable", "shape", "size")
    def try_to_overtake(self, base):
        """While work on a view is held back, another stream accesses just its lowest or its highest value."""
        view = base[tuple(slice(None, None, self.pick([1, -1, 2, -3])) for _ in base.shape)]
        held, other = self.random.sample(self.streams[base.address.device], 2)
        self.holds.enter_context(hold(held, in_driver=self.pick([False, True])))
        self.pick([self.write_later, self.read_later, self.fill, self.index_copy, self.batch_copy])(view, held)
        end = np.unravel_index(self.pick([view.places.argmin(), view.places.argmax()]), view.shape)
        self.pick([self.write_later, self.read_later])(view[(*end, ...)], other)

    @operation(1, "writable", "format")
    def clear_with_a_kernel(self, tensor):
        def launch(stream):
            with tensor.address.use(stream, "w") as pointer:
                fill_kernel(stream, pointer, 0, tensor.memory.nbytes)

        tensor.memory[:] = 0
        self.call(launch, self.stream(tensor))

    @operation(1, "format")
    def clone_with_a_kernel(self, src):
        def launch(stream):
            with devaddr.use(stream, reads=[src.address], writes=[address]) as (source, target):
                copy_kernel(stream, target, source, src.memory.nbytes)

        address = DeviceAddress.empty(src.shape, src.memory.dtype, FORMATS[src.format], device=src.address.device)
        self.call(launch, self.stream(src))
        self.tensors.append(Tensor.whole(address, src.shape, src.format, src.memory.copy()))

    @operation(1, "format")
    def write_a_batch(self, tensor):
        arrays = [self.host_array(tensor) for _ in range(3)]
        task = self.start(devaddr.batch_to_device, arrays, stream=self.stream(tensor))
        for address, array in zip(self.call(task.wait), arrays):
            self.tensors.append(Tensor.whole(address, tensor.shape, "DefaultFormat", array.flatten()))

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
                chosen, needs = (Machine.free, ()) if len(self.tensors) > MOST_TENSORS else self.pick(OPERATIONS)
                chosen(self, self.tensor(*needs))
            for tensor in self.tensors:
                self.read_bytes(tensor) if tensor.format else self.read(tensor)
        finally:
            self.holds.close()
            for thread in self.threads:
                thread.shutdown()
        for task in self.tasks:
            task.wait(PATIENCE)
        for task, expected in self.reads:
            np.testing.assert_equal(task.wait(), expected)
        for out, expected in self.outputs:
            np.testing.assert_array_equal(out, expected)


FIRST_SEED = int(os.environ.get("DEVADDR_TEST_SEED", "0"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 3))
def test_every_operation_sees_those_called_before_it(device, seed, request):
    devices = places(device)
    before = [settled(each).allocated for each in devices]
    Machine(devices, seed).run(5000 if request.config.getoption("large") else 300)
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
        Machine(devices, seed).run(5000 if request.config.getoption("large") else 300)
        assert all(each.memory_stats().peak <= stats.allocated + TIGHT for each, stats in zip(devices, before))
    finally:
        for each in devices:
            each.set_memory_limit()
    for each, stats in zip(devices, before):
        after = settled(each)
        assert (after.allocated, after.offloaded_host, after.offloaded_file) == (stats.allocated, 0, 0)
