"""String tensors: a head for each element (offset and length, two int64), then the NUL-ended bodies."""

from __future__ import annotations

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import Array
from devaddr.errors import DTypeError, StateError
from devaddr.layout.pattern import Index

_HEAD = 16


def holds_strings(array: Array) -> bool:
    return array.dtype.kind in "UT" or (
        array.dtype.kind == "O" and array.size > 0 and all(isinstance(item, str) for item in array.flat)
    )


def encode(array: Array) -> Array:
    if array.size and not holds_strings(array):
        raise DTypeError(f"cannot cast {array.dtype} to string: expected str values; decode bytes first")
    try:
        bodies = [text.encode() for text in array.ravel().tolist()]
    except (UnicodeEncodeError, AttributeError) as error:
        raise DTypeError(f"a value is not a string that UTF-8 can hold: {error}") from None
    heads = np.empty((len(bodies), 2), "<i8")
    heads[:, 1] = list(map(len, bodies))
    heads[:, 0] = _HEAD * len(bodies) + np.cumsum(heads[:, 1] + 1) - heads[:, 1] - 1
    return np.frombuffer(b"".join([heads.tobytes(), b"\0".join([*bodies, b""])]), np.uint8)


def decode(image: Array, shape: Index) -> Array:
    data, count = image.tobytes(), int(np.prod(shape))
    heads = np.frombuffer(data, "<i8", 2 * count).reshape(count, 2).tolist()
    if not all(start >= 0 and 0 <= length <= len(data) - start for start, length in heads):
        raise StateError("the bytes of the string tensor are corrupt: a head points outside them")
    try:
        texts = [data[start : start + length].decode() for start, length in heads]
    except UnicodeDecodeError as error:
        raise StateError(f"the bytes of the string tensor are corrupt: {error}") from None
    return np.array(texts, dtypes.STRING.numpy).reshape(shape)
