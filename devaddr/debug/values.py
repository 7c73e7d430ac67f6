"""`Values`: a tensor in host memory or in a mapped file, read in logical order, a block at a time."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from devaddr import dtypes, engine
from devaddr.address import DeviceAddress, end_of, real_layout
from devaddr.caching import cached_property
from devaddr.debug.frameworks import on_host
from devaddr.dtypes import BYTE, STRING, Array, DType
from devaddr.engine.casts import cast
from devaddr.engine.memory import bytes_at
from devaddr.errors import FileFormatError, StateError
from devaddr.files.found import Found
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, Layout, byte_layout, device_layout, host_layout
from devaddr.layout.plan import plan, window
from devaddr.runtime.memory import FileMemory, HostMemory, PlainFile
from devaddr.runtime.storage import View
from devaddr.transfer import host, raw, strings
from devaddr.transfer.copying import copy_now
from devaddr.transfer.entries import opened
from devaddr.transfer.route import windows

Report: TypeAlias = Callable[[int], object] | None

BLOCK = 1 << 15  # values: a few float64 vectors of this length stay in the cache
IN_MEMORY = 32 << 20  # bytes of a snapshot
_MAPPED = 32 << 20  # bytes of a file that may be resident at once
_CHUNK = 64 * BLOCK  # values that are put in order at once
_FLOAT64, _COMPLEX128 = dtypes.resolve("float64"), dtypes.resolve("complex128")


class Values:
    """`layout` describes the tensor, and `stored` its bytes at `memory`, which may be wider or in another format."""

    def __init__(self, layout: Layout, stored: Layout, memory: HostMemory, mapping: mmap.mmap | None = None) -> None:
        self.layout, self.stored, self.memory, self._mapping = layout, stored, memory, mapping
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, math.prod(layout.shape)
        self.report: Report = None  # progress callback, for the bytes that are read for the first time
        self._reported = 0
        self._chunk: tuple[int, Array] | None = None

    @staticmethod
    def of(x: Any) -> Values:
        """An address as it is now, or a view of an array."""
        source, layout = as_source(x)
        if not source.storage.device and isinstance(memory := source.memory, HostMemory):
            return Values(layout, source.layout, memory)
        return Values._copied(source, layout)

    @staticmethod
    def _copied(source: View, layout: Layout) -> Values:
        stored = raw.image_layout(source)
        if stored.nbytes <= IN_MEMORY:
            memory = new_memory(stored.nbytes)
            copy_now(*raw.image_ends(memory, source), "ignore", fresh=True)
            return Values(layout, stored, memory)
        with tempfile.TemporaryFile() as file:
            copy_now(*raw.image_ends(FileMemory(PlainFile(file.fileno(), "a temporary file"), 0), source), "ignore")
            return Values._mapped(layout, stored, file.fileno(), 0)

    @staticmethod
    def in_file(found: Found) -> Values:
        if found.scaled or (found.region and not found.region.is_verbatim):
            with opened(found) as source:
                return Values._copied(source, found.layout)
        stored, offset, nbytes = found.entry
        with open(found.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < offset + nbytes:
                raise FileFormatError(f"{found.path} is truncated: it ends before byte {offset + nbytes}")
            stored = byte_layout(nbytes) if stored.dtype is STRING else stored
            if nbytes > BLOCK:
                return Values._mapped(found.layout, stored, file.fileno(), offset)
            memory = new_memory(nbytes)
            PlainFile(file.fileno(), found.path).read(offset, memory.bytes(nbytes))
            return Values(found.layout, stored, memory)

    @staticmethod
    def _mapped(layout: Layout, stored: Layout, descriptor: int, offset: int) -> Values:
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        data, large = np.frombuffer(mapping, np.uint8), mapping if stored.nbytes > _MAPPED else None
        return Values(layout, stored, HostMemory(engine.pointer(data) + offset, data), large)

    @property
    def starts(self) -> range:
        return range(0, self.size, BLOCK)

    def native(self, start: int) -> Array:
        """The block at `start`, in the stored dtype."""
        first = start - start % _CHUNK
        if self._chunk is None or self._chunk[0] != first:
            self._unmap_pages()
            self._chunk = first, self._read(first, min(_CHUNK, self.size - first))
            done = min(first + _CHUNK, self.size) * self.stored.nbytes // self.size
            if self.report and done > self._reported:
                self.report(done - self._reported)
                self._reported = done
        return self._chunk[1][start - first : start - first + BLOCK]

    def wide(self, start: int) -> Array:
        """The block at `start`, as float64 or complex128. The next call overwrites it."""
        return cast(self.native(start), self.stored.dtype, _wide(self.dtype), out=self._widened)

    @cached_property
    def _widened(self) -> Array:
        return np.empty(min(BLOCK, self.size), _wide(self.dtype).numpy)

    def _read(self, first: int, count: int) -> Array:
        dtype = self.stored.dtype
        ordered = host_layout(self.shape, Element(dtype), PLAIN)
        start, stop = first * dtype.itemsize, (first + count) * dtype.itemsize
        if self.stored.same(ordered):
            return bytes_at(self.memory.pointer + start, stop - start, self.memory.owner).view(dtype.numpy)
        result, whole = np.empty(count, dtype.numpy), plan(self.stored, ordered)
        part = whole if count == self.size else window(whole, "dst", start, stop)
        if not self._mapping:
            engine.run(part, result, self.memory.pointer)
            return result
        for low, high in windows(self.stored, _MAPPED):  # a transposition reads from all over the file
            if (piece := window(part, "src", low, high)).copies:
                engine.run(piece, result, self.memory.pointer + low)
                self._unmap_pages()
        return result

    def _unmap_pages(self) -> None:
        """Mapped pages count as resident memory, and reading one byte can map 2 MiB of them."""
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def take(self, positions: Array) -> Array:
        """The values at these positions of the logical order, widened."""
        element = self.stored.element
        low, high = self.stored.reach
        data = bytes_at(self.memory.pointer + low, high - low, self.memory.owner)
        at = offsets(self.stored, positions) - low
        wanted, parts = at[:, None] // element.per_byte + np.arange(element.step), []
        for some in np.array_split(wanted, len(at) // 16 + 1 if self._mapping else 1):
            parts.append(data[some])
            self._unmap_pages()
        items = np.concatenate(parts)
        if element.packed:
            items = (items[:, 0] >> at % 2 * 4 & 15).astype(np.uint8)
        if element.swapped:
            items = items.view(f"u{dtypes.part(element.dtype).itemsize}").byteswap()
        return cast(items.reshape(-1).view(element.dtype.numpy), element.dtype, _wide(self.dtype))

    def image(self) -> Values:
        """What lies in memory, padding and all, as a tensor of the stored shape."""
        stored = self.stored
        layout = host_layout(stored.stored_shape, stored.element, PLAIN, stored.strides)
        return Values(layout, layout, self.memory, self._mapping)

    def array(self) -> Array:
        """All the values, in a new array."""
        if self.dtype is STRING:
            try:
                return strings.decode(self.memory.bytes(self.stored.nbytes), self.shape)
            except StateError as error:
                raise FileFormatError(str(error)) from None
        result = host.empty(self.shape, self.dtype)
        target = host.view(result, self.shape, None, self.dtype, "the result")
        copy_now(target, View.of(self.memory, self.stored), "ignore", fresh=True)
        return result


def as_source(x: Any) -> tuple[View, Layout]:
    """An address, an array or a framework's tensor as the source of a transfer, and its logical layout."""
    if isinstance(x, DeviceAddress):
        return end_of(x), real_layout(x)
    array = host.as_array(on_host(x))
    if strings.holds_strings(array):
        image = strings.encode(array)
        return host.view(image, image.shape, None, BYTE, "the array"), device_layout(array.shape, STRING, PLAIN)
    dtype = dtypes.resolve(array.dtype)
    return host.view(array, array.shape, None, dtype, "the array"), device_layout(array.shape, dtype, PLAIN)


def new_memory(nbytes: int) -> HostMemory:
    data = host.empty((nbytes,), BYTE)
    return HostMemory(engine.pointer(data), data)


def index_of(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))


def offsets(layout: Layout, positions: Array) -> Array:
    """Where these positions of the logical order lie, in the unit of the layout's strides."""
    located: Array = layout.locate(np.unravel_index(positions, layout.shape) if layout.shape else ())
    return located + np.zeros_like(positions)


def dot(a: Array, b: Array) -> Any:
    """The real part of the inner product. It is computed in long double if float64 may over- or underflow."""
    # In rows, because BLAS starts threads for a long vector.
    rows = (-1, 4096) if a.size and not a.size % 4096 else (1, a.size)
    result = np.vecdot(a.reshape(rows), b.reshape(rows)).sum().real
    if not 1e-200 < abs(result) < 1e200 and not np.isnan(result) and a.any() and b.any():
        return np.vecdot(a.astype(np.result_type(a, np.longdouble)), b).real
    return result


def _wide(dtype: DType) -> DType:
    return _COMPLEX128 if dtype.kind == "complex" else _FLOAT64
