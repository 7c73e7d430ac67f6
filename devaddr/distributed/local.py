"""The engine of a process that no launcher started: a group of one, which needs no library."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from devaddr.distributed.engine import Engine, ReduceOp, Schedule, in_lockstep
from devaddr.distributed.errors import CommunicationError
from devaddr.dtypes import DType
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import Memory


class LocalEngine(Engine):
    name = "local"

    def reduces_narrow(self, dtype: DType, op: ReduceOp) -> bool:
        return dtype.bits >= 8

    def reduce(self, memory: Memory, count: int, dtype: DType, op: ReduceOp, root: int | None) -> None:
        pass

    def reduce_scatter(self, dst: Memory, src: Memory, count: int, dtype: DType, op: ReduceOp) -> None:
        self.all_gather(dst, src, count * dtype.itemsize)

    def broadcast(self, memory: Memory, nbytes: int, root: int) -> None:
        pass

    def all_gather(self, dst: Memory, src: Memory, nbytes: int) -> None:
        with closing(Pipeline(self.name, None)) as pipeline:
            pipeline.copy(dst, src, nbytes)
            pipeline.drain()

    def run_schedules(self, schedules: Sequence[Schedule]) -> None:
        for sends, receives in in_lockstep(schedules):
            if [send.nbytes for send in sends] != [receive.nbytes for receive in receives]:
                raise CommunicationError("the only rank does not receive what it sends")
            for send, receive in zip(sends, receives):
                self.all_gather(receive.memory, send.memory, send.nbytes)

    def split(self, color: int | None, key: int) -> Engine | None:
        return None if color is None else LocalEngine(0, 1, self.device, self.timeout)
