"""One thread's operations, each checked against the model."""

import contextlib
import copy
import gc
import operator
import os
import pickle
import re
import signal
import threading
from typing import NamedTuple

import numpy as np
import oracle
import support
from choices import random_index, random_view
from hazards import INJECTED
from model import PERIOD, Model, Part, Wrong, numbered, pattern

import devaddr
from devaddr import DeviceAddress

# Copied with the GIL held; without it; on a stream's worker; and in several windows and chunks.
TINY, SMALL, LARGE, HUGE = (2, 5, 3, 2), (4, 17, 8, 9), (2, 20, 32, 40), (2, 1, 525, 1001)
DTYPES, FORMATS = ("float32", "float16"), ("NCHW", "NCHW", "NHWC", "NC1HWC0")
LIMITS = (1 << 20, 1 << 20, 6 << 20)
MOST_VIEWS = 3  # that a tensor keeps

_EXCUSES = re.compile(
    f"{INJECTED}|CUDA_ERROR_UNKNOWN|checksum fails|cannot allocate|cannot limit|cannot offload|failed midway|deadlock: "
)
_operations = {}


def operation(weight):
    return lambda method: _operations.setdefault(method, weight) and method


def excuse(error, also=None):
    """Raise unless the faults, the memory limit or the call itself explain `error`."""
    known = isinstance(error, devaddr.Error | OSError)
    if not known or not (_EXCUSES.search(str(error)) or (also and re.search(also, str(error)))):
        raise Wrong(f"unexpected {error!r}") from error


def succeeded(task, wait=False):
    if not (wait or task.done()):
        return None
    try:
        task.wait()
    except Exception as error:
        if "deadlock: " in str(error):
            return None
        excuse(error)
        return False
    return True


class Result(NamedTuple):
    succeeded: bool
    value: object = None
    message: str = ""
    may_have_run: bool = False

    @property
    def task(self):
        return self.value if isinstance(self.value, devaddr.Task) else None

    @property
    def refused(self):
        return "failed midway" in self.message


class View(NamedTuple):
    address: DeviceAddress
    part: Part | None  # None: it is the tensor's own address
    writable: bool = True


class Tensor:
    """An address and its model. The lock keeps the order of calls the same for both; their work still overlaps."""

    def __init__(self, address, model, views=()):
        self.address, self.model, self.views, self.lock = address, model, views, threading.Lock()

    @property
    def whole(self):
        return View(self.address, None)

    def view(self, address, numbers, writable=True):
        return View(address, Part.of(self.address, numbers), writable)

    def __getitem__(self, index):
        return self.view(self.address[index], numbered(self.address.shape)[index])

    def written(self, source, result, part=None):
        self.model = self.model.written(source, result, part, self.address.shape)


class Litter:
    """Only the collector frees it, wherever that happens to run."""

    def __init__(self, actor, tensor):
        self.actor, self.tensor, self.itself = actor, tensor, self

    def __del__(self):
        self.actor.world.counts["finalizers"] += 1
        with self.actor.world.reporting():
            self.actor.verify(self.tensor)
            if self.actor.random.random() < 0.5:
                self.actor.attempt(self.tensor.address.offload, "file")
            self.tensor.address.free()
            for view in self.tensor.views:
                self.actor.verify(self.tensor, view)


