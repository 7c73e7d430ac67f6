"""`load_weights`: a checkpoint read onto a device, and converted on the way."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from devaddr import dtypes
from devaddr.address import DeviceAddress, address_of
from devaddr.dtypes import STRING, Array, DTypeLike
from devaddr.errors import DTypeError, naming, warn
from devaddr.files import quantized
from devaddr.files.atomic import PathLike
from devaddr.files.checkpoints import Scaled, Stored, read_checkpoint
from devaddr.layout.format import FormatLike, as_format
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import Scaling, as_scaling
from devaddr.names import Names, name_filter
from devaddr.runtime import registry
from devaddr.runtime.extent import Extent
from devaddr.runtime.memory import FileMemory
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.residency import ManagedDevice
from devaddr.runtime.signals import allow_interrupt, uninterrupted
from devaddr.runtime.storage import View, in_slabs
from devaddr.transfer import overflow, raw
from devaddr.transfer.copying import copy_silently
from devaddr.transfer.entries import file_view
from devaddr.transfer.scaled.parts import layout_for, new_view
from devaddr.transfer.scaled.view import ScaledView

T = TypeVar("T")
Choice: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Any]

_SMALL = 256 << 10  # bytes: up to here, a second copy costs less than a mapping does


class Loaded(dict[str, DeviceAddress]):
    """It has the checkpoint's metadata, which a save keeps. Its copies and pickles are plain dicts."""

    metadata: dict[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def load_weights(
    path: PathLike,
    *,
    device: DeviceLike = None,
    dtype: DTypeLike | Choice = None,
    format: FormatLike | Choice | None = None,
    names: Names = None,
    scaling: Scaling | Choice | None = None,
) -> dict[str, DeviceAddress]:
    """Read a safetensors file, an `.index.json` or a model's folder, converting each tensor on the way.

    `dtype` applies to float tensors only. With a `scaling`, float tensors of two or more axes are quantized to `dtype`.
    `dtype`, `format` and `scaling` may be functions of `(name, shape, dtype)`, where None keeps what the file has.
    `names` are globs or compiled regular expressions, and only the tensors that they match are read.

    The dict has `.metadata`. Another tool's quantized checkpoint gives its raw tensors; or with a `dtype` or a
    `scaling`, its weights' real values converted. A tensor that is not converted keeps the file open: while it is
    unchanged, an offload writes nothing, and it is read from that file again.
    """
    target, is_wanted, listing = registry.state(device), name_filter(names), read_checkpoint(os.fsdecode(path))
    joined = quantized.join(listing, foreign=dtype is not None or scaling is not None)
    tensors = {name: each for name, each in joined.tensors.items() if is_wanted(name)}
    layouts = _choose_layouts(tensors, joined.unscaled | joined.for_activations, dtype, format, scaling)
    if not joined.unscaled.isdisjoint(tensors):
        warn(RuntimeWarning(f"{joined.warning}, so they keep their dtypes and are not scaled"))
    addresses, overflowed = _load_all(tensors, layouts, target)
    if overflowed:
        warn(overflow.in_tensors(overflowed))
    (loaded := Loaded(addresses)).metadata = listing.metadata
    return loaded


def _choose_layouts(
    tensors: Mapping[str, Stored | Scaled], kept: set[str], dtype: object, format: object, scaling: object
) -> dict[str, Layout | ScaledLayout]:
    """What each tensor is to become. Every choice is checked before any data is read."""
    dtype_of, format_of = _as_function(dtype, dtypes.resolve), _as_function(format, as_format)
    scaling_of, layouts = _as_function(scaling, as_scaling), {}
    dtype_is_of_values = scaling is not None and not _is_function(dtype)
    least_rank = max(len(scaling.block), 2) if isinstance(scaling, Scaling) else 0
    with naming("tensor") as subject:
        for name, tensor in tensors.items():
            subject.which, is_scaled = name, isinstance(tensor, Scaled)
            old = tensor.parts.values.layout if isinstance(tensor, Scaled) else tensor.layout
            is_real = (is_scaled or old.dtype.kind == "float") and name not in kept
            into = scaling_of(name, old) if is_real and len(old.shape) >= least_rank else None
            to = dtype_of(name, old) if is_real and (into or not dtype_is_of_values) else None
            laid_out = format_of(name, old) if old.dtype is not STRING else None
            new = device_layout(old.shape, to or old.dtype, laid_out or old.format)
            dtypes.check_cast(old.dtype, new.dtype)
            if tensor.is_quantized and not (into or new.dtype is old.dtype or new.dtype.is_float):
                raise DTypeError(f"its real values would be truncated to {to}; scaling= stores integers with scales")
            layouts[name] = (
                layout_for(_source(tensor), new, into, keeps_scaling=new.dtype is old.dtype)
                if into or is_scaled
                else new
            )
    return layouts


def _is_function(choice: object) -> bool:
    return callable(choice) and not isinstance(choice, type)  # numpy.float16 is callable too


def _as_function(choice: Any, resolve: Callable[[Any], T]) -> Callable[[str, Layout], T | None]:
    if not _is_function(choice):
        constant = None if choice is None else resolve(choice)
        return lambda name, layout: constant

    def choose(name: str, layout: Layout) -> T | None:
        chosen = choice(name, layout.shape, layout.dtype.numpy)
        return None if chosen is None else resolve(chosen)

    return choose


@uninterrupted
def _load_all(
    tensors: Mapping[str, Stored | Scaled], layouts: Mapping[str, Layout | ScaledLayout], device: ManagedDevice
) -> tuple[dict[str, DeviceAddress], list[str]]:
    """The addresses, and the names of those whose cast overflowed."""
    sizes = {
        name: _source(tensors[name]).layout.nbytes if layout.dtype is STRING else layout.nbytes
        for name, layout in layouts.items()
        if isinstance(layout, Layout)
    }
    storages, spare = in_slabs(device, sizes), np.empty(_SMALL, np.uint8)
    addresses, overflowed = {}, []
    with naming("tensor") as subject:
        for name, layout in layouts.items():
            allow_interrupt()
            subject.which = name
            view = raw.whole(next(storages), layout) if isinstance(layout, Layout) else new_view(device, layout, name)
            addresses[name] = address_of(view, layout if isinstance(layout, Layout) else None, name)
            if _load(view, tensors[name], spare):
                overflowed.append(name)
    return addresses, overflowed


def _source(tensor: Stored | Scaled) -> View:
    if isinstance(tensor, Scaled):
        return ScaledView.join(tensor.scaling, tensor.parts.map(_source))
    return file_view(FileMemory(tensor.region, 0), tensor.layout, tensor.region.nbytes)


def _load(dst: View, tensor: Stored | Scaled, spare: Array) -> bool:
    """Whether a value overflowed."""
    if isinstance(tensor, Scaled) or not tensor.region.nbytes:
        return copy_silently(dst, _source(tensor), "warn")
    layout, region = tensor
    is_copy = type(dst) is View and (
        layout.dtype is STRING or (layout.dtype is dst.layout.dtype and layout.same(dst.layout))
    )
    extent = Extent.draft(region, dst.storage.device.disk) if is_copy and region.checkpoint.stays_open else None
    file = extent or region  # a read of the extent takes its checksums
    if region.nbytes <= spare.size and layout.dtype is not STRING:
        file.read(0, data := spare[: region.nbytes])
        source = View.of_host_data(data, data, layout)
    else:
        source = file_view(FileMemory(file, 0), layout, region.nbytes)
    overflowed = copy_silently(dst, source, "warn", fresh=True)
    if extent:
        dst.storage.fall_back_on(extent)
    return overflowed
