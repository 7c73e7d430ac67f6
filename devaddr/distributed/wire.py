"""`Wire`: an engine's calls on memory of any place, size and dtype.

Data crosses a window at a time. Where the engine cannot use a window as it lies, because it is on
another device, in too narrow a dtype or in several pieces, it is staged. Windows depend only on what
the ranks agree on, never on where one of them keeps its data.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import numpy as np

from devaddr._core import Block
from devaddr.distributed.engine import Engine, Message, ReduceOp, Schedule
from devaddr.dtypes import BYTE, DType
from devaddr.engine import pointer
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import device_layout
from devaddr.runtime.device import state_of
from devaddr.runtime.memory import HostMemory
from devaddr.runtime.operation import Mode
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory, Memory, block_memory
from devaddr.runtime.storage import View
from devaddr.transfer.route import Route

Span: TypeAlias = tuple[Memory, int]  # memory, and its count of elements

_BUCKET = 2 << 20  # bytes of small tensors that are reduced as one
_MAX_FUSED = 256 << 10  # bytes of the largest tensor that goes into a bucket
_MIN_PER_RANK = 64 << 10  # bytes for each rank, where ranks share a window
_AS_LOGIC: dict[ReduceOp, ReduceOp] = {"sum": "max", "prod": "min"}


def host_copy(data: bytes) -> HostMemory:
    array = np.frombuffer(data, np.uint8).copy()
    return HostMemory(pointer(array), array)


class Wire:
    def __init__(self, engine: Engine, pipeline: Pipeline) -> None:
        self.engine, self._pipeline = engine, pipeline
        self._device, self._on_host = state_of(engine.device), engine.device == "cpu"

    def reduce(self, tensors: Iterable[Span], dtype: DType, op: ReduceOp, root: int | None) -> None:
        dtype, wire_dtype, op = self._arithmetic(dtype, op)
        mode: Mode = "rw" if root in (None, self.engine.rank) else "r"
        for spans in self._buckets(tensors, dtype, wire_dtype):
            with self._buffer(spans, mode, dtype, wire_dtype) as memory:
                self.engine.reduce(memory, sum(count for _, count in spans), wire_dtype, op, root)

    def reduce_scatter(self, dst: Memory, pieces: Sequence[Memory], total: int, dtype: DType, op: ReduceOp) -> None:
        dtype, wire_dtype, op = self._arithmetic(dtype, op)
        for offset, count in _windows(total, self._window_per_rank // wire_dtype.itemsize, dtype):
            with (
                self._buffer([(piece.at(offset), count) for piece in pieces], "r", dtype, wire_dtype) as sent,
                self._buffer([(dst.at(offset), count)], "w", dtype, wire_dtype) as received,
            ):
                self.engine.reduce_scatter(received, sent, count, wire_dtype, op)

    def broadcast(self, memory: Memory, total: int, root: int) -> None:
        for offset, nbytes in _windows(total, self.engine.window):
            with self._buffer([(memory.at(offset), nbytes)], "r" if root == self.engine.rank else "w") as buffer:
                self.engine.broadcast(buffer, nbytes, root)

    def all_gather(self, pieces: Sequence[Memory], src: Memory, total: int) -> None:
        for offset, nbytes in _windows(total, self._window_per_rank):
            with (
                self._buffer([(src.at(offset), nbytes)], "r") as sent,
                self._buffer([(piece.at(offset), nbytes) for piece in pieces], "w") as received,
            ):
                self.engine.all_gather(received, sent, nbytes)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], pairwise: bool = False) -> Schedule:
        most = self.engine.window if pairwise else self._window_per_rank
        longest = max((message.nbytes for message in (*sends, *receives)), default=0)
        for offset in range(0, longest, most):
            with ExitStack() as stack:
                yield self._next(stack, sends, offset, most, "r"), self._next(stack, receives, offset, most, "w")

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which must have the same length on all."""
        size, nbytes = self.engine.size, len(data)
        everyone = host_copy(bytes(size * nbytes))
        self.all_gather([everyone.at(rank * nbytes) for rank in range(size)], host_copy(data), nbytes)
        return [row.tobytes() for row in everyone.bytes(size * nbytes).reshape(size, nbytes)]

    def scratch_copy(self, tensor: View, like: View) -> Memory:
        """A copy of `tensor` with the layout of `like` and zero padding, where the engine can use it."""
        memory = block_memory(self._scratch(like.layout.nbytes, like.memory))
        Route(View.of(memory, like.layout), tensor).run(self._pipeline, saturate=False)
        self._pipeline.drain()
        return memory

    @property
    def _window_per_rank(self) -> int:
        return max(self.engine.window // self.engine.size, _MIN_PER_RANK) & -256

    def _arithmetic(self, dtype: DType, op: ReduceOp) -> tuple[DType, DType, ReduceOp]:
        if dtype.kind == "bool":
            return BYTE, BYTE, _AS_LOGIC.get(op, op)
        return dtype, self.engine.wire_dtype(dtype, op), op

    def _buckets(self, tensors: Iterable[Span], dtype: DType, wire_dtype: DType) -> Iterator[list[Span]]:
        """Cut large tensors into windows, and gather small ones into buckets."""
        bucket: list[Span] = []
        filled = 0
        for memory, total in tensors:
            if (nbytes := total * wire_dtype.itemsize) > _MAX_FUSED:
                for offset, count in _windows(total, self.engine.window // wire_dtype.itemsize, dtype):
                    yield [(memory.at(offset), count)]
            elif nbytes:
                if filled + nbytes > _BUCKET:
                    yield bucket
                    bucket, filled = [], 0
                bucket.append((memory, total))
                filled += nbytes
        if bucket:
            yield bucket

    def _next(self, stack: ExitStack, messages: Sequence[Message], offset: int, most: int, mode: Mode) -> list[Message]:
        """The window at `offset` of each message that reaches that far."""
        return [
            Message(peer, stack.enter_context(self._buffer([(memory.at(offset), nbytes)], mode)), nbytes, tag)
            for peer, memory, total, tag in messages
            if (nbytes := min(total - offset, most)) > 0
        ]

    @contextmanager
    def _buffer(self, spans: list[Span], mode: Mode, dtype: DType = BYTE, wire_dtype: DType = BYTE) -> Iterator[Memory]:
        """The spans, end to end, as `carrier`, and where the engine can use them."""
        first = spans[0][0]
        reachable = first.device is self._device if isinstance(first, DeviceMemory) else self._on_host
        if reachable and dtype is wire_dtype and _end_to_end(spans, dtype):
            yield first
            return
        block = self._scratch(sum(count for _, count in spans) * wire_dtype.itemsize, first)
        staging = block_memory(block)
        if mode != "w":
            self._move(staging, wire_dtype, spans, dtype, inward=True)
        yield staging
        if mode != "r":
            self._move(staging, wire_dtype, spans, dtype, inward=False)
        self._pipeline.release(block)

    def _scratch(self, nbytes: int, beside: Memory) -> Block:
        pinned_for = beside.device if self._on_host and isinstance(beside, DeviceMemory) else self._device
        return self._pipeline.scratch(nbytes, pinned_for, on_host=self._on_host)

    def _move(self, staging: Memory, wire_dtype: DType, spans: list[Span], dtype: DType, inward: bool) -> None:
        offset = 0
        for memory, count in spans:
            nbytes = count * wire_dtype.itemsize
            if dtype is wire_dtype and type(memory) is HostMemory and type(staging) is HostMemory:
                here, there = staging.pointer + offset, memory.pointer
                ctypes.memmove(here if inward else there, there if inward else here, nbytes)
            else:
                staged, own = _flat(staging.at(offset), count, wire_dtype), _flat(memory, count, dtype)
                (Route(staged, own) if inward else Route(own, staged)).run(self._pipeline, saturate=False)
            offset += nbytes
        self._pipeline.drain()


def _flat(memory: Memory, count: int, dtype: DType) -> View:
    return View.of(memory, device_layout((count,), dtype, PLAIN), clean=True)


def _windows(total: int, most: int, dtype: DType = BYTE) -> Iterator[tuple[int, int]]:
    """The offset in bytes and the count of elements of each. `most` is even."""
    for start in range(0, total, most):
        yield start // 2 if dtype.bits == 4 else start * dtype.itemsize, min(most, total - start)


def _end_to_end(spans: list[Span], dtype: DType) -> bool:
    for (before, count), (after, _) in itertools.pairwise(spans):
        match before.at(count * dtype.itemsize), after:
            case HostMemory(end), HostMemory(start) if end == start:
                continue
            case DeviceMemory(_, (buffer, end)), DeviceMemory(_, (other, start)) if buffer is other and end == start:
                continue
        return False
    return True
