"""`ProcessGroup`: checks the arguments of each operation, and issues operations in order."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Self

from devaddr import _core
from devaddr._core import Fence
from devaddr.address import DeviceAddress
from devaddr.distributed import calls
from devaddr.distributed.calls import Call, Parts
from devaddr.distributed.communication import CallQueue, Communication
from devaddr.distributed.engine import Engine, ReduceOp
from devaddr.errors import ArgumentError, StateError
from devaddr.runtime import process
from devaddr.runtime.device import Device, state_of, timeline_for
from devaddr.runtime.failures import Failure
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Outcome, Task, fence_of
from devaddr.runtime.threads import ForkAware, Lock
from devaddr.runtime.waiting import wait, when_done

_INT_MAX = 2**31 - 1
_TOO_EARLY = "the calls of a grouped() block start when it ends; wait after the block"

_open: set[ProcessGroup] = set()


class ProcessGroup:
    """Ranks that exchange tensors. Made by `init` and `split`.

    Every rank calls the same collectives in the same order. Each runs in the background, after the
    group's earlier ones and after earlier work on its addresses, and later work on them waits for it.
    Where an argument has a part for each rank, it is one address, cut along its logical first axis,
    or a list of addresses.
    """

    def __init__(self, engine: Engine, device: Device, check: bool) -> None:
        self._engine, self._device, self._check = engine, device, check
        self._queues: dict[object, CallQueue] = {}
        self._issuing = Lock()
        self._blocks: dict[int, _Block] = {}  # by thread
        _open.add(self)

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._engine.rank

    @property
    def size(self) -> int:
        """How many ranks the group has."""
        return self._engine.size

    @property
    def device(self) -> Device:
        """This rank's own. Addresses on other devices work too, through staging."""
        return self._device

    @property
    def backend(self) -> str:
        """One of "mpi" and "nccl", or "local" for a process alone."""
        return self._engine.name

    def all_reduce(self, address: DeviceAddress, op: ReduceOp = "sum", *, stream: object = None) -> Task[None]:
        """Replace the values on every rank by their "sum", "prod", "min", "max" or "avg" over the ranks."""
        own = (calls.view(address),)
        calls.check_reduction(self._engine, own[0].layout.dtype, op)
        return self._call(Call("all_reduce", own[0].layout, own, own, None, op), stream)

    def reduce(self, address: DeviceAddress, dst: int, op: ReduceOp = "sum", *, stream: object = None) -> Task[None]:
        """As `all_reduce`, but only the address of rank `dst` changes."""
        own, root = (calls.view(address),), calls.rank("dst", dst, self.size)
        calls.check_reduction(self._engine, own[0].layout.dtype, op)
        return self._call(Call("reduce", own[0].layout, own, own if root == self.rank else (), root, op), stream)

    def reduce_scatter(
        self, output: DeviceAddress, input: Parts, op: ReduceOp = "sum", *, stream: object = None
    ) -> Task[None]:
        """Give rank i the reduction of every rank's part i."""
        own = calls.view(output, "output")
        calls.check_reduction(self._engine, own.layout.dtype, op)
        parts = calls.parts(input, "input", own, self.size)
        return self._call(Call("reduce_scatter", own.layout, parts, [own], None, op), stream)

    def broadcast(self, address: DeviceAddress, src: int, *, stream: object = None) -> Task[None]:
        """Give every rank the values of rank `src`."""
        own, root = calls.view(address), calls.rank("src", src, self.size)
        inputs, outputs = ([own], []) if root == self.rank else ([], [own])
        return self._call(Call("broadcast", own.layout, inputs, outputs, root), stream)

    def all_gather(self, output: Parts, input: DeviceAddress, *, stream: object = None) -> Task[None]:
        """Put the `input` of rank i into part i of every rank's `output`."""
        own = calls.view(input, "input")
        return self._call(Call("all_gather", own.layout, [own], calls.parts(output, "output", own, self.size)), stream)

    def gather(
        self, input: DeviceAddress, output: Parts | None = None, dst: int = 0, *, stream: object = None
    ) -> Task[None]:
        """As `all_gather`, on rank `dst` alone. On the others, `output` is ignored."""
        own, root = calls.view(input, "input"), calls.rank("dst", dst, self.size)
        parts = calls.parts(output, "output", own, self.size) if root == self.rank else []
        return self._call(Call("gather", own.layout, [own], parts, root), stream)

    def scatter(
        self, output: DeviceAddress, input: Parts | None = None, src: int = 0, *, stream: object = None
    ) -> Task[None]:
        """Give rank i part i of the `input` of rank `src`. On the others, `input` is ignored."""
        own, root = calls.view(output, "output"), calls.rank("src", src, self.size)
        parts = calls.parts(input, "input", own, self.size) if root == self.rank else []
        return self._call(Call("scatter", own.layout, parts, [own], root), stream)

    def all_to_all(
        self,
        output: Parts,
        input: Parts,
        output_split_sizes: Iterable[int] | None = None,
        input_split_sizes: Iterable[int] | None = None,
        *,
        stream: object = None,
    ) -> Task[None]:
        """Put part j of rank i's `input` into part i of rank j's `output`. Split sizes count rows."""
        outputs = calls.uneven_parts(output, "output", output_split_sizes, self.size)
        inputs = calls.uneven_parts(input, "input", input_split_sizes, self.size)
        return self._call(Call("all_to_all", None, inputs, outputs), stream)

    def send(
        self, address: DeviceAddress, dst: int, *, offset: int = 0, count: int | None = None, stream: object = None
    ) -> Task[None]:
        """Send the address, or `count` elements from `offset` on as a flat tensor, to the `recv` of rank `dst`."""
        part = calls.part(calls.view(address), offset, count)
        return self._call(Call("send", part.layout, [part], [], self._other_end("dst", dst)), stream)

    def recv(
        self, address: DeviceAddress, src: int, *, offset: int = 0, count: int | None = None, stream: object = None
    ) -> Task[None]:
        """Receive the next `send` of rank `src` into the address, or into `count` elements from `offset` on."""
        part = calls.part(calls.view(address), offset, count)
        return self._call(Call("recv", part.layout, [], [part], self._other_end("src", src)), stream)

    def barrier(self, *, stream: object = None) -> Task[None]:
        """A task that ends once every rank has come to its barrier."""
        return self._call(Call("barrier"), stream)

    @contextlib.contextmanager
    def grouped(self, *, stream: object = None) -> Iterator[Task[None]]:
        """Issue this thread's calls within the block as one operation, when the block ends.

        Small reductions are fused, and sends and receives run together. The block and each of its calls
        give the same task. If the block raises, nothing is issued. An inner block joins the outer one.
        """
        me = threading.get_ident()
        if me in self._blocks:
            yield self._joined(self._blocks[me], stream)
            return
        self._blocks[me] = block = _Block(stream)
        try:
            try:
                yield block
            finally:
                del self._blocks[me]
            block._follow(fence_of(self._issue(block._calls, stream)) if block._calls else None)
        except BaseException:
            block._cancel()
            raise

    def split(self, color: int | None, key: int = 0) -> ProcessGroup | None:
        """A group of the ranks that gave the same `color`, ordered by `key` and then by rank. Blocks.

        Every rank must call this; those that give None get None.
        """
        self._refuse_in_block("split")
        detail = None if color is None else _int32("color", color, 0), _int32("key", key, -_INT_MAX)
        engine = self._issue([Call("split", detail=detail)], None).wait()
        return engine and ProcessGroup(engine, self._device, self._check)

    def close(self) -> None:
        """Wait for the pending operations, and free the communicator. Subgroups stay open."""
        self._refuse_in_block("close")
        with self._issuing:
            if self not in _open:
                return
            _open.remove(self)
        self._wait()
        try:
            if not self._engine.broken:
                self._engine.close()
        except BaseException as error:
            self._engine.abort(f"close failed: {error}")
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error.code if isinstance(error, SystemExit) else error
        if failed and any(queue.last and not queue.last.done for queue in self._queues.values()):
            self._engine.broken = self._engine.broken or f"this rank left it with {error!r}"
        self.close()

    def __repr__(self) -> str:
        state = "" if self in _open else ", closed"
        return f"<ProcessGroup rank {self.rank} of {self.size}, {self.backend} on {self._device}{state}>"

    def _other_end(self, role: str, value: object) -> int:
        peer = calls.rank(role, value, self.size)
        if peer == self.rank and threading.get_ident() not in self._blocks:
            raise ArgumentError(f"{role}={peer} is this rank; it can pair a send and a recv only within grouped()")
        return peer

    def _refuse_in_block(self, action: str) -> None:
        if threading.get_ident() in self._blocks:
            raise StateError(f"{action}() blocks, so it cannot be part of a grouped() block")

    def _call(self, call: Call, stream: object) -> Task[None]:
        if (block := self._blocks.get(threading.get_ident())) is None:
            return self._issue([call], stream)
        self._joined(block, stream)._calls.append(call)
        return block

    def _joined(self, block: _Block, stream: object) -> _Block:
        if stream is not None and stream is not block._stream:
            raise ArgumentError("the calls of a block run on one stream; pass it as grouped(stream=...)")
        return block

    @uninterrupted
    def _issue(self, batch: Sequence[Call], stream: object) -> Task[Any]:
        with self._issuing:
            if self not in _open:
                raise StateError("the group was closed")
            self._engine.check_not_broken()
            # Where the engine allows, messages do not queue behind each other, so a ring cannot deadlock.
            apart = self._engine.concurrent
            keys = dict.fromkeys([(c.operation, c.peer) if apart and c.is_pairwise else None for c in batch])
            queues = [self._queues.get(k) or self._queues.setdefault(k, CallQueue(self._device.stream())) for k in keys]
            devices = {view.storage.device for call in batch for view in (*call.inputs, *call.outputs)}
            timeline = timeline_for(queues[0].stream if stream is None else stream, state_of(self._device), *devices)
            operation = Communication(timeline, self._engine, batch, queues, self._check)
            task = submit(operation, *(queue.last for queue in queues if queue.last))
            for queue in queues:
                queue.last, queue.issued = operation.fence, queue.issued + 1
            return task

    def _wait(self) -> None:
        for queue in list(self._queues.values()):
            if queue.last:
                wait(queue.last)


