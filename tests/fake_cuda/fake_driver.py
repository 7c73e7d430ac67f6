"""A fake of the CUDA driver, with two devices. `install` puts its functions in place of those of cuda-python.

Queued work runs as late as the driver may run it: when the host waits for it, or for work that follows it.
So a missing wait gives stale data every time. There are no kernels, and no timing.
"""

import ctypes
import functools
import itertools
import mmap
import os
import re
import sys
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from cuda.bindings import driver as cu

HOST_CONVERTS = "converting on the host"  # how the warning starts that devaddr gives for a GPU without kernels
CAPACITY = int(os.environ.get("CUDASIM_MEMORY", 8 << 30))  # of each device, and of pinned memory
LEGACY, PER_THREAD = 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 1,  # NVRTC compiles for no such GPU, so the host converts
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MEMORY_POOLS_SUPPORTED": 1,
}

calls = Counter()
faults = []  # misuse that a real driver answers with a crash or with wrong data, and not with an error

_functions = {}
_failures = {}  # (function, number of the call): error code
_objects = {}  # by handle
_allocations = {}  # by pointer
_captures = []  # those that are open
_handles = itertools.count(1 << 20, 64)
_device_pointers = itertools.count(1 << 53, 1 << 36)  # beyond what a process can map, and never used twice
_lock = threading.RLock()  # guards all of the above, and every object but `Work`. No work runs under it
_initialized_in = None


class Refusal(Exception):
    """Ends a call with the `CUresult` of this name."""


def fault(message):
    faults.append(message)
    print("fake CUDA driver:", message, file=sys.stderr)


class Work:
    """An action, and the work that must end before it."""

    def __init__(self, action=None, after=()):
        self.action, self.after = action, [work for work in after if not work.done]
        self.done = not (action or self.after)
        self._running = threading.RLock()

    def finish(self):
        stack = [self]
        while stack:
            if earlier := [work for work in stack[-1].after if not work.done]:
                stack += earlier
                continue
            work = stack.pop()
            with work._running:
                if work.action:
                    work.action()
                work.action, work.after, work.done = None, (), True

    def poll(self):
        if not self.done:
            threading.Thread(target=self.finish, daemon=True).start()
            raise Refusal("NOT_READY")


class Object:
    def __init__(self):
        self.handle = next(_handles)
        _objects[self.handle] = self

    @classmethod
    def find(cls, handle):
        if not isinstance(found := _objects.get(int(handle)), cls):
            fault(f"{int(handle):#x} is not a live {cls.__name__.lower()}")
            raise Refusal("INVALID_HANDLE")
        return found


class Context(Object):
    def __init__(self, index):
        super().__init__()
        self.index, self.peers = index, set()
        self.busy = set()  # the streams that may have unfinished work
        self.legacy = Stream(self, blocking=False)

    def captures(self, blocking_only=False):
        streams = (stream for capture in _captures for stream in capture.streams if stream.context is self)
        return [stream.capture for stream in streams if stream.blocking or not blocking_only]


class Pool(Object):
    def __init__(self, index):
        super().__init__()
        self.index = index


class Event(Object):
    def __init__(self):
        super().__init__()
        self.context, self.work = current(), None
        self.capture, self.nodes = None, frozenset()  # if it was last recorded in a capture

    def pending(self):
        if self.capture:
            invalidate([self.capture], "CAPTURED_EVENT")
        refuse_if_unsafe()
        return self.work or Work()


