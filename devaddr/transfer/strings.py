"""String tensors: a head for each element (offset and length, two int64), then the NUL-ended bodies."""

from __future__ import annotations

from typing import Any

import numpy as np

from devaddr import dtypes
from devaddr._core import Storage
from devaddr.dtypes import BYTE, STRING, Array, DTypeLike, Overflow
from devaddr.errors import DTypeError, FormatError, ShapeError, StateError
from devaddr.layout.format import PLAIN, FormatLike, as_format, rounds
from devaddr.layout.layout import Layout, byte_layout
from devaddr.layout.pattern import Index
from devaddr.runtime.operation import Operation, run_now
from devaddr.runtime.storage import View
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import host, raw
from devaddr.transfer.transfer import Transfer

_HEAD = 16


def holds_strings(array: Array) -> bool:
    return array.dtype.kind in "UT" or (
        array.dtype.kind == "O" and array.size > 0 and all(isinstance(item, str) for item in array.flat)
    )


def require_numeric(layout: Layout, action: str) -> Layout:
    """Return `layout`, or raise if it is that of a string tensor, which cannot do `action`."""
    if layout.dtype is STRING:
        raise DTypeError(f"a string tensor cannot {action}: its size changes with each write")
    return layout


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


def _check_format(layout: Layout, format: FormatLike | None) -> None:
    if format is not None and rounds(as_format(format), layout.shape, STRING) != rounds(PLAIN, layout.shape, STRING):
        raise FormatError(f"a string tensor lies in its logical order, so it cannot have the format {format}")


def unwritten(layout: Layout) -> Layout:
    """The byte layout of a new string tensor, which has heads and no bodies."""
    _check_format(layout, layout.format)
    return byte_layout(layout.nbytes)


def image(given: Any, layout: Layout, format: FormatLike | None) -> View:
    """Host data as the bytes of a string tensor of `layout`."""
    array = host.as_array(given)
    _check_format(layout, format)
    _check_shape(array, layout, "the host array")
    return raw.host_view(encode(array))


def write(old: View, image: View, overflow: Overflow, timeline: Timeline | None) -> tuple[View, Task[None]]:
    """Write `image` to a new storage of its size, in the tier of `old`. Returns the new view and the task.

    Reads that are pending keep the old storage.
    """
    device = old.storage.device
    new = View(Storage(device, image.layout.nbytes, old.storage.name), 0, image.layout)
    new.storage.evictable = old.storage.evictable
    device.start_in(old.storage.tier, new.storage)
    # Off the device, write now: if the disk is full, the old values must stay.
    later = timeline if new.storage.tier == "device" else None
    transfer = Transfer(new, image, overflow, later)
    transfer.supersedes = True
    if later:
        return new, submit(transfer)
    run_now(transfer)
    return new, submit(Operation(timeline)) if timeline else Task(None, transfer.outcome)


def reader(
    view: View,
    layout: Layout,
    out: Any,
    dtype: DTypeLike,
    format: FormatLike | None,
    overflow: Overflow,
    timeline: Timeline | None,
) -> Transfer:
    """A transfer whose result is the strings, in `out` if that is given."""
    _check_format(layout, format)
    dtypes.check_cast(STRING, STRING if dtype is None else dtypes.resolve(dtype))
    if out is not None:
        if not isinstance(out, np.ndarray) or out.dtype.kind not in "TO":
            raise DTypeError("out for strings must be an array of StringDType or of objects")
        _check_shape(host.as_out(out, None), layout, "out")
    data = host.empty((view.layout.nbytes,), BYTE)

    def result() -> Any:
        values = decode(data, layout.shape)
        if out is None:
            return values
        out[...] = values.reshape(out.shape)
        return out

    return Transfer(raw.host_view(data), view, overflow, timeline, result, fresh=True)


def _check_shape(array: Array, layout: Layout, role: str) -> None:
    if array.shape != layout.shape and not host.both_scalars(array.shape, layout.shape):
        raise ShapeError(f"{role} has shape {array.shape}, expected {layout.shape}")
