"""The file tier: a tensor's bytes as checksummed chunks, in a spill file or in a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import heapq
import mmap
import os
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from devaddr import engine
from devaddr.dtypes import Array
from devaddr.errors import FileFormatError
from devaddr.runtime.allocator import SEGMENT, Allocator, Grant, aligned
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.guard import guarded
from devaddr.runtime.memory import FileMemory, PlainFile
from devaddr.runtime.threads import LOCK, in_parallel

CHUNK = SEGMENT
_SECTOR = 4096  # what direct I/O must be aligned to, at most
_DIRECT = getattr(os, "O_DIRECT", 0)

_bounce_buffers: deque[Array] = deque(maxlen=8)  # shared mappings, so a forked child makes its own
os.register_at_fork(after_in_child=_bounce_buffers.clear)


def default_directory() -> str:
    """The first usual place for temporary files that is on a disk, since /tmp often is not."""
    import tempfile

    in_memory = set()
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs"):
                in_memory.add(os.makedev(*map(int, line.split()[2].split(":"))))
    for directory in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")):
        if os.access(directory, os.W_OK | os.X_OK) and os.stat(directory).st_dev not in in_memory:
            return directory
    return tempfile.gettempdir()


class OwnedFile(PlainFile):
    """Closed with the last chunk that lies in it."""

    @guarded
    def __init__(self, opened: IO[bytes], name: str) -> None:
        super().__init__(os.dup(opened.fileno()), name)
        # The collector does not look into an array, so it cannot close the file before another finalizer reads it.
        self._close = np.array([Finalizer(partial(os.close, self.descriptor))])


class Checkpoint(OwnedFile):
    """A user's file of weights, which unchanged weights fall back on."""

    @guarded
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


class SpillFile(OwnedFile):
    """One nameless file for any number of tensors, so that nothing outlives the process."""

    generation = 0  # rises at each fork: both sides then read the files there are, and neither writes them

    def __init__(self, directory: str) -> None:
        import tempfile

        with tempfile.TemporaryFile(dir=directory, prefix="devaddr-") as opened:
            super().__init__(opened, f"the spill file in {directory}")
        self.generation = SpillFile.generation
        self._resizing = threading.RLock()  # a finalizer may come back here; the tables are under the one lock
        self._slots, self._spare = 0, set[int]()
        self._lowest: list[int] = []  # a heap of the spare slots, and of some that no longer are
        self._set_direct(True)

    def _set_direct(self, direct: bool) -> None:
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
        except OSError:
            direct = False
        self._direct = direct and bool(_DIRECT)

    def grant(self, nbytes: int) -> Grant:
        with self._resizing, LOCK:
            while self._lowest and self._lowest[0] not in self._spare:
                heapq.heappop(self._lowest)
            slot = heapq.heappop(self._lowest) if self._lowest else self._slots
            self._spare.discard(slot)
            self._slots = max(self._slots, slot + 1)
        return Grant(FileMemory(self, slot * CHUNK), None, partial(self._free, slot))

    def _free(self, slot: int) -> None:
        with self._resizing:
            with LOCK:
                self._spare.add(slot)
                heapq.heappush(self._lowest, slot)
                while self._slots - 1 in self._spare:
                    self._slots -= 1
                    self._spare.remove(self._slots)
            if self.generation == SpillFile.generation and os.fstat(self.descriptor).st_size > self._slots * CHUNK:
                os.ftruncate(self.descriptor, self._slots * CHUNK)

    def read(self, offset: int, into: Array) -> None:
        if not self._in_place(super().read, offset, into):
            with _sectors(into.size) as sectors:
                self._retrying(super().read, offset, sectors)
                into[:] = sectors[: into.size]

    def write(self, offset: int, data: Array) -> None:
        if not self._in_place(super().write, offset, data):
            with _sectors(data.size) as sectors:
                sectors[: data.size], sectors[data.size :] = data, 0
                self._retrying(super().write, offset, sectors)

    def _in_place(self, move: Callable[[int, Array], None], offset: int, data: Array) -> bool:
        """Move whole sectors with no copy, if their memory allows it."""
        if data.size % _SECTOR or engine.pointer(data) % _SECTOR:
            return False
        try:
            self._retrying(move, offset, data)
        except OSError as error:
            if error.errno == errno.EFAULT:  # a driver's own mapping, which direct I/O cannot reach
                return False
            raise
        return True

    def _retrying(self, move: Callable[[int, Array], None], offset: int, sectors: Array) -> None:
        direct = self._direct
        try:
            move(offset, sectors)
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise OSError(error.errno or errno.EIO, f"{error.strerror or error}: {self.name}") from None
            self._set_direct(False)  # the file system took the flag, but not the request
            self._retrying(move, offset, sectors)


@contextlib.contextmanager
def _sectors(nbytes: int) -> Iterator[Array]:
    """An aligned buffer, for the length of the block."""
    try:
        pages = _bounce_buffers.pop()
    except IndexError:
        pages = np.frombuffer(mmap.mmap(-1, CHUNK), np.uint8)
    try:
        yield pages[: aligned(nbytes, _SECTOR)]
    finally:
        _bounce_buffers.append(pages)


class Disk:
    """A device's spill space, which is opened on first use."""

    def __init__(self, directory: str | None) -> None:
        self.directory = directory
        self._open: tuple[SpillFile, Allocator] | None = None

    def space(self) -> Allocator:
        if not (self._open and self._open[0].generation == SpillFile.generation):
            file = SpillFile(self.directory or default_directory())
            with LOCK:
                if not (self._open and self._open[0].generation == SpillFile.generation):
                    self._open = file, Allocator("spill file", file.grant, lambda: None, granule=CHUNK)
        return self._open[1]

    def trim(self) -> None:
        if opened := self._open:
            opened[1].trim()


class _Chunk(NamedTuple):
    place: FileMemory
    checksum: int | None  # None until a checkpoint is first read
    room: object = None  # its block of the spill file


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
                room = self.disk.space().allocate(aligned(size, _SECTOR))
                assert isinstance(room.memory, FileMemory)
                room.memory.file.write(room.memory.offset, whole)
                self._chunks[index] = _Chunk(room.memory, checksum, room)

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
