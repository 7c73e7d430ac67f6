"""A plan as tiles for a GPU.

A block of threads copies the rows of a tile into an *image* of the source in shared memory, converts that
into an image of the destination, and copies the rows of that out. So global memory is only ever touched in
contiguous vectors, and the permutation happens where any order is cheap.

Every tile of a box has the same shape: the last one along a dim steps back over its neighbour, and
writes some values again, so that no thread tests for an edge.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from devaddr.layout.box import Box, Dim, Side
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan

WARP, THREADS = 32, 256
VECTOR, SECTOR, LINE = 16, 32, 128  # bytes: of a thread's access, of a memory transaction, across all banks
SLOTS = 4 * THREADS  # the most vectors in an image
TILE_RANK, ROW_RANK, GRID_RANK = 4, 3, 6
MAX_TILES = 2**27  # in a job: several such can be numbered in 31 bits

_MAX_IMAGE = 23 << 10  # bytes, gaps included: any GPU lets a block have two, and a little more
_MAX_SPAN = 2**32 - 1  # so that threads can keep their offsets in 32 bits


class Image(NamedTuple):
    """One side of a tile as rows, each contiguous in memory. Lengths are in that side's unit."""

    run: int  # the length of a row
    rows: tuple[tuple[int, int], ...]  # (size, stride in memory)
    slots: int  # threads to a row, one for each vector
    pitch: int  # from a row to the next, in the image
    strides: tuple[int, ...]  # of the tile's dims, in the image

    @property
    def height(self) -> int:
        return math.prod(size for size, _ in self.rows)

    @property
    def span(self) -> int:
        """From the first element in memory to the end of the last."""
        return self.run + sum((size - 1) * stride for size, stride in self.rows)


class Loop(NamedTuple):
    """A dim of the tile, as threads share it to convert. Strides are those of the images."""

    size: int
    src: int
    dst: int
    lanes: int  # how many lanes of a warp lie along it
    warps: int
    first_lane: int  # the lowest bit of a thread's number that tells those lanes apart, as a mask
    first_warp: int


class Axis(NamedTuple):
    """A dim of the box, as blocks share it."""

    tiles: int
    extent: int
    overlap: int  # how far the last tile steps back
    src: int
    dst: int


class Tile(NamedTuple):
    src: Image | None  # None in a tile of zeros
    dst: Image
    loops: tuple[Loop, ...]  # innermost first
    grouped: bool  # a step of the loops converts `group` neighbours, not one
    blank: bool  # the destination's image must start as zeros


class Job(NamedTuple):
    """Tiles of one shape, from these offsets on."""

    src: int
    dst: int
    tile: Tile
    grid: tuple[Axis, ...]

    @property
    def tiles(self) -> int:
        return math.prod(axis.tiles for axis in self.grid)

    @property
    def splits_bytes(self) -> bool:
        """Whether a row may start or end at an odd offset of the destination."""
        moves = (count * axis.dst for axis in self.grid for count in (axis.extent, axis.overlap))
        strides = (stride for _, stride in self.tile.dst.rows)
        return math.gcd(self.dst, self.tile.dst.run, *strides, *moves) % 2 == 1


def word(element: Element) -> int:
    """The size of what is cast at once, in the element's unit: complex numbers go part by part."""
    return element.step // (2 if element.dtype.kind == "complex" else 1)


