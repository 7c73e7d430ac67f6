"""`Format`: a catalogue entry with its options, and what it makes of a shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, SupportsIndex, TypeAlias

from devaddr import dtypes
from devaddr._core import is_shape
from devaddr.dtypes import DType, DTypeLike
from devaddr.errors import FormatError, ShapeError, check_version
from devaddr.layout import catalogue
from devaddr.layout.catalogue import MAX_RANK
from devaddr.layout.pattern import Index, Round, parse

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

PERMUTED = "Permuted"  # the name of any order of axes that the catalogue has no name for

_PICKLE_VERSION = 1
_CUBE = 16  # the block of output channels in grouped weights


class Format:
    """A memory layout. Immutable; one without options compares equal to its name.

    `groups` is the group count of a convolution weight, `c0` overrides the channel block that the
    dtype would give, and `axes` says which axes a shape of lower rank holds, such as "NC".

    Comparing with a name ignores case, but the hash is that of `name` as the catalogue spells it. So
    `Format("NHWC") == "nhwc"`, yet a set or a dict finds the format only under "NHWC".
    """

    __slots__ = ("_axes", "_c0", "_definition", "_groups")

    def __init__(self, name: str, *, groups: int = 1, c0: int | None = None, axes: str | None = None) -> None:
        self._set(catalogue.lookup(name), groups, c0, axes)

    def _set(self, definition: catalogue.Definition, groups: int, c0: int | None, axes: str | None) -> None:
        self._definition = definition
        self._groups = _positive("groups", groups)
        self._c0 = None if c0 is None else _positive("c0", c0)
        if axes is not None and not isinstance(axes, str):
            raise FormatError(f"axes={axes!r} is not a string of axis letters, such as 'NC'")
        self._axes = (axes or None) if definition.axes else None
        if self._groups > 1 and not definition.grouped:
            raise FormatError(f"{self.name} has no groups; groups={groups} needs FRACTAL_Z or FRACTAL_Z_3D")
        if c0 is not None and not any("C0" in rule.sizes.values() for rule in parse(definition.pattern)):
            raise FormatError(f"{self.name} has no C0 to set with c0={c0}: it is {definition.pattern!r}")

    @property
    def name(self) -> str:
        """As the catalogue spells it, without the options."""
        return self._definition.name

    @property
    def groups(self) -> int:
        """The group count of a convolution weight."""
        return self._groups

    @property
    def c0(self) -> int | None:
        """The channel block, or None if it follows the dtype."""
        return self._c0

    @property
    def axes(self) -> str | None:
        """The axes that a shape of lower rank holds, or None if it starts at C."""
        return self._axes

    def device_shape(self, shape: ShapeLike, dtype: DTypeLike) -> tuple[int, ...]:
        """The shape that lies in memory for a tensor of logical `shape`, padding included.

        A shape that this format cannot hold is a `FormatError`.
        """
        return stored_shape(self, as_shape(shape), dtypes.resolve(dtype))

    def _options(self) -> dict[str, Any]:
        given = {"groups": self._groups if self._groups > 1 else None, "c0": self._c0, "axes": self._axes}
        return {key: value for key, value in given.items() if value is not None}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return not self._options() and (other == self.name or catalogue.find(other) == self._definition)
        if isinstance(other, Format):
            return self._definition == other._definition and self._options() == other._options()
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._definition.name)

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self._options().items())
        return f"Format({self.name!r}{options})"

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self._options().items())
        return f"{self.name}({options})" if options else self.name

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **to_record(self)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_version("the pickle", state.get("version"), _PICKLE_VERSION)
        stored = from_record(state)
        self._set(stored._definition, stored._groups, stored._c0, stored._axes)


class InferredFormat(Format):
    """A format inferred from the strides of another library's tensor. It equals the same format chosen by name."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Format, (PLAIN.name,), self.__getstate__()


FormatLike: TypeAlias = Format | str


def as_format(format: FormatLike) -> Format:
    if isinstance(format, Format):
        return format
    return _named(format) if isinstance(format, str) else Format(format)


_named = cache(Format)


def to_record(format: Format) -> dict[str, Any]:
    """What a file or a pickle stores: the whole definition, so that it opens where the name is unknown."""
    name, pattern, *_ = definition = format._definition
    rules = catalogue.rules(definition)
    record = {"name": name, "pattern": pattern, **({"rules": rules} if rules else {}), **format._options()}
    return record | {"inferred": True} if isinstance(format, InferredFormat) else record


