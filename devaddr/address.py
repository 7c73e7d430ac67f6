"""`DeviceAddress`: checks its arguments, and hands the work to `transfer/` and `runtime/`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import STRING, Array, DTypeLike, Overflow
from devaddr.errors import ArgumentError, DeviceError, DTypeError, Error
from devaddr.layout.format import Format, FormatLike, ShapeLike, as_format, as_shape
from devaddr.layout.layout import Layout, device_layout
from devaddr.runtime import registry
from devaddr.runtime.device import Device
from devaddr.runtime.loan import borrow, pointer_now
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.storage import Location, Storage
from devaddr.runtime.task import Task
from devaddr.transfer import exchange, host, pickling, strings
from devaddr.transfer.contents import Contents, contents_for

if TYPE_CHECKING:
    from pathlib import Path

    from devaddr.files.atomic import PathLike


class DeviceAddress:
    """A tensor's storage: device memory, with a logical shape, a dtype and a format.

    Memory is taken on first use, and goes back on `free()`, at the end of a `with` block, or with the last
    reference. An address that was never written reads as zeros, and padding is always zero. Every operation,
    from any thread or stream, sees the result of those called before. A call that is refused changes nothing.
    Copies and pickles have memory of their own.
    """

    __slots__ = ("__weakref__", "_contents", "_name")

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        format: FormatLike = "DefaultFormat",
        *,
        device: DeviceLike = None,
        name: str | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"name={name!r} is not a string")
        layout = _layout(shape, dtype, format)
        self._contents = contents_for(Storage(registry.device(device), layout.nbytes, name), 0, layout)
        self._name = name

    @classmethod
    def _of(cls, contents: Contents, name: str | None = None) -> Self:
        address = cls.__new__(cls)
        address._contents, address._name = contents, name
        return address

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
    ) -> Self:
        """A new address with the shape and the values of `array`, and by default its dtype."""
        source = host.as_array(array)
        if dtype is None:
            dtype = STRING if strings.holds_strings(source) else source.dtype
        address = cls(source.shape, dtype, format, device=device, name=name)
        address.sync_host_to_device(source, overflow=overflow)
        return address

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
        layout = _numeric(_layout(shape, dtype, format), "wrap a pointer")
        storage = exchange.wrap(ptr, layout, registry.device(device), nbytes, owner, deleter)
        return cls._of(Contents(storage, 0, layout))

    @classmethod
    def from_dlpack(cls, x: Any) -> Self:
        """Share a dense tensor of another library. Channels-last strides become the format NHWC.

        The tensor lives until the address is freed and its last copy has ended. Gaps, negative strides and
        broadcast axes are a `ShapeError`; `from_host` copies such a tensor.
        """
        if isinstance(x, DeviceAddress):
            return cls._of(x.view(x.shape, format=x.format)._contents)
        return cls._of(Contents(*exchange.from_dlpack(x)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, in NCHW or NCDHW order whatever the format."""
        return self._contents.layout.shape

    @property
    def device_shape(self) -> tuple[int, ...]:
        """The shape that lies in memory, padding included."""
        return self._contents.layout.stored_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values on the device, as a dtype of NumPy or ml_dtypes."""
        return self._contents.layout.dtype.numpy

    @property
    def format(self) -> Format:
        """How the values lie in memory. Without options, it compares equal to its name."""
        return self._contents.layout.format

    @property
    def device(self) -> Device:
        """The device that it belongs to, also while its data is offloaded."""
        return self._contents.device

    @property
    def nbytes(self) -> int:
        """The size on the device. For strings it follows the last write."""
        return self._contents.nbytes

    @property
    def name(self) -> str | None:
        """What errors, traces, dumps and a recorder call it."""
        return self._name

    @property
    def location(self) -> Location:
        """Where the data lies now: "device", "host" or "file"; "none" before the first use and after `free`."""
        region = self._contents.region
        return region.storage.location if region else "none"

    @property
    def ptr(self) -> int:
        """The device pointer, with the data in place and pending work done; 0 if there are no bytes.

        It stays valid until `free()` or an explicit `offload()`, so no memory limit evicts the address. Work
        through it is not ordered: for that, see `use`. A device without pointers raises `DeviceError`.
        """
        return pointer_now(self._contents.live())

    def sync_host_to_device(
        self, array: Any, *, host_format: FormatLike | None = None, overflow: Overflow = "warn"
    ) -> None:
        """Write `array`, cast and laid out in one pass, and wait until it is there.

        `array` is anything that NumPy or DLPack can view. It has the logical shape, or else the device shape of
        `host_format`; nothing is broadcast. `overflow` is "warn", "ignore", "saturate" or "raise", and "raise"
        leaves the address unchanged.
        """
        self._contents.write(host.as_array(array), host_format, overflow)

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
        return self._contents.read(out, dtype, host_format, overflow)

    def sync_device_to_device(self, src: DeviceAddress, *, overflow: Overflow = "warn") -> None:
        """Write the values of `src`, which has the same shape and any device, dtype and format, and wait.

        Views that overlap are copied as if through a temporary.
        """
        self._contents.copy(_contents_of(src), overflow)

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
        on = self.device._stream(stream)
        return self._contents.write_later(host.as_array(array), host_format, overflow, on, hold)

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
        return self._contents.read_later(out, dtype, host_format, overflow, self.device._stream(stream))

    def async_device_to_device(
        self, src: DeviceAddress, *, overflow: Overflow = "warn", stream: object = None
    ) -> Task[None]:
        """`sync_device_to_device` in the background, on a stream of either device."""
        source = _contents_of(src)
        return self._contents.copy_later(source, overflow, self.device._stream(stream, source.device))

    def write_bytes(self, data: Any, offset: int = 0) -> None:
        """Write device bytes as they are, padding and all, from any contiguous buffer, and wait."""
        self._contents.write_bytes(host.as_bytes(data), exchange.integer("offset", offset))

    def read_bytes(self, offset: int = 0, nbytes: int | None = None) -> bytes:
        """Read device bytes as they are: `nbytes` of them, or all from `offset` on."""
        count = None if nbytes is None else exchange.integer("nbytes", nbytes)
        return self._contents.read_bytes(exchange.integer("offset", offset), count)

    def to(
        self,
        device: DeviceLike = None,
        *,
        dtype: DTypeLike = None,
        format: FormatLike | None = None,
        overflow: Overflow = "warn",
    ) -> DeviceAddress:
        """The values in a new address; or this one, if nothing would change. None keeps what it has."""
        self._contents.live()
        dtypes.check_overflow(overflow)
        now = self._contents.layout
        target = self.device if device is None else _destination(device)
        layout = _layout(now.shape, now.dtype if dtype is None else dtype, now.format if format is None else format)
        if (target, layout.dtype, layout.format) == (self.device, now.dtype, now.format):
            return self
        return self._copy(target, layout, overflow)

    def _copy(self, device: Device, layout: Layout, overflow: Overflow = "warn") -> DeviceAddress:
        copy = DeviceAddress(layout.shape, layout.dtype, layout.format, device=device, name=self._name)
        copy.sync_device_to_device(self, overflow=overflow)
        return copy

    def view(
        self, shape: ShapeLike, dtype: DTypeLike = None, format: FormatLike = "DefaultFormat", *, offset: int = 0
    ) -> DeviceAddress:
        """An address on the same bytes, from `offset` on. It keeps them alive after this one is freed.

        `offset` counts bytes, and must be aligned for the dtype. A view that does not lie within this address
        is a `ShapeError`. Operations on views are ordered wherever their bytes overlap.
        """
        own = _numeric(self._contents.layout, "be viewed")
        layout = _numeric(_layout(shape, own.dtype if dtype is None else dtype, format), "be a view")
        return DeviceAddress._of(self._contents.view(exchange.integer("offset", offset), layout))

    def use(self, stream: object = None, mode: Literal["r", "w", "rw"] = "rw") -> AbstractContextManager[Any]:
        """Yield the pointer for the caller's own kernels, launched on `stream` within the block.

        They run after earlier operations and before later ones, and the data stays in place. `mode` says
        whether they read ("r"), write ("w") or do both; readers do not wait for each other. On a device without
        pointers this yields a `backends.Position`.
        """
        return borrow(self._contents.live(), self.device._stream(stream), mode)

    def offload(self, to: Literal["host", "file"] = "host") -> Task[None]:
        """Move the data to "host" or "file", with that of its views, after the operations already called.

        Reads and writes go on working there. Earlier values of `ptr` become invalid. If the move fails, the
        data stays where it was. Exported and foreign memory cannot move, and raises `StateError`.
        """
        if to not in ("host", "file"):
            raise ArgumentError(f"to={to!r} is not 'host' or 'file'; prefetch() brings data back")
        return self.device._residency.offload(self._contents.live(), to)

    def prefetch(self) -> Task[None]:
        """Bring offloaded data back to the device. Room for it is made before this returns."""
        return self.device._residency.move(self._contents.live().storage, "device")

    def dump(self, path: PathLike, *, raw: bool = False, dtype: DTypeLike = None) -> Path:
        """Write a .npy file of the logical values, or with `raw` of the device bytes, and return its path.

        In a directory, the file is named after the address. It appears whole or not at all, and
        offloaded data stays where it is.
        """
        from devaddr.transfer import dumping  # slow to import

        return dumping.dump(self._contents, self._name, path, bool(raw), dtype)

    def free(self) -> None:
        """Let go of the memory, which goes back once pending copies, views and exports are done with it.

        This does not wait, and may be repeated. Any later use of the data raises `StateError`.
        """
        self._contents.free()

    def __enter__(self) -> Self:
        self._contents.live()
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
        return exchange.dlpack_device(self.device)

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
        if self._contents.layout.dtype is STRING:
            raise BufferError("DLPack has no type for strings")
        target = exchange.copy_for_export(self.device, dl_device, copy)
        source = self._copy(target, self._contents.layout) if target else self
        stream = stream if source.device is self.device else None
        return exchange.to_dlpack(source._contents.live(), stream, max_version, copied=source is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the interface, on CUDA, with pending work done. It does not keep the memory alive."""
        if self._contents.layout.dtype is STRING:
            raise AttributeError("__cuda_array_interface__ has no type for strings")
        return exchange.cuda_array_interface(self._contents.live())

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state(self._contents, self._name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._contents, self._name = pickling.restore(state)

    def __copy__(self) -> DeviceAddress:
        return self._copy(self.device, self._contents.layout)

    def __deepcopy__(self, memo: object) -> DeviceAddress:
        return self.__copy__()

    def __repr__(self) -> str:
        layout = self._contents.layout
        format = repr(layout.format.name if layout.format == layout.format.name else layout.format)
        name = "" if self._name is None else f", name={self._name!r}"
        state = f"location={self.location!r}" if self._contents.region else "freed"
        return (
            f"DeviceAddress({layout.shape}, {layout.dtype.name!r}, {format}, device={str(self.device)!r}{name}, "
            f"nbytes={self.nbytes}, {state})"
        )


def _layout(shape: ShapeLike, dtype: DTypeLike, format: FormatLike) -> Layout:
    return device_layout(as_shape(shape), dtypes.resolve(dtype), as_format(format))


def _destination(device: Any) -> Device:
    """The first argument of `to`, where PyTorch takes a dtype as well."""
    try:
        return registry.device(device)
    except DeviceError:
        for keyword, parse in (("dtype", dtypes.resolve), ("format", as_format)):
            try:
                parse(device)
            except Error:
                continue
            raise DeviceError(f"{device!r} is a {keyword}, not a device; pass it as {keyword}=") from None
        raise


def _numeric(layout: Layout, action: str) -> Layout:
    if layout.dtype is STRING:
        raise DTypeError(f"a string tensor cannot {action}: its size changes with each write")
    return layout


def _contents_of(src: object) -> Contents:
    if not isinstance(src, DeviceAddress):
        raise DTypeError(f"src must be a DeviceAddress, not {type(src).__name__}; see sync_host_to_device")
    return src._contents