class _Block(Task[None]):
    """The task of a `grouped()` block, which exists before the operation that it stands for."""

    __slots__ = ("_calls", "_placeholder", "_stream", "_thread")

    def __init__(self, stream: object) -> None:
        self._placeholder = _core.Operation(None)
        self._placeholder.enter()
        super().__init__(self._placeholder.fence, Outcome())
        self._thread: int | None = threading.get_ident()
        self._calls: list[Call] = []
        self._stream = stream

    def wait(self, timeout: float | None = None) -> None:
        self._refuse_within()
        super().wait(timeout)

    def __await__(self) -> Generator[Any, None, None]:
        self._refuse_within()
        return super().__await__()

    def _refuse_within(self) -> None:
        if self._thread == threading.get_ident():
            raise StateError(_TOO_EARLY)

    @uninterrupted
    def _follow(self, issued: Fence | None) -> None:
        self._thread, self._calls, placeholder = None, [], self._placeholder
        if not issued:
            placeholder.finish()
        elif _waits_for(issued, placeholder.fence):  # a cycle through `Stream.wait`; failing the task breaks it
            placeholder.finish(Failure(StateError(_TOO_EARLY)))
        else:
            self._fence, placeholder.fence.thread = issued, 0
            if not when_done(issued, placeholder.finish):
                placeholder.finish()

    def _cancel(self) -> None:
        self._thread, self._calls = None, []
        self._placeholder.finish(
            Failure(StateError("the grouped() block raised, so none of its calls was issued"), True)
        )


