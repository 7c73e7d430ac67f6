"""`Found`: a tensor in a file of any kind, and how what its writer left unsaid is filled in."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from devaddr.dtypes import DType
from devaddr.errors import Error, FileFormatError, FormatError
from devaddr.files.safetensors import Entry
from devaddr.layout.format import PLAIN, Format, from_record, to_record
from devaddr.layout.layout import Layout, device_layout, host_layout
from devaddr.layout.pattern import Index
from devaddr.layout.scaling import Parts, Scaling
from devaddr.runtime.checkpoint import Region

_LOGICAL_ORDER = {4: "NCHW", 5: "NCDHW"}
_PERMUTED = ("NHWC", "HWCN", "NDHWC", "DHWCN")


class Hints(NamedTuple):
    """What the user says about files that do not describe themselves."""

    shape: Index | None = None
    dtype: DType | None = None
    format: Format | None = None
    loose: bool = False  # they are meant for several files, so one that needs none ignores them
    raw: bool = False  # the parts of other tools' quantized weights stay tensors of their own

    @property
    def given(self) -> bool:
        return self[:3] != (None, None, None)


class Place(NamedTuple):
    """What identifies a tensor within a run."""

    name: str
    slot: int = 0
    io: str = ""  # "input" or "output", in a dump of operators
    graph: int = 0
    step: int = 0
    rank: int = 0


class Row(NamedTuple):
    """A tensor of which another tool wrote statistics."""

    place: Place
    order: int
    shape: Index
    dtype: str
    figures: dict[str, Any]  # by their names in `Stats`


@dataclass(frozen=True)
class Found:
    path: str
    place: Place
    layout: Layout  # what the tensor is
    entry: Entry  # how its values lie in the file
    order: int | None = None  # of execution, where the file says: a count, or a time
    metadata: dict[str, str] = field(default_factory=dict)
    blocked: str = ""  # the format that it is really in, while its logical shape is unknown
    in_checkpoint: bool = False
    region: Region | None = None  # of its checkpoint
    role: Literal["", "unscaled", "for activations"] = ""  # of a quantized model's tensor that a cast leaves alone
    warning: str = ""  # why it is unscaled
    scaled: tuple[Scaling, Parts[Found]] | None = None  # then `layout` is its real values, which only these give

    @property
    def is_quantized(self) -> bool:
        """Whether its values are computed from stored values and scales."""
        return bool(self.scaled or (self.region and not self.region.is_verbatim))

    @property
    def note(self) -> str:
        return self.blocked and f"lies in {self.blocked} with no logical shape, so it keeps its padding; give --shape"

    def laid_out(self, format: Format, shape: Index) -> Found:
        """Take the stored array for a tensor of logical `shape` in `format`. C0 may come from the array."""
        stored, dtype = self.entry.layout, self.layout.dtype
        for variant in _variants(format, stored.stored_shape):
            if variant.device_shape(shape, dtype) == stored.stored_shape:
                lying = host_layout(shape, stored.element, variant, stored.strides, dtype)
                entry = self.entry._replace(layout=lying)
                return replace(self, layout=device_layout(shape, dtype, variant), entry=entry, blocked="")
        expected = format.device_shape(shape, dtype)
        raise FileFormatError(
            f"its array has shape {stored.stored_shape}, but {dtype} {shape} in {format} has {expected}"
        )

    def labelled(self, name: str, shape: Index | None = None, groups: int = 1) -> Found:
        """Apply the format that the writer named, if the logical `shape` is known or follows from it."""
        stored = self.entry.layout.stored_shape
        name = "FRACTAL_Z" if name == "FracZ" else name  # as early MindSpore calls it
        if name.upper() in _PERMUTED and len(name) == len(stored):
            shape = _logical(stored, name.upper())
        with contextlib.suppress(Error):
            format = Format(name, groups=groups)
            if to_record(format)["pattern"] == to_record(PLAIN)["pattern"]:
                return self
            if shape is not None:
                return self.laid_out(format, shape)
        return replace(self, blocked=name)

    def hinted(self, hints: Hints) -> Found:
        """Apply the user's shape and format, which win over the writer's."""
        stored = self.entry.layout.stored_shape
        if (hints.shape, hints.format) == (None, None):
            return self
        if hints.loose and not self.blocked and (hints.format is None or self.layout.shape == hints.shape):
            return self
        format = hints.format or (Format(self.blocked) if self.blocked else self.layout.format)
        if hints.shape is None:
            if format.name not in _PERMUTED or len(format.name) != len(stored):
                raise FileFormatError(f"the format {format} needs --shape, the logical shape, which padding hides")
            return self.laid_out(format, _logical(stored, format.name))
        return self.laid_out(format, hints.shape)


def dense(path: str, place: Place, shape: Index, dtype: DType, offset: int, room: int, exact: bool = True) -> Found:
    """Device bytes at `offset`, which must fill `room` if `exact`."""
    layout = device_layout(shape, dtype, PLAIN)
    if layout.nbytes > room or (exact and layout.nbytes < room):
        raise FileFormatError(f"{math.prod(shape)} {dtype} values {shape} take {layout.nbytes} bytes, not {room}")
    return Found(path, place, layout, Entry(layout, offset, layout.nbytes))


def _logical(stored: Index, order: str) -> Index:
    return tuple(stored[order.index(axis)] for axis in _LOGICAL_ORDER[len(order)])


def _variants(format: Format, stored: Index) -> Iterator[Format]:
    yield format
    if format.c0 is None and stored:
        with contextlib.suppress(FormatError):
            yield from_record(to_record(format) | {"c0": stored[-1]})
