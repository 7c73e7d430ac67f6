"""`pack` and `unpack`: from host array to host array, on the engine that transfers use."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from devaddr import dtypes
from devaddr.dtypes import Array, DType, DTypeLike, Overflow
from devaddr.engine import pointer
from devaddr.errors import DTypeError, warn
from devaddr.layout.format import FormatLike, ShapeLike, as_format, as_shape, rounds
from devaddr.runtime import trace
from devaddr.runtime.memory import Tensor
from devaddr.transfer import host
from devaddr.transfer import overflow as overflows
from devaddr.transfer.jobs import transfer_now
from devaddr.transfer.shortcut import Conversion, conversion

_PACK = object()  # in the place of the shape that `unpack` is given
_MOST_CHECKED = 1024
_checked: dict[object, Conversion] = {}  # by all that the checks of a call have looked at


def pack(
    array: Any, format: FormatLike, *, dtype: DTypeLike = None, out: Any = None, overflow: Overflow = "warn"
) -> Array:
    """Lay `array` out in `format`, cast to `dtype`, and return the result in the device shape.

    C0 follows the dtype of the result. 4-bit values take a byte each, as in every host array.
    """
    return _convert(array, format, _PACK, dtype, out, overflow)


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
    return _convert(array, format, shape, dtype, out, overflow)


def _convert(array: Any, format: FormatLike, shape: Any, dtype: DTypeLike, out: Any, overflow: Overflow) -> Array:
    """The checks take longer than a small tensor does, so a call that is like an earlier one skips them."""
    call: object = None
    if type(array) is type(out) is ndarray and out.flags.writeable and not trace.recording:
        options = type(format), format, shape, dtype, overflow  # a name is equal to a stored format of that name
        call = array.shape, array.strides, array.dtype, out.shape, out.strides, out.dtype, options
        try:
            known = _checked.get(call)
        except TypeError:  # a list, say
            call = known = None
        if known:
            program, low, high, cast = known
            if not low < pointer(out) - pointer(array) < high:
                if program.run(out, array, overflow == "saturate") and overflow == "warn":
                    warn(overflows.warning(*cast))
                return out
    result, dst, src = _ends(host.as_array(array), format, shape, dtype, out)
    transfer_now(dst, src, overflow, fresh=out is None)
    if call and overflow != "raise":
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        _checked[call] = conversion(src.layout, dst.layout)
    return result if out is None else out


def _ends(source: Array, format: FormatLike, shape: Any, dtype: DTypeLike, out: Any) -> tuple[Array, Tensor, Tensor]:
    """The result; and it and the source as tensors."""
    format = as_format(format)
    target, result = _target(source, dtype, out)
    if shape is _PACK:
        if result is None:
            result = host.empty(rounds(format, source.shape, target)[-1].result, target)
        dst = host.tensor(result, source.shape, format, target, "out")
        return result, dst, host.tensor(source, source.shape, None, target, "the array")
    sizes = as_shape(shape)
    src = host.tensor(source, sizes, format, dtypes.resolve(source.dtype), "the array")
    if result is None:
        result = host.empty(sizes, target)
    return result, host.tensor(result, sizes, None, target, "out"), src


def _target(source: Array, dtype: DTypeLike, out: Any) -> tuple[DType, Array | None]:
    result = None if out is None else host.as_out(out, dtype)
    target = dtypes.resolve(result.dtype if result is not None else source.dtype if dtype is None else dtype)
    if target is dtypes.STRING:
        raise DTypeError("strings have no layout to pack or unpack")
    return target, result
