"""A plan's boxes as jobs. Boxes that share rows are joined, so that one tile writes each row whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from devaddr.backends.cuda.tiling.images import divides, word
from devaddr.backends.cuda.tiling.tiles import PARTS, Axis, Piece, Tile, best, tile
from devaddr.layout.box import Box, Dim, canonical
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan

GRID_RANK = 27
_MAX_TILES = 2**GRID_RANK  # in a job: those of a launch can be numbered in 31 bits
_NEIGHBOURS = 32  # how many of the boxes after it a box may join


class Job(NamedTuple):
    """Tiles of one shape, from these offsets on."""

    src: int
    dst: int
    tile: Tile
    grid: tuple[Axis, ...]

    @property
    def tiles(self) -> int:
        return math.prod(axis.tiles for axis in self.grid)


def schedule(plan: Plan) -> list[list[Job]]:
    """The jobs of a plan, in stages. Those of one stage may run in any order."""
    copies = [_placed(box, plan.src, plan.dst) for box in plan.copies]
    zeros = [_placed(box, None, plan.dst) for box in plan.zeros]
    if not plan.layered:
        stages = [copies + zeros]
    else:
        cells = _in_cells(copies, plan.zeros)
        stages = [cells] if cells else [zeros, copies]
    return [[job for each in _joined(stage) for job in _jobs(*each)] for stage in stages]


class _Placed(NamedTuple):
    src: int
    dst: int
    piece: Piece


def _placed(box: Box, src: Element | None, dst: Element) -> _Placed:
    cell = dst.step
    if src and src.dtype.kind == "complex":
        cell = word(dst)
        box = canonical(box.src, box.dst, [Dim(2, word(src), cell), *box.dims])
    whole = tuple(range(dim.size) for dim in box.dims)
    return _Placed(box.src, box.dst, Piece(src, dst, box.dims, (0,) * len(whole), cell, (whole,)))


def _jobs(src: int, dst: int, piece: Piece) -> Iterator[Job]:
    lowest = src + sum((extent - 1) * min(dim.src, 0) for extent, dim in zip(best(piece).shape, piece.dims))
    job = Job(lowest, dst, tile(piece), best(piece).grid)
    if job.tiles <= _MAX_TILES:
        yield job
        return
    dim, i = max((dim, i) for i, (dim, least) in enumerate(zip(piece.dims, piece.least())) if least < dim.size)
    for start, size in (0, dim.size // 2), (dim.size // 2, dim.size - dim.size // 2):
        dims = (*piece.dims[:i], dim._replace(size=size), *piece.dims[i + 1 :])
        parts = tuple((*part[:i], range(size), *part[i + 1 :]) for part in piece.parts)
        yield from _jobs(src + start * dim.src, dst + start * dim.dst, piece._replace(dims=dims, parts=parts))


def _in_cells(copies: Sequence[_Placed], under: Sequence[Box]) -> list[_Placed] | None:
    """Copies that write the zeros under them too, if those are equal cells that each start with a copied value."""

    def starts_cells(start: int, piece: Piece, cell: int) -> bool:
        outer = (dim.dst for dim in piece.dims if dim.dst >= cell)
        return _reach(piece, cell - 1) <= cell and divides(cell, [start, *outer])

    for cell in sorted({dim.dst for *_, piece in copies for dim in piece.dims if dim.dst > piece.dst.step}):
        if all(starts_cells(start, piece, cell) for _, start, piece in copies):
            cells = [each._replace(piece=each.piece._replace(cell=cell)) for each in copies]
            dst = cells[0].piece.dst
            covered = Dim(sum(_volume(piece) for *_, piece in cells) * word(dst) // dst.step, 0, dst.step)
            if list(under) == [Box(0, 0, (covered,))] and all(best(piece).cost < math.inf for *_, piece in cells):
                return cells
    return None


def _joined(placed: Iterable[_Placed]) -> list[_Placed]:
    """Each piece takes in those that continue it in the destination, nearest first, unless that costs more."""
    left = dict(enumerate(sorted(placed, key=lambda each: each.dst)))
    pairs = [(left[j].dst - left[i].dst, i, j) for i in left for j in range(i + 1, i + 1 + _NEIGHBOURS) if j in left]
    for distance, i, j in sorted(pairs):
        if i not in left or j not in left:
            continue
        (src, dst, first), (next_src, _, second) = left[i], left[j]
        both = _chained(first, second, next_src - src, distance) if second.src else _padded(first, second, distance)
        if both and (not both.src or best(both).cost <= best(first).cost + best(second).cost):
            left[i] = _Placed(src, dst, both)
            del left[j]
    return list(left.values())


def _padded(piece: Piece, zeros: Piece, distance: int) -> Piece | None:
    """One piece of the two, if the zeros continue the other along one dim, which may be a new one."""
    ends = (dim.dst for dim in _outline(piece)[:-1] if dim.size * dim.dst == distance)
    piece = _with_dims(piece, {stride := next(ends, distance)})
    outline, along = _outline(piece), [dim.dst for dim in piece.dims].index(stride)
    edge = outline.pop(along)
    more = _volume(zeros) // math.prod(dim.size for dim in outline)
    if not more or canonical(0, 0, [*outline, edge._replace(size=more)]) != canonical(0, 0, _outline(zeros)):
        return None
    piece = piece._replace(pads=tuple(pad + more * (i == along) for i, pad in enumerate(piece.pads)))
    if piece.src:
        return piece
    return _placed(canonical(0, 0, _outline(piece)), None, piece.dst).piece._replace(cell=word(piece.dst))


def _chained(first: Piece, second: Piece, src: int, dst: int) -> Piece | None:
    """One piece of two copies, if the second continues the first along one dim, as a remainder does its blocks."""
    edge = next((dim for dim in first.dims if (dim.size * dim.src, dim.size * dim.dst) == (src, dst)), Dim(1, src, dst))
    if not first.src or len(first.parts + second.parts) > PARTS or src < 0 or max(first.cell, second.cell) > edge.dst:
        return None
    if any(dim.src < 0 for dim in (*first.dims, *second.dims)):
        return None
    strides = {dim.dst for dim in (edge, *first.dims, *second.dims)}
    first, second = _with_dims(first, strides), _with_dims(second, strides)
    moves = [edge.size * (dim.dst == edge.dst) for dim in first.dims]
    dims, pads = [], []
    for a, b, a_pad, b_pad, move in zip(first.dims, second.dims, first.pads, second.pads, moves):
        steps = {dim.src for dim in (a, b) if dim.size > 1} | ({edge.src} if move else set())
        if len(steps) > 1:
            return None
        dims.append(Dim(max(a.size, move + b.size), max(steps, default=0), a.dst))
        pads.append(max(a.size + a_pad, move + b.size + b_pad) - dims[-1].size)
    moved = (tuple(range(r.start + move, r.stop + move) for r, move in zip(part, moves)) for part in second.parts)
    both = first._replace(dims=tuple(dims), pads=tuple(pads), parts=(*first.parts, *moved))
    # An outline around the two is theirs alone if the volumes agree. Where the remainder is not padded,
    # it is that of a cell that ends with the remainder.
    for cell in max(first.cell, second.cell), max(_reach(first, edge.dst), dst + _reach(second, edge.dst)):
        both = both._replace(cell=cell)
        apart = any(edge.dst < stride < cell for stride in strides)
        if not apart and _volume(both) == _volume(first) + _volume(second):
            return both
    return None


def _with_dims(piece: Piece, strides: set[int]) -> Piece:
    """With a dim of size 1 for each of these strides of the destination that it lacks."""
    rows = list(zip(piece.dims, piece.pads, *piece.parts))
    for stride in strides - {dim.dst for dim in piece.dims}:
        rows.append((Dim(1, 0, stride), 0, *[range(1)] * len(piece.parts)))
    dims, pads, *parts = zip(*sorted(rows, key=lambda row: row[0].dst))
    return piece._replace(dims=dims, pads=pads, parts=tuple(parts))


def _outline(piece: Piece) -> list[Dim]:
    """The words that a piece writes: along each of its dims, and then along a cell."""
    dims = [Dim(dim.size + pad if dim.dst >= piece.cell else 1, 0, dim.dst) for dim, pad in zip(piece.dims, piece.pads)]
    return [*dims, Dim(piece.cell // word(piece.dst), 0, word(piece.dst))]


def _volume(piece: Piece) -> int:
    return math.prod(dim.size for dim in _outline(piece))


def _reach(piece: Piece, stride: int) -> int:
    """How far it extends in the destination, along the dims whose strides are no larger than this."""
    return word(piece.dst) + sum((dim.size - 1) * dim.dst for dim in _outline(piece) if dim.dst <= stride)
