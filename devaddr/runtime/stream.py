"""`Stream`: operations in order, in the background.

A job that only queues device work is queued at once by the caller, behind the events of what it
depends on. Any other job needs the host at its turn, and the stream's thread runs it then. Either
way that thread sees the job to its end, so no Python code ever runs on a thread of the driver.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from devaddr.backends.protocol import Queue
from devaddr.errors import ArgumentError
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.guard import guarded
from devaddr.runtime.job import Job, Run
from devaddr.runtime.order import Failure, Op, Signal, detached
from devaddr.runtime.task import Task
from devaddr.runtime.threads import LOCK, Lane
from devaddr.runtime.work import Work

if TYPE_CHECKING:
    from devaddr.runtime.device import Device

BACKLOG = 256 << 20  # bytes that a stream's unfinished jobs may hold before a producer must wait
_LEAST_BACKLOG = 16 << 10  # what a job counts for at least, which bounds their number too

_numbers = itertools.count()


def _lanes(device: Device) -> tuple[str, Lane, Lane, Lane]:
    track = f"{device} stream {next(_numbers)}"
    worker, watcher = (Lane(name, ends_operations=True) for name in (track, f"{track} kernels"))
    return track, worker, watcher, Lane(f"{track} callbacks")


@lru_cache(maxsize=256)
def _lanes_of_foreign(device: Device, queue: Queue) -> tuple[str, Lane, Lane, Lane]:
    """Another library's stream is wrapped anew whenever it is idle, and must not get new threads each time."""
    return _lanes(device)


class Stream:
    """A queue of operations on one device. Made by `Device.stream()`."""

    def __init__(self, device: Device, queue: Queue, foreign: object = None) -> None:
        self._device, self._queue, self._foreign = device, queue, foreign
        lanes = _lanes(device) if foreign is None else _lanes_of_foreign(device, queue)
        self._track, self._worker, self._watcher, self._callbacks = lanes
        self._unfinished: deque[tuple[Op, int]] = deque()
        self._backlog = 0
        self._host_writer: Op | None = None
        self._barrier: Op | None = None  # the last `wait`, which kernels launched through `use` follow too
        self._recycle = Finalizer(partial(device._spare_streams.append, queue)) if foreign is None else None

    @property
    def device(self) -> Device:
        """The device that its operations run on."""
        return self._device

    @property
    def handle(self) -> Any:
        """The backend's own queue: a `CUstream` as an int, a `pyopencl.CommandQueue`, or None on the CPU."""
        return self._queue

    def record(self) -> Task[None]:
        """A task that ends after everything given to this stream so far."""
        return self._submit(Job())

    @guarded
    def wait(self, task: Task[Any]) -> None:
        """Hold this stream's later operations until `task` has ended. Does not block."""
        if not isinstance(task, Task):
            raise ArgumentError(f"a stream waits for a Task, not for {task!r}; see Stream.record()")
        barrier = self._submit(Job(), task._op)._op
        with LOCK:
            if not self._barrier or self._barrier.serial < barrier.serial:
                self._barrier = barrier

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until everything given to this stream so far has ended, or raise `TimeoutError`."""
        self.record().wait(timeout)

    def __repr__(self) -> str:
        return f"<Stream {self._track}>"

    @guarded
    def _idle(self) -> bool:
        with LOCK:
            self._forget_finished()
            return not self._unfinished

    @guarded
    def _make_room(self, nbytes: int) -> None:
        """Slow a producer that outruns the device. One job may always be waiting, however large."""
        while True:
            with LOCK:
                self._forget_finished()
                if not self._unfinished or self._backlog + max(nbytes, _LEAST_BACKLOG) <= BACKLOG:
                    return
                oldest = self._unfinished[0][0]
            oldest.wait()

    def _forget_finished(self) -> None:
        while self._unfinished and self._unfinished[0][0].done:
            self._backlog -= self._unfinished.popleft()[1]
        if self._host_writer and self._host_writer.done:
            self._host_writer = None

    @guarded
    def _submit(self, job: Job, *after: Op) -> Task[Any]:
        run = _Background(job, self, after)
        try:
            with run.issuing:
                run.start()
        finally:
            if run.op.serial >= 0:
                self._worker.wake()
        return Task(run.op, run.outcome, self._callbacks)


class _Background(Run):
    """One job on its way through a stream."""

    def __init__(self, job: Job, stream: Stream, after: tuple[Op, ...]) -> None:
        super().__init__(job, Work(stream._track, job.name), stream)
        self.issuing = threading.Lock()
        self._stream, self._after = stream, after
        self._host_is_quiet = self._queued = False
        self._start: object = None  # an event: the caller's own work on the stream, up to this job
        self._error: BaseException | None = None

    def enter(self) -> list[Op]:
        stream, op = self._stream, self.op
        stream._forget_finished()
        op.after += [*self._after, stream._unfinished[-1][0]] if stream._unfinished else self._after
        own_blocks = super().enter()
        stream._worker.put(self._complete)
        stream._unfinished.append((op, cost := max(self.job.backlog, _LEAST_BACKLOG)))
        stream._backlog += cost
        self._host_is_quiet = stream._host_writer is None
        if self.job.writes_callers_memory:
            stream._host_writer = op
        return own_blocks

    def proceed(self, own_blocks: list[Op]) -> None:
        """Queue the job now, if that is all it needs. A failure here is the task's."""
        device, queue = self._stream.device, self._stream._queue
        backend = device._backend
        try:
            super().proceed(own_blocks)
            earlier = [(op.signal, op) for op in self.op.after]
            signals = [signal for signal, op in earlier if not op.done]
            chained = all(signal and backend.reaches(signal.backend) for signal in signals)
            sound = not any(access.storage.faults for access in self.op.accesses)  # else only its turn can tell
            if queue is None or not (chained and sound and self.job.only_enqueues(device, self._host_is_quiet)):
                self._start = backend.record(queue)
                return
            self._queued, self.work = True, Work(self._stream._track, self.job.name, (device, queue))
            for signal in filter(None, signals):
                backend.wait(queue, signal.event)
            self.job.run(self.work)
            self.work.flush()
            self.op.signal = Signal(backend, self.work.mark(device))
        except Exception as error:
            self._error = detached(error)

    def _complete(self) -> None:
        """The part of the stream's thread."""
        with self.issuing:
            error, self._error = self._error, None
        if self.op.done:  # `start` was cut short, and has ended it
            return
        self.op.wait_turn()
        try:
            if self._start is not None:
                self._stream.device._backend.synchronize(self._start)
            if not error:
                self.op.check(reads_only=True)
                if not self._queued:
                    self.job.run(self.work)
                self.conclude()
                self.outcome.insist()
        except BaseException as caught:
            error = error or detached(caught)
        self.end(Failure(error) if error else None)
        with LOCK:
            self._stream._forget_finished()
