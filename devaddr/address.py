"""`DeviceAddress`: checks its arguments, and hands the work to `transfer/` and `runtime/`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, TypeVar

import numpy as np

from devaddr import dtypes
from devaddr._core import is_shape, use_all, use_one
from devaddr.dtypes import STRING, Array, DTypeLike, Overflow
from devaddr.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FormatError,
    ShapeError,
    SharingError,
    StateError,
)
from devaddr.layout import views
from devaddr.layout.arguments import as_integers, as_layout, cached_layout
from devaddr.layout.format import PLAIN, Format, FormatLike, ShapeLike, as_format, as_shape
from devaddr.layout.layout import Layout, is_c_order
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import Parts, Scaling, as_scaling, in_format
from devaddr.runtime import registry
from devaddr.runtime.device import Device, state_of, timeline_for
from devaddr.runtime.operation import run_now
from devaddr.runtime.registry import DeviceLike, device_of_stream
from devaddr.runtime.residency import ManagedDevice
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import Tier, View, add_owner
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.use import pointer_now
from devaddr.transfer import exchange, host, indexing, pickling, raw, strings
from devaddr.transfer.copying import copy_later, copy_now, upload_later
from devaddr.transfer.scaled import parts
from devaddr.transfer.scaled.transfer import ScaledTransfer
from devaddr.transfer.scaled.view import NO_BYTES, ScaledView, stored

if TYPE_CHECKING:
    from pathlib import Path

    from devaddr.files.atomic import PathLike

A = TypeVar("A", bound="DeviceAddress")

_new_view = View.of_new_storage  # bound once, since every operator calls it


class DeviceAddress:
    """A tensor's storage: device memory, with a logical shape, a dtype and a format.

    Memory is taken on first use, and goes back on `free()`, at the end of a `with` block, or with the last
    reference. Every operation, from any thread or stream, sees the result of those called before. A call that is
    refused changes nothing.

    An address that was never written reads as zeros, and a write of values sets the padding to zero. A raw write
    can leave anything in the padding: `write_bytes`, a write to a `view()`, a kernel that is given `use()` or `ptr`,
    or another library that the memory is exported to.

    Copies and pickles have memory of their own. With `location` "host" or "file" it starts offloaded, and may be
    larger than the device. With `shared`, it is on `cpu`, in memory that `multiprocessing` hands to another process
    with no copy.

    `addr[index]`, with NumPy's basic indices, is a view: an address on the same memory, in any format and tier.
    `addr[index] = x` writes an address, a host array or a scalar there, broadcast as in NumPy, and waits.

    With a `scaling`, `dtype` and `format` are those of the stored values. Writes then quantize, and reads give the real
    values, as float32 unless a dtype is asked for.
    """

    __slots__ = ("__weakref__", "_device", "_layout", "_name", "_nbytes", "_view")

    _layout: Layout  # the tensor's own; `_view.layout` differs for a view with gaps, and for strings
    _view: View | None  # None once freed. A string tensor's view is of its bytes, and each write replaces it

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        format: FormatLike = "DefaultFormat",
        *,
        device: DeviceLike = None,
        name: str | None = None,
        location: Literal["device", "host", "file"] = "device",
        shared: bool = False,
        scaling: Scaling | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"name={name!r} is not a string")
        try:  # `as_layout`, inlined to save a call
            layout = cached_layout(shape, dtype, format) if is_shape(shape) else as_layout(shape, dtype, format)
        except TypeError:
            layout = as_layout(shape, dtype, format)
        if scaling is not None:
            if shared:
                raise ArgumentError("a scaled address cannot be shared=True; from_parts joins parts that are")
            view = parts.new_view(registry.state(device), parts.new_layout(layout, scaling), name, location)
            self._adopt(view, layout, name)
            return
        if shared:
            self._adopt(_shared_view(type(self), layout, device, location), layout, name)
            return
        self._layout = layout
        self._device = state = state_of(device) if type(device) is Device else registry.state(device)
        own = strings.unwritten(layout) if layout.dtype is STRING else layout
        self._view = _new_view(state, own, name)
        self._name = name
        self._nbytes = own.nbytes
        if location != "device":
            strings.require_numeric(layout, "start offloaded")
            state.start_in(location, self._view.storage)

    @classmethod
    def empty(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike,
        format: FormatLike = "DefaultFormat",
        *,
        device: DeviceLike = None,
        name: str | None = None,
        location: Literal["device", "host", "file"] = "device",
        shared: bool = False,
        scaling: Scaling | None = None,
    ) -> Self:
        """A new address whose values are unspecified until they are written, as an operator's output is.

        Nothing is filled, unless the format has padding, which is zero here too.
        """
        if scaling is not None:
            return cls(
                shape, dtype, format, device=device, name=name, location=location, shared=shared, scaling=scaling
            )
        address = object.__new__(cls)  # quicker than `cls()`, which packs the keywords
        cls.__init__(address, shape, dtype, format, device=device, name=name, location=location, shared=shared)
        if address._layout.dtype is not STRING and not address._layout.has_padding:
            address._live().storage.needs_zeros = False
        return address

    def _adopt(self, view: View, layout: Layout, name: str | None) -> Self:
        """Set the fields of a new address, which becomes the owner of `view`."""
        self._view = view
        self._layout = layout
        self._device = view.storage.device
        self._name = name
        self._nbytes = view.nbytes if type(view) is ScaledView else view.layout.nbytes
        return self

    def _live(self) -> View:
        """The address's view. Raises if the address was freed."""
        if (view := self._view) is None:
            raise StateError("the address was freed")
        return view

    @classmethod
    def from_host(
        cls,
        array: Any,
        dtype: DTypeLike = None,
        format: FormatLike = "DefaultFormat",
        *,
        device: DeviceLike = None,
        name: str | None = None,
        overflow: Overflow = "warn",
        shared: bool = False,
        scaling: Scaling | None = None,
    ) -> Self:
        """A new address with the shape and the values of `array`, and by default its dtype."""
        source = array if type(array) is np.ndarray else np.asarray(host.as_array(array))
        if dtype is None:
            dtype = STRING if strings.holds_strings(source) else source.dtype
        if scaling is not None:
            address = cls(source.shape, dtype, format, device=device, name=name, shared=shared, scaling=scaling)
        elif shared:
            address = cls(source.shape, dtype, format, device=device, name=name, shared=True)
        else:  # the constructor of a subclass may not take `shared` or `scaling`
            address = cls(source.shape, dtype, format, device=device, name=name)
        address.sync_host_to_device(source, overflow=overflow)
        return address

    @classmethod
    def from_parts(
        cls,
        values: DeviceAddress,
        scaling: Scaling,
        scales: DeviceAddress,
        zero_points: DeviceAddress | None = None,
        tensor_scale: DeviceAddress | None = None,
        tensor_divisor: DeviceAddress | None = None,
    ) -> Self:
        """A scaled address on the memory of plain addresses, which are on one device, in any format and tier.

        `scales` and `zero_points` have an element for each block. `tensor_scale` multiplies every scale, and
        `tensor_divisor` divides it; either is one float32.
        """
        given = Parts(values, scales, zero_points, tensor_scale, tensor_divisor)
        for name, part in ({"values": values, "scales": scales} | given.named()).items():
            if not isinstance(part, DeviceAddress) or part.scaling:
                raise DTypeError(f"{name} must be a DeviceAddress with no scaling, not {part!r:.80}; see from_host")
        if as_scaling(scaling).format not in (PLAIN, scales.format):
            raise FormatError(f"the scaling has the format {scaling.format}, but scales is in {scales.format}")
        own = given.map(lambda part: (view := part._viewable()).part(view.layout, 0))
        joined = ScaledView.join(in_format(scaling, scales.format), own)
        own.map(add_owner)
        joined.handles = {
            name: part for name, part in given.named().items() if getattr(joined.parts, name) is getattr(own, name)
        }
        return _wrap(cls, joined, joined.stored_layout, values.name)

    @classmethod
    def from_pointer(
        cls,
        ptr: int,
        shape: ShapeLike,
        dtype: DTypeLike,
        format: FormatLike = "DefaultFormat",
        *,
        device: DeviceLike,
        nbytes: int | None = None,
        owner: object = None,
        deleter: Callable[[int], object] | None = None,
    ) -> Self:
        """Wrap memory that someone else allocated, and has finished writing.

        `owner` is kept alive, and `deleter(ptr)` is called once, after the last view and the last
        pending copy. If this raises, the memory stays the caller's.
        """
        layout = strings.require_numeric(as_layout(shape, dtype, format), "wrap a pointer")
        storage = exchange.wrap(ptr, layout, registry.state(device), nbytes, owner, deleter)
        return _wrap(cls, View(storage, 0, layout), layout, None)

    @classmethod
    def from_dlpack(cls, x: Any) -> Self:
        """Share a tensor of another library, with any strides. Channels-last strides become the format NHWC.

        The tensor lives until the address is freed and its last copy has ended. One with broadcast axes is read-only.
        An object that has only `__cuda_array_interface__` is taken too.
        """
        if isinstance(x, DeviceAddress):
            x._viewable()
            theirs = view_of(x)
            view = add_owner(theirs.part(theirs.layout, 0))
        else:
            view = exchange.from_dlpack(x)
        return _wrap(cls, view, raw.image_layout(view), None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, in NCHW or NCDHW order whatever the format."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of values, without padding."""
        return math.prod(self._layout.shape)

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The bytes from one element to the next along each logical axis, from the one at `ptr`.

        None where strides cannot say where the elements lie: in a blocked format, in most views of one, and for
        strings, packed 4-bit values and scaled addresses.
        """
        layout = (view := self._view or self._live()).layout
        has_none = layout.element.packed or self._layout.dtype is STRING or type(view) is ScaledView
        return None if has_none else layout.logical_strides

    @property
    def is_contiguous(self) -> bool:
        """Whether the values lie in logical order with no gaps, as in a C-contiguous array."""
        if type(self._view) is ScaledView and (values := self.values):
            return values.is_contiguous
        layout = self._layout if self._layout.dtype is STRING else self._live().layout
        strides = layout.logical_strides
        return 0 in layout.shape or (strides is not None and is_c_order(layout.shape, strides, layout.element.step))

    @property
    def device_shape(self) -> tuple[int, ...]:
        """The shape that lies in memory, padding included."""
        return self._layout.stored_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values on the device, as a dtype of NumPy or ml_dtypes."""
        return self._layout.dtype.numpy

    @property
    def format(self) -> Format:
        """How the values lie in memory. Without options, it compares equal to its name.

        That of a slice, a permutation, a reshape or a broadcast is DefaultFormat, the format of its `copy()`.
        """
        return self._layout.format

    @property
    def scaling(self) -> Scaling | None:
        """How its values share scales, or None. That of a view has the view's axes, unless the view cuts blocks."""
        view = self._view
        return (view.standalone[0] if view.standalone else view.scaling) if isinstance(view, ScaledView) else None

    @property
    def values(self) -> DeviceAddress | None:
        """The stored values of a scaled address, as a plain address on the same memory; else None."""
        return self._part("values")

    @property
    def scales(self) -> DeviceAddress | None:
        """One scale for each block, likewise. A view that cuts blocks has none of its own, and raises `ShapeError`."""
        return self._part("scales")

    @property
    def zero_points(self) -> DeviceAddress | None:
        """One zero point for each block, in the dtype of the values, if there are any."""
        return self._part("zero_points")

    @property
    def tensor_scale(self) -> DeviceAddress | None:
        """The float32 that multiplies every scale, if there is one."""
        return self._part("tensor_scale")

    @property
    def tensor_divisor(self) -> DeviceAddress | None:
        """The float32 that divides every scale, if there is one."""
        return self._part("tensor_divisor")

    def _part(self, name: str) -> DeviceAddress | None:
        """The address of one part of a scaled tensor. The same address is returned until it is freed."""
        if not isinstance(view := self._live(), ScaledView) or not (part := view.part_named(name)):
            return None
        handle: DeviceAddress | None = view.handles.get(name)
        if not (handle and handle._view):
            handle = view.handles[name] = address_of(add_owner(part.part(part.layout, 0)), raw.image_layout(part))
        return handle

    @property
    def device(self) -> Device:
        """The device that it belongs to, also while its data is offloaded."""
        device: Device = self._device.handle
        return device

    @property
    def nbytes(self) -> int:
        """The size on the device; for a view, that of its values. For strings it follows the last write."""
        return self._nbytes

    @property
    def name(self) -> str | None:
        """What errors, traces, dumps, a recorder and `memory_snapshot()` call it. Settable."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"name={name!r} is not a string")
        # Renaming a view does not rename the storage.
        if (view := self._view) and view.is_whole and view.storage.name == self._name:
            view.storage.name = name
            for part, own in view.parts.named().items() if isinstance(view, ScaledView) else ():
                own.storage.name = parts.name_of(part, name)
        self._name = name

    @property
    def evictable(self) -> bool:
        """Settable, and shared with its views. While it is False no limit moves the data, though `offload()` does."""
        return all(view.storage.evictable for view in stored(self._live()))

    @evictable.setter
    def evictable(self, evictable: bool) -> None:
        for view in stored(self._live()):
            view.storage.evictable = bool(evictable)

    @property
    def location(self) -> Literal["none", "device", "host", "file"]:
        """Where the data lies now: "device", "host" or "file"; "none" before the first use and after `free`."""
        storage = self._view and stored(self._view)[0].storage
        if not storage or not storage.nbytes or storage.freed or (storage.unwritten and not storage.has_device_memory):
            return "none"
        return storage.tier

    @property
    def ptr(self) -> int:
        """The device pointer, with the data in place and pending work done; 0 if there are no bytes.

        It stays valid until `free()` or an explicit `offload()`, so no memory limit evicts the address. Work
        through it is not ordered: for that, see `use`. A device without pointers raises `DeviceError`.
        """
        return pointer_now(self._live())

    def sync_host_to_device(
        self, array: Any, *, host_format: FormatLike | None = None, overflow: Overflow = "warn"
    ) -> None:
        """Write `array`, cast and laid out in one pass, and wait until it is there.

        `array` is anything that NumPy or DLPack can view. It has the logical shape, or else the device shape of
        `host_format`; nothing is broadcast. `overflow` is "warn", "ignore", "saturate" or "raise", and "raise"
        leaves the address unchanged.
        """
        view, layout = self._view or self._live(), self._layout
        if layout.dtype is STRING:
            self._write_strings(strings.image(array, layout, host_format), overflow, None)
        else:
            copy_now(view, host.view(array, layout.shape, host_format, view.layout.dtype, "the host array"), overflow)

    def sync_device_to_host(
        self,
        out: Any = None,
        *,
        dtype: DTypeLike = None,
        host_format: FormatLike | None = None,
        overflow: Overflow = "warn",
    ) -> Array:
        """Wait for earlier writes, and read the values into `out` or a new array, which is returned.

        They are in logical order, or else in `host_format`, and are cast to `dtype` or to that of `out`. `out`
        may have any strides. Offloaded data is read where it lies.
        """
        view, layout = self._live(), self._layout
        result: Array
        if layout.dtype is STRING:
            result = run_now(strings.reader(view, layout, out, dtype, host_format, overflow, None)).result
        else:
            result, target = host.target(view.layout, out, dtype, host_format)
            copy_now(target, view, overflow, out is None)
        return result

    def sync_device_to_device(self, src: DeviceAddress, *, overflow: Overflow = "warn") -> None:
        """Write the values of `src`, which has the same shape and any device, dtype and format, and wait.

        Views that overlap are copied as if through a temporary.
        """
        source = self._source(src)
        if self._layout.dtype is STRING:
            self._write_strings(source, overflow, None)
        else:
            copy_now(self._live(), source, overflow)

    def async_host_to_device(
        self,
        array: Any,
        *,
        host_format: FormatLike | None = None,
        overflow: Overflow = "warn",
        stream: object = None,
        hold: bool = False,
    ) -> Task[None]:
        """`sync_host_to_device` in the background. The caller may change `array` at once.

        With `hold=True` no snapshot is taken: `array` is kept alive and read-only until the copy
        ends. Other views of its memory are not protected.
        """
        view, layout, timeline = self._live(), self._layout, timeline_for(stream, self._device)
        if layout.dtype is STRING:
            return self._write_strings(strings.image(array, layout, host_format), overflow, timeline)
        held = host.as_array(array) if hold else None
        given = array if held is None else held
        source = host.view(given, layout.shape, host_format, view.layout.dtype, "the host array")
        return upload_later(view, source, overflow, timeline, held)

    def async_device_to_host(
        self,
        out: Any = None,
        *,
        dtype: DTypeLike = None,
        host_format: FormatLike | None = None,
        overflow: Overflow = "warn",
        stream: object = None,
    ) -> Task[Array]:
        """`sync_device_to_host` in the background. Leave `out` alone until the task has ended."""
        view, layout, timeline = self._live(), self._layout, timeline_for(stream, self._device)
        if layout.dtype is STRING:
            return submit(strings.reader(view, layout, out, dtype, host_format, overflow, timeline))
        result, target = host.target(view.layout, out, dtype, host_format)
        return copy_later(target, view, overflow, timeline, result, out is None)

    def async_device_to_device(
        self, src: DeviceAddress, *, overflow: Overflow = "warn", stream: object = None
    ) -> Task[None]:
        """`sync_device_to_device` in the background, on a stream of either device."""
        source, timeline = self._source(src), timeline_for(stream, self._device, src._device)
        if self._layout.dtype is STRING:
            return self._write_strings(source, overflow, timeline)
        return copy_later(self._live(), source, overflow, timeline)

    def _source(self, src: object) -> View:
        """The view of `src`, as the source of a copy into this address."""
        if not isinstance(src, DeviceAddress):
            raise DTypeError(f"src must be a DeviceAddress, not {type(src).__name__}; see sync_host_to_device")
        view, theirs, own = src._live(), src._layout, self._layout
        dtypes.check_cast(theirs.dtype, own.dtype)
        return view if theirs.shape == own.shape else source_of(src, own.shape, "src")

    @uninterrupted
    def _write_strings(self, image: View, overflow: Overflow, timeline: Timeline | None) -> Task[None]:
        view, task = strings.write(self._live(), image, overflow, timeline)
        if self._view is None:
            raise StateError("the address was freed")
        self._view, self._nbytes = view, view.layout.nbytes
        return task

    def write_bytes(self, data: Any, offset: int = 0) -> None:
        """Write device bytes as they are, padding and all, from any contiguous buffer, and wait."""
        raw.write(self._live(), host.as_bytes(data), exchange.integer("offset", offset))

    def read_bytes(self, offset: int = 0, nbytes: int | None = None) -> bytes:
        """Read device bytes as they are: `nbytes` of them, or all from `offset` on."""
        count = None if nbytes is None else exchange.integer("nbytes", nbytes)
        return raw.read(raw.part(self._live(), exchange.integer("offset", offset), count, "read_bytes"))

    def to(
        self,
        device: DeviceLike = None,
        *,
        dtype: DTypeLike = None,
        format: FormatLike | None = None,
        overflow: Overflow = "warn",
        scaling: Scaling | None = None,
    ) -> DeviceAddress:
        """The values in a new address; or this one, if nothing would change. None keeps what it has.

        With a `scaling` they are quantized. A `dtype` without one gives the real values of a scaled address.
        """
        is_laid_out = (view := self._live()).layout.in_c_order or format is None
        dtypes.check_overflow(overflow)
        now = self._layout
        target = self._device if device is None else _destination(device)
        layout = as_layout(now.shape, now.dtype if dtype is None else dtype, now.format if format is None else format)
        if scaling is not None or type(view) is ScaledView:
            wanted = parts.layout_for(view, layout, scaling, keeps_scaling=dtype is None)
            is_unchanged = (dtype is None and format is None and scaling is None) or parts.lies_as(view, wanted)
            return self if is_unchanged and target is self._device else self._copy(target, wanted, overflow)
        if target is self._device and layout.dtype is now.dtype and layout.format == now.format and is_laid_out:
            return self
        return self._copy(target, layout, overflow)

    def copy(self) -> DeviceAddress:
        """The values in new, dense memory on the device, in `format`: so a view's are in logical order.

        A scaled address keeps its parts, but a view that cuts blocks gives its real values, as float32.
        """
        view, layout = self._view, self._layout
        return self._copy(self._device, parts.layout_for(view, layout) if type(view) is ScaledView else layout)

    def _copy(self, device: ManagedDevice, layout: Layout | ScaledLayout, overflow: Overflow = "warn") -> DeviceAddress:
        copy = new_address(device, layout, self._name)
        if self._layout.dtype is STRING or copy._layout.dtype is STRING:
            copy.sync_device_to_device(self, overflow=overflow)
        else:
            copy_now(copy._live(), self._live(), overflow, fresh=True)
        return copy

    def view(
        self, shape: ShapeLike, dtype: DTypeLike = None, format: FormatLike = "DefaultFormat", *, offset: int = 0
    ) -> DeviceAddress:
        """An address on the same bytes, from `offset` on. It keeps them alive after this one is freed.

        `offset` counts bytes, and must be aligned for the dtype. A view that does not lie within this address
        is a `ShapeError`. Operations on views are ordered wherever their bytes overlap.
        """
        own = self._viewable()
        layout = strings.require_numeric(
            as_layout(shape, own.layout.dtype if dtype is None else dtype, format), "be a view"
        )
        start, storage = exchange.integer("offset", offset), own.storage
        raw.check_within(own, start, layout.nbytes, "view()")
        exchange.check_aligned(own.start + start + storage.is_foreign * storage.pointer, layout, "offset={}", start)
        storage.exposed = True
        return _wrap(DeviceAddress, add_owner(own.part(layout, start)), layout, None)

    def _viewable(self) -> View:
        """`_live()`, for the calls that a string tensor does not support."""
        if self._layout.dtype is STRING:
            strings.require_numeric(self._layout, "be viewed")
        return self._view or self._live()

    def _derive(self, operation: Callable[[Layout, Any], views.Placed], argument: object) -> DeviceAddress:
        """A new address on the same storage, with the layout that a function of `layout/views.py` returns."""
        own = self._viewable()
        layout, offset = operation(own.layout, argument)
        view = add_owner(own.part(layout, offset))
        layout = view.stored_layout if type(view) is ScaledView else layout.plain
        return object.__new__(DeviceAddress)._adopt(view, layout, None)

    def __getitem__(self, index: Any) -> DeviceAddress:
        return self._derive(views.select, index)

    def permute(self, *axes: SupportsIndex | Iterable[SupportsIndex]) -> DeviceAddress:
        """A view whose axis `i` is `axes[i]` of this address."""
        return self._derive(views.permute, as_integers("axes", axes))

    def reshape(self, *shape: SupportsIndex | Iterable[SupportsIndex]) -> DeviceAddress:
        """A view of the values, in logical order, in another shape. One size may be -1.

        Axes can be merged only where they are evenly spaced in memory. Otherwise this is a `ShapeError`, never a copy.
        """
        return self._derive(views.reshape, as_integers("sizes", shape))

    def broadcast_to(self, shape: ShapeLike) -> DeviceAddress:
        """A read-only view that repeats the values, by NumPy's rules."""
        repeated = self._derive(views.broadcast, as_shape(shape))
        repeated._live().read_only = True
        return repeated

    def __setitem__(self, index: Any, value: Any) -> None:
        own = self._viewable()
        layout, offset = views.select(own.layout, index)
        source = value._viewable() if isinstance(value, DeviceAddress) else host.of_any_shape(value, layout.dtype)
        if source.layout.shape != layout.shape:
            source = source.part(*views.stretch(source.layout, layout.shape))
        copy_now(own.part(layout, offset), source, "warn")

    def fill(self, value: Any, *, stream: object = None) -> Task[None]:
        """Set every value to a scalar, in the background."""
        view, timeline = self._viewable(), timeline_for(stream, self._device)
        source = host.of_any_shape(value, view.layout.dtype)
        if source.layout.shape:
            raise ShapeError(f"fill takes a scalar, not shape {source.layout.shape}; addr[...] = x broadcasts an array")
        _, scalar = host.target(source.layout, None, view.layout.dtype, None)
        copy_now(scalar, source, "warn")
        return copy_later(view, scalar.part(*views.broadcast(scalar.layout, self._layout.shape)), "warn", timeline)

    def index_copy(
        self,
        src: DeviceAddress,
        *,
        dst_index: Any = None,
        src_index: Any = None,
        axis: int = 0,
        overflow: Overflow = "warn",
        stream: object = None,
    ) -> Task[None]:
        """`self[dst_index] = src[src_index]` along one axis, as one operation in the background.

        The indices are sequences of integers on the host, and None is the whole axis. One that is out of range, or
        repeated in `dst_index`, is an `IndexError`. `src` has any device, tier, dtype and format.
        """
        if not isinstance(src, DeviceAddress):
            raise DTypeError(f"src must be a DeviceAddress, not {type(src).__name__}; see from_host and batch_copy")
        timeline = timeline_for(stream, self._device, src._device)
        own, theirs = self._viewable(), src._viewable()
        if type(own) is ScaledView or type(theirs) is ScaledView:
            pairs = indexing.scaled_pairs(own, theirs, dst_index, src_index, axis)
            return submit(ScaledTransfer(pairs, overflow, timeline))
        dst, source = indexing.ends(own, theirs, dst_index, src_index, axis)
        return copy_later(dst, source, overflow, timeline)

    def __len__(self) -> int:
        if not self._layout.shape:
            raise DTypeError("an address of shape () has no length")
        return self._layout.shape[0]

    def __iter__(self) -> Iterator[DeviceAddress]:
        return map(self.__getitem__, range(len(self)))

    __contains__ = None  # otherwise `in` would compare views with a value, and always say False

    def __bool__(self) -> bool:
        return True

    def use(self, stream: object = None, mode: Literal["r", "w", "rw"] = "rw") -> AbstractContextManager[Any]:
        """Yield the pointer for the caller's own kernels, launched on `stream` within the block.

        They run after earlier operations and before later ones, and the data stays in place. `mode` says
        whether they read ("r"), write ("w") or do both; readers do not wait for each other. On a device without
        pointers this yields a `backends.Position`. A view gives its first element; one without `strides` is a
        `ShapeError`, unless it is contiguous.
        """
        if mode not in ("r", "w", "rw"):
            raise ArgumentError(f"mode={mode!r} is not 'r', 'w' or 'rw'")
        timeline = self._device.default_timeline if stream is None else timeline_for(stream, self._device)
        return use_one(timeline, self._view or self._live(), mode)

    def offload(self, to: Literal["host", "file"] = "host") -> Task[None]:
        """Move the data to "host" or "file", with that of its views, after the operations already called.

        Reads and writes go on working there. Earlier values of `ptr` become invalid. If the move fails, the
        data stays where it was. Exported and foreign memory cannot move, and raises `StateError`.
        """
        if to not in ("host", "file"):
            raise ArgumentError(f"to={to!r} is not 'host' or 'file'; prefetch() brings data back")
        return self._move(to)

    def prefetch(self) -> Task[None]:
        """Bring offloaded data back to the device. Room for it is made before this returns."""
        return self._move("device")

    def _move(self, to: Tier) -> Task[None]:
        view = self._live()
        return parts.move(view, to) if isinstance(view, ScaledView) else self._device.move(view, to)

    @uninterrupted  # also its import, which Ctrl-C could leave half done for other threads
    def dump(self, path: PathLike, *, raw: bool = False, dtype: DTypeLike = None) -> Path:
        """Write a .npy file of the logical values, or with `raw` of the device bytes, and return its path.

        In a directory, the file is named after the address. It appears whole or not at all, and
        offloaded data stays where it is.
        """
        from devaddr.transfer import dumping  # slow to import

        return dumping.dump(self._live(), real_layout(self), self._name, path, bool(raw), dtype)

    def free(self) -> None:
        """Let go of the memory, which goes back once pending copies, views and exports are done with it.

        This does not wait, and may be repeated. Any later use of the data raises `StateError`.
        """
        view, self._view = self._view, None
        if view:
            view.storage.drop(view)
            if type(view) is ScaledView:
                view.release()

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(self, *error: object) -> None:
        self.free()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The logical values, in a new array, for `numpy.asarray`."""
        if copy is False:
            raise ArgumentError("reading an address always copies; numpy.from_dlpack shares CPU memory")
        try:
            return self.sync_device_to_host(dtype=dtype)
        except DTypeError:  # a cast that only NumPy has
            return self.sync_device_to_host().astype(dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The device's type and index in DLPack."""
        return exchange.dlpack_device(self._device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Share the memory: in the logical shape if the format only reorders axes, else the device shape.

        The consumer follows pending work, and keeps the memory alive and on the device. What cannot be exported
        is a `BufferError`.
        """
        if self._layout.dtype is STRING:
            raise BufferError("DLPack has no type for strings")
        if type(self._view) is ScaledView:
            raise SharingError(NO_BYTES)
        target = exchange.copy_for_export(self._device, dl_device, copy)
        source = self._copy(target, self._layout) if target else self
        stream = stream if source._device is self._device else None
        return exchange.to_dlpack(source._live(), stream, max_version, copied=source is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the interface, on CUDA, with pending work done. Its pointer is valid as long as `ptr` is."""
        if self._layout.dtype is STRING:
            raise AttributeError("__cuda_array_interface__ has no type for strings")
        if type(self._view) is ScaledView:
            raise AttributeError(NO_BYTES)
        return exchange.cuda_array_interface(self._live())

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state(self._live(), real_layout(self), self._name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if isinstance(reduced, str) or len(reduced) < 3:  # a subclass's own
            return reduced
        return *reduced[:2], pickling.for_protocol(reduced[2], operator.index(protocol)), *reduced[3:]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(*pickling.restore(state))

    def __copy__(self) -> DeviceAddress:
        return self.copy()

    def __deepcopy__(self, memo: object) -> DeviceAddress:
        return self.copy()

    def __repr__(self) -> str:
        layout = self._layout
        format = repr(layout.format.name if layout.format == layout.format.name else layout.format)
        name = "" if self._name is None else f", name={self._name!r}"
        name += f", scaling={self.scaling}" if self.scaling else ""
        state = f"location={self.location!r}" if self._view else "freed"
        return (
            f"DeviceAddress({layout.shape}, {layout.dtype.name!r}, {format}, device={str(self.device)!r}{name}, "
            f"nbytes={self.nbytes}, {state})"
        )


def use(
    stream: object = None, *, reads: Iterable[DeviceAddress] = (), writes: Iterable[DeviceAddress] = ()
) -> AbstractContextManager[tuple[Any, ...]]:
    """`DeviceAddress.use` for all of an operator's tensors at once. Yields their pointers, `reads` first.

    The kernels replace all of each address in `writes`; one that they update is in `reads` too. The addresses are
    on one device, and all stay there for the block.
    """
    used, device = [], None
    try:
        if isinstance(reads, DeviceAddress) or isinstance(writes, DeviceAddress):
            raise TypeError
        read = tuple(reads)
        for address in (*read, *writes):
            used.append(address._view or address._live())
            if address._device is not device and device is not None:
                raise DeviceError(f"the addresses are on {device.name} and {address._device.name}; to() moves one")
            device = address._device
    except (AttributeError, TypeError):
        raise ArgumentError("reads and writes are sequences of addresses, as in reads=(x,)") from None
    return use_all(timeline_for(stream, device or device_of_stream(stream)), used, len(read))


def address_of(view: View, layout: Layout | None = None, name: str | None = None) -> DeviceAddress:
    """A new address that owns `view`. A string tensor needs `layout`, since its view is of its bytes."""
    layout = view.stored_layout if type(view) is ScaledView else layout or view.layout
    return _wrap(DeviceAddress, view, layout, name)


def new_address(device: ManagedDevice, layout: Layout | ScaledLayout, name: str | None) -> DeviceAddress:
    """An unwritten address, plain or scaled, for a layout that has been checked already."""
    if isinstance(layout, Layout):
        own = strings.unwritten(layout) if layout.dtype is STRING else layout
        return object.__new__(DeviceAddress)._adopt(_new_view(device, own, name), layout, name)
    return address_of(parts.new_view(device, layout, name), name=name)


def view_of(address: DeviceAddress) -> View:
    """The address's view, for code that works on its bytes. A scaled address has none, and is refused."""
    if type(view := address._live()) is ScaledView:
        raise SharingError(NO_BYTES)
    return view


def end_of(address: DeviceAddress) -> View:
    """The address's view, as the source or the destination of a copy. It may be a `ScaledView`."""
    return address._live()


def source_of(address: DeviceAddress, shape: tuple[int, ...], role: str) -> View:
    """The address's view, as the source of a copy into `shape`. Only the shapes () and (1,) stand for each other."""
    view, layout = address._live(), address._layout
    if layout.shape == shape:
        return view
    if not host.both_scalars(layout.shape, shape):
        raise ShapeError(f"{role} has shape {layout.shape}, expected {shape}; nothing is broadcast or reshaped")
    return view if layout.dtype is STRING else view.part(*views.reshape(view.layout, shape))


def real_layout(address: DeviceAddress) -> Layout:
    """The layout of the values that a read returns: for a scaled address, float32 in logical order."""
    return view.layout.plain if type(view := address._view) is ScaledView else address._layout


def layout_of(address: DeviceAddress) -> Layout:
    return address._layout


def _wrap(cls: type[A], view: View, layout: Layout, name: str | None) -> A:
    """An instance of `cls` that owns `view`, made without calling `__init__`."""
    return cls.__new__(cls)._adopt(view, layout, name)


@uninterrupted  # also its import, which Ctrl-C could leave half done for other threads
def _shared_view(cls: type[DeviceAddress], layout: Layout, device: DeviceLike, location: str) -> View:
    from devaddr.transfer import sharing  # slow to import

    sharing.register_reducer(cls, DeviceAddress, reduce=_reduce_shared)  # a subclass's views are plain addresses
    return sharing.new_view(layout, device, location)


def _reduce_shared(address: DeviceAddress) -> Any:
    """How `multiprocessing` pickles an address: as a handle if its memory is shared, or else as a copy."""
    from devaddr.transfer import sharing

    handle = sharing.hand_over(address._live())
    return (_receive_shared, (type(address), handle, address._name)) if handle else address.__reduce_ex__(4)


def _receive_shared(cls: type[A], handle: Any, name: str | None) -> A:
    from devaddr.transfer import sharing

    sharing.register_reducer(cls, DeviceAddress, reduce=_reduce_shared)  # this process may send the address on
    return _wrap(cls, view := sharing.receive(handle), raw.image_layout(view), name)


def _destination(device: Any) -> ManagedDevice:
    """The device that `to` was given. PyTorch takes a dtype there too, so the error explains that mistake."""
    try:
        return registry.state(device)
    except DeviceError:
        for keyword, parse in (("dtype", dtypes.resolve), ("format", as_format)):
            try:
                parse(device)
            except Error:
                continue
            raise DeviceError(f"{device!r} is a {keyword}, not a device; pass it as {keyword}=") from None
        raise
