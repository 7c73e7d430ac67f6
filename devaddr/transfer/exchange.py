"""Sharing memory with other libraries: wrapping theirs, and exporting ours."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from devaddr import _core
from devaddr.backends.protocol import HOST
from devaddr.dtypes import BYTE
from devaddr.errors import ArgumentError, DTypeError, Error, ShapeError
from devaddr.layout.format import PLAIN, Format, as_shape, from_record
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.pattern import Index
from devaddr.runtime import registry
from devaddr.runtime.allocator import Foreign
from devaddr.runtime.device import Device
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.guard import guarded
from devaddr.runtime.loan import borrow, pointer_now
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.storage import Region, Storage
from devaddr.runtime.threads import LOCK
from devaddr.transfer import dlpack

_NO_ORDERING = -1
_PERMUTED = {4: ("NHWC", "HWCN"), 5: ("NDHWC", "DHWCN")}


def integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name}={value!r} is not an integer") from None
    if number < 0:
        raise ShapeError(f"{name}={number} is negative")
    return number


def check_aligned(address: int, layout: Layout, what: str) -> None:
    alignment = layout.dtype.itemsize // (2 if layout.dtype.kind == "complex" else 1)
    if address % alignment:
        raise ShapeError(f"{what} is not aligned for {layout.dtype}: it must be a multiple of {alignment}")


def wrap(
    pointer: int,
    layout: Layout,
    device: Device,
    nbytes: int | None,
    owner: object,
    deleter: Callable[[int], object] | None,
) -> Storage:
    pointer = integer("ptr", pointer)
    nbytes = layout.nbytes if nbytes is None else integer("nbytes", nbytes)
    if nbytes < layout.nbytes:
        raise ShapeError(f"shape {layout.shape} of {layout.dtype} needs {layout.nbytes} bytes, but nbytes={nbytes}")
    if (nbytes and not pointer) or (pointer + nbytes) >> 64:
        raise ArgumentError(f"ptr={pointer:#x} is not the address of {nbytes} bytes")
    if deleter is not None and not callable(deleter):
        raise ArgumentError(f"deleter={deleter!r} is not callable")
    check_aligned(pointer, layout, f"ptr={pointer:#x}")
    buffer = device._backend.adopt(pointer, nbytes) if nbytes else None
    memory = device._memory_of(buffer) if nbytes else HostMemory(0)
    return Storage(device, nbytes, None, Foreign(memory, buffer, owner, deleter and partial(deleter, pointer)))


def from_dlpack(producer: Any) -> Region:
    if not hasattr(producer, "__dlpack__"):
        raise DTypeError(f"{type(producer).__name__} has no __dlpack__; copy it with DeviceAddress.from_host")
    if dlpack.is_lazy(producer):
        raise ArgumentError("the tensor is lazily conjugated or negated; call resolve_conj() and resolve_neg() first")
    kind, index = dlpack.device_of(producer)
    device = registry.device("cpu") if kind == HOST else registry.from_dlpack(kind, index)
    stream = device.default_stream
    found = dlpack.unwrap(producer, stream.handle if kind in dlpack.DEFAULT_STREAMS else None)
    if found.dtype.bits == 4 and not found.packed:
        raise DTypeError(f"the tensor has a byte for each {found.dtype}; copy it with DeviceAddress.from_host")
    shape = as_shape(found.shape)
    layout = device_layout(shape, found.dtype, _format_of(shape, found.strides))
    region = Region(wrap(found.pointer, layout, device, None, found.owner, None), 0, layout)
    with borrow(region, stream, "rw"):  # whoever comes next follows what the producer made the stream wait for
        region.storage.read_only = found.read_only
    return region


def _format_of(shape: Index, strides: Index) -> Format:
    """The format that has these strides, in elements. Only a reordering of axes can."""
    rank = len(shape)
    order = sorted(range(rank), key=lambda axis: -strides[axis])
    pattern = " ".join([*(f"a{axis}" for axis in range(rank)), "->", *(f"a{axis}" for axis in order)])
    for format in (PLAIN, *map(Format, _PERMUTED.get(rank, ())), from_record({"name": "Permuted", "pattern": pattern})):
        ours = device_layout(shape, BYTE, format).logical_strides or ()
        if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, ours, strides)):
            return format
    raise ShapeError(
        f"a tensor of shape {shape} with strides {strides} is not dense, so an address cannot share it; "
        "make it contiguous, or copy it with DeviceAddress.from_host"
    )


@guarded
def _export(storage: Storage) -> Finalizer:
    """What keeps a storage alive, and in place, for a consumer."""
    with LOCK:
        storage.share()
        storage.exports += 1
        storage.refile()
    return Finalizer(partial(_end_export, storage))


def _end_export(storage: Storage) -> None:
    with LOCK:
        storage.exports -= 1
        storage.refile()
        if storage.block:
            storage.block.shared = True
    storage.drop()


def _exported_shape(layout: Layout) -> tuple[Index, Index]:
    """With strides in the layout's unit: the logical shape where strides can say it, else the stored."""
    strides = layout.logical_strides
    return (layout.stored_shape, layout.strides) if strides is None else (layout.shape, strides)