def _waits_for(fence: Fence, earlier: Fence) -> bool:
    reached = {fence}
    while reached and earlier not in reached:
        reached = {before for each in reached for before in each.after if before.serial >= earlier.serial}
    return bool(reached)


def wait_for_ranks(group: ProcessGroup) -> None:
    """Wait until every rank has made its group."""
    try:
        group._issue([Call("init", detail=group._check)], None).wait()
    except Exception:
        group.close()
        raise


def _int32(name: str, value: Any, lowest: int) -> int:
    with contextlib.suppress(TypeError):
        if lowest <= (number := int(operator.index(value))) <= _INT_MAX:
            return number
    raise ArgumentError(f"{name}={value!r} is not an integer from {lowest} to {_INT_MAX}")


def _at_exit() -> None:
    """Finish pending operations, which other ranks wait for. After an uncaught exception, abort them instead."""
    for group in list(_open):
        if hasattr(sys, "last_value"):
            group._engine.broken = group._engine.broken or "this rank is exiting with an exception"
        group._wait()


class _OpenGroups(ForkAware):
    def after_fork_in_child(self) -> None:
        """A communicator belongs to the process that made it, so the child neither uses nor closes it."""
        for group in _open:
            group._engine.broken = "the group was made before a fork, and works only in the parent"


_fork_hook = _OpenGroups()
process.before_exit.append(_at_exit)