class Stream(Object):
    """A blocking stream and the legacy stream of its context wait for each other."""

    def __init__(self, context, blocking):
        super().__init__()
        self.context, self.blocking, self.last = context, blocking, Work()
        self.capture, self.nodes = None, frozenset()  # the nodes of the capture that its next one would follow

    @classmethod
    def find(cls, handle):
        if int(handle) > PER_THREAD:
            return super().find(handle)
        context = current()
        if int(handle) == PER_THREAD and context not in _thread.streams:
            _thread.streams[context] = Stream(context, blocking=True)
        return _thread.streams[context] if int(handle) == PER_THREAD else context.legacy

    def check(self):
        if self.capture and not self.capture.valid:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        if self is self.context.legacy and (captures := self.context.captures(blocking_only=True)):
            invalidate(captures, "STREAM_CAPTURE_IMPLICIT")

    def enqueue(self, action=None, after=()):
        self.check()
        if self.capture:
            if action:
                self.nodes |= {action}
            return None
        context = self.context
        context.busy = {stream for stream in context.busy if not stream.last.done} | {self}
        if self is context.legacy:
            after = [*after, *(stream.last for stream in context.busy if stream.blocking)]
        self.last = Work(action, [self.last, *after, *[context.legacy.last] * self.blocking])
        return self.last

    def pending(self):
        if self.capture:
            invalidate([self.capture])
        refuse_if_unsafe()
        return self.enqueue()


class Capture(Object):
    """Once it has ended, it is the graph. A graph can be counted, but not launched."""

    def __init__(self, origin, mode):
        super().__init__()
        self.streams, self.mode, self.thread = [origin], mode, threading.get_ident()
        self.valid, self.nodes = True, frozenset()


def invalidate(captures, error="STREAM_CAPTURE_UNSUPPORTED"):
    for capture in captures:
        capture.valid = False
    raise Refusal(error)


def refuse_if_unsafe():
    """For calls that may wait or allocate, which a capture forbids on other streams too."""
    own = [each for each in _captures if each.thread == threading.get_ident() and each.mode != RELAXED]
    others = [each for each in _captures if each.mode == GLOBAL and _thread.mode == GLOBAL]
    if _thread.mode != RELAXED and (own or others):
        invalidate(own + others)


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.streams, self.mode = [], {}, GLOBAL


def current():
    if not _thread.contexts:
        raise Refusal("INVALID_CONTEXT")
    return _thread.contexts[-1]


_thread = _Thread()
_contexts = [Context(0), Context(1)]


@dataclass
class Allocation:
    pointer: int
    size: int
    index: int
    kind: str  # "device", "pool" or "pinned"
    data: int  # where the host has the bytes
    memory: object = field(repr=False)
    live: bool = True

    def release(self):
        self.live = False
        del _allocations[self.pointer]


def allocate(size, index, kind):
    pinned = kind == "pinned"
    rivals = [each for each in _allocations.values() if (each.kind == "pinned") == pinned]
    if not size:
        raise Refusal("INVALID_VALUE")
    if size + sum(each.size for each in rivals if pinned or each.index == index) > CAPACITY:
        raise Refusal("OUT_OF_MEMORY")
    memory = ctypes.c_char.from_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    data = ctypes.addressof(memory)
    ctypes.memset(data, 0xA5, min(size, 4 << 20))  # new memory is not clear
    allocation = Allocation(data if pinned else next(_device_pointers), size, index, kind, data, memory)
    _allocations[allocation.pointer] = allocation
    return allocation


def allocation_at(pointer):
    return next((each for each in [*_allocations.values()] if 0 <= int(pointer) - each.pointer < each.size), None)


def allocated(pointer, *kinds):
    if not (found := _allocations.get(int(pointer))) or found.kind not in kinds:
        raise Refusal("INVALID_VALUE")
    return found


def locate(pointer, size, on_device):
    """The allocation that has these bytes, which is None for pageable memory; and where the host has them."""
    pointer, found = int(pointer), allocation_at(pointer)
    if on_device != bool(found and found.kind != "pinned") or (found and pointer + size > found.pointer + found.size):
        raise Refusal("INVALID_VALUE")
    return found, found.data + pointer - found.pointer if found else pointer


def access(action, *allocations):
    """`action`, unless its memory is gone by its turn. No free waits for queued work, since a driver's need not."""

    def checked():
        if dead := [each for each in allocations if each and not each.live]:
            fault(f"queued work uses {dead[0]}, which was freed, or is not allocated yet")
        else:
            action()

    return checked


