"""`Transfer`: one tensor written into another as an ordered operation, now or on a stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from devaddr import dtypes
from devaddr.dtypes import Overflow
from devaddr.errors import warn
from devaddr.runtime import trace
from devaddr.runtime.device import Device
from devaddr.runtime.guard import guarded
from devaddr.runtime.job import Job, run_now
from devaddr.runtime.memory import DeviceMemory, Tensor
from devaddr.runtime.storage import Region, Storage
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Outcome, Task
from devaddr.runtime.work import Work
from devaddr.transfer import overflow as overflows
from devaddr.transfer.route import MOST_STAGED_AHEAD, Route
from devaddr.transfer.shortcut import at_once

End: TypeAlias = Region | Tensor

_UNCHECKED = ("warn", "ignore", "saturate")


class _Releasable(Protocol):
    def release(self) -> None: ...


class Transfer(Job):
    """`result()` is what the task returns. A `fresh` destination is one that nobody sees if this fails."""

    def __init__(
        self, dst: End, src: End, overflow: Overflow, result: Callable[[], object] | None = None, fresh: bool = False
    ) -> None:
        dtypes.check_overflow(overflow)
        dtypes.check_cast(src.layout.dtype, dst.layout.dtype)
        self._ends: tuple[End, ...] = dst, src  # until it is closed
        self._overflow, self._result, self._fresh = overflow, result, fresh
        self._cast = src.layout.dtype, dst.layout.dtype
        self._must_check = overflow == "raise" and dtypes.can_overflow(*self._cast)
        self._private = fresh  # no host memory of the caller's is involved
        self._route: Route | None = None
        self._holding: Storage | None = None
        self.held: list[_Releasable] = []
        self.accesses = [end.access(mode) for end, mode in ((src, "r"), (dst, "w")) if isinstance(end, Region)]  # type: ignore[arg-type]
        self.name = next((access.storage.name for access in self.accesses[::-1]), None)
        self.writes_callers_memory = isinstance(dst, Tensor) and not fresh
        self.backlog = _backlog(dst, src, fresh)
        onto_itself = isinstance(dst, Region) and dst[:2] == src[:2] and src.layout.same(dst.layout)
        self._has_work = 0 not in dst.layout.shape and not onto_itself
        if not self._has_work:
            self.accesses = [access._replace(mode="r") for access in self.accesses]

    def prepare(self) -> None:
        if self._has_work and isinstance(dst := self._ends[0], Region) and dst.storage.blank:
            self._holding = dst.storage
            dst.storage.hold()

    @guarded
    def submit(self, stream: Stream) -> Task[Any]:
        try:
            stream._make_room(self.backlog)
        except BaseException:
            self.close()
            raise
        return stream._submit(self)

    def only_enqueues(self, device: Device, host_is_quiet: bool) -> bool:
        if not self._has_work:
            return True
        tensors = _target(self._ends[0]), _source(self._ends[1])
        for end, tensor in zip(self._ends, tensors):
            if isinstance(end, Region) and not isinstance(tensor.memory, DeviceMemory):
                return False
            if isinstance(end, Tensor) and not (host_is_quiet or self._private):
                return False
        if not self._must_check and (route := Route(*tensors, in_place=True)).only_enqueues(device):
            self._route = route
        return self._route is not None

    def run(self, work: Work) -> None:
        if not self._has_work:
            return
        dst, src = self._ends
        work.reports_overflow = self._overflow in ("warn", "raise")
        source = _source(src)
        if self._must_check and not self._fresh:
            overflows.refuse(work, source, dst.layout.dtype)
        route = self._route or Route(_target(dst), source, in_place=True)
        if isinstance(dst, Region):
            dst.storage.before_write(work, replaces_all=dst.is_whole)
        route.run(work, self._overflow == "saturate")
        self._route = route
        if self._must_check and self._fresh:
            work.drain()
            if work.overflowed:
                overflows.refuse(work, source, dst.layout.dtype)

    def conclude(self, work: Work, outcome: Outcome) -> None:
        if self._route and isinstance(dst := self._ends[0], Region):
            dst.commit(self._route.dst)
        outcome.result = self._result and self._result()
        if work.overflowed and self._overflow == "warn":
            outcome.warning = overflows.warning(*self._cast)

    def close(self) -> None:
        self._ends = self.accesses = ()
        self._route = self._result = None
        holding, self._holding = self._holding, None
        if holding:
            holding.unhold()
        while self.held:
            self.held.pop().release()


def _target(dst: End) -> Tensor:
    return dst.target() if isinstance(dst, Region) else dst


def _source(src: End) -> Tensor:
    return src.peek() if isinstance(src, Region) else src


def _backlog(dst: End, src: End, fresh: bool) -> int:
    """What a queued transfer may hold: host arrays, and the windows that it stages ahead."""
    if isinstance(src, Tensor):
        return src.layout.nbytes
    if isinstance(dst, Region) and dst.storage.device is src.storage.device:
        return 0
    return dst.layout.nbytes * fresh + min(src.layout.nbytes, MOST_STAGED_AHEAD)


def transfer_now(dst: End, src: End, overflow: Overflow, fresh: bool = False) -> None:
    """Write `src` into `dst` on this thread."""
    if warning := transfer_silently(dst, src, overflow, fresh):
        warn(warning)


def transfer_silently(dst: End, src: End, overflow: Overflow, fresh: bool = False) -> Warning | None:
    """The same, but the warning is returned."""
    if overflow in _UNCHECKED and not trace.recording and (overflowed := at_once(dst, src, overflow)) is not None:
        return overflows.warning(src.layout.dtype, dst.layout.dtype) if overflowed and overflow == "warn" else None
    outcome = run_now(Transfer(dst, src, overflow, fresh=fresh))
    warning, outcome.warning = outcome.warning, None
    return warning
