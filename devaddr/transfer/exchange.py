"""Sharing memory with other libraries: wrapping theirs, and exporting ours."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from devaddr import _core
from devaddr._core import Export, Storage, use_one
from devaddr.backends import cuda
from devaddr.backends.protocol import CUDA, HOST
from devaddr.dtypes import BYTE
from devaddr.errors import ArgumentError, DeviceError, DTypeError, Error, ShapeError, SharingError
from devaddr.layout.format import PERMUTED, PLAIN, Format, InferredFormat, as_shape, from_record
from devaddr.layout.layout import Layout, byte_layout, device_element, device_layout, may_overlap_itself
from devaddr.layout.pattern import Index
from devaddr.layout.views import strided
from devaddr.runtime import registry
from devaddr.runtime.device import state_of, timeline_for
from devaddr.runtime.residency import ManagedDevice
from devaddr.runtime.storage import NO_STRIDES, View
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.use import lend, pointer_now
from devaddr.transfer import dlpack, host, pytorch

_NO_ORDERING = -1
_PERMUTED = {4: ("NHWC", "HWCN"), 5: ("NDHWC", "DHWCN")}


def integer(name: str, value: Any) -> int:
    """The argument called `name`, as an integer that is not negative."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name}={value!r} is not an integer") from None
    if number < 0:
        raise ShapeError(f"{name}={number} is negative")
    return number


def check_aligned(address: int, layout: Layout, what: str, shown: int | None = None) -> None:
    if address % layout.dtype.alignment:
        given = what.format(address if shown is None else shown)
        raise ShapeError(
            f"{given} is not aligned for {layout.dtype}: it must be a multiple of {layout.dtype.alignment}"
        )


def wrap(
    pointer: int,
    layout: Layout,
    device: ManagedDevice,
    nbytes: int | None,
    owner: object,
    deleter: Callable[[int], object] | None,
) -> Storage:
    """The storage for `DeviceAddress.from_pointer`, whose arguments are checked here."""
    pointer = integer("ptr", pointer)
    nbytes = layout.nbytes if nbytes is None else integer("nbytes", nbytes)
    if nbytes < layout.nbytes:
        raise ShapeError(f"shape {layout.shape} of {layout.dtype} needs {layout.nbytes} bytes, but nbytes={nbytes}")
    if (nbytes and not pointer) or (pointer + nbytes) >> 64:
        raise ArgumentError(f"ptr={pointer:#x} is not the address of {nbytes} bytes")
    if deleter is not None and not callable(deleter):
        raise ArgumentError(f"deleter={deleter!r} is not callable")
    storage = _foreign(pointer, layout, device, nbytes, owner, deleter and partial(deleter, pointer))
    _follow_legacy_stream(storage)
    return storage


def _foreign(
    pointer: int,
    layout: Layout,
    device: ManagedDevice,
    nbytes: int,
    owner: object,
    deleter: Callable[[], object] | None,
) -> Storage:
    check_aligned(pointer, layout, "ptr={:#x}")
    memory = device.memory_of(device.backend.adopt(pointer, nbytes)) if nbytes and device.name != "cpu" else None
    return Storage.wrap(pointer, owner, memory, device, nbytes, deleter)


@cache
def _legacy_timelines(device: ManagedDevice) -> tuple[Timeline, ...]:
    """The timeline of the stream on which other libraries work by default, if the device has such a stream."""
    handle = dlpack.DEFAULT_STREAMS.get(device.backend.dlpack_type or 0)
    if handle is None or not device.adopts_streams:
        return ()
    timeline = device.adopt(handle)
    timeline.is_permanent = True
    return (timeline,)


def _follow_legacy_stream(storage: Storage) -> None:
    for timeline in _legacy_timelines(storage.device):
        storage.add_outside_stream(timeline)


