"""`Operation`: work of several steps on some storages. `run_now` runs one on this thread; stream.py, on a stream."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Literal, TypeAlias

from devaddr import _core
from devaddr._core import Fence, Storage
from devaddr.backends.scope import scope
from devaddr.errors import StateError
from devaddr.runtime.failures import Failure
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.storage import View
from devaddr.runtime.task import Outcome
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.waiting import wait

Mode: TypeAlias = Literal["r", "w", "rw"]  # "w" replaces every value


class Operation(_core.Operation):
    """The native base class orders operations, and a subclass supplies the work.

    This class itself does no work, so an instance serves as a marker on a stream.
    """

    name: str | None = None  # for traces
    backlog = 0  # bytes of host memory that it keeps until it is done
    requires: Literal["", "idle", "resident"] = ""  # the state that its storages must be in before it enters
    writes_callers_memory = False
    needs_host_at_end = True  # if False, no host thread has to wait for its device work
    supersedes = False  # its destination has replaced the old storage, so any failure leaves the tensor damaged

    def __init__(self, timeline: Timeline | None = None) -> None:
        super().__init__(timeline)
        self.outcome = Outcome()
        self.issuing = threading.Lock()  # held while the calling thread queues the operation
        self.completion: Callable[[], None] | None = None  # what remains for the stream's worker to do

    def access(self, view: View, mode: Mode) -> None:
        if mode != "r":
            view.check_writable()
            view.storage.note_write()
        self.add(view.storage, view.start, view.stop, "patch" if mode == "w" and not view.layout.fills_range else mode)

    def prepare(self) -> None:
        """Allocate the device memory that `run` will need. This may wait, since the operation has not entered yet."""

    def on_refusal(self, storage: Storage) -> None:
        """Called when `storage` is not in the state that `requires` names, before the next attempt to enter."""

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        """Whether `run` just queues work on its stream, so it may be called before earlier operations end.

        `host_is_quiet` says that nothing earlier in the stream writes the caller's host memory.
        """
        return True

    def run(self, pipeline: Pipeline) -> None:
        """Start the work."""

    def conclude(self, pipeline: Pipeline) -> None:
        """Called once the work has all succeeded."""

    def close(self) -> None:
        """Release the operation's views and memory. Called on success and on failure, before any waiter wakes."""

    def start(self, after: tuple[Fence, ...] = (), backlog: int = 0, is_barrier: bool = False) -> None:
        """Enter: register the operation with its storages and its stream, after those that entered earlier."""
        check_faults(self)
        for timeline in self.outside_streams():
            timeline.refuse_capture()
        while storage := self.enter(self.requires, after, backlog, is_barrier):
            check_alive(storage)
            self.on_refusal(storage)

    def wait_turn(self) -> None:
        """Block until the earlier operations that this one depends on are done."""
        for earlier in self.fence.after:
            wait(earlier, own=self.fence)

    def end(self, pipeline: Pipeline | None, failure: Failure | None = None) -> None:
        if pipeline:
            pipeline.close()
        self.close()
        self.finish(failure, bool(failure and ((pipeline and pipeline.began) or self.supersedes)))


@uninterrupted
def run_now(operation: Operation) -> Outcome:
    """Run `operation` on this thread, after the operations that it conflicts with and no others.

    Ctrl-C does not stop an eviction (`requires` is "idle"), since it may be making room for another operation's write.
    """
    pipeline = Pipeline(threading.current_thread().name, operation.name, interruptible=operation.requires != "idle")
    try:
        operation.prepare()
        operation.start()
        operation.wait_turn()
        check_faults(operation)
        with scope:
            operation.run(pipeline)
            pipeline.drain()
        operation.conclude(pipeline)
    except BaseException as error:
        operation.end(pipeline, Failure(RuntimeError(repr(error)), reported=True))  # only the caller gets the traceback
        raise
    operation.end(pipeline)
    return operation.outcome


def reserve(operation: _core.Operation, storage: Storage, patient: bool = True) -> None:
    """Give `storage` device memory, and keep that for it until `operation` ends."""
    operation.pin(storage)
    if not storage.has_device_memory:
        device = storage.device
        # Only a first write is sure to come after the work that the block's last owner has left on this stream.
        timeline = operation.timeline if storage.unwritten else None
        if block := device.allocate(device.memory, storage.nbytes, patient, storage, timeline):
            storage.install(block)


def check_alive(storage: Storage) -> None:
    if storage.freed:
        raise StateError("the address was freed")


def check_faults(operation: _core.Operation, reads_only: bool = False) -> None:
    """Raise if an earlier write to the operation's bytes failed.

    The first such call raises that write's error. Later reads raise `StateError` while the bytes are damaged.
    """
    for storage, start, stop, mode in operation.accesses(faulty_only=True):
        reads = mode in ("r", "rw")
        for first, last, failure, damaged in storage.faults():
            if start < last and first < stop and (reads or (mode in ("w", "patch") and not reads_only)):
                if failure and not failure.reported:
                    raise failure.report()
                # Until this operation has entered, a pending write may still repair the bytes.
                if damaged and reads and (operation.fence or not storage.operations):
                    cause = failure.error if failure else "it was cut short"
                    raise StateError(f"an earlier write failed midway ({cause}); write the address again")
            if not failure or failure.reported:
                storage.forget(failure)
