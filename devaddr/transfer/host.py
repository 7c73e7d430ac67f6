"""Host arrays as the two ends of a transfer: what is accepted, and what is refused with which advice."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from devaddr import dtypes
from devaddr.backends.protocol import HOST
from devaddr.dtypes import Array, DType, DTypeLike
from devaddr.engine.memory import bytes_at
from devaddr.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    OutOfMemoryError,
    ShapeError,
    SharingError,
    warn,
)
from devaddr.layout.catalogue import MAX_RANK
from devaddr.layout.format import PLAIN, Format, FormatLike, as_format, stored_shape
from devaddr.layout.layout import Element, Layout, host_layout, may_overlap_itself
from devaddr.layout.pattern import Index
from devaddr.runtime.storage import View
from devaddr.transfer import dlpack, pytorch

_SCALARS = {bool, int, float, complex, str}
_ON_A_DEVICE = "the tensor is not in host memory; wrap it with DeviceAddress.from_dlpack, and copy that"
_LIKELY_FORMATS = {4: ("NHWC", "HWCN", "NC1HWC0", "FRACTAL_Z"), 5: ("NDHWC", "DHWCN", "NDC1HWC0")}


def as_array(given: Any) -> Array:
    """A view of whatever NumPy or DLPack can view; a new array only for lists and scalars."""
    if type(given) is np.ndarray:
        return given
    if isinstance(given, np.ndarray):
        warn_of_mask(given)
        return given
    if _is_tensor(given):
        return _from_tensor(given)
    is_on_gpu = dlpack.has_cuda_array_interface(given)
    if is_on_gpu and not hasattr(given, "__array__"):
        raise DeviceError(_ON_A_DEVICE)
    items = _viewed_items(given)
    try:
        array = np.asarray(items)
    except ValueError as error:
        raise ShapeError(f"the host data is not a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        if isinstance(error, Error):
            raise
        if is_on_gpu:
            raise DeviceError(_ON_A_DEVICE) from None
        raise DTypeError(f"NumPy cannot view the host data ({error}); stack a list of tensors first") from None
    guessed = given is None or isinstance(given, list | tuple | str | int)
    return _as_written(items, array) if guessed and array.size else array


def _as_written(given: object, array: Array) -> Array:
    """The Python values `given` in a dtype that holds them exactly, if NumPy's choice for `array` does not."""
    if array.dtype.kind not in "UO" and not (array.dtype == np.float64 and np.abs(array).max() >= 2.0**63):
        return array
    items = np.array(given, object).ravel().tolist()
    if array.dtype.kind == "f":  # NumPy turns a mix of int64 and uint64 values into floats
        if not all(isinstance(item, int | np.integer) for item in items):
            return array
        if min(items) < 0:
            raise DTypeError(f"no integer dtype holds both {min(items)} and {max(items)}; pass an array")
        return np.array(given, np.uint64)
    if all(isinstance(item, str) for item in items):
        try:  # fixed-width strings lose their trailing NULs
            return np.array(given, dtypes.STRING.numpy)
        except UnicodeEncodeError as error:
            raise DTypeError(f"a value is not a string that UTF-8 can hold: {error}") from None
    odd = next((item for item in items if np.asarray(item).dtype.kind == "O"), "a mix of strings and numbers")
    raise DTypeError(f"no dtype holds {odd!s:.80}; expected numbers of at most 64 bits, or strings alone")


def _is_tensor(given: object) -> bool:
    """Whether `given` should be viewed through DLPack. PyTorch's own `__array__` refuses bfloat16."""
    return hasattr(given, "__dlpack__") and (pytorch.is_tensor(given) or not hasattr(given, "__array__"))


def warn_of_mask(given: object) -> None:
    if isinstance(given, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())) and np.ma.is_masked(given):
        warn(RuntimeWarning("the mask of a masked array is ignored, and what lies under it is used; call filled()"))


