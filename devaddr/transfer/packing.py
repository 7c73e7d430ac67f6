"""`pack` and `unpack`: from host array to host array, on the engine that transfers use."""

from __future__ import annotations

from typing import Any

from devaddr import dtypes
from devaddr.dtypes import Array, DType, DTypeLike, Overflow
from devaddr.errors import DTypeError
from devaddr.layout.format import FormatLike, ShapeLike, as_format, as_shape, stored_shape
from devaddr.transfer import host
from devaddr.transfer.copying import copy_now


def pack(
    array: Any, format: FormatLike, *, dtype: DTypeLike = None, out: Any = None, overflow: Overflow = "warn"
) -> Array:
    """Lay `array` out in `format`, cast to `dtype`, and return the result in the device shape.

    C0 follows the dtype of the result. 4-bit values take a byte each, as in every host array.
    """
    source, format = host.as_array(array), as_format(format)
    shape, (target, result) = as_shape(source.shape), _target(source, dtype, out)
    if result is None:
        result = host.empty(stored_shape(format, shape, target), target)
    dst, src = host.view(result, shape, format, target, "out"), host.view(source, shape, None, target, "the array")
    copy_now(dst, src, overflow, fresh=out is None)
    return result if out is None else out


def unpack(
    array: Any,
    format: FormatLike,
    shape: ShapeLike,
    *,
    dtype: DTypeLike = None,
    out: Any = None,
    overflow: Overflow = "warn",
) -> Array:
    """The inverse of `pack`: the values of logical `shape` that `array` holds in `format`."""
    source, format = host.as_array(array), as_format(format)
    shape, (target, result) = as_shape(shape), _target(source, dtype, out)
    src = host.view(source, shape, format, dtypes.resolve(source.dtype), "the array")
    if result is None:
        result = host.empty(shape, target)
    copy_now(host.view(result, shape, None, target, "out"), src, overflow, fresh=out is None)
    return result if out is None else out


def _target(source: Array, dtype: DTypeLike, out: Any) -> tuple[DType, Array | None]:
    result = None if out is None else host.as_out(out, dtype)
    target = dtypes.resolve(result.dtype if result is not None else source.dtype if dtype is None else dtype)
    if target is dtypes.STRING:
        raise DTypeError("strings have no layout to pack or unpack")
    return target, result
