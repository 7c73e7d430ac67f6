"""Operations on a stream: in order, in the background.

An operation that only queues device work is queued at once by the calling thread. It then needs no event and no
worker, unless the host has something to do at its end. Any other operation needs a host thread, so the stream's worker
runs it once the earlier ones are done. No Python code ever runs on a thread of the driver.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from devaddr._core import Fence
from devaddr.backends.scope import scope
from devaddr.runtime.failures import Failure
from devaddr.runtime.operation import Operation, check_faults
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.task import Task
from devaddr.runtime.timeline import Timeline
from devaddr.runtime.waiting import wait

BACKLOG = 256 << 20  # bytes that a stream's unfinished operations may hold before a producer must wait
_LEAST_BACKLOG = 16 << 10  # the least that an operation counts for, which bounds their number too


def wait_for_room(timeline: Timeline, nbytes: int) -> None:
    """Slow a producer that outruns the device. One operation may always be waiting, however large."""
    while timeline.backlog + max(nbytes, _LEAST_BACKLOG) > BACKLOG and (oldest := timeline.oldest_operation()):
        wait(oldest.fence, host_only=True)


@uninterrupted
def submit(operation: Operation, *after: Fence, is_barrier: bool = False, throttled: bool = True) -> Task[Any]:
    """Give `operation` to its stream. Kernels launched through `use()` follow a barrier too."""
    timeline: Timeline = operation.timeline
    with operation.issuing:
        try:
            timeline.refuse_capture()
            if throttled:
                wait_for_room(timeline, operation.backlog)
            operation.prepare()
            operation.start(after, max(operation.backlog, _LEAST_BACKLOG), is_barrier)
        except BaseException:
            operation.end(None)
            raise
        with scope:
            operation.completion = _issue(operation, timeline)
        needs_worker = operation.completion is not None
    task: Task[Any] = Task(operation.fence, operation.outcome)
    if needs_worker:
        timeline.worker.submit(partial(_complete_next, timeline))
        operation.fence.thread = 0
    else:
        timeline.last_task = weakref.ref(task)
    return task


def _issue(operation: Operation, timeline: Timeline) -> Callable[[], None] | None:
    """Queue what the calling thread can. Returns the call that the worker must make, if any.

    An error here is not raised: it becomes the task's failure.
    """
    host_is_quiet = not timeline.host_writers
    if operation.writes_callers_memory:
        timeline.host_writers.add(operation)
    earlier = [fence for fence in operation.fence.after if not fence.done]
    pipeline = failure = None
    try:
        timeline.record_for_kept_task()
        for fence in earlier:
            if fence.finished and fence.sequence:
                fence.timeline.record(fence.sequence)  # now, so that it does not cover later kernels
        if _can_follow(operation, timeline, earlier) and operation.only_enqueues(host_is_quiet):
            pipeline = Pipeline(timeline.name, operation.name, on=timeline)
            for fence in earlier:
                timeline.follow(fence)
            operation.run(pipeline)
            pipeline.flush()
            operation.mark_queued()
            # A failed operation counts as done once it is finished, so the worker must first wait for its device work.
            needs_worker = earlier or pipeline.needs_host or operation.needs_host_at_end or operation.fence.failure
            if not (needs_worker or timeline.is_foreign):
                operation.conclude(pipeline)
                operation.end(pipeline)
                return None
    except BaseException as error:
        failure = Failure(error)
    # The worker waits for this fence: the operation's own device work, or the caller's kernels ahead of it.
    queued = timeline.advance() if timeline.queue is not None else None
    timeline.record()
    return partial(_complete, operation, timeline, pipeline, queued, failure)


def _can_follow(operation: Operation, timeline: Timeline, earlier: list[Fence]) -> bool:
    """Whether the device queue can wait for all the `earlier` fences, with no wait on the host.

    Not after a failed write: the host must then check, once they are done, whether the bytes were repaired.
    """
    reachable = all(fence.sequence and timeline.backend.reaches(fence.timeline.backend) for fence in earlier)
    return timeline.queue is not None and reachable and not operation.accesses(faulty_only=True)


def _complete_next(timeline: Timeline) -> None:
    """Complete the oldest operation. If the calling thread ends that one itself meanwhile, take the next."""
    while operation := timeline.oldest_operation():
        with operation.issuing:
            completion, operation.completion = operation.completion, None
        if completion:
            completion()
            return


def _complete(
    operation: Operation, timeline: Timeline, pipeline: Pipeline | None, queued: Fence | None, failure: Failure | None
) -> None:
    """Finish an operation on the stream's worker. With a `pipeline`, its device work is queued already."""

    def wait_for_queue() -> Failure | None:
        if not queued:
            return None
        timeline.synchronize(queued.sequence)
        found: Failure | None = operation.fence.failure or queued.failure
        return found

    try:
        operation.wait_turn()
        failure = failure or (None if pipeline else wait_for_queue())
        if not failure:
            check_faults(operation, reads_only=True)
            if not pipeline:
                operation.run(pipeline := Pipeline(timeline.name, operation.name))
            pipeline.drain()
            if not (failure := wait_for_queue()):
                operation.conclude(pipeline)
    except BaseException as error:
        failure = failure or Failure(error)
    if (second := wait_for_queue()) and failure and second is not failure:
        second.reported = True
    timeline.host_writers.discard(operation)
    operation.end(pipeline, failure)
