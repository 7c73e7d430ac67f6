"""`Timeline`: the runtime's side of a stream, and its events.

Work on one queue is ordered by that queue, so it only gets a sequence number. An event is recorded when another
queue or the host has to wait for a number, and covers everything queued until then.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from functools import partial

from devaddr import _core
from devaddr._core import Fence
from devaddr.backends.protocol import Backend, Queue
from devaddr.errors import DeviceError
from devaddr.runtime.failures import Failure
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.threads import Worker

_numbers = itertools.count()


class Timeline(_core.Timeline):
    """A driver's error in `record` or `synchronize` is not raised: it becomes the failure of the outstanding work."""

    def __init__(self, device: str, backend: Backend, queue: Queue, is_foreign: bool = False) -> None:
        super().__init__(queue is not None, is_foreign)
        self.name, self.backend, self.queue = f"{device} stream {next(_numbers)}", backend, queue
        self.worker = Worker(self.name, runs_operations=True)  # runs the operations that need the host
        self.watcher = Worker(f"{self.name} events", runs_operations=True)  # waits for events on behalf of others
        self.callbacks = Worker(f"{self.name} callbacks")
        self.host_writers: set[object] = set()  # its unfinished operations that write the caller's arrays
        self.last_task: weakref.ref[object] | None = None  # the latest task, if no event covers it yet
        self.owner: object = None  # another library's object, which keeps the queue valid
        self.is_shared = is_foreign  # other code has the queue's handle, so it may capture a graph on it
        self._watched = 0

    def is_capturing(self) -> bool:
        return self.is_shared and self.backend.is_capturing(self.queue)

    def would_break_capture(self, sequence: int) -> bool:
        """Whether waiting for `sequence` needs a new event, while the queue is capturing a graph."""
        return not self.first_event(sequence) and self.is_capturing()

    def refuse_capture(self) -> None:
        if self.is_capturing():
            raise DeviceError(f"{self.name} is capturing a CUDA graph, which devaddr's work cannot be part of")

    @uninterrupted
    def record(self, sequence: int | None = None) -> None:
        """Make sure that an event covers `sequence`, by default everything so far."""
        covered = self.submitted
        sequence = covered if sequence is None else sequence
        if sequence > self.completed and not self.first_event(sequence):
            self.refuse_capture()
            try:
                self.add_event(covered, self.backend.record(self.queue))
            except Exception as error:  # a backend raises only once the queue has stopped
                self.fail(Failure(error))
                self.complete(covered)

    def record_for_kept_task(self) -> None:
        """Record an event if the caller still has the latest task, so that its wait excludes work queued later."""
        task, self.last_task = self.last_task, None
        if task and task():
            self.record()

    def follow(self, fence: Fence) -> None:
        """Make the work that is queued here from now on wait for `fence`, whose own work is all queued."""
        other, sequence = fence.timeline, fence.sequence
        if self.follows(fence):
            return
        other.record(sequence)
        if sequence > other.completed and (found := other.first_event(sequence)):
            self.record()  # an event recorded later for the work so far would wait for `fence` too
            self.backend.wait(self.queue, found[1])
            self.note_wait(other, found[0])

    @uninterrupted
    def synchronize(self, sequence: int) -> None:
        """Block in the driver until `sequence` is complete. Earlier events come first, for their own waiters."""
        self.record(sequence)
        while self.completed < sequence and (oldest := self.first_event(0)):
            try:
                self.backend.synchronize(oldest[1])
            except Exception as error:
                self.fail(Failure(error))
            self.complete(oldest[0])

    @uninterrupted
    def watch(self, sequence: int) -> None:
        """`synchronize` in the background."""
        self.record(sequence)
        if sequence > max(self._watched, self.completed):
            self.watcher.submit(partial(self.synchronize, sequence))
            self._watched = sequence


class Consumers(Timeline):
    """Stands for all streams of the libraries that memory was exported to, whose kernels may outlive their tensors."""

    def __init__(self, device: str, backend: Backend, own: Sequence[Timeline]) -> None:
        super().__init__(device, backend, None)
        self._own = own

    def is_capturing(self) -> bool:
        """Whether one of our own streams is capturing. Other libraries' streams may be destroyed, so are not asked."""
        return any(timeline.is_capturing() for timeline in self._own)

    def record(self, sequence: int | None = None) -> None:
        """Wait for the whole device now, since no event can be recorded on the consumers' streams."""
        if (covered := self.submitted) > self.completed and (sequence is None or sequence > self.completed):
            self.refuse_capture()
            self.backend.synchronize_all()
            self.complete(covered)
