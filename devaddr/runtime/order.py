"""The order of operations: each waits for the earlier ones that it conflicts with.

A storage lists the accesses that are still pending. Entering an operation reads those lists and
adds to them in one step under the lock, so every dependency points to an earlier operation. An
operation is done only after its dependencies are, even if it fails.
"""

from __future__ import annotations

import itertools
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, TypeAlias

from devaddr.backends.protocol import Backend, Event
from devaddr.errors import Error, StateError
from devaddr.runtime.finalizers import Finalizer
from devaddr.runtime.guard import allow_interrupt, guarded, interruptible
from devaddr.runtime.threads import LOCK, Lane, here, log_failure

if TYPE_CHECKING:
    from devaddr.runtime.pending import Claim
    from devaddr.runtime.storage import Storage
    from devaddr.runtime.stream import Stream

# "w" replaces every byte of its range; "move" changes where the storage lies, but not its values.
Mode: TypeAlias = Literal["r", "w", "rw", "move"]

_POLL = 0.05  # seconds between a waiter's looks for Ctrl-C and for deadlock
_LONG_POLL = 60.0  # of a waiter that can meet neither: there may be thousands
_FINALIZER_PATIENCE = 1.0


class Access(NamedTuple):
    storage: Storage
    start: int
    stop: int
    mode: Mode

    def overlaps(self, other: Access) -> bool:
        return self.start < other.stop and other.start < self.stop

    def covers(self, other: Access) -> bool:
        return self.start <= other.start and other.stop <= self.stop


class Failure:
    """An error that must reach someone: a waiter, the next user of the destination, or the log."""

    unreported: ClassVar[weakref.WeakSet[Failure]] = weakref.WeakSet()

    def __init__(self, error: BaseException, reported: bool = False) -> None:
        self.error, self.reported = error, reported
        self.log = Finalizer(partial(log_failure, "a task failed, and nothing waited for it", error))
        if reported:
            self.log.cancel()
        else:
            Failure.unreported.add(self)

    def report(self) -> BaseException:
        self.reported = True
        self.log.cancel()
        return self.error


class Fault(NamedTuple):
    """What a failed write leaves on its storage."""

    access: Access
    failure: Failure
    damaged: bool  # it had begun, so the range holds neither the old values nor the new


class Signal(NamedTuple):
    backend: Backend
    event: Event


live: dict[Op, None] = {}  # entered and not done, oldest first
moving: dict[Op, Storage] = {}  # those of `live` that move a storage
_loans: set[Op] = set()  # those of `live` that were entered with a holder
_waiting: dict[int, Op] = {}  # by thread
_serials = itertools.count()
_stragglers = Lane("cleanup", ends_operations=True)