def group(src: Element, dst: Element) -> int:
    """How many words a thread converts at once, where they are neighbours on both sides."""
    return min(4, VECTOR // max(word(src), word(dst)))


def schedule(plan: Plan) -> tuple[list[Job], list[Job]]:
    """The jobs that copy and the jobs that zero."""
    boxes, blanks = plan.fused()
    copies = [job for box in boxes for job in _jobs(box, plan.src, plan.dst)]
    return copies, [job for box in blanks for job in _jobs(box, None, plan.dst)]


def _jobs(box: Box, src: Element | None, dst: Element) -> Iterator[Job]:
    tile, axes = _tiling(box.dims, box.pad, src, dst)
    grid, outer = list(axes), []
    while len(grid) > GRID_RANK or math.prod(axis.tiles for axis in grid) > MAX_TILES:
        grid.remove(axis := min(grid))
        starts = [i * axis.extent for i in range(axis.tiles)]
        starts[-1] -= axis.overlap
        outer.append([(start * axis.src, start * axis.dst) for start in starts])
    for offsets in itertools.product([(box.src, box.dst)], *outer):
        src_offset, dst_offset = map(sum, zip(*offsets))
        yield Job(src_offset, dst_offset, tile, tuple(grid))


class _Side(NamedTuple):
    """A box as one side sees it."""

    strides: tuple[int, ...]
    pads: tuple[int, ...]
    step: int
    per_byte: int

    def order(self) -> list[int]:
        return sorted(range(len(self.strides)), key=self.strides.__getitem__)

    def image(self, extents: Sequence[int], longest: float = math.inf, gap: int = 0) -> Image:
        """Rows grow until they are `longest`, and lie `gap` vectors apart."""
        run, rows, strides = self.step, [], [0] * len(extents)
        for dim in self.order():
            if self.strides[dim] == run < longest:
                strides[dim] = run
                run *= extents[dim] + self.pads[dim]
            elif extents[dim] > 1:
                rows.append(dim)
        vector, line = VECTOR * self.per_byte, LINE // VECTOR
        vectors = -(-run // vector)
        # Threads that are served together must not meet in a bank: they share a row, or whole dense rows.
        slots = _round_up(vectors, min(line, _power_of_two(vectors)))
        pitch = stride = (vectors + gap if slots >= line else slots) * vector
        for dim in rows:
            strides[dim], stride = stride, stride * extents[dim]
        return Image(run, tuple((extents[d], self.strides[d]) for d in rows), slots, pitch, tuple(strides))

    def holds(self, image: Image) -> bool:
        return (
            len(image.rows) <= ROW_RANK
            and image.height * image.slots <= SLOTS
            and image.height * image.pitch <= _MAX_IMAGE * self.per_byte
            and image.span <= _MAX_SPAN
        )

    def aligned(self, steps: Iterable[int]) -> bool:
        return all(step % (SECTOR * self.per_byte) == 0 for step in steps)

    def images(self, extents: Sequence[int]) -> list[Image]:
        """The ways to lay a tile out. They cost global memory the same, and differ in their banks."""
        strides, run = sorted(self.strides), self.image(extents).run
        cuts = [stride for i, stride in enumerate(strides) if 0 < stride < run and self.aligned(strides[i:])]
        choices = itertools.product([run, *cuts], range(LINE // VECTOR))
        return list(filter(self.holds, dict.fromkeys(self.image(extents, *choice) for choice in choices)))


@lru_cache(maxsize=1024)
def _tiling(dims: tuple[Dim, ...], pad: int, src: Element | None, dst: Element) -> tuple[Tile, tuple[Axis, ...]]:
    pads, dst_step = [pad, *[0] * len(dims)], dst.step
    if src and src.dtype.kind == "complex":
        dst_step = word(dst)
        if dims and dims[0][1:] == (src.step, dst.step):
            dims, pads[0] = (Dim(2 * dims[0].size, word(src), dst_step), *dims[1:]), 2 * pad
        else:
            dims, pads = (Dim(2, word(src), dst_step), *dims), [0, *pads]
    sizes = [dim.size for dim in dims]
    sides: dict[Side, _Side] = {"dst": _Side(tuple(d.dst for d in dims), tuple(pads), dst_step, dst.per_byte)}
    if src:
        sides["src"] = _Side(tuple(d.src for d in dims), (0,) * len(dims), word(src), src.per_byte)
    extents = _extents(sizes, list(sides.values()))
    tiles = [-(-size // extent) for size, extent in zip(sizes, extents)]
    axes = zip(tiles, extents, dims)
    grid = tuple(Axis(n, extent, n * extent - dim.size, dim.src, dim.dst) for n, extent, dim in axes if n > 1)
    if not src:
        return Tile(None, sides["dst"].image(extents), (), grouped=False, blank=True), grid

    width = group(src, dst)
    neighbours = bool(dims) and dims[0][1:] == (word(src), word(dst))
    if not neighbours or extents[0] % width or pads[0] % width:
        width = 1
    images = [sides[side].images(extents) for side in ("src", "dst")]
    reading, writing, loops = _conversion(extents, width, images, (src, dst))
    blank = pad > 0 or dst_step > word(dst) or (dst.packed and width == 1)  # lone nibbles are ORed in
    return Tile(reading, writing, loops, width > 1, blank), grid


def _extents(sizes: Sequence[int], sides: Sequence[_Side]) -> list[int]:
    """The shape of a tile: grown, while it fits, along whichever side has the shorter runs."""
    padded = max((dim + 1 for side in sides for dim, pad in enumerate(side.pads) if pad), default=0)
    extents = [*sizes[:padded], *[1] * (len(sizes) - padded)]

    def frontier(side: _Side) -> Iterator[tuple[float, int]]:
        order, length = side.order(), side.step / side.per_byte
        for i, dim in enumerate(order):
            length *= extents[dim] + side.pads[dim]
            if extents[dim] < sizes[dim]:
                # Rows that start anywhere waste part of a sector each, so they need to be longer.
                steps = (extents[dim] * side.strides[dim], *(side.strides[d] for d in order[i + 1 :]))
                yield length if side.aligned(steps) else length / 16, dim
                return

    def growths() -> Iterator[list[int]]:
        for _, dim in sorted(itertools.chain(*map(frontier, sides))):
            lowest_bit = extents[dim] & -extents[dim]
            for more in (extents[dim], lowest_bit // 2) if lowest_bit == extents[dim] > 1 else (lowest_bit,):
                yield [*extents[:dim], min(extents[dim] + more, sizes[dim]), *extents[dim + 1 :]]

    def fits(shape: Sequence[int]) -> bool:
        rank = sum(extent > 1 for extent in shape)
        return rank <= TILE_RANK and all(side.holds(side.image(shape)) for side in sides)

    while grown := next(filter(fits, growths()), None):
        extents = grown

    for dim, size in enumerate(sizes):  # even the tiles out, so that the last one repeats little
        sectors = (SECTOR * s.per_byte // math.gcd(SECTOR * s.per_byte, s.strides[dim]) for s in sides)
        tiles = -(-size // extents[dim])
        even = min(extents[dim], _round_up(-(-size // tiles), max(sectors)))
        if fits(shape := [*extents[:dim], even, *extents[dim + 1 :]]):
            extents = shape
    return extents


def _conversion(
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
        return math.prod(outer) * (_round_up(inner, burst) + 1)

    warps = min(_shapes(THREADS // WARP), key=work)
    firsts = [math.prod((*lanes, *warps)[:i]) for i in range(2 * TILE_RANK)]
    loops = map(Loop, sizes, strides(reading), strides(writing), lanes, warps, firsts, firsts[TILE_RANK:])
    return reading, writing, tuple(loop for _, loop in sorted(zip(trips(warps), loops), reverse=True))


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


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
