"""`Engine`: what a communication library must supply. Formats, staging and checks are above it."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from devaddr import dtypes
from devaddr.distributed.errors import CommunicationError
from devaddr.dtypes import DType
from devaddr.runtime.device import Device
from devaddr.runtime.state import Memory

ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max", "avg"]

_SPIN = 0.02  # seconds of polling without a pause
_MAX_PAUSE = 0.001


class Message(NamedTuple):
    peer: int
    memory: Memory
    nbytes: int
    tag: int = 0  # tells apart concurrent messages between the same two ranks


Step: TypeAlias = tuple[Sequence[Message], Sequence[Message]]  # what to send, and what to receive
Schedule: TypeAlias = Iterator[Step]  # each step starts once all messages of the one before have completed


class Engine(ABC):
    """One communicator. A call blocks until its work is done, or for `timeout` seconds at most.

    Buffers lie on `device`, and none is empty. A reduction's two are the same or do not overlap.
    """

    name: ClassVar[str]
    #: The most bytes that one call should be given.
    window: ClassVar[int] = 1 << 62
    #: Whether threads may call `run_schedules` concurrently, also during a collective.
    concurrent: ClassVar[bool] = False
    #: Whether `abort` cancels a failed call, so that its buffers can be reused.
    cancels: ClassVar[bool] = True

    def __init__(self, rank: int, size: int, device: Device, timeout: float) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        self.broken: str | None = None  # the reason; setting it makes a waiting call raise

    def wire_dtype(self, dtype: DType, op: ReduceOp) -> DType:
        """The dtype in which values of `dtype` travel and accumulate."""
        if dtype.bits >= 32 or self.reduces_narrow(dtype, op):
            return dtype
        wider = {"float": "float32", "complex": "complex64", "int": "int32" if dtype.signed else "uint32"}
        return dtypes.resolve(wider[dtype.kind])

    @abstractmethod
    def reduces_narrow(self, dtype: DType, op: ReduceOp) -> bool:
        """Whether it reduces this dtype of under 32 bits as it is."""

    @abstractmethod
    def reduce(self, memory: Memory, count: int, dtype: DType, op: ReduceOp, root: int | None) -> None:
        """In place, on `root` or else on every rank."""

    @abstractmethod
    def reduce_scatter(self, dst: Memory, src: Memory, count: int, dtype: DType, op: ReduceOp) -> None:
        """`count` is that of `dst`."""

    @abstractmethod
    def broadcast(self, memory: Memory, nbytes: int, root: int) -> None: ...

    @abstractmethod
    def all_gather(self, dst: Memory, src: Memory, nbytes: int) -> None:
        """`nbytes` is that of `src`."""

    @abstractmethod
    def run_schedules(self, schedules: Sequence[Schedule]) -> None:
        """Run the schedules concurrently until all end. Between two ranks, messages of one tag pair up in order."""

    @abstractmethod
    def split(self, color: int | None, key: int) -> Engine | None:
        """Called only after every rank has reached the split, so it may block."""

    def close(self) -> None:
        """Free a communicator that is idle and not broken."""
        return None

    def abort(self, reason: str) -> None:
        """Give up on the communicator, from the thread that is using it."""
        self.broken = self.broken or reason

    def check_not_broken(self) -> None:
        if self.broken:
            raise CommunicationError(f"the group is broken: {self.broken}")

    def _poll(self, done: Callable[[], bool], awaited: Callable[[], str] = lambda: "the other ranks") -> None:
        """Neither MPI nor NCCL has a wait with a timeout, and MPI makes progress only while it is polled."""
        start = time.monotonic()
        while not done():
            self.check_not_broken()
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise CommunicationError(
                    f"rank {self.rank} of {self.size} timed out after {self.timeout:g} s waiting for {awaited()}; "
                    "a rank is dead, late, or in another operation"
                )
            if waited < _SPIN:
                os.sched_yield()
            else:
                time.sleep(min(waited / 200, _MAX_PAUSE))


def in_lockstep(schedules: Sequence[Schedule]) -> Schedule:
    """Merge schedules for an engine without tags. Sorting by tag gives both ends the same order of messages."""
    for steps in zip_longest(*schedules):
        sends, receives = ([message for step in steps if step for message in step[side]] for side in (0, 1))
        yield sorted(sends, key=lambda message: message.tag), sorted(receives, key=lambda message: message.tag)


def ranks(numbers: Sequence[int]) -> str:
    """As in "rank 2" and "ranks 0, 1, 3"."""
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
