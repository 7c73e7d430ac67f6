"""`Writer`: a recorder's background work, with a bounded queue."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from devaddr.debug.runs import Item
from devaddr.errors import StateError
from devaddr.runtime import process
from devaddr.runtime.failures import Failure
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.threads import ForkAware, Worker

_MAX_QUEUED = 256  # writes
_FORK_TIMEOUT = 1.0  # seconds

_exiting = threading.Event()


class Write:
    """A pending write of one tensor. Unlike a `Future`, it takes no lock once done, so a forked child can read it."""

    def __init__(self, nbytes: int = 0) -> None:
        self.nbytes = nbytes
        self._outcome: Item | Failure | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    @property
    def done(self) -> bool:
        return self._outcome is not None

    def finish(self, outcome: Item | Failure) -> Write:
        self._outcome = outcome
        self._unfinished.release()
        return self

    def wait(self) -> None:
        if not self.done:
            with self._unfinished:
                pass

    def result(self) -> Item:
        self.wait()
        if isinstance(self._outcome, Failure):
            raise self._outcome.report()
        assert self._outcome
        return self._outcome


class Writer(ForkAware):
    """Runs writes in order on one thread. The recorder's lock guards its methods."""

    def __init__(self, most_bytes: int) -> None:
        self.inherited = False  # it was made before this process was forked
        self._most_bytes, self._worker = most_bytes, Worker("recorder")
        self._queue: deque[Write] = deque()  # the writes whose outcome has not been checked
        self._queued_bytes = 0
        super().__init__()

    @uninterrupted
    def submit(self, call: Callable[[], Item], nbytes: int) -> Write:
        write = Write(nbytes)

        def run() -> None:
            try:
                write.finish(call())
            except BaseException as error:
                write.finish(Failure(error))

        self._queue.append(write)
        self._queued_bytes += nbytes
        if _exiting.is_set():  # called by a later exit handler, and nothing would wait for the thread
            run()
        else:
            self._worker.submit(run)
        return write

    def make_room(self, nbytes: int) -> None:
        """Wait until a write of this size fits, or the queue is empty, and raise the first that failed."""
        queue = self._queue
        while queue and (queue[0].done or self._queued_bytes + nbytes > self._most_bytes or len(queue) >= _MAX_QUEUED):
            queue[0].wait()
            self._queued_bytes -= queue[0].nbytes
            queue.popleft().result()

    def flush(self) -> None:
        """Wait for all writes, and raise the first that failed."""
        self.wait()
        self.make_room(0)

    def wait(self) -> None:
        for write in self._queue.copy():
            write.wait()

    def before_fork(self) -> None:
        deadline = time.monotonic() + _FORK_TIMEOUT
        for write in self._queue.copy():
            while not write.done and time.monotonic() < deadline:
                time.sleep(0.001)

    def after_fork_in_child(self) -> None:
        """The parent finishes the queued writes, and reports their failures."""
        forked = Failure(StateError("the process forked while this tensor was being recorded"), reported=True)
        for write in self._queue:
            if not write.done:
                write.finish(forked)
        self.inherited, self._queue, self._queued_bytes = True, deque(), 0


def _finish_writes() -> None:
    """Wait for all writes with no timeout: a slow disk could outlast the one that exit gives to copies."""
    for owner in ForkAware.instances:
        if isinstance(owner, Writer):
            owner.wait()
    _exiting.set()


process.before_exit.append(_finish_writes)
