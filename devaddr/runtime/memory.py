"""Where bytes lie off the device: host memory and files. state.py adds device memory."""

from __future__ import annotations

import errno
import os
from typing import IO, NamedTuple, Protocol

from devaddr._core import Descriptor
from devaddr.dtypes import Array
from devaddr.engine.memory import bytes_at
from devaddr.errors import FileFormatError, naming_file


class HostMemory(NamedTuple):
    """Whatever the host engine can work on in place: arrays, staging, and the CPU device."""

    pointer: int
    owner: object = None
    pooled: bool = False  # from one of our pools, so it is pinned if the device has pinned memory

    def at(self, offset: int) -> HostMemory:
        return HostMemory(self.pointer + offset, self.owner, self.pooled) if offset else self

    def bytes(self, nbytes: int) -> Array:
        return bytes_at(self.pointer, nbytes, self.owner)


class File(Protocol):
    name: str

    def read(self, offset: int, into: Array) -> None: ...
    def write(self, offset: int, data: Array) -> None: ...


class FileMemory(NamedTuple):
    file: File
    offset: int

    def at(self, offset: int) -> FileMemory:
        return FileMemory(self.file, self.offset + offset)


class PlainFile:
    """A `File` on a descriptor that the caller keeps open."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name

    def read(self, offset: int, into: Array) -> None:
        done = 0
        with naming_file(self.name):
            while done < into.size:
                if not (count := os.preadv(self.descriptor, [into[done:].data], offset + done)):
                    raise FileFormatError(f"{self.name} is truncated: it ends before byte {offset + into.size}")
                done += count

    def write(self, offset: int, data: Array) -> None:
        done = 0
        with naming_file(self.name):
            while done < data.size:  # a full disk writes less first, and fails on the next call
                if not (count := os.pwrite(self.descriptor, data[done:].data, offset + done)):
                    raise OSError(errno.EIO, f"the file took none of {data.size - done} bytes")
                done += count


class OwnedFile(PlainFile):
    """A `File` with a descriptor of its own, which is closed when the object dies."""

    def __init__(self, opened: IO[bytes], name: str) -> None:
        self._owned = Descriptor(os.dup(opened.fileno()))
        PlainFile.__init__(self, self._owned.number, name)
