"""`Job`: what an operation does when its turn comes, and the ways to run one without a stream."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from devaddr.runtime import order
from devaddr.runtime.order import Access, Failure, Op, Signal
from devaddr.runtime.task import Outcome
from devaddr.runtime.threads import LOCK
from devaddr.runtime.work import Work

if TYPE_CHECKING:
    from devaddr.runtime.device import Device
    from devaddr.runtime.stream import Stream


class Job:
    """The base does nothing, which makes it a marker in a stream."""

    accesses: Sequence[Access] = ()
    name: str | None = None  # for traces
    backlog = 0  # the host memory that it holds until it is done
    writes_callers_memory = False
    supersedes = False  # its destination has taken the place of older values, so any failure damages it

    def prepare(self) -> None:
        """Take the device memory that `run` will need. Here, before the job's entry, that may wait."""

    def on_entry(self) -> None:
        """Called under the lock, just before a stream enters the job. It may add to `accesses` in place."""

    def only_enqueues(self, device: Device, host_is_quiet: bool) -> bool:
        """Whether `run` just queues work on `device`, and so may be called before the job's turn.

        `host_is_quiet` says that nothing earlier in the stream writes the caller's host memory.
        """
        return True

    def run(self, work: Work) -> None:
        """Start the work."""

    def conclude(self, work: Work, outcome: Outcome) -> None:
        """Called once the work has all succeeded."""

    def close(self) -> None:
        """Let go of what the job holds. Called whatever happened, maybe twice, before any waiter wakes."""


def follow_own(op: Op, blocks: list[Op]) -> None:
    """Within its own thread's `use()` blocks, `op` follows only the kernels launched so far."""
    for block in blocks:
        marker = Op()
        op.after.append(marker)
        try:
            marker.enter()
            finish_after_queued(marker, block.stream)
        except BaseException:
            abandon(marker, block.stream)
            raise


def run_now(job: Job, if_idle: bool = False) -> Outcome:
    """Run `job` on this thread, after the operations that it conflicts with and no others.

    With `if_idle`, do nothing unless it can start at once.
    """
    op, outcome = Op(job.accesses), Outcome()
    work = Work(threading.current_thread().name, job.name)
    failure = None

    def end() -> None:
        work.close()
        job.close()
        op.finish(failure, work.began)

    try:
        job.prepare()
        with LOCK:
            skipped = if_idle and any(access.storage.pending for access in job.accesses)
            own = [] if skipped else op.enter()
        follow_own(op, own)
        if op.after:
            op.wait_turn()
            op.check()
        if not skipped:
            job.run(work)
            work.drain()
            job.conclude(work, outcome)
        end()
    except BaseException as error:
        failure = Failure(RuntimeError(repr(error)))  # a copy, without the frames
        failure.report()
        end()
        raise
    return outcome


def finish_after_queued(op: Op, stream: Stream | None) -> None:
    """End `op` when what is on the stream's queue now has run."""
    event = stream.device._backend.record(stream._queue) if stream else None
    if not stream or event is None:
        op.holder = None
        op.finish()
        return
    backend = stream.device._backend

    def watch() -> None:
        failure = None
        try:
            backend.synchronize(event)
        except Exception as error:
            failure = Failure(order.detached(error))
        op.wait_turn()
        op.finish(failure, damaged=True)

    with LOCK:
        stream._watcher.put(watch)
        op.signal, op.holder = Signal(backend, event), None
    stream._watcher.wake()


def abandon(op: Op, stream: Stream | None) -> None:
    """`finish_after_queued` for an operation that an exception may have left at any point."""
    try:
        if not op.done:
            finish_after_queued(op, stream)
    except Exception:  # no event could be had, and so the queue has stopped
        op.holder = None
        op.finish()
