"""`Call`: one operation with its arguments checked, as the pieces that it reads and writes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, get_args

from devaddr.address import DeviceAddress, layout_of, view_of
from devaddr.distributed.engine import Engine, ReduceOp
from devaddr.dtypes import STRING, DType
from devaddr.errors import ArgumentError, DTypeError, FormatError, ShapeError
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.plan import plan
from devaddr.runtime.storage import View
from devaddr.transfer.exchange import integer

# An address that is cut along its first axis, or an address for each rank.
Parts: TypeAlias = DeviceAddress | Sequence[DeviceAddress]

_OPS = get_args(ReduceOp)


class Call(NamedTuple):
    """Each side has no piece, one, or one for each rank. In place, the two sides are the same object."""

    operation: str
    layout: Layout | None = None  # of the piece that all ranks must agree on
    inputs: Sequence[View] = ()
    outputs: Sequence[View] = ()
    peer: int | None = None  # the root, or the other end
    op: ReduceOp = "sum"
    detail: Any = None  # the arguments of `init` or `split`, which move no tensor

    @property
    def is_pairwise(self) -> bool:
        return self.operation in ("send", "recv")


def view(address: object, role: str = "the address") -> View:
    if not isinstance(address, DeviceAddress):
        raise DTypeError(f"{role} must be a DeviceAddress, not {type(address).__name__}; see DeviceAddress.from_host")
    if layout_of(address).dtype is STRING:
        raise DTypeError(f"{role} holds strings, whose size the other ranks cannot know; send their bytes as uint8")
    whole = view_of(address)
    whole.check_contiguous(f"{role} of a collective")
    return whole


def rank(role: str, value: object, size: int) -> int:
    if not isinstance(value, SupportsIndex) or not 0 <= operator.index(value) < size:
        raise ArgumentError(f"{role}={value!r} is not a rank of this group of {size}")
    return operator.index(value)


def check_reduction(engine: Engine, dtype: DType, op: ReduceOp) -> None:
    if op not in _OPS:
        raise ArgumentError(f"op={op!r} is not one of {', '.join(map(repr, _OPS))}")
    if op == "avg" and not dtype.is_float:
        raise DTypeError(f"an average does not fit {dtype}; use op='sum', or a float dtype")
    if op in ("min", "max") and dtype.kind == "complex":
        raise DTypeError(f"{dtype} has no order, so it has no {op}")
    if dtype.is_float and not dtype.mantissa:
        raise DTypeError(f"{dtype} holds only powers of two, and no zero; reduce in a wider dtype")
    if dtype.kind != "bool":
        engine.wire_dtype(dtype, op)


def part(whole: View, offset: object, count: object) -> View:
    """`count` elements from `offset` on, in logical order."""
    start, layout = integer("offset", offset), whole.layout
    if not start and count is None:
        return whole
    total = math.prod(layout.shape)
    length = max(total - start, 0) if count is None else integer("count", count)
    if start + length > total:
        raise ShapeError(f"{length} elements at offset {start} pass the end of the address's {total} elements")
    if not is_plain(layout):
        raise FormatError(f"a run of elements is not contiguous in {layout.format}; use to(format='DefaultFormat')")
    return _piece(whole, start, device_layout((length,), layout.dtype, PLAIN))


def parts(given: Parts | None, role: str, like: View, size: int) -> list[View]:
    """A piece for each rank, with the layout of `like`."""
    want = like.layout
    if isinstance(given, list | tuple):
        pieces = _listed(given, role, size)
        for place, piece in enumerate(pieces):
            _check_like(piece.layout, want, f"{role}[{place}]", [want.shape])
        return pieces
    whole = view(given, role)
    joined, stacked = (size * math.prod(want.shape[:1]), *want.shape[1:]), (size, *want.shape)
    _check_like(whole.layout, want, role, [joined, stacked])
    if is_plain(whole.layout) and is_plain(want):
        return [_piece(whole, place * math.prod(want.shape), want) for place in range(size)]
    if whole.layout.shape != joined or not want.shape:
        raise FormatError(f"{want.format} gives each axis a meaning, so {role} cannot have a new one; pass a list")
    return rows(whole, role, None, size)


def uneven_parts(given: Parts, role: str, sizes: Iterable[int] | None, size: int) -> list[View]:
    if not isinstance(given, list | tuple):
        return rows(view(given, role), role, sizes, size)
    if sizes is not None:
        raise ArgumentError(f"{role} is a list, so it takes no {role}_split_sizes")
    return _listed(given, role, size)


def rows(whole: View, role: str, sizes: Iterable[int] | None, size: int) -> list[View]:
    """Cut along the logical first axis."""
    layout, name = whole.layout, f"{role}_split_sizes"
    if not layout.shape:
        raise ShapeError(f"{role} is a scalar, which has no first axis to split")
    total, *rest = layout.shape
    if sizes is None and total % size:
        raise ShapeError(f"{role} has {total} rows, which {size} ranks cannot share evenly; pass {name}")
    if sizes is not None and not isinstance(sizes, Iterable):
        raise ArgumentError(f"{name}={sizes!r} is not a sequence of row counts")
    counts = [total // size] * size if sizes is None else [integer(name, count) for count in sizes]
    if len(counts) != size or sum(counts) != total:
        raise ShapeError(f"{name} is {counts}, expected {size} counts that add up to the {total} rows of {role}")
    if not (_keeps_rows_apart(layout) or is_plain(layout)):
        raise FormatError(
            f"{role} cannot be cut along its first axis, which {layout.format} interleaves with the others; "
            "pass a list with an address for each rank, or use to(format='DefaultFormat')"
        )
    row = math.prod(layout.stored_shape) // max(total, 1)
    layouts = [device_layout((count, *rest), layout.dtype, layout.format) for count in counts]
    return [_piece(whole, start * row, piece) for start, piece in zip(accumulate(counts, initial=0), layouts)]


@lru_cache(maxsize=4096)
def is_plain(layout: Layout) -> bool:
    """Whether the elements lie in logical order with no gaps, whatever the format is called."""
    plain = device_layout(layout.shape, layout.dtype, PLAIN)
    return layout.same(plain) or (layout.nbytes == plain.nbytes and plan(layout, plain).verbatim)


def _keeps_rows_apart(layout: Layout) -> bool:
    """Whether the first axis stays whole, outermost and alone through every round of the format."""
    return all(
        len(first) == 1 and first[0][1][0] == 1 and not any(weights[0] for axis in rest for _, weights in axis)
        for first, *rest in (step.digits for step in layout.rounds)
    )


def _piece(whole: View, start: int, layout: Layout) -> View:
    """`start` counts stored elements."""
    element, stop = layout.element, start + math.prod(layout.stored_shape)
    if start % element.per_byte or (stop % element.per_byte and stop < math.prod(whole.layout.stored_shape)):
        raise ShapeError(f"{layout.dtype} lies two to a byte, so a part cannot run from element {start} to {stop}")
    return whole.part(layout, start * element.step // element.per_byte)


def _listed(given: Sequence[object], role: str, size: int) -> list[View]:
    if len(given) != size:
        raise ShapeError(f"{role} has {len(given)} addresses, expected one for each of {size} ranks")
    return [view(address, f"{role}[{place}]") for place, address in enumerate(given)]


def _check_like(got: Layout, want: Layout, role: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if got.dtype is not want.dtype:
        raise DTypeError(f"{role} is {got.dtype}, expected {want.dtype}; collectives do not convert")
    if got.shape not in shapes:
        raise ShapeError(f"{role} has shape {got.shape}, expected {' or '.join(map(str, dict.fromkeys(shapes)))}")
    if got.format != want.format and not (is_plain(got) and is_plain(want)):
        raise FormatError(f"{role} is in {got.format}, expected {want.format}; collectives do not convert")
