"""Values of a type that NumPy lacks, in a file as a wider type. No bit is lost: a NaN carries its own code."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import Array, DType
from devaddr.engine.casts import cast
from devaddr.runtime.memory import File

_PIECE = 1 << 18  # values
_QUIET_NAN = 0x7FC00000


class WidenedFile:
    """A `File` of `narrow` values, which lie in `file` as `wide` ones from `start` on."""

    def __init__(self, file: File, start: int, narrow: DType, wide: DType) -> None:
        self.name, self._file, self._start = file.name, file, start
        self._narrow, self._wide = dtypes.part(narrow), dtypes.part(wide)

    def write(self, offset: int, data: Array) -> None:
        for at, codes in self._pieces(offset, data):
            wide = cast(codes, self._narrow, self._wide)
            if (nan := np.isnan(wide)).any():
                wide.view(np.uint32)[nan] = codes[nan].astype(np.uint32) | _QUIET_NAN
            self._file.write(at, wide.view(np.uint8))

    def read(self, offset: int, into: Array) -> None:
        for at, codes in self._pieces(offset, into):
            wide = np.empty(codes.size, self._wide.numpy)
            self._file.read(at, wide.view(np.uint8))
            codes[:] = cast(wide, self._wide, self._narrow).view(codes.dtype)
            if (nan := np.isnan(wide)).any():
                carried = wide.view(np.uint32)[nan].astype(codes.dtype)
                is_code = np.isnan(cast(carried, self._narrow, self._wide))  # another tool's NaN carries none
                codes[nan] = np.where(is_code, carried, codes[nan])

    def _pieces(self, offset: int, data: Array) -> Iterator[tuple[int, Array]]:
        size = self._narrow.itemsize
        codes = data.view(f"u{size}")
        for first in range(0, codes.size, _PIECE):
            yield self._start + (offset // size + first) * self._wide.itemsize, codes[first : first + _PIECE]
