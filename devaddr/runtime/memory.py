"""The three kinds of place where bytes lie: host memory, device memory and files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from devaddr.backends.protocol import Position
from devaddr.dtypes import Array
from devaddr.engine.memory import bytes_at
from devaddr.errors import FileFormatError
from devaddr.layout.layout import Layout

if TYPE_CHECKING:
    from devaddr.runtime.device import Device


class HostMemory(NamedTuple):
    """Whatever the host engine can work on in place: arrays, staging, and the CPU device."""

    pointer: int
    owner: object = None

    def at(self, offset: int) -> HostMemory:
        return HostMemory(self.pointer + offset, self.owner) if offset else self

    def bytes(self, nbytes: int) -> Array:
        return bytes_at(self.pointer, nbytes, self.owner)


class DeviceMemory(NamedTuple):
    device: Device
    position: Position

    def at(self, offset: int) -> DeviceMemory:
        buffer, start = self.position
        return DeviceMemory(self.device, Position(buffer, start + offset)) if offset else self


class File(Protocol):
    name: str

    def read(self, offset: int, into: Array) -> None: ...
    def write(self, offset: int, data: Array) -> None: ...


class FileMemory(NamedTuple):
    file: File
    offset: int

    def at(self, offset: int) -> FileMemory:
        return FileMemory(self.file, self.offset + offset)


Memory: TypeAlias = HostMemory | DeviceMemory | FileMemory


def one_hop(dst: Memory, src: Memory) -> bool:
    """Whether bytes can be copied with no stop on the host."""
    if isinstance(dst, DeviceMemory) and isinstance(src, DeviceMemory):
        return dst.device._backend.reaches(src.device._backend)
    return isinstance(dst, HostMemory) or isinstance(src, HostMemory)


class Tensor(NamedTuple):
    memory: Memory  # of the first element
    layout: Layout
    clean: bool = False  # its padding is known to be zero, so its bytes can be copied as they are

    def idle_pointer(self, writes: bool) -> int:
        """As `Region.idle_pointer`."""
        return self.memory.pointer if type(self.memory) is HostMemory else 0


class PlainFile:
    """A `File` on a descriptor that the caller keeps open."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name

    def read(self, offset: int, into: Array) -> None:
        done = 0
        while done < into.size:
            if not (count := os.preadv(self.descriptor, [into[done:].data], offset + done)):
                raise FileFormatError(f"{self.name} is truncated: it ends before byte {offset + into.size}")
            done += count

    def write(self, offset: int, data: Array) -> None:
        done = 0
        while done < data.size:  # a full disk writes less first, and fails on the next call
            if not (count := os.pwrite(self.descriptor, data[done:].data, offset + done)):
                raise OSError(f"{self.name} took none of {data.size - done} bytes")
            done += count