class Actor:
    def __init__(self, world, random, ctrl_c=None):
        self.world, self.random, self.device, self._ctrl_c = world, random, world.devices[0], ctrl_c

    def step(self):
        (method,) = self.random.choices(list(_operations), _operations.values())
        self.world.faults.arm_simulator()
        with contextlib.suppress(_Skip):
            method(self)
            self.world.counts["operations"] += 1

    def attempt(self, call, *args, also=None, **options):
        """Call devaddr, open to Ctrl-C if this is the main thread."""
        ctrl_c, counts = self._ctrl_c, self.world.counts
        try:
            try:
                if ctrl_c:
                    ctrl_c.armed = True
                return Result(True, call(*args, **options))
            finally:
                if ctrl_c:
                    ctrl_c.armed = False
        except KeyboardInterrupt:
            counts["interrupts"] += 1
            return Result(False, may_have_run=True)
        except Exception as error:
            excuse(error, also)
            counts["errors"] += 1
            return Result(False, message=str(error))

    def need(self, call, *args, **options):
        if not (result := self.attempt(call, *args, **options)).succeeded:
            raise _Skip
        return result.value

    def insist(self, call, *args, **options):
        """A fault that was set in the simulator cannot be taken back, so even a calm actor may need to retry."""
        while not (result := self.attempt(call, *args, **options)).succeeded:
            pass
        return result.value

    def helper(self):
        """An actor for callbacks and finalizers."""
        return Actor(self.world, self.random)

    def pick(self, *choices):
        return self.random.choice(choices)

    def shape(self):
        return self.random.choices((TINY, SMALL, LARGE, HUGE), (30, 30, 30, 2))[0]

    def values(self, shape):
        return pattern(shape, self.random.randrange(PERIOD))

    def dtype(self, shape):
        return "float32" if shape == HUGE else self.pick(*DTYPES)  # a simulator's kernels are slow

    def host_array(self, values):
        return values.astype(self.dtype(values.shape), order="C" if values.shape == HUGE else self.pick("C", "C", "F"))

    def stream(self, address):
        return self.pick(None, *self.world.streams[address.device])

    def blank(self, shape=None):
        shape = shape or self.shape()
        device = self.device if self.random.random() < 0.85 else self.pick(*self.world.devices)
        dtype, format = self.dtype(shape), "NCHW" if shape == HUGE else self.pick(*FORMATS)
        location = self.pick("device", "device", "device", "host", "file")
        address = self.insist(DeviceAddress, shape, dtype, format, device=device, location=location)
        if address.location not in {"device": ["none"], "host": ["host", "file"], "file": ["file"]}[location]:
            raise Wrong(f"{address!r} was to start in {location!r}")
        return Tensor(address, Model.of(np.zeros(shape, "int8")))

    def anyone(self):
        """For calls that change no values, and so may race with any other."""
        tensor = self.pick(*self.world.tensors)
        return self.pick(tensor.whole, *tensor.views).address

    def can_slice(self, address):
        return address.shape != HUGE or not support.is_cuda(self.device)  # a simulator's kernels are slow

    def index(self, shape):
        """One that selects something."""
        while not numbered(shape)[index := random_index(self.random, shape)].size:
            pass
        return index

    def view(self, tensor, to_write=False):
        """One that `tensor` has kept, or a new one of it or of those."""
        kept = [view for view in tensor.views if view.writable or not to_write]
        if kept and self.random.random() < 0.5:
            return self.pick(*kept)
        base = self.pick(tensor.whole, tensor.whole, *kept)
        numbers = base.part.numbers if base.part else numbered(base.address.shape)
        address, numbers = self.need(random_view, self.random, base.address, numbers)
        if address is base.address or not numbers.size:
            return self.view(tensor, to_write)
        if to_write or numbers.size > 5000 or self.random.random() < 0.7:
            return tensor.view(address, numbers, base.writable)
        shape = (2, *numbers.shape)
        return tensor.view(self.need(address.broadcast_to, shape), np.broadcast_to(numbers, shape), writable=False)

    def whole_or_view(self, tensor):
        return self.view(tensor) if self.can_slice(tensor.address) and self.random.random() < 0.3 else tensor.whole

    @contextlib.contextmanager
    def own_two(self):
        """Two tensors of one shape to take views of, or one twice."""
        with self.own(self.can_slice) as first:
            if self.random.random() < 0.3:
                yield first, first
            else:
                with self.own(lambda address: address.shape == first.address.shape) as second:
                    yield first, second

    @contextlib.contextmanager
    def own(self, wanted=lambda address: True):
        for tensor in self.random.sample(self.world.tensors, len(self.world.tensors)):
            if tensor.lock.acquire(blocking=False):
                try:
                    if wanted(tensor.address):
                        tensor.model = tensor.model.narrowed(succeeded)
                        if len(tensor.model) > 8:
                            self.verify(tensor)
                        yield tensor
                        return
                finally:
                    tensor.lock.release()
        raise _Skip

    def check(self, model, result, what, part=None):
        """The model after a read that has ended."""
        if result.succeeded or result.refused:
            model = model.narrowed(lambda task: succeeded(task, wait=True))
        if result.succeeded:
            self.world.counts["reads checked"] += 1
            return model.confirm(result.value, what, part)
        if result.refused:
            model.refused(what, part)
        return model

    def verify(self, tensor, view=None):
        address, part, _ = view or tensor.whole
        what = f"a view {address!r} of {tensor.address!r}" if part else repr(address)
        result = self.attempt(address.sync_device_to_host)
        tensor.model = self.check(tensor.model, result, what, part)
        # The first refusal may only report an earlier copy from a damaged source, which has changed nothing.
        if result.refused and self.attempt(address.sync_device_to_host).refused:
            tensor.model = tensor.model.refused(what, part)
            self.world.counts["refusals checked"] += 1

    def verify_copy(self, tensor, address, part=None):
        self.check(tensor.model, self.attempt(address.sync_device_to_host), f"a copy of {tensor.address!r}", part)

    def store(self, tensor, values, view=None):
        (address, part, _), array = view or tensor.whole, self.host_array(values)
        if self.random.random() < 0.4:
            result = self.attempt(address.sync_host_to_device, array)
        elif self.random.random() < 0.5:
            result = self.attempt(address.async_host_to_device, array, stream=self.stream(address))
            array.fill(-1)
        else:
            self.world.held.append(array) if array.size < 1000 else None
            result = self.attempt(address.async_host_to_device, array, stream=self.stream(address), hold=True)
        tensor.written(Model.of(values), result, part)
        return result

    def patch(self, tensor):
        """Write a part of `tensor` from the host."""
        if not self.can_slice(tensor.address):
            return
        if self.random.random() < 0.3:
            view = tensor[index := self.index(tensor.address.shape)]
            values = self.values(view.address.shape[self.pick(0, 0, 1, 9) :])
            value = self.host_array(values) if values.ndim else int(values)
            tensor.written(Model.of(values), self.attempt(tensor.address.__setitem__, index, value), view.part)
        elif self.random.random() < 0.4:
            (address, part, _), value = self.view(tensor, to_write=True), self.values(())
            tensor.written(Model.of(value), self.attempt(address.fill, int(value), stream=self.stream(address)), part)
        else:
            view = self.view(tensor, to_write=True)
            self.store(tensor, self.values(view.address.shape), view)

    @operation(20)
    def write(self):
        with self.own() as tensor:
            task = self.store(tensor, self.values(tensor.address.shape)).task
        if task and self.random.random() < 0.2:
            self.call_back(task, self.helper().step)

    def call_back(self, task, call):
        def callback(_):
            with self.world.reporting():
                call()
            self.world.callbacks.discard(callback)
            self.world.counts["callbacks"] += 1

        self.world.callbacks.add(callback)
        task.add_done_callback(callback)

    @operation(10)
    def read(self):
        with self.own() as tensor:
            self.verify(tensor, self.whole_or_view(tensor))

    @operation(12)
    def read_later(self):
        with self.own() as tensor:
            address, part, _ = self.whole_or_view(tensor)
            model = tensor.model.read(part)
            out = self.pick(None, np.empty(address.shape, self.dtype(address.shape)))
            task = self.need(address.async_device_to_host, out, stream=self.stream(address))
        if self.random.random() < 0.5:
            self.check(model, self.attempt(task.wait), "an async read")
        else:
            helper = self.helper()
            self.call_back(task, lambda: helper.check(model, helper.attempt(task.wait), "a read in a callback"))

    @operation(10)
    def copy(self):
        with self.own() as src, self.own(lambda address: address.shape == src.address.shape) as dst:
            if self.random.random() < 0.4:
                result = self.attempt(dst.address.sync_device_to_device, src.address)
            else:
                stream = self.stream(self.pick(src, dst).address)
                result = self.attempt(dst.address.async_device_to_device, src.address, stream=stream)
            dst.written(src.model, result)

    @operation(3)
    def race(self):
        """No lock: any write may come last, but a read never sees parts of two."""
        address = self.pick(*self.world.contested)
        array, later = self.host_array(self.values(address.shape)), self.random.random() < 0.5
        if later:
            self.attempt(address.async_host_to_device, array, stream=self.stream(address))
        else:
            self.attempt(address.sync_host_to_device, array)
        found = self.need(address.sync_device_to_host)
        Model.of(pattern(address.shape, int(found.flat[0]) % PERIOD)).confirm(found, "a contested address")

    @operation(4)
    def views(self):
        with self.own(lambda address: address.format != "NC1HWC0") as tensor:
            address, (count, *rest) = tensor.address, tensor.address.shape
            for row in self.random.sample(range(count), 2):
                view = self.need(address.view, (1, *rest), format=address.format, offset=row * address.nbytes // count)
                self.store(tensor, self.values(view.shape), tensor.view(view, numbered(address.shape)[row : row + 1]))
                if self.random.random() < 0.5:
                    self.attempt(view.free)

    @operation(4)
    def keep_a_view(self):
        with self.own(self.can_slice) as tensor:
            view = self.view(tensor)
            if any(view is kept for kept in tensor.views):
                return
            tensor.views, dropped = (view, *tensor.views[: MOST_VIEWS - 1]), tensor.views[MOST_VIEWS - 1 :]
        if dropped and self.random.random() < 0.5:
            self.attempt(dropped[0].address.free)

    @operation(8)
    def write_a_part(self):
        with self.own(self.can_slice) as tensor:
            self.patch(tensor)
            if self.random.random() < 0.3:
                self.verify(tensor, self.view(tensor))

    @operation(4)
    def write_until_it_fails(self):
        """Then only a write without gaps, over all that was damaged, makes the tensor readable."""
        with self.own(lambda address: address.shape != HUGE) as tensor:
            view = self.view(tensor, to_write=True)
            for _ in range(6 if self.world.faults.rate else 1):
                result = self.store(tensor, self.values(view.address.shape), view)
                if not result.succeeded or (result.task and not self.attempt(result.task.wait).succeeded):
                    break
                tensor.model = tensor.model.narrowed(succeeded)
            else:
                return
            for repair in (view, self.view(tensor, to_write=True), tensor[...]):
                self.verify(tensor)
                self.verify(tensor, self.view(tensor))
                self.store(tensor, self.values(repair.address.shape), repair)
            self.verify(tensor)

    @operation(1)
    def fill(self):
        with self.own(self.can_slice) as tensor:
            address, value = tensor.address, self.random.randrange(PERIOD)
            result = self.attempt(address.fill, value, stream=self.stream(address))
            tensor.written(Model.of(np.full(address.shape, value, "int8")), result)

    @operation(4)
    def copy_a_part(self):
        with self.own_two() as (src, dst):
            shape = src.address.shape
            index, flip = self.index(shape), tuple(slice(None, None, self.pick(1, -1)) for _ in shape)
            target, source = dst[index], src.view(src.address[flip][index], numbered(shape)[flip][index])
            if self.random.random() < 0.5:
                stream = self.stream(self.pick(src, dst).address)
                result = self.attempt(target.address.async_device_to_device, source.address, stream=stream)
            else:
                if source.address.ndim and self.random.random() < 0.5:  # to be broadcast
                    source = src.view(source.address[:1], source.part.numbers[:1])
                result = self.attempt(dst.address.__setitem__, index, source.address)
            dst.written(src.model.read(source.part), result, target.part)

    @operation(4)
    def index_copy(self):
        with self.own_two() as (src, dst):
            index = self.pick(..., self.index(src.address.shape))
            (target, written, _), (source, read, _) = dst[index], src[index]
            if index is ...:
                target, source = dst.address, src.address
            if not target.ndim:
                return
            size = target.shape[axis := self.random.randrange(target.ndim)]
            to = self.random.sample(range(size), self.random.randint(1, min(size, 6)))
            of = self.random.choices(range(-size, size), k=len(to))
            stream = self.stream(self.pick(target, source))
            result = self.attempt(target.index_copy, source, dst_index=to, src_index=of, axis=axis, stream=stream)
            pages = src.model.read(Part.of(src.address, read.numbers.take(of, axis)))
            dst.written(pages, result, Part.of(dst.address, written.numbers.take(to, axis)))

    @operation(3)
    def batch_copy(self):
        """Two parts change places on the way to `dst`, while one of `src` is replaced and one of `dst` is read."""
        with self.own_two() as (src, dst):
            (count, *rest), before = dst.address.shape, dst.model
            index, rows = self.index(tuple(rest)), self.random.sample(range(count), 2)
            (a, b), (c, d) = ([tensor[(row, *index)] for row in rows] for tensor in (dst, src))
            values, out = self.values(a.address.shape), np.empty(a.address.shape, self.dtype(dst.address.shape))
            array = self.host_array(values)
            pairs = [(a.address, d.address), (b.address, c.address), (out, a.address)]
            pairs += [(c.address, array)] if src is not dst else []
            result = self.attempt(devaddr.batch_copy, *zip(*pairs), stream=self.stream(self.pick(src, dst).address))
            array.fill(-1)
            dst.written(src.model.read(d.part.beside(c.part)), result, a.part.beside(b.part))
            if src is not dst:
                src.written(Model.of(values), result, c.part)
        if result.task and self.attempt(result.task.wait).succeeded:
            self.check(before, Result(True, out), "an array of a batch_copy", a.part)

    @operation(4)
    def raw_bytes(self):
        with self.own() as tensor:
            address, values = tensor.address, self.values(tensor.address.shape)
            image = oracle.image(values.astype(address.dtype), address.format.name)
            if self.random.random() < 0.5:
                result = self.attempt(address.write_bytes, image)
            else:
                result = self.attempt(address.sync_host_to_device, self.host_array(values))
            tensor.written(Model.of(values), result)
            if result.succeeded and self.need(address.read_bytes) != image:
                raise Wrong(f"wrong bytes in {address!r}")

    @operation(12)
    def move(self):
        address = self.pick(self.anyone(), self.anyone(), self.pick(*self.world.contested))
        call, *args = self.pick((address.prefetch,), (address.offload, "host"), (address.offload, "file"))
        task = self.need(call, *args, also="was freed|cannot be offloaded")
        if self.random.random() < 0.3:
            self.attempt(task.wait, also="was freed")

    @operation(5)
    def use(self):
        """Read one address and write another with the caller's own kernel."""
        with self.own() as src:
            address = src.address
            make = self.pick(DeviceAddress, DeviceAddress.empty)
            twin = make(address.shape, address.dtype, address.format, device=address.device)
            stream = self.stream(address) or address.device.default_stream

            def kernel(source, target):
                with self._undisturbed():
                    support.copy_kernel(stream, target, source, address.nbytes)
                if self.random.random() < 0.2:
                    twin.async_device_to_host(stream=self.stream(address))

            def launch():
                if self.random.random() < 0.5:
                    with devaddr.use(stream, reads=[address], writes=[twin]) as pointers:
                        return kernel(*pointers)
                with address.use(stream, self.pick("r", "rw")) as source, twin.use(stream, "w") as target:
                    return kernel(source, target)

            src.model = src.model.or_damaged() if self.world.faults.rate else src.model  # its event can fail
            self.need(launch)
            self._skip_if_a_write_failed(src)
            self.check(src.model.or_damaged(), self.attempt(twin.sync_device_to_host), "a kernel's copy")

    def _skip_if_a_write_failed(self, tensor):
        """The caller's kernels are queued behind a write before anyone can know that it will fail."""
        if not all(succeeded(task, wait=True) for each in tensor.model for task, _ in each.conditions):
            raise _Skip

    @contextlib.contextmanager
    def _undisturbed(self):
        if self._ctrl_c:
            self._ctrl_c.armed = False
        yield
        if self._ctrl_c:
            self._ctrl_c.armed = True

    @operation(3)
    def export(self):
        with self.own(lambda address: address.device in self.world.with_pointers) as tensor:
            address = tensor.address
            tensor.model = tensor.model.or_damaged() if self.world.faults.rate else tensor.model
            if self.random.random() < 0.3:
                self.attempt(lambda: address.ptr)
                self.insist(address.offload, also="exported")  # which lets it move again
            elif address.format == "NCHW":
                shared = self.need(lambda: DeviceAddress.from_dlpack(_Producer(address)))
                self._skip_if_a_write_failed(tensor)
                self.verify_copy(tensor, shared)
                self.attempt(shared.free)

    @operation(2)
    def foreign_memory(self):
        values, helper, world = self.values(SMALL), self.helper(), self.world
        memory = values.astype("float32")

        def deleter(_):
            with world.reporting():
                world.deleters.remove(id(memory))
                memory.fill(-1)
                helper.attempt(helper.device.memory_stats)
                helper.attempt(DeviceAddress.from_host, values, device=helper.device)

        with self.own(lambda address: address.shape == SMALL) as dst:
            wrapped = [
                helper.need(
                    DeviceAddress.from_pointer, memory.ctypes.data, SMALL, "float32", device="cpu", deleter=deleter
                )
            ]
            world.deleters.add(id(memory))
            result = self.attempt(dst.address.async_device_to_device, wrapped[0], stream=self.stream(dst.address))
            dst.written(Model.of(values), result)
        self.attempt(self.pick(wrapped.clear, wrapped[0].free))

    @operation(8)
    def replace(self):
        with self.own() as tensor:
            old, new = [Tensor(tensor.address, tensor.model, tensor.views)], self.blank()
            tensor.address, tensor.model, tensor.views = new.address, new.model, ()
        if (choice := self.random.random()) < 0.4:
            Litter(self.helper(), old.pop())
        else:
            self.attempt(old.clear if choice < 0.7 else old[0].address.free)

    @operation(3)
    def duplicate(self):
        with self.own(lambda address: address.shape != HUGE) as tensor:
            to = {"dtype": self.pick(*DTYPES), "format": self.pick(*FORMATS), "device": self.pick(*self.world.devices)}
            convert = operator.methodcaller("to", **to)
            call = self.pick(copy.copy, convert, lambda x: pickle.loads(pickle.dumps(x)))
            address, part, _ = tensor.whole if call is convert else self.whole_or_view(tensor)
            self.verify_copy(tensor, self.need(call, address), part)

    @operation(2)
    def files(self):
        path = os.path.join(self.world.directory, f"{threading.get_ident()}")
        with self.own() as tensor:
            if self.random.random() < 0.5:
                self.need(tensor.address.dump, f"{path}.npy", raw=self.pick(False, True))
                loaded = self.need(devaddr.load_dump, f"{path}.npy", device=self.device)
            else:
                self.need(devaddr.save_weights, path, {"a": tensor.address, "b": tensor.address})
                loaded = self.need(devaddr.load_weights, path, device=self.device)[self.pick("a", "b")]
            tensor.address, tensor.views = loaded, ()

    @operation(3)
    def batch(self):
        values = [self.values(self.pick(TINY, TINY, SMALL, LARGE)) for _ in range(self.pick(1, 3))]
        stream = self.pick(*self.world.streams[self.device])
        addresses = self.need(self.need(devaddr.batch_to_device, map(self.host_array, values), stream=stream).wait)
        with self.own() as tensor:
            address, part, _ = self.whole_or_view(tensor)
            model, task = (
                tensor.model.read(part),
                self.need(devaddr.batch_to_host, [*addresses, address], stream=stream),
            )
        for expected, found in zip([*map(Model.of, values), model], self.need(task.wait), strict=True):
            self.check(expected, Result(True, found), "a batch")

    @operation(2)
    def strings(self):
        texts = np.array(["é" * self.pick(0, 7, 3000) for _ in range(3)])
        address = self.need(DeviceAddress.from_host, texts[::-1], device=self.device)
        self.attempt(self.pick(address.offload, address.prefetch))
        self.need(self.need(address.async_host_to_device, texts, stream=self.stream(address)).wait)
        if self.need(address.sync_device_to_host).tolist() != texts.tolist():
            raise Wrong("wrong strings")

    @operation(1)
    def overflow(self):
        with self.own(lambda address: address.dtype == "float16") as tensor:
            array = self.values(tensor.address.shape).astype("float32")
            array.flat[-1] = 1e9
            if self.attempt(tensor.address.sync_host_to_device, array, overflow="raise", also="does not fit").succeeded:
                raise Wrong("an overflow was not refused")

    @operation(2)
    def pinned(self):
        with self.own(lambda address: address.shape != HUGE) as tensor:
            out = self.need(tensor.address.device.pinned_empty, tensor.address.shape, "float32")
            self.check(tensor.model, self.attempt(tensor.address.sync_device_to_host, out), "a pinned array")
            packed = self.need(devaddr.pack, out, "NC1HWC0", overflow="ignore")
            oracle.assert_same(packed, oracle.pack(out, "NC1HWC0"), any_nan=True)

    @operation(0.5)
    def fork(self):
        """The parent writes and spills on while the child reads what it inherited, and spills values of its own."""
        if self.device != "cpu":
            raise _Skip  # drivers do not survive a fork
        with self.own() as tensor:
            self.verify(tensor)
            self.attempt(self.need(tensor.address.offload, "file", also="cannot be offloaded").wait)
            if not (child := os.fork()):
                self.helper().be_a_child(tensor)
            with contextlib.suppress(_Skip):
                self.patch(tensor)
            self.verify(tensor)
            for _ in range(2):
                self.store(tensor, self.values(tensor.address.shape))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status:
                raise Wrong(f"a forked child ended with status {status}")
            self.verify(tensor)
            self.world.counts["forks"] += 1

    def be_a_child(self, inherited):
        global _EXCUSES
        _EXCUSES = re.compile(f"{_EXCUSES.pattern}|the process forked")
        signal.alarm(60)
        with self.world.reporting():
            own = [self.blank() for _ in range(4)]
            for tensor in own:
                self.store(tensor, self.values(tensor.address.shape))
                self.attempt(tensor.address.offload, "file")
                self.patch(tensor)
            for tensor in own:
                self.verify(tensor)
            self.world.faults.rate = 0
            if "checksum" in self.attempt(inherited.address.sync_device_to_host).message:
                raise Wrong("a forked child's offloaded data was overwritten")
            self.verify(inherited)
            self.patch(inherited)
            self.verify(inherited)
        os._exit(0)

    @operation(5)
    def streams(self):
        streams = self.world.streams[self.device]
        first, second = self.random.sample(streams, 2)
        match self.random.randrange(6):
            case 0:
                streams[self.random.randrange(len(streams))] = self.need(self.device.stream)
            case 1:
                self.attempt(first.synchronize)
            case 2:
                self.attempt(self.device.synchronize)
            case _:
                self.attempt(first.wait, self.need(second.record))

    @operation(2)
    def housekeeping(self):
        match self.random.randrange(8):
            case 0:
                self.attempt(self.limit, self.pick(*LIMITS))
            case 1:
                self.attempt(gc.collect, 1)
            case 2 | 3 | 4:
                self.attempt(self.pick(*self.world.devices).empty_cache)
            case _:
                if min(vars(self.need(self.device.memory_stats)).values()) < 0:
                    raise Wrong("a negative statistic")

    def limit(self, nbytes):
        self.device.set_memory_limit(nbytes, nbytes, directory=self.world.directory)


class _Skip(Exception):
    pass


class _Producer:
    """Hides that it is an address, so that the exchange goes through a capsule."""

    def __init__(self, address):
        self.__dlpack__, self.__dlpack_device__ = address.__dlpack__, address.__dlpack_device__