def dlpack_device(device: Device) -> tuple[int, int]:
    if device._backend.dlpack_type is None:
        raise BufferError(f"the memory of {device} cannot be shared through DLPack")
    return device._backend.dlpack_type, device._backend.index


def copy_for_export(device: Device, dl_device: tuple[int, int] | None, copy: bool | None) -> Device | None:
    """The device of the copy that a consumer asks for, if it asks for one."""
    if dl_device is None or tuple(dl_device) == (device._backend.dlpack_type, device._backend.index):
        return device if copy else None
    if tuple(dl_device) != (1, 0) or copy is False:
        raise BufferError(f"an address on {device} cannot be exported to DLPack device {dl_device}")
    return registry.device("cpu")


def to_dlpack(region: Region, stream: Any, max_version: tuple[int, int] | None, copied: bool) -> object:
    storage, layout = region.storage, region.layout
    where = dlpack_device(storage.device)
    version = tuple(max_version or (0, 8))
    versioned, (type, flags) = version >= (1,), dlpack.describe(layout.dtype, version)
    default = dlpack.DEFAULT_STREAMS.get(where[0])
    stream = default if stream is None else stream
    if stream not in (default, _NO_ORDERING) and (default is None or not isinstance(stream, int) or stream <= 0):
        raise BufferError(f"stream={stream!r} is not a DLPack stream of {storage.device}")
    if storage.read_only and not versioned:
        raise BufferError("the address is read-only, which a capsule from before DLPack 1.0 cannot say")
    try:
        consumer = None if stream in (None, _NO_ORDERING) else storage.device._stream(stream)
    except Error as error:
        raise BufferError(str(error)) from None
    with borrow(region, consumer, "r" if storage.read_only else "rw") as pointer:
        export = _export(storage)
    shape, strides = _exported_shape(layout)
    flags |= dlpack.READ_ONLY * storage.read_only | dlpack.COPIED * copied
    steps = [stride // layout.element.step for stride in strides]
    return _core.wrap_dlpack(export, (pointer, where, type, shape, steps, flags), versioned)


def cuda_array_interface(region: Region) -> dict[str, Any]:
    storage, layout = region.storage, region.layout
    if storage.device._backend.dlpack_type != dlpack.CUDA:
        raise AttributeError(f"an address on {storage.device} has no __cuda_array_interface__")
    if layout.dtype.numpy.type.__module__ != "numpy":
        raise AttributeError(f"__cuda_array_interface__ has no type string for {layout.dtype}; use DLPack")
    shape, strides = _exported_shape(layout)
    return {
        "version": 3,
        "shape": shape,
        "typestr": layout.dtype.numpy.str,
        "strides": None if strides == device_layout(shape, layout.dtype, PLAIN).strides else strides,
        "data": (pointer_now(region, exported=True), storage.read_only),  # it never says when it is done
        "stream": None,  # PyTorch ignores it, so the work is done already
    }