def _viewed_items(given: Any, depth: int = 0) -> Any:
    """`given` with each tensor in its nested lists viewed as an array, so that the tensor's memory is checked."""
    if not isinstance(given, list | tuple):
        return as_array(given) if isinstance(given, np.ndarray) or pytorch.is_tensor(given) else given
    if depth > MAX_RANK:
        raise ShapeError(f"the host data is nested more than {MAX_RANK} deep")
    return given if set(map(type, given)) <= _SCALARS else [_viewed_items(item, depth + 1) for item in given]


def _from_tensor(tensor: Any) -> Array:
    pointer = pytorch.is_plain_class(tensor) and pytorch.host_pointer(tensor)
    if pointer and (dtype := pytorch.plain_dtype(tensor.dtype)):
        return _on_memory(pointer, tensor.detach(), tuple(tensor.shape), tensor.stride(), dtype)
    if dlpack.device_of(tensor)[0] != HOST:
        raise DeviceError(_ON_A_DEVICE)
    owner, pointer, fields = dlpack.unwrap(tensor)
    found = dlpack.decode(fields)
    if found.packed:
        raise DTypeError(f"packed {found.dtype} is not a host array; wrap it with DeviceAddress.from_dlpack")
    if not pointer and 0 not in found.shape:
        raise SharingError("the tensor has no memory for its values")
    array = _on_memory(pointer, owner, found.shape, found.strides, found.dtype)
    array.flags.writeable = not found.read_only
    return array


