"""A scaled tensor as regions for scaled.cu. Here a block is the values that share a scale, and a CUDA block is a CTA.

A *region* is the whole blocks that a CTA keeps a table of. A *tile* is what the CTA has in shared memory at once: a box
of threads, each with a *chunk* of neighbouring columns, repeated along one axis. On each axis a region is either some
blocks within one tile, or one block of several tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from devaddr.backends.cuda.sources import VECTOR
from devaddr.layout.scaled_plan import Triple

THREADS = 256  # in a CTA
DEPTH = 8  # the most chunks of a tile for each thread
MANY_TILES = 8  # in a region: from so many on, more launches cost less than one CTA that works alone

_ENTRY_BYTES = 12
_MAX_SHARED = 48 << 10  # bytes that any GPU lets a CTA have


class Cut(NamedTuple):
    """How one axis is cut."""

    threads: int
    tile: int  # elements in a tile
    entries: int  # blocks in a region
    tiles: int  # in a region
    regions: int


class Tiling(NamedTuple):
    cuts: tuple[Cut, ...]
    axis: int  # along which a thread's chunks lie
    depth: int  # how many they are
    entries: int  # these three are the products over the axes
    tiles: int
    regions: int

    @property
    def shared_bytes(self) -> int:
        return self.depth * THREADS * VECTOR + (self.entries + self.entries // 32) * _ENTRY_BYTES


def best(shape: Triple, block: Triple, width: int, finds_scales: bool, processors: int) -> Tiling:
    """The tiling that should take the least time, with chunks of `width` columns."""

    def cost(tiling: Tiling) -> float:
        """The unit is a CTA's time for one chunk in each thread. The weights are guesses from instruction counts."""
        each = 2 + tiling.depth + 2 * math.ceil(tiling.entries / THREADS)
        if finds_scales and tiling.tiles > 1:
            each += tiling.depth  # it is read twice
        serial = tiling.tiles if finds_scales and tiling.tiles < MANY_TILES else 1
        waves = serial * math.ceil(tiling.regions * tiling.tiles / serial / processors)
        row = tiling.cuts[2].threads * width
        return waves * each * (1 + 32 / row if row < shape[2] else 1)  # short rows waste sectors

    return min((each for each in _tilings(shape, block, width) if each.shared_bytes <= _MAX_SHARED), key=cost)


def _tilings(shape: Triple, block: Triple, width: int) -> Iterator[Tiling]:
    across = min(THREADS, _power_of_two(shape[2] // width))
    for columns in (across >> halvings for halvings in range(min(across.bit_length(), 6))):
        rows = min(THREADS // columns, _power_of_two(shape[1]))
        threads = THREADS // columns // rows, rows, columns
        steps = *threads[:2], columns * width
        flat = list(map(_cut, shape, block, threads, steps))
        yield _tiling(flat, 2, 1)
        for axis, (size, step) in enumerate(zip(shape, steps)):
            for depth in {min(most, -(-size // step)) for most in (DEPTH // 2, DEPTH)} - {1}:
                cuts = flat.copy()
                cuts[axis] = _cut(size, block[axis], threads[axis], step * depth)
                yield _tiling(cuts, axis, depth)


def _cut(size: int, block: int, threads: int, tile: int) -> Cut:
    blocks = -(-size // block)
    entries = min(tile // block, blocks) or 1
    return Cut(threads, tile, entries, -(-block // tile), -(-blocks // entries))


def _tiling(cuts: list[Cut], axis: int, depth: int) -> Tiling:
    a, b, c = cuts
    products = a.entries * b.entries * c.entries, a.tiles * b.tiles * c.tiles, a.regions * b.regions * c.regions
    return Tiling((a, b, c), axis, depth, *products)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
