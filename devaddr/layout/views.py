"""The layouts of views: slices, permutations, reshapes and broadcasts of another layout.

Each operation is NumPy's, on the `steps` of a layout. Those are its strides where it has any. In a blocked format they
count logical positions, and the planner turns a position into an index and takes that through the format.

Each function returns the new layout, and how many bytes after the old one it starts.
"""

from __future__ import annotations

import itertools
import math
import operator
from functools import lru_cache
from typing import Any, TypeAlias

from devaddr import _core
from devaddr.dtypes import Array
from devaddr.errors import ArgumentError, IndexingError, ShapeError
from devaddr.layout.box import Box, Dim
from devaddr.layout.format import PLAIN, as_shape
from devaddr.layout.layout import Element, Layout, host_layout, is_c_order
from devaddr.layout.pattern import Index, Round

Placed: TypeAlias = tuple[Layout, int]


class Strided(Layout):
    """A layout with any strides, which starts at its lowest byte.

    The bytes between its elements belong to others, and so may the other half of a packed byte.
    """

    __slots__ = ()

    has_padding = False

    def __init__(self, shape: Index, element: Element, strides: Index, is_odd: bool) -> None:
        """`is_odd` says that the first element of a packed layout is the high nibble of its byte."""
        super().__init__(shape, PLAIN, element, strides, element.dtype)
        spans = [(size - 1) * stride for size, stride in zip(shape, strides)]
        below, above = -sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
        # If the lowest element is a high nibble, the low one of its byte comes before it.
        self.offset = below + (element.packed and below % 2 != is_odd)
        self.reach = 0, (self.offset + above) // element.per_byte + element.step
        if element.packed:
            self.dense &= not self.offset and self.stored_size % 2 == 0
            # Strides in bytes cannot describe nibbles, so a kernel can only be given a contiguous run of them.
            self.lead = 0 if not self.offset and is_c_order(shape, strides, 1) else -1
        else:
            self.lead = self.offset


class Selection(Layout):
    """Elements of a blocked layout, its `base`, that no strides describe. It starts at its lowest byte."""

    __slots__ = ("base", "position")

    has_padding = dense = False
    lead, logical_strides = -1, None

    def __init__(self, base: Layout, shape: Index, steps: Index, position: int, reach: tuple[int, int]) -> None:
        """`position` is that of its first element, and `reach` the bytes of `base` that it lies within."""
        super().__init__(shape, PLAIN, base.element, base.strides, base.dtype)
        self.base, self.steps, self.position = base, steps, position
        self.rounds = _rounds(base, shape, steps, position)
        self.offset, self.reach = -reach[0] * base.element.per_byte, (0, reach[1] - reach[0])


def select(layout: Layout, index: object) -> Placed:
    try:
        shape, steps, first = _core.select(layout.shape, layout.steps, index)
    except IndexError as error:
        raise IndexingError(f"{error}; the address has shape {layout.shape}") from None
    return restride(layout, shape, steps, first)


