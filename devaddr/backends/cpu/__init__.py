"""The embedded CPU device. Its calls block; the runtime's streams put them on worker threads."""

from __future__ import annotations

import os

from devaddr.backends.protocol import HOST, Backend, Position, Queue
from devaddr.dtypes import Array
from devaddr.engine.memory import bytes_at, map_pages


class CpuBackend(Backend):
    protocol = 1
    description = os.uname().machine
    capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    dlpack_type = HOST

    @classmethod
    def count(cls) -> int:
        return 1

    def allocate(self, nbytes: int) -> Array:
        return map_pages(nbytes)

    def free(self, buffer: Array) -> None:
        """Nothing to do: the pages are unmapped when the last reference to `buffer` dies."""

    def upload(self, queue: Queue, dst: Position, src: Array) -> None:
        _range(dst, src.size)[:] = src

    def download(self, queue: Queue, dst: Array, src: Position) -> None:
        dst[:] = _range(src, dst.size)

    def copy(self, queue: Queue, dst: Position, src: Position, nbytes: int) -> None:
        _range(dst, nbytes)[:] = _range(src, nbytes)

    def zero(self, queue: Queue, dst: Position, nbytes: int) -> None:
        _range(dst, nbytes).fill(0)

    def pointer(self, buffer: Array) -> int:
        return buffer.ctypes.data

    def adopt(self, pointer: int, nbytes: int) -> Array:
        return bytes_at(pointer, nbytes)


def _range(start: Position, nbytes: int) -> Array:
    buffer: Array = start.buffer
    return buffer[start.offset : start.offset + nbytes]


def load() -> type[Backend]:
    return CpuBackend
