"""The file tier: a tensor's bytes as checksummed sectors, in a spill file or in a checkpoint."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from devaddr._core import Block
from devaddr.dtypes import Array
from devaddr.errors import FileFormatError, OutOfMemoryError
from devaddr.runtime.allocator import aligned
from devaddr.runtime.checkpoint import Checkpoint, Region
from devaddr.runtime.memory import FileMemory
from devaddr.runtime.spill import CHUNK, Disk, import_file_modules
from devaddr.runtime.waiting import in_parallel

SECTOR = 8 << 10  # the least that is read or written: each has a checksum
_SECTORS = CHUNK // SECTOR
_DIGEST = 16  # bytes of a checksum
_UNKNOWN = bytes(_DIGEST)
_MOST_SPACE = 3  # times its size, that a chunk takes in the spill file


@dataclass(frozen=True, eq=False)
class _Run:
    """Sectors of one chunk that were written together."""

    place: FileMemory  # where the chunk would start, were the run all of it
    nbytes: int
    block: Block | None = None  # of the spill file


class _Chunk(NamedTuple):
    """For each sector: its run, or None for zeros; and its checksum, which is unknown until a checkpoint is read."""

    runs: tuple[_Run | None, ...]
    checksums: bytearray


_ZEROS = _Chunk((None,) * _SECTORS, bytearray(_UNKNOWN * _SECTORS))


def _checksums(data: Array) -> bytes:
    from xxhash import xxh3_128_digest

    view = data.data
    return b"".join([xxh3_128_digest(view[at : at + SECTOR]) for at in range(0, data.size, SECTOR)])


class Extent:
    """A `File` that holds one storage. Sectors are never overwritten, so a `draft` is a transaction."""

    name = "offloaded data"

    def __init__(self, nbytes: int, disk: Disk) -> None:
        import_file_modules()
        self.nbytes, self.disk = nbytes, disk
        try:
            self._chunks = [_ZEROS] * -(-nbytes // CHUNK)
        except MemoryError:
            raise OutOfMemoryError(f"no host memory to keep track of {nbytes} bytes in a file") from None

    @staticmethod
    def draft(original: Extent | Region, disk: Disk) -> Extent:
        """One with the same bytes, which can be written while the original stays as it is."""
        if isinstance(original, Extent):
            extent = Extent(0, disk)
            extent.nbytes, extent._chunks = original.nbytes, original._chunks.copy()
            return extent
        extent = Extent(original.nbytes, disk)
        runs = (_Run(FileMemory(original, at), 0) for at in range(0, original.nbytes, CHUNK))
        extent._chunks = [_Chunk((run,) * _SECTORS, bytearray(_ZEROS.checksums)) for run in runs]
        return extent

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that any of it lies in."""
        files = (run.place.file for chunk in self._chunks for run in set(chunk.runs) if run)
        return next((file.checkpoint for file in files if isinstance(file, Region)), None)

    def read(self, offset: int, into: Array) -> None:
        def one(index: int) -> None:
            part, first, skipped, size = self._part(index, offset, into)
            sectors = self._load(index, first, part if part.size == size else np.empty(size, np.uint8))
            if sectors is not part:
                part[:] = sectors[skipped : skipped + part.size]

        in_parallel(one, self._touched(offset, into))

    def write(self, offset: int, data: Array) -> None:
        def one(index: int) -> None:
            part, first, skipped, size = self._part(index, offset, data)
            sectors = part if part.size == size else np.empty(size, np.uint8)
            if sectors is not part:
                starts_within, ends_within = skipped > 0, skipped + part.size < size
                for at in {
                    *[0] * starts_within,
                    *[(size - 1) // SECTOR] * ends_within,
                }:  # sectors that it writes in part
                    self._load(index, first + at, sectors[at * SECTOR : (at + 1) * SECTOR])
                sectors[skipped : skipped + part.size] = part
            checksums, (runs, known) = _checksums(sectors), self._chunks[index]
            if runs[first] and known.startswith(_UNKNOWN, first * _DIGEST):  # the checkpoint may have these bytes
                with contextlib.suppress(FileFormatError):
                    self._load(index, first, np.empty(size, np.uint8))
            if not self._chunks[index].checksums.startswith(checksums, first * _DIGEST):
                self._store(index, first, sectors, checksums)
                self._compact(index)

        in_parallel(one, self._touched(offset, data))

    def _touched(self, offset: int, data: Array) -> range:
        return range(offset // CHUNK, -(-(offset + data.size) // CHUNK))

    def _part(self, index: int, offset: int, data: Array) -> tuple[Array, int, int, int]:
        """What of `data` lies in a chunk; the first sector of that, its start there, and the bytes of its sectors."""
        start = index * CHUNK - offset
        part, (first, skipped) = data[max(start, 0) : start + CHUNK], divmod(max(-start, 0), SECTOR)
        left = self.nbytes - index * CHUNK - first * SECTOR
        return part, first, skipped, min(aligned(skipped + part.size, SECTOR), left)

    def _store(self, index: int, first: int, data: Array, checksums: bytes) -> None:
        file, (runs, old), last = self.disk.file, self._chunks[index], first + len(checksums) // _DIGEST
        block = file.allocate(data.size)
        file.write(block.offset, data)
        run = _Run(FileMemory(file, block.offset - first * SECTOR), data.size, block)
        self._chunks[index] = _Chunk(
            (*runs[:first], *(run,) * (last - first), *runs[last:]),
            old[: first * _DIGEST] + checksums + old[last * _DIGEST :],
        )

    def _compact(self, index: int) -> None:
        """A run keeps its space while any of its sectors is current. If that adds up, the chunk becomes one run."""
        size = min(CHUNK, self.nbytes - index * CHUNK)
        if sum(run.nbytes for run in set(self._chunks[index].runs) if run) > _MOST_SPACE * size:
            data = self._load(index, 0, np.empty(size, np.uint8))
            self._store(index, 0, data, _checksums(data))

    def _load(self, index: int, first: int, into: Array) -> Array:
        """Read whole sectors of a chunk."""
        (runs, checksums), at = self._chunks[index], first
        for run, sectors in itertools.groupby(runs[first : first + aligned(into.size, SECTOR) // SECTOR]):
            count = len(list(sectors))
            data = into[(at - first) * SECTOR : (at - first + count) * SECTOR]
            if run:
                own = slice(at * _DIGEST, (at + count) * _DIGEST)
                checksums[own] = _read(run.place.at(at * SECTOR), data, checksums[own])
            else:
                data.fill(0)
            at += count
        return into


def _read(place: FileMemory, into: Array, expected: bytearray) -> bytes:
    """Read sectors, and return their checksums."""
    file, offset = place
    for _ in range(2):  # direct I/O into private memory can be lost when another thread forks
        file.read_unchecked(offset, into) if isinstance(file, Region) else file.read(offset, into)
        found = _checksums(into)
        if found == expected:
            return found
        known = 0 if expected == bytes(len(found)) else len(found)
        places = (slice(at, at + _DIGEST) for at in range(0, known, _DIGEST))
        if not (wrong := [at for at, own in enumerate(places) if expected[own] not in (_UNKNOWN, found[own])]):
            assert isinstance(file, Region)
            file.checkpoint.check()  # some sectors have no checksum yet
            return found
    problem, start = ("has changed since it was loaded", file.offset) if isinstance(file, Region) else ("is corrupt", 0)
    raise FileFormatError(f"{file.name} {problem}: the checksum fails at byte {start + offset + wrong[0] * SECTOR}")
