"""The file tier: a tensor's bytes as checksummed chunks, in a spill file or in a checkpoint."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
from typing import NamedTuple

import numpy as np

from devaddr._core import Block
from devaddr.dtypes import Array
from devaddr.errors import FileFormatError
from devaddr.runtime.memory import FileMemory, OwnedFile
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.spill import CHUNK, Disk
from devaddr.runtime.waiting import in_parallel


class Checkpoint(OwnedFile):
    """A user's file of weights, which unchanged weights fall back on."""

    @uninterrupted
    def __init__(self, path: str) -> None:
        if stat.S_ISFIFO(os.stat(path).st_mode):  # opening it would block, with Ctrl-C put off
            raise FileFormatError(f"{path} is a pipe, and weights are read out of order; save it to a file first")
        with open(path, "rb", buffering=0) as opened:
            super().__init__(opened, path)
        self._stamp = self._current_stamp()
        # Descriptors are given out lowest first, so this leaves half of them to the rest of the program.
        self.may_stay_open = self.descriptor < os.sysconf("SC_OPEN_MAX") // 2

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def unchanged(self) -> bool:
        return self._current_stamp() == self._stamp

    def mapped(self, offset: int, nbytes: int) -> Array | None:
        """The bytes themselves, if the last one is in the page cache, so that the rest likely are.

        A mapping has no way to report an error, so what has to come from the disk is better read.
        """
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        with contextlib.suppress(AttributeError, OSError, NotImplementedError, ValueError):
            if os.preadv(self.descriptor, [bytearray(1)], offset + nbytes - 1, os.RWF_NOWAIT):
                pages = mmap.mmap(self.descriptor, offset + nbytes - start, access=mmap.ACCESS_READ, offset=start)
                return np.frombuffer(pages, np.uint8, nbytes, offset - start)
        return None


class _Chunk(NamedTuple):
    place: FileMemory
    checksum: int | None  # None until a checkpoint is first read
    block: Block | None = None  # of the spill file


def _checksum(data: Array) -> int:
    import xxhash

    return xxhash.xxh3_128_intdigest(data.data)


class Extent:
    """A `File` that holds one storage. Chunks are never overwritten, so a `copy` is a transaction."""

    name = "offloaded data"

    def __init__(self, nbytes: int, disk: Disk) -> None:
        self.nbytes, self.disk = nbytes, disk
        self._chunks: list[_Chunk | None] = [None] * -(-nbytes // CHUNK)

    @classmethod
    def within(cls, checkpoint: Checkpoint, offset: int, nbytes: int, disk: Disk) -> Extent:
        extent = cls(nbytes, disk)
        extent._chunks = [_Chunk(FileMemory(checkpoint, offset + at), None) for at in range(0, nbytes, CHUNK)]
        return extent

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that any of it lies in."""
        files = (chunk.place.file for chunk in self._chunks if chunk)
        return next((file for file in files if isinstance(file, Checkpoint)), None)

    def copy(self, disk: Disk) -> Extent:
        twin = Extent(self.nbytes, disk)
        twin._chunks = self._chunks.copy()
        return twin

    def read(self, offset: int, into: Array) -> None:
        def one(index: int) -> None:
            part, start, size = self._part(index, offset, into)
            whole = self._load(index, part if part.size == size else np.empty(size, np.uint8))
            if whole is not part:
                part[:] = whole[start : start + part.size]

        in_parallel(one, self._touched(offset, into))

    def write(self, offset: int, data: Array) -> None:
        def one(index: int) -> None:
            part, start, size = self._part(index, offset, data)
            whole = part if part.size == size else self._load(index, np.empty(size, np.uint8))
            if whole is not part:
                whole[start : start + part.size] = part
            checksum, old = _checksum(whole), self._chunks[index]
            if old is None or old.checksum != checksum:
                file = self.disk.file
                block = file.allocate(size)
                file.write(block.offset, whole)
                self._chunks[index] = _Chunk(FileMemory(file, block.offset), checksum, block)

        in_parallel(one, self._touched(offset, data))

    def _touched(self, offset: int, data: Array) -> range:
        return range(offset // CHUNK, -(-(offset + data.size) // CHUNK))

    def _part(self, index: int, offset: int, data: Array) -> tuple[Array, int, int]:
        """What of `data` lies in a chunk, where in the chunk that starts, and the chunk's size."""
        first = index * CHUNK - offset
        return data[max(first, 0) : first + CHUNK], max(-first, 0), min(CHUNK, self.nbytes - index * CHUNK)

    def _load(self, index: int, into: Array) -> Array:
        if not (chunk := self._chunks[index]):
            into.fill(0)
            return into
        file, offset = chunk.place
        for _ in range(2):  # direct I/O into private memory can be lost when another thread forks
            file.read(offset, into)
            checksum = _checksum(into)
            if chunk.checksum in (None, checksum):
                self._chunks[index] = chunk._replace(checksum=checksum)
                return into
        problem = "has changed since it was loaded" if isinstance(file, Checkpoint) else "is corrupt"
        raise FileFormatError(f"{file.name} {problem}: the checksum fails at byte {offset}")
