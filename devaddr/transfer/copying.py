"""Writing one view into another, now or on a stream.

A copy within host memory that has nothing to wait for is one run of the engine, and so one step of the native core.
Every other copy takes several steps, as a `Transfer` or a `ScaledTransfer`. The core orders all by the same rules.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from devaddr import _core, dtypes, engine
from devaddr.dtypes import Array, Overflow
from devaddr.errors import warn
from devaddr.layout.layout import Layout
from devaddr.layout.plan import plan
from devaddr.runtime import trace
from devaddr.runtime.operation import run_now
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import View
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Outcome, PendingWarning, Task
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import mapped
from devaddr.transfer import overflow as overflows
from devaddr.transfer.hold import Hold
from devaddr.transfer.scaled.transfer import ScaledTransfer
from devaddr.transfer.snapshot import SnapshotUpload
from devaddr.transfer.transfer import Transfer

_NOT_WORTH_A_THREAD = 16 << 20  # bytes read plus written. Up to here, handing a copy to a worker adds a tenth or more
_NO_RESULT = Outcome()


def copy_now(dst: View, src: View, overflow: Overflow, fresh: bool = False) -> None:
    """Write `src` into `dst` on this thread. A `fresh` destination is one that nobody sees if this fails."""
    warns = _in_one_step(dst, src, overflow, None)
    if warns:
        warn(overflows.warning(src.layout.dtype, dst.layout.dtype))
    elif warns is None and (warning := _in_steps(dst, src, overflow, fresh)):
        warn(warning)


def copy_silently(dst: View, src: View, overflow: Overflow, fresh: bool = False) -> bool:
    """The same, but it returns whether to warn of overflow."""
    warns = _in_one_step(dst, src, overflow, None)
    return bool(_in_steps(dst, src, overflow, fresh)) if warns is None else warns


def _in_steps(dst: View, src: View, overflow: Overflow, fresh: bool) -> Warning | None:
    if fresh and dst.on_host and (pages := mapped.unordered_pages_of(src)):
        if (storage := dst.storage).unwritten and not storage.has_device_memory:  # the one step cannot grow the pool
            storage.install(storage.device.allocate(storage.device.memory, storage.nbytes))
        warns = _in_one_step(dst, View.of(pages, src.layout), overflow, None)
        if warns is not None:
            mapped.unmap_and_check(pages, src.stop - src.start)
            return overflows.warning(src.layout.dtype, dst.layout.dtype) if warns else None
    pending = run_now(_transfer(dst, src, overflow, None, None, fresh)).warning
    return pending.take() if pending else None


def _transfer(
    dst: View,
    src: View,
    overflow: Overflow,
    timeline: Timeline | None,
    result: Callable[[], object] | None,
    fresh: bool,
) -> Transfer | ScaledTransfer:
    if type(dst) is type(src) is View:
        return Transfer(dst, src, overflow, timeline, result, fresh)
    return ScaledTransfer([(dst, src)], overflow, timeline, result, fresh)


def copy_later(
    dst: View, src: View, overflow: Overflow, timeline: Timeline, result: object = None, fresh: bool = False
) -> Task[Any]:
    """Write `src` into `dst` on a stream. The task returns `result`."""
    small = dst.layout.nbytes + src.layout.nbytes <= _NOT_WORTH_A_THREAD
    if small and (warns := _in_one_step(dst, src, overflow, timeline)) is not None:
        return _finished(dst, src, warns, result)
    return submit(_transfer(dst, src, overflow, timeline, lambda: result, fresh))


def upload_later(dst: View, src: View, overflow: Overflow, timeline: Timeline, held: Array | None) -> Task[None]:
    """`copy_later` from the caller's array: from a snapshot of it, unless it is `held` read-only meanwhile."""
    # A snapshot would take the caller as long as the copy itself does.
    at_once = held is None or dst.layout.nbytes + src.layout.nbytes <= _NOT_WORTH_A_THREAD
    if at_once and (warns := _in_one_step(dst, src, overflow, timeline)) is not None:
        return _finished(dst, src, warns, None)
    if held is not None:
        return _submit_holding(_transfer(dst, src, overflow, timeline, None, False), held)
    if type(dst) is View:
        return submit(SnapshotUpload(dst, src, overflow, timeline))
    return submit(ScaledTransfer([(dst, src)], overflow, timeline, snapshots=True))


@uninterrupted
def _submit_holding(transfer: Transfer | ScaledTransfer, array: Array) -> Task[None]:
    transfer.held.append(Hold(array))
    return submit(transfer)


def _in_one_step(dst: View, src: View, overflow: Overflow, timeline: Timeline | None) -> bool | None:
    """Whether to warn of overflow; or None, with nothing done, if the copy takes several steps."""
    if not (dst.on_host and src.on_host):
        return None
    read, written = src.layout, dst.layout
    conversion = _conversion if read.is_paged or written.is_paged else _cached_conversion  # pages come only once
    program, low, high, can_overflow = conversion(read, written)
    if overflow != "warn":
        dtypes.check_overflow(overflow)
        if overflow == "raise" and can_overflow:  # it has to look before it writes
            return None
    span = trace.recording and _span(dst, src, timeline)
    overflowed = _core.convert(program, dst, src, low, high, overflow == "saturate", timeline)
    if span:
        span.cancel() if overflowed is None else span.end()
    return overflowed and overflow == "warn"


def _conversion(src: Layout, dst: Layout) -> tuple[engine.Program, int, int, bool]:
    """The program, the distances between which the two ends may overlap, and whether the cast can overflow."""
    low, high = dst.clash(src)
    return engine.compiled(plan(src, dst)), low, high, dtypes.can_overflow(src.dtype, dst.dtype)


_cached_conversion = lru_cache(maxsize=2048)(_conversion)


def _span(dst: View, src: View, timeline: Timeline | None) -> trace.Span:
    verbatim = plan(src.layout, dst.layout).verbatim or (src.layout.same(dst.layout) and not src.storage.exposed)
    track = timeline.name if timeline else threading.current_thread().name
    name = dst.storage.name if dst.storage.device else src.storage.name
    return trace.Span(track, "copy" if verbatim else "kernel", dst.layout.nbytes, name)


def _finished(dst: View, src: View, warns: bool, result: object) -> Task[Any]:
    if result is None and not warns:
        return Task(None, _NO_RESULT)
    outcome = Outcome()
    outcome.result = result
    outcome.warning = PendingWarning(overflows.warning(src.layout.dtype, dst.layout.dtype)) if warns else None
    return Task(None, outcome)
