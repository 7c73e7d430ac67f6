"""`Pending`: the ranges of one storage that unfinished operations have claimed."""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from devaddr.runtime.order import Access, Op

_serials = itertools.count()


class Claim(NamedTuple):
    start: int
    serial: int
    op: Op
    access: Access


class Pending(dict[int, list[Claim]]):
    """Sorted lists, one for each power of two of length, so that a search meets few claims that it does not overlap.

    Thousands of views of one storage can each have work pending. It is false when empty.
    """

    __slots__ = ()

    def add(self, op: Op, access: Access) -> Claim:
        claim = Claim(access.start, next(_serials), op, access)
        bisect.insort(self.setdefault(_width(access), []), claim)
        return claim

    def discard(self, claim: Claim) -> None:
        claims = self.get(width := _width(claim.access), [])
        place = bisect.bisect_left(claims, claim[:2])
        if place < len(claims) and claims[place] is claim:
            del claims[place]
            if not claims:
                del self[width]

    def overlapping(self, access: Access) -> list[Claim]:
        found = []
        for width, claims in self.items():
            first, last = (bisect.bisect_left(claims, (at,)) for at in (access.start - width, access.stop))
            found += [claim for claim in claims[first:last] if claim.access.stop > access.start]
        return found


def _width(access: Access) -> int:
    return 1 << (access.stop - access.start).bit_length()