@lru_cache(maxsize=1024)
def permute(layout: Layout, axes: Index) -> Placed:
    rank = len(layout.shape)
    order = [as_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise ShapeError(f"axes {axes} are not a permutation of the {rank} axes of shape {layout.shape}")
    return restride(layout, tuple([layout.shape[at] for at in order]), tuple([layout.steps[at] for at in order]), 0)


def as_axis(axis: Any, rank: int) -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise ArgumentError(f"an axis is an integer, not {axis!r}") from None
    if not -rank <= number < rank:
        raise IndexingError(f"axis {number} is out of range for rank {rank}")
    return number % rank


@lru_cache(maxsize=1024)
def broadcast(layout: Layout, shape: Index) -> Placed:
    new = len(shape) - len(layout.shape)
    if new < 0 or any(old not in (1, size) for old, size in zip(layout.shape, shape[new:])):
        raise ShapeError(f"shape {layout.shape} cannot be broadcast to {shape}")
    steps = [step * (old == size) for old, size, step in zip(layout.shape, shape[new:], layout.steps)]
    return restride(layout, shape, (0,) * new + tuple(steps), 0)


def stretch(layout: Layout, shape: Index) -> Placed:
    """`broadcast` as an assignment does it, which also drops leading axes of size 1."""
    extra = len(layout.shape) - len(shape)
    if extra <= 0 or set(layout.shape[:extra]) != {1}:
        return broadcast(layout, shape)
    inner, start = select(layout, (0,) * extra)
    stretched, more = broadcast(inner, shape)
    return stretched, start + more


def without_repeats(layout: Layout) -> Layout:
    """`layout` with size 1 on each broadcast axis. The result starts at the same byte."""
    if layout.dense or 0 not in layout.steps:
        return layout
    shape = tuple([size if step else 1 for size, step in zip(layout.shape, layout.steps)])
    if shape == layout.shape:
        return layout
    if isinstance(layout, Strided | Selection):
        return restride(layout, shape, layout.steps, 0)[0]
    return host_layout(shape, layout.element, PLAIN, layout.steps) if layout.format is PLAIN else layout


@lru_cache(maxsize=1024)
def reshape(layout: Layout, sizes: Index) -> Placed:
    shape = _with_inferred_size(sizes, layout.shape)
    if 0 in shape:
        return restride(layout, shape, (0,) * len(shape), 0)
    old = [(size, step) for size, step in zip(layout.shape, layout.steps) if size > 1]
    steps: list[int] = []
    left, step = 1, layout.element.step  # of the run of evenly spaced elements that new axes are being cut from
    for size in reversed(shape):
        if left == 1 < size:
            left, step = old.pop()
        while left % size:
            outer_size, outer_step = old.pop()
            if outer_step != left * step:
                raise ShapeError(
                    f"shape {layout.shape} cannot be viewed as {shape}, since the axes to be merged are not evenly "
                    "spaced in memory; addr[...].copy() can take any shape"
                )
            left *= outer_size
        steps.append(step)
        left, step = left // size, step * size
    return restride(layout, shape, tuple(reversed(steps)), 0)


def _with_inferred_size(sizes: Index, old: Index) -> Index:
    unknown = [size == -1 for size in sizes]
    shape, total = as_shape([1 if inferred else size for size, inferred in zip(sizes, unknown)]), math.prod(old)
    known = math.prod(shape)
    if sum(unknown) == 1 and known and not total % known:
        return tuple(total // known if inferred else size for size, inferred in zip(shape, unknown))
    if any(unknown) or known != total:
        raise ShapeError(f"the {total} elements of shape {old} do not make shape {sizes}")
    return shape


def restride(layout: Layout, shape: Index, steps: Index, first: int) -> Placed:
    """The view with these `steps`, whose first element is `first` steps from that of `layout`."""
    element = layout.element
    if 0 in shape:
        return host_layout(shape, element, PLAIN), 0
    if layout.logical_strides is not None:
        return strided(shape, element, steps, layout.offset + first)
    if not isinstance(layout, Selection):
        return _select_blocked(layout, shape, steps, first)
    view, start = _select_blocked(layout.base, shape, steps, layout.position + first)
    return view, start + layout.offset // element.per_byte


def strided(shape: Index, element: Element, strides: Index, first: int) -> Placed:
    """The layout with these strides, whose first element is at the offset `first`."""
    if element.packed:
        layout = _strided(shape, element, strides, first % 2 == 1)
        return layout, (first - layout.offset) // 2
    layout = _strided(shape, element, strides, False)
    return layout, first - layout.offset


@lru_cache(maxsize=4096)
def _strided(shape: Index, element: Element, strides: Index, is_odd: bool) -> Layout:
    layout = Strided(shape, element, strides, is_odd)
    if layout.dense and is_c_order(shape, strides, element.step):
        return host_layout(shape, element, PLAIN)
    return layout


@lru_cache(maxsize=4096)
def _select_blocked(base: Layout, shape: Index, steps: Index, position: int) -> Placed:
    """A view of a blocked layout: `Strided` if strides can describe it, as within one block, or else a `Selection`."""
    first = _locate(base, position)
    guess = tuple([_locate(base, position + step) - first if size > 1 else 0 for size, step in zip(shape, steps)])
    selected = _rounds(base, shape, steps, position), base.strides, 0
    boxes, _ = _core.plan_boxes((Box, Dim), shape, selected, (None, guess, first), False)
    if all(box.src == box.dst and all(dim.src == dim.dst for dim in box.dims) for box in boxes):
        return strided(shape, base.element, guess, first)
    lows, highs = zip(*[box.reach("src") for box in boxes])
    per_byte = base.element.per_byte
    reach = min(lows) // per_byte, max(highs) // per_byte + base.element.step
    return Selection(base, shape, steps, position, reach), reach[0]


def _rounds(base: Layout, shape: Index, steps: Index, position: int) -> tuple[Round, ...]:
    """From an index of a view to a position, from that to an index of `base`, and on through its format."""
    unravel = _unravel(base)
    digits = tuple([((size, (step,)),) for size, step in zip(shape, steps)])
    return Round(shape, digits, unravel.shape, (position,)), unravel, *base.rounds


@lru_cache(maxsize=1024)
def _unravel(base: Layout) -> Round:
    rank, steps = len(base.shape), base.steps
    radices = (*base.shape[:1], *(outer // inner for outer, inner in itertools.pairwise(steps)))
    digits = [(radix, tuple(int(at == axis) for at in range(rank))) for axis, radix in enumerate(radices)]
    return Round((math.prod(radices),), (tuple(reversed(digits)),), base.shape)


def _locate(base: Layout, position: Any) -> Any:
    """The offset of a position, or those of an array of them."""
    index = []
    for step in base.steps:
        at, position = divmod(position, step)
        index.append(at)
    return base.locate(index)


def axis_stride(layout: Layout, axis: int) -> int | None:
    """The stride of one axis, if all the slices across it are alike and evenly spaced."""
    if not isinstance(layout, Selection):
        return layout.axis_strides[axis]
    base, step = layout.base, layout.steps[axis]
    if (within := _base_axis(layout, axis)) is None:
        return 0
    stride = base.axis_strides[within]
    return None if stride is None else step * stride // base.steps[within]


def axis_offsets(layout: Layout, axis: int, index: Array) -> Array | None:
    """The offsets of slices across an axis from the first one, if all are alike. They may fall within a byte."""
    if (stride := axis_stride(layout, axis)) is not None:
        return index * stride
    base, first = (layout.base, layout.position) if isinstance(layout, Selection) else (layout, 0)
    # In one round, each axis of the base adds its own term to an offset.
    bases = [_base_axis(layout, other) for other in range(len(layout.shape))]
    if len(base.rounds) > 1 or (layout.shape[axis] > 1 and bases.count(bases[axis]) > 1):
        return None
    offsets: Array = _locate(base, first + index * layout.steps[axis]) - _locate(base, first)
    return offsets


def _base_axis(layout: Layout, axis: int) -> int | None:
    """The axis of the blocked base that `axis` of the view moves along: the outermost whose step is no longer."""
    steps = layout.base.steps if isinstance(layout, Selection) else layout.steps
    move = abs(layout.steps[axis]) * (layout.shape[axis] > 1)
    return next((at for at, step in enumerate(steps) if step <= move), None)
