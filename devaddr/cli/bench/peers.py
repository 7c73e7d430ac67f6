"""Blocked layouts in NumPy and PyTorch, written as a careful user of each would, without devaddr."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from devaddr.cli.bench.measure import Call
from devaddr.dtypes import Array

BLOCK = 16


class Library(NamedTuple):
    share: Callable[[Array], Any]  # its tensor on the memory of an array
    copy: Callable[[Any, Any], object]  # to, from, with a cast
    zero: Callable[[Any], object]


def libraries(threads: int) -> dict[str, Library]:
    found = {"numpy": Library(np.asarray, lambda dst, src: np.copyto(dst, src, "unsafe"), lambda dst: dst.fill(0))}
    if importlib.util.find_spec("torch"):
        import torch

        def share(array: Array) -> Any:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))

        torch.set_num_threads(threads)
        found["torch"] = Library(share, torch.Tensor.copy_, torch.Tensor.zero_)
    return found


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


def strategies(library: Library, blocking: Blocking, logical: Array, packed: Array, packing: bool) -> list[Call]:
    """Strided copies that cast; and, where it differs, a contiguous cast beside strided copies that do not."""

    def steps(values: Array) -> list[tuple[Array, ...]]:
        found: list[tuple[Array, ...]] = []
        for piece, place, around in blocking.pieces(values, packed):
            if packing and around.size > place.size:
                found.append((around.view(f"i{around.itemsize}"),))
            found.append((place, piece) if packing else (piece, place))
        return found

    ways = [steps(logical)]
    if logical.dtype != packed.dtype and len(blocking.order) > 1:
        cast = np.zeros(logical.shape, packed.dtype)
        ways.append([(cast, logical), *steps(cast)] if packing else [*steps(cast), (logical, cast)])
    return [_bind(library, way) for way in ways]


def _bind(library: Library, steps: list[tuple[Array, ...]]) -> Call:
    """A step is an array to zero, or a pair to copy. The views are made here, off the clock."""
    bound = [(library.copy if len(step) > 1 else library.zero, [*map(library.share, step)]) for step in steps]
    return lambda: [function(*tensors) for function, tensors in bound]
