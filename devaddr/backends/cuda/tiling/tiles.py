"""The tiles of a piece: their shape, their grid, and what a block does with one.

All tiles of a piece have the same shape: the last one along a dim steps back over its neighbour, and
writes some values again, so that no thread tests for an edge. Where the destination's rows are not aligned,
all tiles may overlap by a sector, a *halo*: then each sector within a row lies whole in some tile.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

from devaddr.backends.cuda.tiling.images import SLOTS, Face, Image, divides, word
from devaddr.backends.cuda.tiling.warps import TILE_RANK, Loop, conversion, group
from devaddr.layout.box import Dim
from devaddr.layout.layout import Element

PARTS = 3  # the most boxes in a piece

_PART_COST = 64  # in sectors: a guess at what a block spends on setting out, once a tile and once a part
_EXTENTS = sorted({digits << shift for digits in range(1, 16) for shift in range(13)})

_Shape: TypeAlias = tuple[int, ...]  # of a tile: its extent along each dim of the box


class Piece(NamedTuple):
    """Boxes that are tiled as one, and the zeros written with them. A dim of size 1 may be there for its zeros."""

    src: Element | None  # None if it is all zeros
    dst: Element
    dims: tuple[Dim, ...]  # of a box around them all
    pads: tuple[int, ...]  # as in `Face`
    cell: int
    parts: tuple[tuple[range, ...], ...]  # where each box lies along the dims

    def least(self) -> _Shape:
        """The smallest tile. It holds whole each dim along which the piece is not the same throughout."""
        return tuple(
            dim.size if pad or dim.dst < self.cell or set(spans) != {range(dim.size)} else 1
            for dim, pad, *spans in zip(self.dims, self.pads, *self.parts)
        )

    def faces(self) -> list[Face]:
        """That of the destination, then any of the source."""
        src, dst = self.src, self.dst
        faces = [Face(tuple(dim.dst for dim in self.dims), self.pads, word(dst), dst.per_byte, self.cell)]
        if src:
            strides = tuple(abs(dim.src) for dim in self.dims)  # rows are read forwards, however they are converted
            face = Face(strides, (0,) * len(self.dims), word(src), src.per_byte, word(src))
            faces.append(face._replace(slack=face.vector - 1))  # such a gap is read anyway
        return faces


class Axis(NamedTuple):
    """A dim of the box, as blocks share it."""

    tiles: int
    step: int
    overlap: int  # how far the last tile steps back
    src: int
    dst: int


class Part(NamedTuple):
    """A box within the images, to be converted."""

    src: int
    dst: int
    sizes: tuple[int, ...]  # along the tile's loops


class Tile(NamedTuple):
    src: Image | None  # None in a tile of zeros
    dst: Image
    loops: tuple[Loop, ...]  # innermost first
    parts: tuple[Part, ...]
    grouped: bool  # a step of the loops converts `group` neighbours, not one
    blank: bool  # the destination's image must start as zeros: it has padding, or lone nibbles are ORed in
    halo: bool  # tiles overlap along the first axis, and only its first and last write parts of sectors


class Choice(NamedTuple):
    cost: float  # an estimate, in sectors
    shape: _Shape
    grid: tuple[Axis, ...]
    halo: bool


@lru_cache(maxsize=4096)
def best(piece: Piece) -> Choice:
    """The cheapest way to tile a piece. Its cost is infinite if there is none."""
    choices = (choice for shape in _shapes(piece) for choice in _choices(piece, shape))
    return min(choices, default=Choice(math.inf, (), (), False))


@lru_cache(maxsize=1024)
def tile(piece: Piece) -> Tile:
    src, dst, faces, (_, shape, _, halo) = piece.src, piece.dst, piece.faces(), best(piece)
    if not src:
        return Tile(None, faces[0].image(shape), (), (), grouped=False, blank=True, halo=halo)
    boxes = [[range(span.start, min(span.stop, n)) for span, n in zip(part, shape)] for part in piece.parts]
    backwards = [dim.src < 0 for dim in piece.dims]
    images, width = [face.images(shape) for face in reversed(faces)], 1 if any(backwards[:1]) else group(src, dst)
    for (image, *_), step in zip(images, (word(src), word(dst))):
        neighbours = image.strides[:1] == (step,) and divides(width * step, image.strides[1:])
        if not (neighbours and divides(width, [box[0].stop for box in boxes])):
            width = 1
    reading, writing, loops = conversion(shape, width, images, (src, dst))
    loops = tuple(
        loop._replace(src=-loop.src) if loop.dim is not None and backwards[loop.dim] else loop for loop in loops
    )
    far_end = sum((extent - 1) * stride * back for extent, stride, back in zip(shape, reading.strides, backwards))

    def part(box: list[range]) -> Part:
        starts = (sum(span.start * stride for span, stride in zip(box, side.strides)) for side in (reading, writing))
        sizes = (1 if loop.dim is None else len(box[loop.dim]) // (1 if loop.dim else width) for loop in loops)
        return Part(far_end + next(starts), next(starts), tuple(sizes))

    blank = writing.height * writing.run > sum(math.prod(map(len, box)) for box in boxes) * word(dst)
    return Tile(reading, writing, loops, tuple(map(part, boxes)), width > 1, blank or (dst.packed and width == 1), halo)


def _shapes(piece: Piece) -> set[_Shape]:
    """Full tiles with each length of the destination's rows, and the source's as long as that allows."""
    faces = piece.faces()
    full = min(SLOTS * face.vector // face.word for face in faces)

    @cache
    def fits(shape: _Shape) -> bool:
        return len(shape) - shape.count(1) <= TILE_RANK and all(face.holds(face.image(shape)) for face in faces)

    @cache
    def extents(dim: int) -> list[int]:
        """For each number of tiles, the least extent that keeps them aligned, so that the last repeats little."""
        size = piece.dims[dim].size
        unit = max(face.sector // math.gcd(face.sector, face.strides[dim]) for face in faces)
        usable = [extent for extent in _EXTENTS if extent < size and (extent < unit or extent % unit == 0)]
        return sorted({-(-size // extent): extent for extent in reversed([*usable, size])}.values())

    def grown(shape: _Shape, face: Face, volume: float) -> _Shape:
        for dim in face.order():
            most = volume * shape[dim] / math.prod(shape)
            larger = [(*shape[:dim], n, *shape[dim + 1 :]) for n in extents(dim) if shape[dim] < n <= most]
            if larger and not fits(larger[-1]):
                del larger[bisect_left(larger, True, key=lambda each: not fits(each)) :]
            shape = larger[-1] if larger else shape
            if shape[dim] < piece.dims[dim].size:
                break
        return shape

    if not fits(least := piece.least()):
        return set()
    seeds = {grown(least, faces[0], full / 2 ** (halves / 2)) for halves in range(2 * full.bit_length())}
    return {grown(grown(shape, faces[-1], full), faces[0], full) for shape in seeds}


def _choices(piece: Piece, shape: _Shape) -> Iterator[Choice]:
    """Without a halo; and with one, if the destination's rows are not aligned and the first axis cuts them."""
    faces = piece.faces()
    images = [face.image(shape) for face in faces]
    dst, writing = faces[0], images[0]
    ends = 2 + min(writing.run, 2 * dst.sector) / dst.word / 8  # two sectors written in part, and their words

    def alignment(image: Image, grid: Sequence[Axis], side: str) -> int:
        moves = (axis.step * getattr(axis, side) for axis in grid)
        return math.gcd(image.run, *(stride for _, stride in image.rows), *moves)

    def cost(grid: Sequence[Axis], ragged: float) -> float:
        """`ragged` is the share of rows whose ends go word by word."""
        total = _PART_COST * (1 + len(piece.parts)) + ragged * writing.height * ends
        for face, image, side in zip(faces, images, ("dst", "src")):
            touched = 1 + (image.run - math.gcd(face.sector, alignment(image, grid, side))) / face.sector
            total += image.height * (touched + 1)  # so that long rows are preferred
        return total * math.prod(axis.tiles for axis in grid)

    cut = [(dim, extent) for dim, extent in zip(piece.dims, shape) if extent < dim.size]
    grid = tuple(_axis(dim, extent, extent) for dim, extent in cut)
    ragged = alignment(writing, grid, "dst") % dst.vector > 0
    yield Choice(cost(grid, ragged), shape, grid, halo=False)
    if ragged and cut:
        dim, extent = cut[0]
        halo = -(-dst.sector // dim.dst)
        if extent >= 2 * halo and writing.run == extent * dim.dst:
            grid = (_axis(dim, extent, extent - halo), *grid[1:])
            yield Choice(cost(grid, 1 / grid[0].tiles), shape, grid, halo=True)


def _axis(dim: Dim, extent: int, step: int) -> Axis:
    moves = -(-(dim.size - extent) // step)
    return Axis(moves + 1, step, moves * step + extent - dim.size, dim.src, dim.dst)