def from_dlpack(producer: Any) -> View:
    if not hasattr(producer, "__dlpack__"):
        return _from_cuda_array_interface(producer)
    kind, index = dlpack.device_of(producer)
    is_torch = pytorch.is_tensor(producer)
    if not is_torch and type(producer) is not np.ndarray:
        host.warn_of_mask(producer)
    if is_torch and pytorch.is_lazy(producer):
        raise ArgumentError("the tensor is lazily conjugated or negated; call resolve_conj() and resolve_neg() first")
    device = registry.state("cpu") if kind == HOST else state_of(registry.from_dlpack(kind, index))
    timeline = device.default_timeline if kind in dlpack.DEFAULT_STREAMS else None
    if timeline:
        if dlpack.is_capturing():
            raise DeviceError("a CUDA graph is being captured, which an import cannot be part of; import it first")
        timeline.refuse_capture()
    view = _imported(device, *dlpack.unwrap(producer, timeline.queue if timeline else None), timeline)
    if is_torch:
        view.storage.set_write_notice(pytorch.write_notice(producer.detach()))
    return view


def _from_cuda_array_interface(producer: Any) -> View:
    if type(producer).__name__ == "PyCapsule":
        raise DTypeError("a capsule cannot say which stream to follow; pass the tensor that it was made from")
    if (interface := getattr(producer, "__cuda_array_interface__", None)) is None:
        raise DTypeError(f"{type(producer).__name__} has no __dlpack__; copy it with DeviceAddress.from_host")
    pointer, fields, stream = dlpack.from_cuda_array_interface(interface)
    device = registry.state(f"cuda:{cuda.device_of(pointer) if pointer else 0}")
    return _imported(device, producer, pointer, fields, None if stream is None else timeline_for(stream, device))


def _imported(
    device: ManagedDevice, owner: object, pointer: int, fields: dlpack.Fields, after: Timeline | None
) -> View:
    """A view of another library's tensor. Operations on it wait for the work that is now queued on `after`."""
    layout, start, read_only, overlaps_itself = _imported_layout(fields)
    if layout.nbytes and not pointer:
        raise SharingError(f"the tensor has no memory for its {layout.nbytes} bytes")
    storage = _foreign(pointer + start, layout, device, layout.reach[1], owner, None)
    view = View(storage, 0, layout)
    if after:  # an empty use() block records that work as the storage's last write
        with use_one(after, view.part(byte_layout(view.stop), 0), "rw"):
            pass
        after.record()  # an event recorded later would also cover work that is queued meanwhile
    if not device.on_host:
        _follow_legacy_stream(storage)
    if read_only or overlaps_itself or layout.element.packed:
        _, _, lanes, *_ = fields
        storage.read_only, view.read_only, storage.in_pairs = read_only, overlaps_itself, lanes == 2
    return view


@lru_cache(maxsize=4096)
def _imported_layout(fields: dlpack.Fields) -> tuple[Layout, int, bool, bool]:
    """The layout of a DLPack tensor, and three facts about it.

    They are the offset of its lowest byte from its pointer, whether it is marked read-only, and whether its elements
    may overlap.
    """
    found = dlpack.decode(fields)
    if found.dtype.bits == 4 and not found.packed:
        raise DTypeError(f"the tensor has a byte for each {found.dtype}; copy it with DeviceAddress.from_host")
    shape = as_shape(found.shape)
    if format := _format_of(shape, found.strides):
        return device_layout(shape, found.dtype, format), 0, found.read_only, False
    element = device_element(found.dtype)
    layout, start = strided(shape, element, tuple([step * element.step for step in found.strides]), 0)
    return layout, start, found.read_only, may_overlap_itself(shape, found.strides, 1)


def _format_of(shape: Index, strides: Index) -> Format | None:
    """The format that has these strides, in elements. Only a reordering of axes can, and only without gaps."""
    rank = len(shape)
    order = sorted(range(rank), key=lambda axis: -strides[axis])
    pattern = " ".join([*(f"a{axis}" for axis in range(rank)), "->", *(f"a{axis}" for axis in order)])
    for format in (
        PLAIN,
        *map(InferredFormat, _PERMUTED.get(rank, ())),
        from_record({"name": PERMUTED, "pattern": pattern}),
    ):
        ours = device_layout(shape, BYTE, format).logical_strides or ()
        if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, ours, strides)):
            return format
    return None


def _exported_shape(layout: Layout) -> tuple[Index, Index]:
    """The shape and strides to export: the logical shape if strides can describe it, or else the stored one.

    The strides count bytes, or nibbles for packed values.
    """
    strides = layout.logical_strides
    return (layout.stored_shape, layout.strides) if strides is None else (layout.shape, strides)