def from_record(record: Mapping[str, Any]) -> Format:
    """The inverse of `to_record`. The stored definition wins over what the name means here."""
    name, pattern = record.get("name"), record.get("pattern")
    if not isinstance(name, str) or not isinstance(pattern, str):
        raise FormatError(f"a stored format needs a name and a pattern, got {dict(record)!r}")
    definition = catalogue.restore(name, pattern, record.get("rules", {}))
    format = Format.__new__(InferredFormat if record.get("inferred") or name == PERMUTED else Format)
    format._set(definition, record.get("groups", 1), record.get("c0"), record.get("axes"))
    return format


def as_shape(shape: ShapeLike) -> Index:
    sizes: Any = shape
    if is_shape(sizes) and len(sizes) <= MAX_RANK:
        return sizes
    try:
        result = tuple(map(operator.index, sizes if type(sizes) is tuple or isinstance(sizes, Iterable) else [sizes]))
    except TypeError:
        raise ShapeError(f"a shape is a sequence of integers, not {shape!r}") from None
    if result and min(result) < 0:
        raise ShapeError(f"shape {result} has a negative size")
    if len(result) > MAX_RANK:
        raise ShapeError(f"shape has rank {len(result)}; the highest is {MAX_RANK}")
    return result


def _positive(option: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < 1:
        raise FormatError(f"{option}={value!r} is not a positive integer")
    return operator.index(value)


PLAIN = _named("DefaultFormat")


def stored_shape(format: Format, shape: Index, dtype: DType) -> Index:
    """The shape that lies in memory, padding included."""
    stored = shape if format is PLAIN else rounds(format, shape, dtype)[-1].result
    if (math.prod(stored) or math.prod(filter(None, stored))) * dtype.itemsize >> 63:
        raise ShapeError(f"shape {shape} of {dtype} in {format} is too large: its size overflows 63 bits")
    return stored


def axis_letters(format: Format) -> str:
    """The axis letters of the rank that `format` is made for, such as "NCHW"; empty if it takes any rank."""
    return format._definition.axes


@lru_cache(maxsize=4096)
def rounds(format: Format, shape: Index, dtype: DType) -> tuple[Round, ...]:
    """The functions that lead from a logical index to an index into the device shape."""
    definition = format._definition
    try:
        steps = _raise_rank(format, shape)
        full = steps[-1].result if steps else shape
        symbols = {"C0": format.c0 or definition.c0 or _default_c0(dtype)}
        pattern = definition.pattern
        if definition.max_channels and not 1 <= full[1] <= definition.max_channels:
            raise FormatError(f"takes 1 to {definition.max_channels} channels, not {full[1]}")
        if definition.grouped and format.groups > 1:
            pattern = definition.grouped
            symbols |= _group_sizes(format.groups, full[0], full[1], symbols["C0"])
        for rule in parse(pattern):
            steps.append(rule.bind(steps[-1].result if steps else shape, tuple(symbols.items())))
    except FormatError as error:
        raise FormatError(f"shape {shape} of rank {len(shape)} does not fit {format}, which {error}") from None
    return tuple(steps)


def _default_c0(dtype: DType) -> int:
    if dtype.bits == 4:
        return 64
    return 32 if dtype.itemsize == 1 and dtype.kind != "bool" else 16


def _raise_rank(format: Format, shape: Index) -> list[Round]:
    """The round that inserts axes of size 1 into a shape that is too short, if it is."""
    letters = format._definition.axes
    rank = len(letters) or format._definition.min_rank
    if len(shape) >= rank:
        return []
    if format.axes:
        places = [letters.find(letter) for letter in format.axes]
        if len(places) < len(shape) or -1 in places or places != sorted(set(places)):
            raise FormatError(f"needs axes= to name each of its axes by a letter of {letters}, in that order")
    else:
        places = list(range(1 if letters else rank - len(shape), rank))
    sizes = dict(zip(places, shape))
    digits = tuple(((size, tuple(int(i == at) for i in range(rank))),) for at, size in sizes.items())
    return [Round(shape, digits, tuple(sizes.get(i, 1) for i in range(rank)))]


def _group_sizes(groups: int, outputs: int, inputs: int, c0: int) -> dict[str, int]:
    """M, the outputs of a group, and E, how many groups it takes to fill whole blocks on both axes."""
    if outputs % groups or not outputs or not inputs:
        raise FormatError(f"needs N to be a positive multiple of groups={groups}, and C to be positive")
    each = outputs // groups
    filling = math.lcm(c0 // math.gcd(inputs, c0), _CUBE // math.gcd(each, _CUBE))
    return {"M": each, "E": min(filling, groups)}
