"""`Scaling`: how a scaled tensor is cut into blocks, and the parts that it is stored as."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, SupportsIndex, TypeVar, get_args

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import DType, DTypeLike
from devaddr.errors import ArgumentError, DTypeError, FileFormatError, ShapeError, check_version
from devaddr.layout.format import PLAIN, Format, FormatLike, as_format, from_record, to_record
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.pattern import Index
from devaddr.layout.scaled_plan import Rule

T = TypeVar("T")
U = TypeVar("U")

FLOAT32 = dtypes.resolve("float32")

_PICKLE_VERSION = 1


class Scaling:
    """How values share scales. Immutable.

    `block` gives a block's size on the last axes, and None in it is a whole axis; on earlier axes it is 1. `dtype` and
    `format` are those of the scales. `rule` finds the scales in a write: "absmax", "minmax", "floor", "ceil" or
    "nvfp4". With None, a write uses the scales that are there.
    """

    __slots__ = ("_block", "_dtype", "_format", "_rule")

    def __init__(
        self,
        block: SupportsIndex | Iterable[SupportsIndex | None],
        dtype: DTypeLike = "float32",
        rule: Rule | None = "absmax",
        *,
        format: FormatLike = "DefaultFormat",
    ) -> None:
        self._block, self._dtype, self._format = _as_block(block), dtypes.resolve(dtype), as_format(format)
        if self._dtype.kind != "float" or not 8 <= self._dtype.bits <= 32:
            raise DTypeError(f"scales are floats of 8 to 32 bits, not {self._dtype}")
        if rule is not None and (not isinstance(rule, str) or rule not in get_args(Rule)):
            raise ArgumentError(f"rule={rule!r} is not one of {', '.join(map(repr, get_args(Rule)))} or None")
        self._rule = rule

    @property
    def block(self) -> tuple[int | None, ...]:
        """The size of a block on the last axes. None is a whole axis."""
        return self._block

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the scales."""
        return self._dtype.numpy

    @property
    def rule(self) -> Rule | None:
        """How a write finds the scales; None if it uses those that are there."""
        return self._rule

    @property
    def format(self) -> Format:
        """How the scales lie in memory."""
        return self._format

    def _fields(self) -> tuple[object, ...]:
        return self._block, self._dtype, self._rule, self._format

    def __eq__(self, other: object) -> bool:
        return self._fields() == other._fields() if isinstance(other, Scaling) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        format = "" if self._format == PLAIN else f", format={str(self._format)!r}"
        return f"Scaling({self._block}, {self._dtype.name!r}, {self._rule!r}{format})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **scaling_to_record(self)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_version("the pickle", state.get("version"), _PICKLE_VERSION)
        stored = scaling_from_record(state)
        self._block, self._dtype, self._rule, self._format = stored._block, stored._dtype, stored._rule, stored._format


class Parts(NamedTuple, Generic[T]):
    """The plain tensors behind a scaled one: their layouts, their views or their places in a file."""

    values: T
    scales: T
    zero_points: T | None = None
    tensor_scale: T | None = None
    tensor_divisor: T | None = None

    @property
    def factor(self) -> T | None:
        """The tensor scale or the tensor divisor."""
        return self.tensor_divisor if self.tensor_scale is None else self.tensor_scale

    def named(self) -> dict[str, T]:
        """The parts that are not None, by name. `Parts(**named)` is the inverse."""
        return {name: part for name, part in zip(self._fields, self) if part is not None}

    def map(self, function: Callable[[T], U]) -> Parts[U]:
        return Parts(**{name: function(part) for name, part in self.named().items()})


def _as_block(block: Any) -> tuple[int | None, ...]:
    try:
        given = block if isinstance(block, Iterable) else [operator.index(block)]
        sizes = tuple(None if size is None else operator.index(size) for size in given)
    except TypeError:
        raise ShapeError(f"a block is a sequence of sizes or None, such as (128, 128), not {block!r}") from None
    if any(size is not None and size < 1 for size in sizes):
        raise ShapeError(f"block {sizes} has a size below 1; None is a whole axis")
    return sizes


def as_scaling(scaling: object) -> Scaling:
    if not isinstance(scaling, Scaling):
        raise ArgumentError(f"scaling must be a devaddr.Scaling, not {scaling!r}")
    return scaling


def in_format(scaling: Scaling, format: Format) -> Scaling:
    return scaling if scaling.format == format else Scaling(scaling.block, scaling._dtype, scaling.rule, format=format)