def copy(dst, src, size, stream, to_device=True, from_device=True):
    (target, to), (source, start) = locate(dst, size, to_device), locate(src, size, from_device)
    stream = Stream.find(stream)
    if not source:  # pageable memory is read before the call returns
        start = ctypes.string_at(start, size)
    work = stream.enqueue(access(lambda: ctypes.memmove(to, start, size), target, source))
    return None if target else work  # and written before it returns


def function(body=None, *, results=0):
    """Make `body` a function of the driver. If it returns `Work`, the call waits for that."""
    if body is None:
        return functools.partial(function, results=results)
    name = body.__name__

    @functools.wraps(body)
    def call(*args):
        try:
            with _lock:
                calls[name] += 1
                if code := _failures.pop((name, calls[name]), 0):
                    return cu.CUresult(code), *[None] * results
                if _initialized_in != os.getpid() and name not in ("cuInit", "cuDriverGetVersion"):
                    raise Refusal("NOT_INITIALIZED")
                result = body(*args)
        except Refusal as refusal:
            return getattr(cu.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results
        if isinstance(result, Work):
            result.finish()
        return cu.CUresult.CUDA_SUCCESS, *(result if results > 1 else [result] * results)

    _functions[name] = call
    return call


# Devices and contexts


@function
def cuInit(flags):
    global _initialized_in
    if _initialized_in not in (None, os.getpid()):
        raise Refusal("NOT_INITIALIZED")
    _initialized_in = os.getpid()


@function(results=1)
def cuDriverGetVersion():
    return 13000


@function(results=1)
def cuDeviceGetCount():
    return len(_contexts)


@function(results=1)
def cuDeviceGet(index):
    if index not in range(len(_contexts)):
        raise Refusal("INVALID_DEVICE")
    return cu.CUdevice(index)


@function(results=1)
def cuDeviceGetName(length, device):
    return b"Fake GPU".ljust(length, b"\0")


@function(results=1)
def cuDeviceTotalMem(device):
    return CAPACITY


@function(results=1)
def cuDeviceGetAttribute(attribute, device):
    return ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@function(results=1)
def cuDeviceCanAccessPeer(device, peer):
    return int(int(device) != int(peer))


@function(results=1)
def cuDevicePrimaryCtxRetain(device):
    return cu.CUcontext(_contexts[int(device)].handle)


@function(results=1)
def cuCtxGetCurrent():
    return cu.CUcontext(current().handle if _thread.contexts else 0)


@function
def cuCtxSetCurrent(context):
    _thread.contexts[-1:] = [Context.find(context)] if int(context) else []


@function
def cuCtxPushCurrent(context):
    _thread.contexts.append(Context.find(context))


@function(results=1)
def cuCtxPopCurrent():
    current()
    return cu.CUcontext(_thread.contexts.pop().handle)


@function
def cuCtxEnablePeerAccess(peer, flags):
    if Context.find(peer) in current().peers:
        raise Refusal("PEER_ACCESS_ALREADY_ENABLED")
    current().peers.add(Context.find(peer))


@function
def cuCtxSynchronize():
    if captures := current().captures():  # in every mode
        invalidate(captures)
    return Work(after=[stream.last for stream in current().busy])


# Memory


@function(results=1)
def cuMemAlloc(size):
    refuse_if_unsafe()
    return cu.CUdeviceptr(allocate(size, current().index, "device").pointer)


@function
def cuMemFree(pointer):
    refuse_if_unsafe()
    allocated(pointer, "device", "pool").release()


@function(results=1)
def cuMemHostAlloc(size, flags):
    refuse_if_unsafe()
    return allocate(size, current().index, "pinned").pointer


@function
def cuMemFreeHost(pointer):
    refuse_if_unsafe()
    allocated(pointer, "pinned").release()


@function(results=1)
def cuMemPoolCreate(properties):
    return cu.CUmemoryPool(Pool(properties.location.id).handle)


@function(results=1)
def cuMemAllocFromPoolAsync(size, pool, stream):
    stream = Stream.find(stream)
    stream.check()
    allocation = allocate(size, Pool.find(pool).index, "pool")
    allocation.live = False
    stream.enqueue(lambda: setattr(allocation, "live", True))
    return cu.CUdeviceptr(allocation.pointer)


@function
def cuMemFreeAsync(pointer, stream):
    Stream.find(stream).enqueue(access((allocation := allocated(pointer, "pool")).release, allocation))


def describe(pointer):
    """The attributes of a pointer, all 0 if the driver does not know it."""
    found = allocation_at(pointer)
    has_context = found and found.kind != "pool"
    return {
        "CONTEXT": cu.CUcontext(_contexts[found.index].handle if has_context else 0),
        "MEMORY_TYPE": (1 if found.kind == "pinned" else 2) if found else 0,
        "DEVICE_ORDINAL": found.index if found else 0,
        "RANGE_START_ADDR": cu.CUdeviceptr(found.pointer if found else 0),
        "RANGE_SIZE": found.size if found else 0,
        "IS_MANAGED": False,
    }


@function(results=1)
def cuPointerGetAttribute(attribute, pointer):
    if not allocation_at(pointer):
        raise Refusal("INVALID_VALUE")
    return describe(pointer)[attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_")]


@function(results=1)
def cuPointerGetAttributes(count, attributes, pointer):
    described = describe(pointer)
    return [described[each.name.removeprefix("CU_POINTER_ATTRIBUTE_")] for each in attributes[:count]]


@function
def cuMemcpyHtoDAsync(dst, src, size, stream):
    copy(dst, src, size, stream, from_device=False)


@function
def cuMemcpyDtoHAsync(dst, src, size, stream):
    return copy(dst, src, size, stream, to_device=False)


@function
def cuMemcpyDtoDAsync(dst, src, size, stream):
    copy(dst, src, size, stream)


@function
def cuMemcpyPeerAsync(dst, dst_context, src, src_context, size, stream):
    copy(dst, src, size, stream)


@function
def cuMemsetD8Async(dst, byte, size, stream):
    target, to = locate(dst, size, on_device=True)
    Stream.find(stream).enqueue(access(lambda: ctypes.memset(to, byte, size), target))


# Streams and events


@function(results=1)
def cuStreamCreate(flags):
    return cu.CUstream(Stream(current(), blocking=not int(flags) & 1).handle)


@function
def cuStreamDestroy(stream):
    del _objects[Stream.find(stream).handle]  # its work still runs


@function(results=1)
def cuStreamGetCtx(stream):
    return cu.CUcontext(Stream.find(stream).context.handle)


@function
def cuStreamSynchronize(stream):
    return Stream.find(stream).pending()


@function
def cuStreamQuery(stream):
    Stream.find(stream).pending().poll()


@function
def cuLaunchHostFunc(stream, callback, argument):
    Stream.find(stream).enqueue(lambda: callback(argument))


@function
def cuStreamWaitEvent(stream, event, flags):
    stream, event = Stream.find(stream), Event.find(event)
    stream.check()
    if not (capture := event.capture):
        if stream.capture and event.work and not int(flags):  # the flag makes the wait a node of the graph
            invalidate([stream.capture], "STREAM_CAPTURE_ISOLATION")
        stream.enqueue(after=[event.work] if event.work else [])
    elif capture not in _captures:
        raise Refusal("CAPTURED_EVENT")
    elif stream is stream.context.legacy:
        invalidate([capture], "STREAM_CAPTURE_IMPLICIT")
    elif stream.capture not in (None, capture):
        invalidate([capture, stream.capture], "STREAM_CAPTURE_MERGE")
    else:
        capture.streams.append(stream)
        stream.capture, stream.nodes = capture, stream.nodes | event.nodes


@function(results=1)
def cuEventCreate(flags):
    return cu.CUevent(Event().handle)


@function
def cuEventDestroy(event):
    del _objects[Event.find(event).handle]


@function
def cuEventRecord(event, stream):
    event, stream = Event.find(event), Stream.find(stream)
    if event.context is not stream.context:
        raise Refusal("INVALID_HANDLE")
    event.work, event.capture, event.nodes = stream.enqueue(), stream.capture, stream.nodes


@function
def cuEventSynchronize(event):
    return Event.find(event).pending()


@function
def cuEventQuery(event):
    Event.find(event).pending().poll()


# Capture


@function(results=1)
def cuThreadExchangeStreamCaptureMode(mode):
    before, _thread.mode = _thread.mode, int(mode)
    return cu.CUstreamCaptureMode(before)


@function
def cuStreamBeginCapture(stream, mode):
    stream = Stream.find(stream)
    if stream is stream.context.legacy:
        raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
    if stream.capture:
        raise Refusal("ILLEGAL_STATE")
    stream.capture = Capture(stream, int(mode))
    _captures.append(stream.capture)


@function(results=1)
def cuStreamIsCapturing(stream):
    stream = Stream.find(stream)
    if stream is stream.context.legacy and stream.context.captures(blocking_only=True):
        raise Refusal("STREAM_CAPTURE_IMPLICIT")  # which, from this call alone, invalidates nothing
    return cu.CUstreamCaptureStatus((1 if stream.capture.valid else 2) if stream.capture else 0)


@function(results=1)
def cuStreamEndCapture(stream):
    origin = Stream.find(stream)
    if not (capture := origin.capture):
        raise Refusal("ILLEGAL_STATE")
    if origin is not capture.streams[0]:
        invalidate([capture], "STREAM_CAPTURE_UNMATCHED")
    if capture.mode != RELAXED and capture.thread != threading.get_ident():
        invalidate([capture], "STREAM_CAPTURE_WRONG_THREAD")
    capture.nodes, joined = origin.nodes, all(each.nodes <= origin.nodes for each in capture.streams)
    _captures.remove(capture)
    for each in capture.streams:
        each.capture, each.nodes = None, frozenset()
    if not (capture.valid and joined):
        raise Refusal("STREAM_CAPTURE_UNJOINED" if capture.valid else "STREAM_CAPTURE_INVALIDATED")
    return cu.CUgraph(capture.handle)


@function(results=2)
def cuGraphGetNodes(graph, count=0):
    return [], len(Capture.find(graph).nodes)


# What `ctypes.CDLL("libcuda.so.1")` gives. Tests count and fail calls by the names that the simulator has for that.


def fail(name, nth, code):
    """Make the nth call of a function from now on return `code`, and do nothing."""
    with _lock:
        _failures[name.decode(), calls[name.decode()] + nth] = code


def write_pointer_attribute(result, attribute, pointer):
    """For the attributes that are C ints."""
    status, value = cuPointerGetAttribute(cu.CUpointer_attribute(attribute), pointer.value)
    ctypes.cast(result, ctypes.POINTER(ctypes.c_int))[0] = value or 0
    return int(status)


LIBRARY = SimpleNamespace(
    cuGetProcAddress_v2=None,
    cuLaunchHostFunc=lambda stream, *rest: cuLaunchHostFunc(stream.value or 0, *rest)[0],
    cuPointerGetAttribute=write_pointer_attribute,
    cudasimCalls=lambda name: calls[name.decode()],
    cudasimFail=fail,
)


def missing(name):
    def call(*args):
        raise NotImplementedError(f"the fake driver has no {name}")

    call.__name__ = name
    return call


def unlock_in_child():
    global _lock
    _lock = threading.RLock()


@functools.cache
def install():
    """Replace every function of the bindings, so that no call reaches a real driver."""

    class CDLL(ctypes.CDLL):
        def __new__(cls, name=None, *args, **options):
            return LIBRARY if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.CDLL = CDLL
    for name in filter(re.compile("cu[A-Z]").match, dir(cu)):
        setattr(cu, name, _functions.get(name) or missing(name))
    os.register_at_fork(after_in_child=unlock_in_child)
    warnings.filterwarnings("ignore", HOST_CONVERTS, RuntimeWarning)
