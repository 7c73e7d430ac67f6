"""Blocked layouts in NumPy and PyTorch, written as a careful user of each would, without devaddr."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from devaddr.cli.bench.measure import Call
from devaddr.dtypes import Array

BLOCK = 16
_SHORT = 4  # an innermost axis up to this long is worth a copy for each index
_TABLE_CHUNK = 1 << 16

Steps: TypeAlias = list[tuple[Array, ...]]  # each an array to zero, or a pair to copy: to, from


class Library(NamedTuple):
    share: Callable[[Array], Any]  # its tensor on the memory of an array
    copy: Callable[[Any, Any], object]  # to, from, with a cast
    zero: Callable[[Any], object]
    widest: str = "c16"  # its widest element that a copy leaves as it is


NUMPY = Library(np.asarray, lambda dst, src: np.copyto(dst, src, "unsafe"), lambda dst: dst.fill(0), "V")


def libraries(threads: int) -> dict[str, Library]:
    found = {"numpy": NUMPY}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(threads)
        found["torch"] = torch_library(torch.from_numpy)
    return found


def torch_library(wrap: Callable[[Array], Any]) -> Library:
    """`wrap` makes a tensor of an array whose dtype is NumPy's own."""
    import torch

    def share(array: Array) -> Any:
        return wrap(array) if array.dtype.kind == "c" else wrap(bits(array)).view(getattr(torch, array.dtype.name))

    return Library(share, torch.Tensor.copy_, torch.Tensor.zero_)


def bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")


