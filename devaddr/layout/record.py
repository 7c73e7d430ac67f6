"""A device layout as plain data: what weights, dumps and pickles store beside the bytes."""

from __future__ import annotations

from typing import Any

from devaddr import dtypes
from devaddr.errors import FileFormatError
from devaddr.layout.format import as_shape, from_record, to_record
from devaddr.layout.layout import Layout, device_layout


def layout_to_record(layout: Layout) -> dict[str, Any]:
    return {"shape": list(layout.shape), "dtype": layout.dtype.name, "format": to_record(layout.format)}


def layout_from_record(record: object) -> Layout:
    match record:
        case {"shape": list(shape), "dtype": str(dtype), "format": dict(format)}:
            return device_layout(as_shape(shape), dtypes.resolve(dtype), from_record(format))
    raise FileFormatError(f"expected a shape, a dtype and a format, not {record!r:.200}")


def holds(layout: Layout, nbytes: int) -> bool:
    """Whether a tensor of this layout can have that size. Strings have their bodies too."""
    return nbytes >= layout.nbytes if layout.dtype is dtypes.STRING else nbytes == layout.nbytes
