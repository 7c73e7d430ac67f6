"""DLPack's description of a tensor, to and from ours."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple, TypeAlias

from devaddr import _core, dtypes
from devaddr.backends.protocol import HOST
from devaddr.dtypes import DType
from devaddr.errors import ArgumentError, DTypeError
from devaddr.layout.layout import c_strides
from devaddr.layout.pattern import Index

Fields: TypeAlias = tuple[int, int, int, Index, Index | None, int]  # type code, bits, lanes, shape, strides, flags

CUDA, _ROCM = 2, 10
# Pinned memory of CUDA and ROCm is the host's, and managed memory is the GPU's.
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
    kind, index = producer.__dlpack_device__()
    return _SERVED_BY.get(kind, kind), index


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_lazy(value: Any) -> bool:
    """Whether it is a tensor whose memory PyTorch has yet to conjugate or negate."""
    return is_torch(value) and bool(value.is_conj() or value.is_neg())


def unwrap(producer: Any, stream: int | None = None) -> tuple[object, int, Fields]:
    """Take a tensor from another library, which makes `stream` wait for its pending work.

    Returns an object that calls the producer's deleter when it is dropped, the pointer, and what `decode` reads.
    """
    if not is_torch(producer):
        return _from_capsule(producer, stream)
    if str(producer.layout) == "torch.strided" and producer.numel() and not producer.untyped_storage().nbytes():
        raise ArgumentError("the tensor's storage was released, so it has no values")
    producer = producer.detach().resolve_conj().resolve_neg()
    # It exports only from its current device.
    with sys.modules["torch"].cuda.device_of(producer) if producer.is_cuda else contextlib.nullcontext():
        return _from_capsule(producer, stream)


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
    if (bits, lanes) == (4, 2) and shape and (strides[-1] == 1 or shape[-1] == 1):  # how PyTorch says packed
        shape, strides, lanes = (*shape[:-1], 2 * shape[-1]), (*(2 * step for step in strides[:-1]), 1), 1
    packed = bits < 8 and not flags & _PADDED
    if (code, bits) not in _NAMES or lanes != 1 or (packed and bits != 4):
        raise DTypeError(f"unsupported DLPack dtype: code {code}, {bits} bits, {lanes} lanes")
    return Described(shape, strides, dtypes.resolve(_NAMES[code, bits]), packed, bool(flags & READ_ONLY))


def describe(dtype: DType, version: tuple[int, ...]) -> tuple[tuple[int, int, int], int]:
    """The type and the flags of device memory of `dtype`."""
    if dtype.name not in _CODES:
        raise BufferError(f"DLPack has no type for {dtype}")
    code, bits = _CODES[dtype.name]
    padded = bits < 8 and bits != 4
    if padded and version < (1, 1):
        raise BufferError(f"{dtype} takes a byte for each value, which only DLPack 1.1 and later can say")
    return (code, bits, 1), _PADDED * padded