def _on_memory(pointer: int, owner: object, shape: Index, steps: Index, dtype: DType) -> Array:
    """An array on the memory at `pointer`, which keeps `owner` alive. `steps` are its strides, in elements."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    strides = tuple([step * dtype.itemsize for step in steps])
    start, stop = host_layout(shape, Element(dtype), PLAIN, strides).reach
    return np.ndarray(shape, dtype.numpy, bytes_at(pointer + start, stop - start, owner), -start, strides)


def as_bytes(data: Any) -> Array:
    """The bytes of a buffer or an array, in C order."""
    if isinstance(data, np.ndarray | np.generic) or _is_tensor(data):
        array = as_array(data)
        if array.dtype.hasobject:
            raise DTypeError(f"an array of dtype {array.dtype} holds references, not bytes")
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    try:
        view = memoryview(data)
    except TypeError:
        raise DTypeError(f"expected bytes, a buffer or an array, not {type(data).__name__}") from None
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)


def as_out(out: Any, dtype: DTypeLike) -> Array:
    """`out` as an array that can be written, of `dtype` if one is given."""
    if isinstance(out, np.ndarray):
        array = as_array(out)
    elif not _is_tensor(out):
        raise ArgumentError(f"out must be a NumPy array or a CPU tensor, not {type(out).__name__}")
    else:
        array = _from_tensor(out)
        if pytorch.is_lazy(out):
            raise ArgumentError("out is a lazily conjugated or negated tensor, whose memory holds other values")
    if not (flags := array.flags).writeable:
        raise ArgumentError("out is read-only")
    if dtype is not None and dtype is not array.dtype and dtypes.resolve(dtype) is not dtypes.resolve(array.dtype):
        raise DTypeError(f"out has dtype {array.dtype}, but dtype={dtypes.resolve(dtype)} was asked for")
    if not flags.c_contiguous and may_overlap_itself(array.shape, array.strides, array.itemsize):
        raise ArgumentError(f"the elements of out overlap: its strides are {array.strides} for shape {array.shape}")
    return array


def empty(shape: Index, dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype.numpy)
    except ValueError:
        raise ShapeError(f"shape {shape} of {dtype} is too large: its size overflows 63 bits") from None
    except MemoryError as error:
        raise OutOfMemoryError(f"no host memory for the result: {error}") from None


def view(given: Any, shape: Index, format: FormatLike | None, blocked_for: DType, role: str) -> View:
    """Host data as a tensor of logical `shape`, laid out in `format` with the C0 of `blocked_for`."""
    known = None if format is None else as_format(format)
    if type(given) is not np.ndarray:
        pointer = type(given) in pytorch.plain_classes and pytorch.host_pointer(given)
        if pointer and (own := pytorch.plain_dtype(given.dtype)):
            contiguous = layout(given.shape, None, own.numpy, shape, known, blocked_for, role)
            return View.of_host_data(pointer, given, contiguous)
        given = as_array(given)
    strides = None if given.flags.c_contiguous else given.strides
    return View.of_host_data(given, given, layout(given.shape, strides, given.dtype, shape, known, blocked_for, role))


def of_any_shape(given: Any, blocked_for: DType) -> View:
    """Host data, or a scalar, as a tensor of its own shape."""
    array = given if type(given) in pytorch.plain_classes and not given.is_nested else as_array(given)
    return view(array, tuple(array.shape), None, blocked_for, "the value")


def target(source: Layout, out: Any, dtype: DTypeLike, format: FormatLike | None) -> tuple[Array, View]:
    """The array that a read of a tensor with the layout `source` fills, `out` or a new one; and a view of it."""
    shape, own = source.shape, source.dtype
    if out is None:
        wanted = own if dtype is None else dtypes.resolve(dtype)
        dtypes.check_cast(own, wanted)
        out = array = empty(shape if format is None else stored_shape(as_format(format), shape, own), wanted)
    else:
        array = as_out(out, dtype)
    written = view(array, shape, format, own, "out")
    return out, written if out is array else with_notice(written, out)


def with_notice(written: View, out: object) -> View:
    """Return `written`, the view of `out`. If `out` is a PyTorch tensor, a write will increment its version."""
    if pytorch.is_tensor(out):
        written.storage.set_write_notice(pytorch.write_notice(out))
    return written


@lru_cache(maxsize=4096)
def layout(
    stored: Index,
    strides: Index | None,
    dtype: np.dtype[Any],
    shape: Index,
    format: Format | None,
    blocked_for: DType,
    role: str,
) -> Layout:
    """The layout of a host array of shape `stored` that holds a tensor of logical `shape` in `format`.

    `strides` is None for C order. `role` names the array in the error for a wrong shape.
    """
    stored, element = tuple(stored), _element(dtype)
    if element.dtype is dtypes.STRING:
        dtypes.check_cast(element.dtype, blocked_for)
    if format is None and stored == shape:
        return Layout(shape, PLAIN, element, strides, blocked_for)
    for c0_of in (blocked_for, element.dtype):  # `pack` takes C0 from the array's own dtype, so accept that too
        expected = shape if format is None else stored_shape(format, shape, c0_of)
        if stored == expected or both_scalars(stored, expected):
            return Layout(shape, format or PLAIN, element, strides, c0_of)
    raise _shape_error(stored, shape, format, blocked_for, role)


@lru_cache(maxsize=256)
def _element(dtype: np.dtype[Any]) -> Element:
    own = dtypes.resolve(dtype)
    return Element(own, swapped=not dtype.isnative and own.itemsize > 1)


def both_scalars(a: Index, b: Index) -> bool:
    """Whether one shape is () and the other (1,), which a copy treats as equal."""
    return {a, b} == {(), (1,)}


def _shape_error(stored: Index, shape: Index, format: Format | None, dtype: DType, role: str) -> ShapeError:
    if format is not None:
        expected = format.device_shape(shape, dtype)
        return ShapeError(f"{role} has shape {stored}, expected {expected}: shape {shape} in {format}")
    message = f"{role} has shape {stored}, expected {shape}"
    for name in (*_LIKELY_FORMATS.get(len(shape), ()), "FRACTAL_NZ"):
        if Format(name).device_shape(shape, dtype) == stored:
            return ShapeError(f'{message}; if it is laid out as {name}, pass host_format="{name}"')
    return ShapeError(f"{message}; nothing is broadcast or reshaped")