class Blocking(NamedTuple):
    """A layout as array operations: split the axes `blocked` into blocks, then put all axes in `order`."""

    blocked: tuple[int, ...]
    order: tuple[int, ...]

    def split(self, shape: tuple[int, ...]) -> list[int]:
        axes = ((-(-size // BLOCK), BLOCK) if axis in self.blocked else (size,) for axis, size in enumerate(shape))
        return list(itertools.chain(*axes))

    def packed(self, array: Array) -> Array:
        """The plain way, which every faster one is checked against."""
        padding = [(0, -size % BLOCK if axis in self.blocked else 0) for axis, size in enumerate(array.shape)]
        return np.pad(array, padding).reshape(self.split(array.shape)).transpose(self.order).copy()

    def pieces(self, logical: Array, packed: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Views that need no padded temporary: of `logical`, of its place in `packed`, and of the blocks around it."""
        split = self.split(logical.shape)
        blocks = packed.reshape([split[axis] for axis in self.order]).transpose(np.argsort(self.order))
        cuts = (_cuts(size, axis in self.blocked) for axis, size in enumerate(logical.shape))
        for parts in itertools.product(*cuts):
            values, place, around = (tuple(itertools.chain(*indices)) for indices in zip(*parts))
            yield logical[values].reshape(blocks[place].shape), blocks[place], blocks[around]


def _cuts(size: int, blocked: bool) -> Iterator[tuple[list[slice], list[slice], list[slice]]]:
    """The indices of `pieces` along one axis: its whole blocks, then its ragged end."""
    every, (whole, rest) = slice(None), divmod(size, BLOCK)
    if not blocked:
        yield [every], [every], [every]
        return
    if whole:
        yield [slice(whole * BLOCK)], [slice(whole), every], [slice(whole), every]
    if rest:
        yield [slice(whole * BLOCK, None)], [slice(whole, None), slice(rest)], [slice(whole, None), every]


def strategies(
    library: Library, blocking: Blocking, logical: Array, packed: Array, packing: bool, *, by_item: bool = True
) -> list[Call]:
    """Every good way that we know. Views and scratch arrays are made here, off the clock."""
    dst, src = (packed, logical) if packing else (logical, packed)
    ways = _ways(blocking, [(dst, src)], packing)
    if by_item and len(blocking.order) > 1 and blocking.order[0] == 0 and 0 not in blocking.blocked and len(src) > 1:
        ways += _ways(blocking, list(zip(dst[:, None], src[:, None])), packing)
    ways += [unrolled for way in ways if len(unrolled := _unrolled(way)) > len(way)]
    calls = [_bind(library, way) for way in ways]
    if library is NUMPY and len(blocking.order) == 1 and not blocking.blocked and src.itemsize == 1:
        calls.append(_by_table(dst, src))
    return calls


def _ways(blocking: Blocking, items: list[tuple[Array, Array]], packing: bool) -> list[Steps]:
    """Strided copies that cast; then the same with a contiguous cast before them, and after them.

    All items go through one scratch array, which so stays in cache.
    """

    def move(dst: Array, src: Array) -> Steps:
        if not packing:
            return [(piece, place) for piece, place, _ in blocking.pieces(dst, src)]
        pieces = list(blocking.pieces(src, dst))
        padded: Steps = [(bits(around),) for _, place, around in pieces if around.size > place.size]
        return [*padded, *((place, piece) for piece, place, _ in pieces)]

    ways = [[step for dst, src in items for step in move(dst, src)]]
    first_dst, first_src = items[0]
    if first_dst.dtype != first_src.dtype and len(blocking.order) > 1:
        cast, moved = np.ones(first_src.shape, first_dst.dtype), np.ones(first_dst.shape, first_src.dtype)
        ways.append([step for dst, src in items for step in [(cast, src), *move(dst, cast)]])
        ways.append([step for dst, src in items for step in [*move(moved, src), (dst, moved)]])
    return ways


def _unrolled(steps: Steps) -> Steps:
    """Inner loops run along the destination's innermost axis. Where that is short, take it out of them."""
    result: Steps = []
    for step in steps:
        _, size, axis = min(
            (
                (stride, size, axis)
                for axis, (stride, size) in enumerate(zip(step[0].strides, step[0].shape))
                if size > 1
            ),
            default=(0, 0, 0),
        )
        short = len(step) == 2 and step[0].ndim > 1 and 1 < size <= _SHORT
        result += zip(*(np.moveaxis(array, axis, 0) for array in step)) if short else [step]
    return result


def _widened(step: tuple[Array, ...], widest: str) -> tuple[Array, ...]:
    """A copy with no cast moves bits, and a block that is contiguous on both sides moves as few elements."""
    if len(step) == 1 or step[0].dtype != step[1].dtype or step[0].dtype.kind == "c":
        return step
    dst, src = map(bits, step)
    if dst.shape[-1:] != (BLOCK,) or not dst.strides[-1] == src.strides[-1] == dst.itemsize:
        return dst, src
    if widest == "V":
        return dst.view(f"V{BLOCK * dst.itemsize}"), src.view(f"V{BLOCK * dst.itemsize}")
    places = (dst.ctypes.data, src.ctypes.data, *dst.strides[:-1], *src.strides[:-1])
    aligned = all(place % np.dtype(widest).itemsize == 0 for place in places)
    return (dst.view(widest), src.view(widest)) if aligned else (dst, src)


def _bind(library: Library, steps: Steps) -> Call:
    bound = [
        (library.copy if len(step) > 1 else library.zero, [*map(library.share, _widened(step, library.widest))])
        for step in steps
    ]
    return lambda: [function(*tensors) for function, tensors in bound]


def _by_table(dst: Array, src: Array) -> Call:
    """A byte has 256 values. `take` widens its indices first, so it gets a few at a time."""
    with np.errstate(all="ignore"):
        table = np.arange(256, dtype=np.uint8).view(src.dtype).astype(dst.dtype)
    chunks = [slice(at, at + _TABLE_CHUNK) for at in range(0, src.size, _TABLE_CHUNK)]
    pairs = [(src[chunk].view(np.uint8), dst[chunk]) for chunk in chunks]
    return lambda: [table.take(codes, out=out, mode="wrap") for codes, out in pairs]
