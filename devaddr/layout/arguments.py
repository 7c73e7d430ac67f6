"""A caller's shape, dtype and format arguments, checked and turned into a `Layout`."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any

from devaddr import dtypes
from devaddr._core import is_shape
from devaddr.dtypes import DTypeLike
from devaddr.errors import ShapeError
from devaddr.layout.catalogue import MAX_RANK
from devaddr.layout.format import FormatLike, as_format, as_shape
from devaddr.layout.layout import Layout, device_element, device_layout


def as_layout(shape: Any, dtype: DTypeLike, format: FormatLike) -> Layout:
    """The device layout for these arguments. Raises the error that names a bad one."""
    try:
        if is_shape(shape):
            return cached_layout(shape, dtype, format)
    except TypeError:  # the dtype or the format is wrong, or cannot be hashed
        pass
    return device_layout(as_shape(shape), dtypes.resolve(dtype), as_format(format))


@lru_cache(maxsize=4096, typed=True)
def cached_layout(shape: tuple[int, ...], dtype: DTypeLike, format: FormatLike) -> Layout:
    """The fast path of `as_layout`. The shape must have passed `is_shape`: as a cache key, (2.0,) equals (2,)."""
    resolved = dtypes.resolve(dtype)
    checked = shape if len(shape) <= MAX_RANK else as_shape(shape)
    return Layout(checked, as_format(format), device_element(resolved), None, resolved)


def as_integers(what: str, arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """The integers of a call such as `permute(1, 0)` or `permute((1, 0))`. `what` names them in the error."""
    is_sequence = len(arguments) == 1 and hasattr(arguments[0], "__iter__") and getattr(arguments[0], "ndim", 1) != 0
    try:
        return tuple(map(operator.index, arguments[0] if is_sequence else arguments))
    except TypeError:
        raise ShapeError(f"{what} are integers, not {arguments!r}") from None
