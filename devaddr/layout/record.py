"""A device layout as plain data: what weights, dumps and pickles store beside the bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

from devaddr import dtypes
from devaddr.errors import FileFormatError
from devaddr.layout.format import as_shape, from_record, to_record
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.scaling import Parts, Scaling, check_parts, scaling_from_record, scaling_to_record

_PART_ALIGNMENT = 64


class ScaledLayout(NamedTuple):
    """A scaling and the layouts of its parts. When stored, the parts lie in order, each at a multiple of 64 bytes."""

    scaling: Scaling
    parts: Parts[Layout]

    @property
    def offsets(self) -> dict[str, int]:
        found, end = {}, 0
        for name, part in self.parts.named().items():
            found[name] = end + -end % _PART_ALIGNMENT
            end = found[name] + part.nbytes
        return found

    @property
    def nbytes(self) -> int:
        """The size of all the parts as they are stored, with the gaps that align them."""
        last, part = self.parts.named().popitem()
        return self.offsets[last] + part.nbytes


def layout_to_record(layout: Layout) -> dict[str, Any]:
    return {"shape": list(layout.shape), "dtype": layout.dtype.name, "format": to_record(layout.format)}


def layout_from_record(record: object) -> Layout:
    match record:
        case {"shape": list(shape), "dtype": str(dtype), "format": dict(format)}:
            return device_layout(as_shape(shape), dtypes.resolve(dtype), from_record(format))
    raise FileFormatError(f"expected a shape, a dtype and a format, not {record!r:.200}")


def scaled_to_record(layout: ScaledLayout) -> dict[str, Any]:
    return {"scaling": scaling_to_record(layout.scaling), "parts": layout.parts.map(layout_to_record).named()}


def scaled_from_record(record: object) -> ScaledLayout:
    match record:
        case {"scaling": scaling, "parts": {"values": _, "scales": _} as parts} if set(parts) <= set(Parts._fields):
            layouts = {name: layout_from_record(part) for name, part in parts.items()}
            layout = ScaledLayout(scaling_from_record(scaling), Parts(**layouts))
            check_parts(*layout)
            return layout
    raise FileFormatError(f"expected a scaling and its parts, not {record!r:.200}")


def holds(layout: Layout, nbytes: int) -> bool:
    """Whether a tensor of `layout` can take `nbytes`. A string tensor's layout counts only its heads."""
    return nbytes >= layout.nbytes if layout.dtype is dtypes.STRING else nbytes == layout.nbytes