def dlpack_device(device: ManagedDevice) -> tuple[int, int]:
    if device.backend.dlpack_type is None:
        raise BufferError(f"the memory of {device.name} cannot be shared through DLPack")
    return device.backend.dlpack_type, device.backend.index


def copy_for_export(
    device: ManagedDevice, dl_device: tuple[int, int] | None, copy: bool | None
) -> ManagedDevice | None:
    """The device of the copy that a consumer asks for, if it asks for one."""
    if dl_device is None or tuple(dl_device) == (device.backend.dlpack_type, device.backend.index):
        return device if copy else None
    if tuple(dl_device) != (1, 0) or copy is False:
        raise BufferError(f"an address on {device.name} cannot be exported to DLPack device {dl_device}")
    return registry.state("cpu")


def to_dlpack(view: View, stream: Any, max_version: tuple[int, int] | None, copied: bool) -> object:
    storage, version = view.storage, tuple(max_version or (0, 8))
    device, read_only, versioned = storage.device, not view.is_writable, version >= (1,)
    fields = _exported_fields(view.layout, device, version, dlpack.READ_ONLY * read_only | dlpack.COPIED * copied)
    default = dlpack.DEFAULT_STREAMS.get(fields[0][0])
    stream = default if stream is None else stream
    if stream not in (default, _NO_ORDERING) and (default is None or not isinstance(stream, int) or stream <= 0):
        raise BufferError(f"stream={stream!r} is not a DLPack stream of {device.name}")
    if read_only and not versioned:
        raise BufferError("the address is read-only, which a capsule from before DLPack 1.0 cannot say")
    layout, (first, nibble) = view.layout, divmod(view.layout.offset, view.layout.element.per_byte)
    if not layout.in_c_order:
        # Looser than `View.check_usable`: strides in DLPack count elements, so they can describe packed values.
        if nibble or layout.logical_strides is None:
            raise BufferError(NO_STRIDES)
        view = view.part(byte_layout(view.stop - view.start), 0)
    legacy = _legacy_timelines(device)
    try:
        consumer = None if stream in (None, _NO_ORDERING) else timeline_for(stream, device)
    except Error as error:
        raise BufferError(str(error)) from None
    if consumer and consumer.is_foreign and not consumer.is_permanent:
        consumer.owner = dlpack.stream_object(stream, device.backend.index)
        consumer.is_permanent = consumer.owner is not None
    streams = (*legacy, consumer) if consumer else legacy
    fields = dlpack.in_pairs(fields) if storage.in_pairs else fields
    with lend(view, consumer) as pointer:
        return _core.wrap_dlpack(Export(storage, *streams), pointer + first, fields, versioned)


@lru_cache(maxsize=4096)
def _exported_fields(layout: Layout, device: ManagedDevice, version: tuple[int, ...], flags: int) -> tuple[Any, ...]:
    where, (type, more_flags), (shape, strides) = (
        dlpack_device(device),
        dlpack.describe(layout.dtype, version),
        _exported_shape(layout),
    )
    return where, type, shape, tuple(stride // layout.element.step for stride in strides), flags | more_flags


def cuda_array_interface(view: View) -> dict[str, Any]:
    storage, layout = view.storage, view.layout
    if storage.device.backend.dlpack_type != CUDA:
        raise AttributeError(f"an address on {storage.device.name} has no __cuda_array_interface__")
    if layout.dtype.numpy.type.__module__ != "numpy":
        raise AttributeError(f"__cuda_array_interface__ has no type string for {layout.dtype}; use DLPack")
    try:
        view.check_usable(writes=False)
    except ShapeError as error:
        raise AttributeError(str(error)) from None
    (shape, strides), read_only = _exported_shape(layout), not view.is_writable
    pointer = pointer_now(view)
    _follow_legacy_stream(storage)
    return {
        "version": 3,
        "shape": shape,
        "typestr": layout.dtype.numpy.str,
        "strides": None if strides == device_layout(shape, layout.dtype, PLAIN).strides else strides,
        "data": (pointer, read_only),
        "stream": None,  # PyTorch ignores this field, so `pointer_now` has waited for pending work
    }
