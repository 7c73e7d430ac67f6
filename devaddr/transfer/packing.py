"""`pack` and `unpack`: from host array to host array, on the engine that transfers use."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from devaddr import dtypes
from devaddr.dtypes import Array, DType, DTypeLike, Overflow
from devaddr.errors import DTypeError
from devaddr.layout.format import Format, FormatLike, ShapeLike, as_format, as_shape, stored_shape
from devaddr.layout.layout import Layout, c_strides
from devaddr.layout.pattern import Index
from devaddr.runtime.storage import View
from devaddr.transfer import host
from devaddr.transfer.copying import copy_now


def pack(
    array: Any, format: FormatLike, *, dtype: DTypeLike = None, out: Any = None, overflow: Overflow = "warn"
) -> Array:
    """Lay `array` out in `format`, cast to `dtype`, and return the result in the device shape.

    C0 follows the dtype of the result. 4-bit values take a byte each, as in every host array.
    """
    source = host.as_array(array)
    return _convert(source, source.shape, None, as_format(format), dtype, out, overflow)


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
    return _convert(host.as_array(array), as_shape(shape), as_format(format), None, dtype, out, overflow)


def _convert(
    source: Array, shape: Index, of: Format | None, to: Format | None, dtype: DTypeLike, out: Any, overflow: Overflow
) -> Array:
    if out is None:
        target = _numeric(source.dtype if dtype is None else dtype)
        # Checks the shape before the result is allocated.
        _layout("the array", shape, of, source.shape, source.strides, source.dtype)
        result = host.empty(shape if to is None else stored_shape(to, shape, target), target)
    else:
        result = host.as_out(out, dtype)
    dst = View.of_host_data(result, result, _layout("out", shape, to, result.shape, result.strides, result.dtype))
    src = View.of_host_data(source, source, _layout("the array", shape, of, source.shape, source.strides, source.dtype))
    copy_now(dst if result is out else host.with_notice(dst, out), src, overflow, out is None)
    return result if out is None else out


@lru_cache(maxsize=1024)
def _layout(role: str, shape: Index, format: Format | None, stored: Index, strides: Index, dtype: Any) -> Layout:
    given = None if strides == c_strides(stored, dtype.itemsize) else strides
    return host.layout(stored, given, dtype, as_shape(shape), format, _numeric(dtype), role)


def _numeric(spec: DTypeLike) -> DType:
    if (dtype := dtypes.resolve(spec)) is dtypes.STRING:
        raise DTypeError("strings have no layout to pack or unpack")
    return dtype