class Op:
    """One operation's place in the order."""

    __slots__ = (
        "_claims", "_latch", "accesses", "after", "done", "failure", "holder", "hooks", "serial", "signal", "stream",
    )  # fmt: skip

    def __init__(self, accesses: Sequence[Access] = (), stream: Stream | None = None) -> None:
        self.accesses, self.stream = accesses, stream
        self.after: list[Op] = []
        self.signal: Signal | None = None  # fires when its device work is done, once all of that is queued
        self.holder: int | None = None  # the thread whose open `use()` block this is
        self.failure: Failure | None = None
        self.hooks: list[Callable[[], object]] = []  # ours, and quick: they run in whichever thread finishes
        self.done = False
        self.serial = -1
        self._claims: list[Claim] = []
        self._latch = threading.Lock()
        self._latch.acquire()

    def enter(self) -> list[Op]:
        """Take the next place. Returns this thread's own open `use()` blocks that it conflicts with."""
        me, own = threading.get_ident(), []
        with LOCK:
            self.check()
            self.serial = next(_serials)
            live[self] = None
            if self.holder is not None:
                _loans.add(self)
            for access in [access.storage.claim(access) for access in self.accesses]:
                pending = access.storage.pending
                for claim in pending.overlapping(access) if pending else ():
                    op, earlier = claim.op, claim.access
                    if op is self:
                        continue
                    conflict = access.mode != "r" or earlier.mode != "r"
                    if conflict and op.holder == me and access.mode != "move":
                        own.append(op)
                    elif conflict:
                        self.after.append(op)
                    # Whoever comes later and would wait for that one waits for this one, so forget it.
                    follows = access.mode != "r" or (not conflict and self.stream is not None and op in self.after)
                    if follows and op.holder is None and access.covers(earlier):
                        pending.discard(claim)
                self._claims.append(pending.add(self, access))
                if access.mode == "move":
                    moving[self] = access.storage
        return own

    def check(self, reads_only: bool = False) -> None:
        """Raise if a storage is gone, or an earlier write to it failed."""
        for access in self.accesses:
            if access.storage.closed and self.serial < 0:
                raise StateError("the address was freed")
            reads = access.mode in ("r", "rw")
            for fault in access.storage.faults if access.mode != "move" else ():
                if access.overlaps(fault.access) and (reads or not reads_only):
                    if not fault.failure.reported:
                        raise fault.failure.report()
                    if fault.damaged and reads and not (self.serial < 0 and access.storage.pending):  # a repair, maybe
                        cause = fault.failure.error
                        raise StateError(f"an earlier write failed midway ({cause}); write the address again")

    def wait(self, timeout: float | None = None) -> bool:
        return self.wait_within(0, timeout)

    def wait_turn(self) -> None:
        """For the thread that runs this operation."""
        for op in self.after:
            op.wait_within(1)

    def wait_within(self, operations: int, timeout: float | None = None) -> bool:
        """Wait in the middle of so many operations. In more, this is a finalizer that has broken into one."""
        return self.done or self._block(here.operations > operations, timeout)

    @guarded
    def _block(self, intrudes: bool, timeout: float | None) -> bool:
        me, start = threading.get_ident(), time.monotonic()
        with LOCK:
            lends = any(op.holder == me for op in _loans)
        poll = _POLL if lends or intrudes or interruptible() else _LONG_POLL
        try:
            if timeout is None:
                _waiting[me] = self
            while not self.done:
                allow_interrupt()
                left = poll if timeout is None else start + timeout - time.monotonic()
                if self._latch.acquire(timeout=min(max(left, 0), poll)):
                    self._latch.release()
                elif timeout is not None:
                    if left <= 0:
                        break
                elif intrudes and time.monotonic() > start + _FINALIZER_PATIENCE:
                    raise StateError(
                        "deadlock: a finalizer or a signal handler waits for work that waits for the call it "
                        "interrupted; set a flag there, and do the work later"
                    )
                elif lends:
                    self._refuse_deadlock(me)
        finally:
            _waiting.pop(me, None)
        return self.done

    def _refuse_deadlock(self, me: int) -> None:
        with LOCK:
            seen, todo = {self}, [self]
            while todo:
                op = todo.pop()
                if op.holder == me:
                    _waiting.pop(me, None)  # the other threads in the cycle may go on waiting
                    raise StateError("deadlock: this waits for work that waits for this thread's open use() block")
                blockers = {*op.after, *([_waiting[op.holder]] if op.holder in _waiting else [])} - seen
                seen |= blockers
                todo += blockers

    def finish(self, failure: Failure | None = None, damaged: bool = False) -> None:
        """End now, or, if this was abandoned before its turn, when its dependencies have."""
        with LOCK:
            if self.done:
                return
            if self.serial >= 0 and (earlier := next((op for op in self.after if not op.done), None)):
                earlier.hooks.append(lambda: _stragglers.submit(lambda: self.finish(failure, damaged)))
                return
            storages = self._leave(failure, damaged) if self.serial >= 0 else []
        while storages:  # before anyone wakes, so that a waiter finds freed memory free
            storages.pop().release_if_unused()
        with LOCK:
            if not self.done:
                self.done, self.signal = True, None
                self._latch.release()
            live.pop(self, None)
            _loans.discard(self)
            hooks, self.hooks = self.hooks, []
        for hook in hooks:
            hook()

    def _leave(self, failure: Failure | None, damaged: bool) -> list[Storage]:
        for access in self.accesses:
            if access.mode in ("w", "rw") and (failure or access.storage.faults):
                _update_faults(access, failure, damaged)
        for claim in self._claims:
            claim.access.storage.pending.discard(claim)
        moving.pop(self, None)
        storages = [claim.access.storage for claim in self._claims]
        self.accesses, self._claims, self.after = (), [], []
        self.failure, self.stream = self.failure or failure, None
        return storages


def _update_faults(write: Access, failure: Failure | None, damaged: bool) -> None:
    faults = []
    for fault in write.storage.faults:
        repaired = not failure and write.mode == "w" and write.covers(fault.access)
        if not fault.failure.reported or (fault.damaged and not repaired):
            faults.append(fault._replace(damaged=fault.damaged and not repaired))
    if failure and (damaged or not failure.reported):
        faults.append(Fault(write._replace(storage=None), failure, damaged))  # type: ignore[arg-type]
    write.storage.faults = tuple(faults)


def detached(error: BaseException) -> BaseException:
    """`error` without its frames, which would keep the arrays and blocks of a failed task alive."""
    if not isinstance(error, Error | OSError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return error


def wait_all(ops: Iterable[Op], timeout: float | None) -> bool:
    deadline = None if timeout is None else time.monotonic() + timeout
    return all(op.wait(None if deadline is None else deadline - time.monotonic()) for op in ops)
