"""Waiting for fences on the host: with time-outs, open to Ctrl-C, and refused where it would deadlock."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from devaddr import _core
from devaddr._core import Fence
from devaddr.errors import StateError
from devaddr.runtime.signals import allow_interrupt, gets_signals
from devaddr.runtime.threads import Worker

_FIRST_POLL, _SIGNAL_POLL, _LONGEST_POLL = 0.02, 0.05, 1.0  # seconds

waits: dict[int, Fence] = {}  # by thread: what it waits for with no time-out


def wait(
    fence: Fence,
    timeout: float | None = None,
    *,
    own: Fence | None = None,
    host_only: bool = False,
    raises: bool = True,
) -> bool:
    """Wait for `fence` to be done, or with `host_only` for its host part to finish. False on a time-out.

    `own` is the fence of the operation that is waiting, if one is. With `raises=False`, neither a signal nor a
    deadlock ends the wait.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not (fence.finished if host_only else fence.done):
        if fence.finished and timeout is None and not gets_signals():
            fence.timeline.synchronize(fence.sequence)
        elif not _sleep_until_change(fence, deadline, own, raises):
            return False
    return True


def wait_all(fences: Iterable[Fence], timeout: float | None, raises: bool = True) -> bool:
    if timeout is None:
        return all(wait(fence, raises=raises) for fence in fences)
    deadline = time.monotonic() + timeout
    return all(wait(fence, deadline - time.monotonic(), raises=raises) for fence in fences)


def when_done(fence: Fence, callback: Callable[[], object]) -> bool:
    """Have the thread that ends a task's fence call `callback`, which must be quick. False if it is done already."""
    poll(fence)
    return fence.subscribe(callback)


def poll(fence: Fence) -> bool:
    """Whether `fence` is done. If only the device has work left, the host starts to watch for its end."""
    if fence.finished and not fence.done:
        fence.timeline.watch(fence.sequence)
    return fence.done


def _sleep_until_change(fence: Fence, deadline: float, own: Fence | None, raises: bool) -> bool:
    """Sleep until the fence's next state: first finished on the host, then done on the device.

    False at the deadline.
    """
    # Not a `SimpleQueue`: its `get` can block for good if a signal comes as the time runs out.
    me, asleep, was_finished = threading.get_ident(), threading.Lock(), fence.finished
    asleep.acquire()
    wake, outer = asleep.release, waits.get(me)  # a finalizer may wait in the middle of another wait
    interval, next_check = _FIRST_POLL, time.monotonic() + _FIRST_POLL
    try:
        if not fence.subscribe(wake) or fence.finished != was_finished:  # it changed meanwhile
            return True
        if was_finished and poll(fence):  # `poll` has a thread watch the device, which calls `wake`
            return True
        if deadline == math.inf:
            waits[me] = fence
        while True:
            if raises:
                allow_interrupt(within_operation=own is not None)
            pause = min(deadline - time.monotonic(), min(interval, _SIGNAL_POLL) if gets_signals() else interval)
            if asleep.acquire(timeout=max(pause, 0)):
                return True
            if (now := time.monotonic()) >= deadline:
                return False
            if now >= next_check:
                interval = min(2 * interval, _LONGEST_POLL)
                next_check = now + interval
                if raises and deadline == math.inf:
                    _refuse_deadlock(fence, me, own)
    finally:
        waits.pop(me, None)
        if outer:
            waits[me] = outer
        fence.unsubscribe(wake)


def _refuse_deadlock(fence: Fence, me: int, own: Fence | None) -> None:
    """Follow the wait-for graph, and raise if it leads to work that only this thread can finish."""
    seen, todo = {fence}, [fence]
    while todo:
        if (blocker := todo.pop()).done:
            continue
        thread = _thread_of(blocker)
        if thread == me and blocker is not own:
            if blocker.is_use:
                raise StateError("deadlock: this waits for work that waits for this thread's open use() block")
            raise StateError(
                "deadlock: a finalizer or a signal handler waits for work that waits for the call it interrupted; "
                "set a flag there, and do the work later"
            )
        reached = {*blocker.after, waits.get(thread, blocker)} - seen
        seen |= reached
        todo += reached


def _thread_of(fence: Fence) -> int:
    """The id of the thread that must make progress for `fence` to be done, or 0."""
    timeline = fence.timeline
    if fence.finished:
        return int(timeline.watcher.thread) if timeline else 0
    if fence.thread or not timeline:
        return fence.thread
    oldest = timeline.oldest_operation()
    return int(timeline.worker.thread) if oldest and oldest.fence is fence else 0


# While one thread takes checksums, the requests of the others keep the disk busy.
_helpers = [Worker(f"disk {number}", runs_operations=True) for number in range(7)]


def in_parallel(call: Callable[[int], None], items: range) -> None:
    """Run `call(item)` for each item, on this thread and a few helper threads, and raise the first failure."""
    if len(items) == 1:
        return call(items[0])
    todo, errors, helping = deque(partial(call, item) for item in items), list[Exception](), list[Fence]()

    def work() -> None:
        while not errors:
            try:
                next_call = todo.popleft()
            except IndexError:
                return
            try:
                next_call()
            except Exception as error:
                errors.append(error)

    def help() -> None:
        operation = _core.Operation(None)  # so that the wait for this thread is in the wait-for graph
        operation.enter()
        helping.append(operation.fence)
        work()
        operation.finish()

    try:
        for helper in _helpers[: len(items) - 1]:
            helper.submit(help)
        work()
    finally:
        todo.clear()  # a helper that comes later finds nothing to do
        wait_all(helping, None, raises=False)
    try:
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # their tracebacks lead back to this list, and a cycle would keep their blocks
