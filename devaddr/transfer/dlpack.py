"""DLPack's description of a tensor, to and from ours."""

from __future__ import annotations

import contextlib
import operator
import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from devaddr import _core, dtypes
from devaddr.backends.protocol import CUDA, HOST
from devaddr.dtypes import DType
from devaddr.errors import DTypeError, Error, SharingError
from devaddr.layout.layout import c_strides
from devaddr.layout.pattern import Index
from devaddr.transfer import pytorch

Fields: TypeAlias = tuple[int, int, int, Index, Index | None, int]  # type code, bits, lanes, shape, strides, flags

_ROCM = 10
_REFUSALS = BufferError, ValueError, TypeError, RuntimeError, AttributeError  # what libraries raise to refuse an export
# DLPack device types that we treat as another: pinned memory of CUDA and ROCm as the host's, and managed memory as
# CUDA's.
_SERVED_BY = {3: HOST, 11: HOST, 13: CUDA}
# The device types for which the standard says what a stream is, and the stream that None stands for.
DEFAULT_STREAMS = {CUDA: 1, _ROCM: 0}
READ_ONLY, COPIED, _PADDED = 1, 2, 4

_SMALL_FLOATS = (
    "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn",
)  # fmt: skip
_CODES = {
    **{f"int{bits}": (0, bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    **{name: (code, dtypes.resolve(name).bits) for code, name in enumerate(_SMALL_FLOATS, 7)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}
_NAMES = {code: name for name, code in _CODES.items()}


class Described(NamedTuple):
    shape: Index
    strides: Index  # in elements
    dtype: DType
    packed: bool
    read_only: bool


def device_of(producer: Any) -> tuple[int, int]:
    """The type and the index of the device that can work on a tensor's memory."""
    if type(producer) is np.ndarray:
        return HOST, 0
    if pytorch.is_tensor(producer):
        pytorch.check_memory(producer)
    try:
        kind, index = producer.__dlpack_device__()
    except _REFUSALS as error:
        raise _refusal(producer, error) from error
    return _SERVED_BY.get(kind, kind), index


def unwrap(producer: Any, stream: int | None = None) -> tuple[object, int, Fields]:
    """Take a tensor that has passed `device_of` from its library, which makes `stream` wait for its pending work.

    Returns an object that calls the producer's deleter when it is dropped, the pointer, and what `decode` reads.
    """
    try:
        if type(producer) is np.ndarray or not pytorch.is_tensor(producer):
            return _from_capsule(producer, stream)
        plain = producer.detach().resolve_conj().resolve_neg()
        # PyTorch exports only from its current device.
        with sys.modules["torch"].cuda.device_of(plain) if plain.is_cuda else contextlib.nullcontext():
            return _from_capsule(plain, stream)
    except _REFUSALS as error:
        raise _refusal(producer, error) from error


def _refusal(producer: object, error: Exception) -> Error:
    kind = type(error) if isinstance(error, Error) else SharingError
    return kind(f"the {type(producer).__name__} cannot be viewed through DLPack: {error}")


def has_cuda_array_interface(value: object) -> bool:
    """Whether `value` has the interface. The attribute is not read, since that may wait for the device."""
    name = "__cuda_array_interface__"
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


def stream_object(handle: int, index: int) -> object:
    """The current stream of PyTorch or CuPy that has this handle, if there is one. It keeps the handle valid."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and (stream := torch.cuda.current_stream(index)).cuda_stream == handle:
        return stream
    return stream if cupy and (stream := cupy.cuda.get_current_stream()).ptr == handle else None


def is_capturing() -> bool:
    """Whether PyTorch or CuPy is capturing a graph on its current stream.

    An import would pull our stream into that capture.
    """
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    return bool(cupy and cupy.cuda.get_current_stream().is_capturing())


def _from_capsule(producer: Any, stream: int | None) -> tuple[object, int, Fields]:
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # from before DLPack 1.0
        capsule = producer.__dlpack__(**options)
    return _core.unwrap_dlpack(capsule)


def decode(fields: Fields) -> Described:
    code, bits, lanes, shape, strides, flags = fields
    strides = c_strides(shape, 1) if strides is None else strides
    if (bits, lanes) == (4, 2) and shape and (strides[-1] == 1 or shape[-1] == 1):  # PyTorch's form for packed values
        shape, strides, lanes = (*shape[:-1], 2 * shape[-1]), (*(2 * step for step in strides[:-1]), 1), 1
    packed = bits < 8 and not flags & _PADDED
    if (code, bits) not in _NAMES or lanes != 1 or (packed and bits != 4):
        raise DTypeError(f"unsupported DLPack dtype: code {code}, {bits} bits, {lanes} lanes")
    return Described(shape, strides, dtypes.resolve(_NAMES[code, bits]), packed, bool(flags & READ_ONLY))


def from_cuda_array_interface(interface: Any) -> tuple[int, Fields, int | None]:
    """The pointer, the same fields that DLPack would give, and the stream that has its pending work."""
    try:
        dtype, shape, (pointer, read_only) = (
            np.dtype(interface["typestr"]),
            tuple(interface["shape"]),
            interface["data"],
        )
        strides = tuple(map(operator.index, interface.get("strides") or c_strides(shape, dtype.itemsize)))
        pointer = operator.index(pointer or 0)
    except (KeyError, TypeError, ValueError) as error:
        raise SharingError(f"the __cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise SharingError("the array has a mask, which an address cannot keep")
    if dtype.name not in _CODES or not dtype.isnative:
        raise DTypeError(f"unsupported type string {interface['typestr']!r} in __cuda_array_interface__")
    if len(strides) != len(shape) or any(stride % dtype.itemsize for stride in strides):
        raise SharingError(f"strides {strides} are not whole elements of {dtype}, one for each axis of {shape}")
    steps = tuple(stride // dtype.itemsize for stride in strides)
    return pointer, (*_CODES[dtype.name], 1, shape, steps, READ_ONLY * bool(read_only)), interface.get("stream")


def in_pairs(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Export fields for packed values in PyTorch's form, two lanes of 4 bits, if the last axis holds whole bytes."""
    where, (code, bits, _), shape, strides, flags = fields
    if bits != 4 or not shape or shape[-1] % 2 or strides[-1] != 1 or any(step % 2 for step in strides[:-1]):
        return fields
    return where, (code, 4, 2), (*shape[:-1], shape[-1] // 2), (*(step // 2 for step in strides[:-1]), 1), flags


def describe(dtype: DType, version: tuple[int, ...]) -> tuple[tuple[int, int, int], int]:
    """DLPack's type (code, bits, lanes) and flags for device memory of `dtype`."""
    if dtype.name not in _CODES:
        raise BufferError(f"DLPack has no type for {dtype}")
    code, bits = _CODES[dtype.name]
    padded = bits < 8 and bits != 4
    if padded and version < (1, 1):
        raise BufferError(f"{dtype} takes a byte for each value, which only DLPack 1.1 and later can say")
    return (code, bits, 1), _PADDED * padded
