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

_LAUNCHES_COST = 100  # of the three more that blocks need when CTAs share them
_BUSY = 8  # CTAs for each multiprocessor, which keep a device busy
_MOST_PARTS = 65535  # a grid's limit along y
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


def best(shape: Triple, block: Triple, width: int, measures: bool, processors: int) -> tuple[Tiling, int]:
    """The tiling that should take the least time with chunks of `width` columns, and how many CTAs share a region."""

    def rated(tiling: Tiling) -> tuple[float, int, Tiling]:
        """The unit is a CTA's time for one chunk in each thread. The weights are guesses from instruction counts."""
        row = tiling.cuts[2].threads * width
        reread = 1 - 1 / tiling.tiles if measures else 0  # all but the last tile
        each = 2 + tiling.depth * (1 + reread) + 2 * math.ceil(tiling.entries / THREADS)
        if row < shape[2]:
            each *= 1 + 32 / row  # short rows waste sectors
        shared = each * waves(tiling.regions * tiling.tiles)
        if not reread:
            return shared, min(tiling.tiles, _MOST_PARTS), tiling
        alone = each * waves(tiling.regions) * tiling.tiles
        parts = min(tiling.tiles, math.ceil(_BUSY * processors / tiling.regions))
        return min((alone, 1, tiling), (shared + _LAUNCHES_COST, parts, tiling))

    def waves(ctas: int) -> int:
        return max(2, math.ceil(ctas / processors))  # a CTA that is alone waits for memory

    _, parts, tiling = min(rated(each) for each in _tilings(shape, block, width) if each.shared_bytes <= _MAX_SHARED)
    return tiling, parts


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
