"""`Checkpoint`: a user's file of tensors, which is only ever read. A `Region` of it is a storage's file tier."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import time
from functools import partial

import numpy as np

from devaddr import engine
from devaddr._core import Storage
from devaddr.dtypes import Array
from devaddr.errors import FileFormatError
from devaddr.runtime.memory import HostMemory, OwnedFile
from devaddr.runtime.signals import uninterrupted

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # or a file that is larger than the memory could not be mapped
_CLOCK_TICK = 0.01  # seconds, at most, in the times that Linux gives to files


class Checkpoint:
    """It stays open, so that its name may go, unless the process is short of descriptors. Then each read opens it."""

    @uninterrupted
    def __init__(self, path: str) -> None:
        if stat.S_ISFIFO(os.stat(path).st_mode):  # opening it would block, with Ctrl-C put off
            raise FileFormatError(f"{path} is a pipe, and weights are read out of order; save it to a file first")
        self.name, self._path = path, os.path.abspath(path)
        self._kept: OwnedFile | None = None
        self._mapping: mmap.mmap | None = None
        file = self.open()
        self._stamp = _, self._size, self._modified = _stamp(file)
        # Descriptors are given out lowest first, so this leaves half of them to the rest of the program.
        if file.descriptor < os.sysconf("SC_OPEN_MAX") // 2:
            self._kept = file
            with contextlib.suppress(OSError, ValueError):  # private, so that no write can reach the file
                self._mapping = mmap.mmap(file.descriptor, self._size, mmap.MAP_PRIVATE | _NO_RESERVE)
                self._pointer = engine.pointer(np.frombuffer(self._mapping, np.uint8))

    @property
    def stays_open(self) -> bool:
        return self._kept is not None

    def open(self) -> OwnedFile:
        return self._kept or self._reopen()

    @uninterrupted
    def _reopen(self) -> OwnedFile:
        with open(self._path, "rb", buffering=0) as opened:
            return OwnedFile(opened, self.name)

    def outlast_clock_tick(self) -> None:
        """Wait until a write to the file is sure to change its time, if it was written a moment ago."""
        if 0 <= (age := time.time() - self._modified / 1e9) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)

    def unchanged(self) -> bool:
        try:
            return _stamp(self.open()) == self._stamp
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if (stamp := _stamp(self._kept or self._reopen())) != self._stamp:
            _, size, _ = stamp
            how = f"was truncated to {size} bytes" if size < self._size else "has changed"
            raise FileFormatError(f"{self.name} {how} since it was opened; open it again")

    def is_cached(self, offset: int, nbytes: int) -> bool:
        """Whether the last of these bytes is in the page cache, so that the rest likely are."""
        try:
            return bool(os.preadv(self.open().descriptor, [bytearray(1)], offset + nbytes - 1, os.RWF_NOWAIT))
        except (AttributeError, OSError, NotImplementedError):
            return False

    def pages(self, offset: int) -> HostMemory | None:
        """The file from `offset` on, as memory, if it could be mapped."""
        return HostMemory(self._pointer + offset, self) if self._mapping else None

    def advise(self, advice: int, pointer: int, nbytes: int) -> None:
        """`madvise`, on bytes of `pages`."""
        assert self._mapping
        offset, skipped = pointer - self._pointer, pointer % mmap.PAGESIZE
        self._mapping.madvise(advice, offset - skipped, nbytes + skipped)


def _stamp(file: OwnedFile) -> tuple[int, int, int]:
    try:
        status = os.fstat(file.descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Region:
    """A `File` with the bytes of one tensor. A read fails if the checkpoint has changed since it was opened."""

    is_verbatim = True  # else a subclass computes its bytes from those of the checkpoint

    def __init__(self, checkpoint: Checkpoint, offset: int, nbytes: int) -> None:
        self.checkpoint, self.offset, self.nbytes, self.name = checkpoint, offset, nbytes, checkpoint.name
        self.is_mapped = False

    def read(self, offset: int, into: Array) -> None:
        self.read_unchecked(offset, into)
        self.checkpoint.check()

    def read_unchecked(self, offset: int, into: Array) -> None:
        self.checkpoint.open().read(self.offset + offset, into)

    def write(self, offset: int, data: Array) -> None:
        raise AssertionError("a write goes to a draft in the spill file")

    def cached_pages(self, offset: int, nbytes: int) -> HostMemory | None:
        """The bytes themselves. A mapping has no way to report an error, so what is on the disk is better read."""
        checkpoint, start = self.checkpoint, self.offset + offset
        checkpoint.check()
        return checkpoint.pages(start) if self.is_verbatim and checkpoint.is_cached(start, nbytes) else None

    def serve_as_device_memory(self, alignment: int) -> HostMemory | None:
        """From now on a fetch maps it at the place returned, if any. The caller must `check` the file at each use."""
        pages = None if self.offset % alignment or not self.is_verbatim else self.checkpoint.pages(self.offset)
        self.is_mapped = pages is not None
        return pages

    def map_into(self, storage: Storage) -> bool:
        checkpoint, pages = self.checkpoint, self.checkpoint.pages(self.offset)
        assert pages
        if not storage.map(
            pages, pages.pointer, partial(checkpoint.advise, mmap.MADV_DONTNEED, pages.pointer, self.nbytes)
        ):
            return False
        if not checkpoint.is_cached(self.offset, self.nbytes):
            checkpoint.advise(mmap.MADV_WILLNEED, pages.pointer, self.nbytes)
        return True
