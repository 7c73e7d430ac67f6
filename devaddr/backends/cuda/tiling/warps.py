"""How the threads of a block share the conversion of a tile, without conflicts in shared memory's banks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from devaddr.backends.cuda.tiling.images import LINE, THREADS, VECTOR, Image, round_up, word
from devaddr.layout.layout import Element

WARP = 32
TILE_RANK = 4


class Loop(NamedTuple):
    """A dim of the tile, as threads share it to convert. Strides are those of the images."""

    dim: int | None  # None if the tile has too few
    src: int
    dst: int
    lanes: int  # how many lanes of a warp lie along it
    warps: int
    first_lane: int  # the lowest bit of a thread's number that tells those lanes apart, as a mask
    first_warp: int


def group(src: Element, dst: Element) -> int:
    """How many words a thread converts at once, where they are neighbours on both sides."""
    return min(4, VECTOR // max(word(src), word(dst)))


def conversion(
    extents: Sequence[int], width: int, images: Sequence[Sequence[Image]], elements: Sequence[Element]
) -> tuple[Image, Image, tuple[Loop, ...]]:
    """The images, and the shape of a warp in the tile, that convert in few steps without bank conflicts."""
    dims = [(dim, width if dim == 0 else 1) for dim, extent in enumerate(extents) if extent > 1]
    sizes = _filled([extents[dim] // scale for dim, scale in dims], 1)

    def strides(image: Image) -> tuple[int, ...]:
        return _filled([image.strides[dim] * scale for dim, scale in dims], 0)

    def steps(threads: Sequence[int]) -> int:
        return math.prod(-(-size // count) for size, count in zip(sizes, threads))

    def calmest(lanes: tuple[int, ...], choices: Sequence[Image], element: Element) -> tuple[int, Image]:
        nbytes, active = width * word(element) // element.per_byte, tuple(map(min, sizes, lanes))
        rated = []
        for image in choices:
            rated.append((_conflicts(lanes, active, strides(image), nbytes, element.per_byte), image))
            if not rated[-1][0]:
                break
        return min(rated, key=lambda pair: pair[0])

    tried: list[tuple[int, tuple[int, ...], Image, Image]] = []
    for lanes in sorted(_shapes(WARP), key=steps):
        if any(cost <= steps(lanes) for cost, *_ in tried):
            break
        (reads, reading), (writes, writing) = map(calmest, (lanes, lanes), images, elements)
        tried.append((steps(lanes) * (1 + 2 * (reads + writes)), lanes, reading, writing))
    _, lanes, reading, writing = min(tried, key=lambda choice: choice[0])

    def trips(warps: Sequence[int]) -> list[int]:
        return [-(-size // (a * b)) for size, a, b in zip(sizes, lanes, warps)]

    def work(warps: Sequence[int]) -> int:
        *outer, inner = sorted(trips(warps))
        burst = group(*elements) if width == 1 else 1  # lone words are converted this many trips at a time
        return math.prod(outer) * (round_up(inner, burst) + 1)

    warps = min(_shapes(THREADS // WARP), key=work)
    firsts = [math.prod((*lanes, *warps)[:i]) for i in range(2 * TILE_RANK)]
    numbers = [*(dim for dim, _ in dims), *[None] * (TILE_RANK - len(dims))]
    loops = map(Loop, numbers, strides(reading), strides(writing), lanes, warps, firsts, firsts[TILE_RANK:])
    return reading, writing, tuple(loop for _, loop in sorted(zip(trips(warps), loops), key=lambda pair: -pair[0]))


@lru_cache(maxsize=4096)
def _conflicts(
    lanes: tuple[int, ...], active: tuple[int, ...], strides: tuple[int, ...], nbytes: int, per_byte: int
) -> int:
    """How many extra passes shared memory needs, at worst, for one access of `nbytes` by each lane."""
    places = [(0, 0)]  # (lane, offset)
    for dim, (count, stride) in enumerate(zip(active, strides)):
        first = math.prod(lanes[:dim])
        places = [(lane + i * first, at + i * stride) for i in range(count) for lane, at in places]
    bank = max(nbytes, 4)
    banks = LINE // bank  # also how many lanes are served together

    def passes(start: int) -> int:
        words = {(lane // banks, (start + at // per_byte) // bank) for lane, at in places}
        return max(Counter((turn, word % banks) for turn, word in words).values())

    return max(map(passes, range(0, bank, max(nbytes, 1)))) - 1


@lru_cache
def _shapes(count: int) -> list[tuple[int, ...]]:
    """Every way to arrange a power of two of threads in a tile."""
    powers = [count >> shift for shift in range(count.bit_length())]
    return [shape for shape in itertools.product(powers, repeat=TILE_RANK) if math.prod(shape) == count]


def _filled(values: Sequence[int], filler: int) -> tuple[int, ...]:
    return (*values, *[filler] * (TILE_RANK - len(values)))
