"""`Image`: one side of a GPU tile in shared memory, as rows that are contiguous in global memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devaddr.layout.layout import Element

THREADS = 256  # in a block
VECTOR, SECTOR, LINE = 16, 32, 128  # bytes: of a thread's access, of a memory transaction, across all banks
SLOTS = 4 * THREADS  # the most vectors in an image
ROW_RANK = 3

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


class Face(NamedTuple):
    """A box as one side sees it. Lengths are in that side's unit."""

    strides: tuple[int, ...]
    pads: tuple[int, ...]  # zeros that follow each dim
    word: int
    per_byte: int
    cell: int  # the shortest row. It holds the dims of smaller strides whole, and zeros between their words
    slack: int = 0  # the longest gap that a row may run across

    @property
    def vector(self) -> int:
        return VECTOR * self.per_byte

    @property
    def sector(self) -> int:
        return SECTOR * self.per_byte

    def order(self) -> list[int]:
        return sorted(range(len(self.strides)), key=self.strides.__getitem__)

    def image(self, extents: Sequence[int], longest: float = math.inf, gap: int = 0) -> Image:
        """Rows grow until they are `longest`, and lie `gap` vectors apart."""
        run, rows, strides = self.cell, {}, [0] * len(extents)
        for dim in self.order():
            count, stride = extents[dim] + self.pads[dim], self.strides[dim]
            if count == 1:
                continue
            if stride < self.cell:
                strides[dim] = stride
            elif stride <= run + self.slack and stride < longest:
                strides[dim], run = stride, run + (count - 1) * stride
            else:
                rows[dim] = count, stride
        vectors, line = -(-run // self.vector), LINE // VECTOR
        # Threads that are served together must not meet in a bank: they share a row, or whole dense rows.
        slots = round_up(vectors, min(line, 1 << (vectors - 1).bit_length()))
        pitch = stride = (vectors + gap if slots >= line else slots) * self.vector
        for dim, (count, _) in rows.items():
            strides[dim], stride = stride, stride * count
        return Image(run, tuple(rows.values()), slots, pitch, tuple(strides))

    def holds(self, image: Image) -> bool:
        height = image.height
        return (
            len(image.rows) <= ROW_RANK
            and height * image.slots <= SLOTS
            and height * image.pitch <= _MAX_IMAGE * self.per_byte
            and image.span <= _MAX_SPAN
        )

    def images(self, extents: Sequence[int]) -> list[Image]:
        """The ways to lay a tile out. They cost global memory the same, and differ in their banks."""
        strides, run = sorted(self.strides), self.image(extents).run
        cuts = [stride for i, stride in enumerate(strides) if 0 < stride < run and divides(self.sector, strides[i:])]
        choices = itertools.product([run, *cuts], range(LINE // VECTOR))
        return list(filter(self.holds, dict.fromkeys(self.image(extents, *choice) for choice in choices)))


def word(element: Element) -> int:
    """The size of what is cast at once, in the element's unit: complex numbers go part by part."""
    return element.step // (2 if element.dtype.kind == "complex" else 1)


def divides(unit: int, values: Iterable[int]) -> bool:
    return math.gcd(*values) % unit == 0


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
