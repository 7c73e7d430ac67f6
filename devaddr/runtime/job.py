"""`Job`: what an operation does. `Run`: the steps that take every job from its call to its end."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from devaddr.runtime.guard import guarded
from devaddr.runtime.order import Access, Failure, Op, Signal, detached
from devaddr.runtime.task import Outcome
from devaddr.runtime.threads import LOCK, here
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
        """Called under the lock, just before the job is entered. It may add to `accesses` in place."""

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


class Run:
    """`start` enters a job in the order. Unless that raises, `end` must follow, in any thread.

    A subclass says when the job may enter, and what its caller does then.
    """

    def __init__(self, job: Job, work: Work, stream: Stream | None = None) -> None:
        self.job, self.work = job, work
        self.op, self.outcome = Op(job.accesses, stream), Outcome()

    def start(self) -> None:
        outer = here.operations
        try:
            self.job.prepare()
            while True:
                with LOCK:
                    if self.may_enter():
                        here.operations = outer + 1
                        self.job.on_entry()
                        own_blocks = self.enter()
                        break
                self.on_refusal()
            self.proceed(own_blocks)
        except BaseException as error:
            self.end(Failure(RuntimeError(repr(error)), reported=True))  # a copy, without the frames
            raise
        finally:
            here.operations = outer

    def may_enter(self) -> bool:
        """Under the lock."""
        return True

    def on_refusal(self) -> None:
        """Remove what made `may_enter` say no."""

    def enter(self) -> list[Op]:
        """Under the lock. As `Op.enter`."""
        return self.op.enter()

    def proceed(self, own_blocks: list[Op]) -> None:
        """The caller's part. Within its own `use()` blocks, it follows only the kernels launched so far."""
        for block in own_blocks:
            marker = Op()
            marker.enter()
            self.op.after.append(marker)
            finish_after_queued(marker, block.stream)

    def conclude(self) -> None:
        self.work.drain()
        self.job.conclude(self.work, self.outcome)

    def end(self, failure: Failure | None = None) -> None:
        job, self.job = self.job, Job()
        self.work.close()
        job.close()
        damaged = self.work.began or job.supersedes
        del job  # and with it the caller's arrays, before a waiter wakes
        self.op.finish(failure, damaged)


class _Blocking(Run):
    def proceed(self, own_blocks: list[Op]) -> None:
        super().proceed(own_blocks)
        self.op.wait_turn()
        self.op.check()
        self.job.run(self.work)
        self.conclude()
        self.end()


class _IfIdle(_Blocking):
    def may_enter(self) -> bool:
        return not any(access.storage.pending for access in self.job.accesses)

    def on_refusal(self) -> None:
        self.job.close()
        self.job, self.op = Job(), Op()


@guarded
def run_now(job: Job, if_idle: bool = False) -> Outcome:
    """Run `job` on this thread, after the operations that it conflicts with and no others.

    With `if_idle`, do nothing unless it can start at once. Such a job may be part of another's write, so
    Ctrl-C does not stop it.
    """
    work = Work(threading.current_thread().name, job.name, interruptible=not if_idle)
    run = (_IfIdle if if_idle else _Blocking)(job, work)
    run.start()
    return run.outcome


def finish_after_queued(op: Op, stream: Stream | None) -> None:
    """End `op` when what is on the stream's queue now has run."""
    signal = None
    try:
        if stream and (event := stream.device._backend.record(stream._queue)) is not None:
            signal = Signal(stream.device._backend, event)
    finally:  # if no event can be had, the queue has stopped
        with LOCK:
            op.signal, op.holder = signal, None
            if stream and signal:
                stream._watcher.put(partial(_watch, op, signal))
        if stream and signal:
            stream._watcher.wake()
        else:
            op.finish()


def _watch(op: Op, signal: Signal) -> None:
    failure = None
    try:
        signal.backend.synchronize(signal.event)
    except Exception as error:
        failure = Failure(detached(error))
    op.finish(failure, damaged=True)