def block_of(scaling: Scaling, shape: Index) -> Index:
    """The block's size on every axis of `shape`, clipped to the tensor."""
    if (missing := len(shape) - len(scaling.block)) < 0:
        raise ShapeError(f"block {scaling.block} has more axes than shape {shape}")
    return tuple([max(min(size or whole, whole), 1) for size, whole in zip((1,) * missing + scaling.block, shape)])


def count_blocks(shape: Index, block: Index) -> Index:
    return tuple([-(-whole // size) for whole, size in zip(shape, block)])


def part_layouts(values: Layout, scaling: Scaling) -> Parts[Layout]:
    """The layouts of the parts of a new scaled tensor, whose stored values have the layout `values`."""
    _check_values(values.dtype)
    check_rule(scaling, values.dtype, has_zero_points=scaling.rule == "minmax")
    counts = count_blocks(values.shape, block_of(scaling, values.shape))
    return Parts(
        values,
        device_layout(counts, scaling._dtype, scaling.format),
        device_layout(counts, values.dtype, PLAIN) if scaling.rule == "minmax" else None,
        device_layout((), FLOAT32, PLAIN) if scaling.rule == "nvfp4" else None,
    )


def check_parts(scaling: Scaling, parts: Parts[Layout]) -> None:
    """Raise unless these can be read as one tensor. A single scale or zero point may have any rank."""
    shape, dtype = parts.values.shape, parts.values.dtype
    _check_values(dtype)
    counts = count_blocks(shape, block_of(scaling, shape))
    if parts.tensor_scale and parts.tensor_divisor:
        raise ArgumentError("a tensor has a tensor_scale or a tensor_divisor, not both")
    if parts.zero_points and dtype.is_float:
        raise DTypeError(f"zero_points are for integer values, not for {dtype}")
    expected = {"values": (shape, dtype), "scales": (counts, scaling._dtype), "zero_points": (counts, dtype)}
    for name, part in parts.named().items():
        own_shape, own_dtype = expected.get(name, ((), FLOAT32))
        if part.dtype is not own_dtype:
            raise DTypeError(f"{name} has dtype {part.dtype}, expected {own_dtype}")
        if part.shape != own_shape and not math.prod(part.shape) == math.prod(own_shape) == 1:
            raise ShapeError(f"{name} has shape {part.shape}, expected {own_shape}: {shape} in blocks {scaling.block}")


def _check_values(dtype: DType) -> None:
    if dtype.bits > 8 or not (dtype.kind == "int" or (dtype.kind == "float" and dtype.signed)):
        raise DTypeError(f"scaled values need as dtype= an integer or a signed float of at most 8 bits, not {dtype}")


def check_rule(scaling: Scaling, dtype: DType, has_zero_points: bool) -> None:
    """Raise unless the rule can quantize to `dtype`."""
    rule, scales = scaling.rule, scaling._dtype
    if rule == "minmax" and not (dtype.kind == "int" and has_zero_points):
        raise DTypeError(f"the rule 'minmax' needs integer values that have zero points, not {dtype} without them")
    if rule == "absmax" and not (dtype.signed or has_zero_points):
        raise DTypeError(f"the rule 'absmax' needs signed values, not {dtype}; 'minmax' takes those")
    if rule in ("floor", "ceil") and not dtype.is_float:
        raise DTypeError(f"the rule {rule!r} needs float values, not {dtype}")
    if rule in ("absmax", "minmax") and not scales.mantissa:
        raise DTypeError(f"scales in {scales} are powers of two, so they need the rule 'floor' or 'ceil'")
    if rule == "nvfp4" and (dtype.name, scales.name) != ("float4_e2m1fn", "float8_e4m3fn"):
        raise DTypeError(f"the rule 'nvfp4' needs float4_e2m1fn with float8_e4m3fn scales, not {dtype} with {scales}")


def scaling_to_record(scaling: Scaling) -> dict[str, Any]:
    block, format = list(scaling.block), to_record(scaling.format)
    return {"block": block, "dtype": scaling._dtype.name, "rule": scaling.rule, "format": format}


def scaling_from_record(record: object) -> Scaling:
    match record:
        case {"block": list(block), "dtype": str(dtype), "rule": rule, "format": dict(format)}:
            return Scaling(block, dtype, rule, format=from_record(format))
    raise FileFormatError(f"expected a scaling's block, dtype, rule and format, not {record!r:.200}")
