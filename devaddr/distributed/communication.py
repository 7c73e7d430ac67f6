"""`Communication`: one call, or those of a `grouped()` block, as an operation on a stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from devaddr._core import Export, Fence, Storage
from devaddr.distributed import agreement
from devaddr.distributed.calls import Call
from devaddr.distributed.engine import Engine, Message, ReduceOp, Schedule
from devaddr.distributed.errors import CommunicationError, MismatchError
from devaddr.distributed.wire import Span, Wire, host_copy
from devaddr.dtypes import DType
from devaddr.errors import ArgumentError
from devaddr.layout.layout import Layout
from devaddr.runtime.device import Stream
from devaddr.runtime.offload import bring_back
from devaddr.runtime.operation import Mode, Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View
from devaddr.runtime.timeline import Timeline

_PAIRWISE = 1  # the tag of `send` and `recv`
_SYNCHRONIZING = ("init", "barrier", "split")  # comparing the calls is what makes these wait for every rank
_MAX_GAP = 64  # bytes of alignment between the members of a batch
_NOWHERE = host_copy(b"\0")


_leaked: list[object] = []  # the memory of failed calls that the engine cannot cancel


class CallQueue:
    """Calls that must reach the engine in the order in which they were made, whatever their streams."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.last: Fence | None = None
        self.issued = self.started = 0


class Access(NamedTuple):
    storage: Storage
    start: int
    stop: int
    mode: Mode


class Communication(Operation):
    """Offloaded storages are brought back as a part of it, so that no other offload can come in between."""

    requires = "resident"

    def __init__(
        self, timeline: Timeline, engine: Engine, calls: Sequence[Call], queues: Sequence[CallQueue], check: bool
    ) -> None:
        super().__init__(timeline)
        accesses, self._overwritten = _accesses(calls)
        for access in accesses:
            self.add(*access)
        self.name = calls[0].operation if len(calls) == 1 else "grouped"
        self._engine, self._calls, self._check = engine, calls, check
        self._tickets = [(queue, queue.issued) for queue in queues]
        self._storages = list(dict.fromkeys([access.storage for access in accesses]))
        self._replaced = {a.storage for a in accesses if a.mode == "w" and a.stop - a.start == a.storage.nbytes}

    def prepare(self) -> None:
        for storage in self._storages:
            reserve(self, storage)

    def on_refusal(self, storage: Storage) -> None:
        for each in self._storages:
            if each is storage or not each.is_resident:
                self.add(each, 0, each.nbytes, "prefetch")

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        return False

    def run(self, pipeline: Pipeline) -> None:
        engine, pipeline.reports_overflow = self._engine, False
        wire = None
        try:
            engine.check_not_broken()
            self._check_order()
            for storage in self._storages:
                bring_back(storage, pipeline)
            wire = Wire(engine, pipeline)
            self._run_collectives(wire, pipeline, [call for call in self._calls if not call.is_pairwise])
            self._run_messages(wire, pipeline, [call for call in self._calls if call.is_pairwise])
        except MismatchError:
            raise
        except BaseException as error:  # this rank is now out of step with the others
            if wire and not engine.cancels:  # a library that cannot be stopped may still touch this memory
                _leaked.append((list(map(Export, self._storages)), pipeline.take_scratch()))
            engine.abort(f"{self.name} failed: {error}")
            if isinstance(error, CommunicationError):
                error.args = (f"{self.name}: {error}",)
            raise

    def close(self) -> None:
        self._calls, self._storages, self._replaced = (), [], set()

    def _check_order(self) -> None:
        for queue, ticket in self._tickets:
            if queue.started != ticket:
                raise CommunicationError("an earlier operation failed before its turn, so this rank is out of step")
            queue.started += 1

    def _run_collectives(self, wire: Wire, pipeline: Pipeline, calls: list[Call]) -> None:
        if calls and (self._check or any(call.operation in _SYNCHRONIZING for call in calls)):
            agreement.check_collectives(wire, calls)
        reductions: dict[tuple[DType, ReduceOp, int | None], list[Span]] = {}
        for call, inputs, outputs in self._resolve(wire, pipeline, calls):
            if call.layout and call.operation in ("all_reduce", "reduce"):
                reductions.setdefault((call.layout.dtype, call.op, call.peer), []).append(
                    (inputs[0], math.prod(call.layout.stored_shape))
                )
            else:
                self._run_one(wire, call, inputs, outputs)
        for kind, tensors in reductions.items():
            wire.reduce(tensors, *kind)

    def _run_one(self, wire: Wire, call: Call, inputs: list[Memory], outputs: list[Memory]) -> None:
        match call:
            case Call("broadcast", Layout(nbytes=nbytes), peer=int(root)):
                wire.broadcast((inputs or outputs)[0], nbytes, root)
            case Call("all_gather", Layout(nbytes=nbytes)):
                wire.all_gather(outputs, inputs[0], nbytes)
            case Call("reduce_scatter", Layout(stored_shape=shape, dtype=dtype)):
                wire.reduce_scatter(outputs[0], inputs, math.prod(shape), dtype, call.op)
            case Call("gather" | "scatter" | "all_to_all"):
                wire.engine.run_schedules([_exchange(wire, call, inputs, outputs)])
            case Call("split", detail=(color, key)):
                self.outcome.result = wire.engine.split(color, key)

    def _run_messages(self, wire: Wire, pipeline: Pipeline, calls: list[Call]) -> None:
        """Run the sends to each rank, and the recvs from each, in order but independently: peers need not group."""
        channels: dict[object, list[Call]] = {}
        for call in calls:
            channels.setdefault((call.operation, call.peer), []).append(call)
        mismatches = []

        def schedule(channel: list[Call]) -> Schedule:
            for call in channel:
                if self._check and (mismatch := (yield from agreement.check_message(wire, call))):
                    mismatches.append(mismatch)  # raised last, since peers still wait for the other messages
                else:
                    yield from _exchange(wire, *self._resolve(wire, pipeline, [call])[0])

        wire.engine.run_schedules([schedule(channel) for channel in channels.values()])
        if mismatches:
            raise mismatches[0]

    def _resolve(
        self, wire: Wire, pipeline: Pipeline, calls: list[Call]
    ) -> list[tuple[Call, list[Memory], list[Memory]]]:
        """The memory of each call's inputs and outputs, ready to be read and written."""
        resolved = []
        for call in calls:
            in_place = call.inputs is call.outputs
            inputs = [] if in_place else [self._source(wire, call, piece) for piece in call.inputs]
            outputs = []
            for piece in call.outputs:
                outputs.append(memory := _memory(piece))
                if piece.layout.nbytes:
                    pipeline.begin_write(piece.storage, piece.storage in self._replaced)
                    pipeline.began = True
                    if in_place and _may_have_nonzero_padding(piece):
                        pipeline.drain()
                        pipeline.copy(memory, wire.scratch_copy(piece.values(), piece), piece.layout.nbytes)
            resolved.append((call, outputs if in_place else inputs, outputs))
        pipeline.drain()
        return resolved

    def _source(self, wire: Wire, call: Call, piece: View) -> Memory:
        memory = _memory(piece)
        if piece.layout.nbytes and (
            piece.storage.unwritten or _may_have_nonzero_padding(piece) or id(call) in self._overwritten
        ):
            return wire.scratch_copy(piece.values(), piece)
        return memory


def _memory(piece: View) -> Memory:
    return piece.memory if piece.layout.nbytes else _NOWHERE


def _may_have_nonzero_padding(piece: View) -> bool:
    """Whether it may have padding that is not zero, which must not spread to other ranks."""
    return piece.storage.exposed and piece.layout.has_padding


def _exchange(wire: Wire, call: Call, inputs: list[Memory], outputs: list[Memory]) -> Schedule:
    """A single piece goes to or comes from the call's peer. Of several, piece i belongs to rank i."""

    def messages(pieces: Sequence[View], memories: list[Memory]) -> list[Message]:
        peers = [call.peer] if len(pieces) == 1 and call.peer is not None else range(len(pieces))
        tag = _PAIRWISE if call.is_pairwise else 0
        return [Message(peer, memory, piece.layout.nbytes, tag) for peer, memory, piece in zip(peers, memories, pieces)]

    return wire.exchange(messages(call.inputs, inputs), messages(call.outputs, outputs), call.is_pairwise)


def _access(piece: View, mode: Mode) -> Access:
    if mode != "r":
        piece.check_writable()
        piece.storage.note_write()
    return Access(piece.storage, piece.start, piece.stop, mode)


def _accesses(calls: Sequence[Call]) -> tuple[list[Access], set[int]]:
    """The calls' accesses, with adjacent ones merged, and the ids of the calls that overwrite their own input."""
    touched: dict[Storage, list[tuple[Access, Call]]] = {}
    for call in calls:
        in_place = call.inputs is call.outputs
        for piece in () if in_place else call.inputs:
            touched.setdefault(piece.storage, []).append((_access(piece, "r"), call))
        for piece in call.outputs:
            touched.setdefault(piece.storage, []).append((_access(piece, "rw" if in_place else "w"), call))
    accesses, overwritten = [], set[int]()
    for entries in touched.values():
        if len(entries) == 1:
            accesses.append(entries[0][0])
        else:
            entries.sort(key=lambda entry: entry[0].start)
            overwritten |= _overlaps(entries)
            accesses += _joined([access for access, _ in entries])
    return accesses, overwritten


def _overlaps(entries: list[tuple[Access, Call]]) -> set[int]:
    """The ids of the calls whose output overlaps their own input. Any other overlap with a write is refused."""
    overwritten = set()
    reaching: list[tuple[Access, Call]] = []
    for access, call in (entry for entry in entries if entry[0].start < entry[0].stop):
        reaching = [entry for entry in reaching if entry[0].stop > access.start]
        for earlier, other in reaching:
            if earlier.mode == access.mode == "r":
                continue
            if other is not call:
                raise ArgumentError(
                    f"{other.operation} and {call.operation} use the same memory and one writes it, "
                    "but the calls of a grouped() block run together; put one after the block"
                )
            if "r" not in (earlier.mode, access.mode):
                raise ArgumentError(f"the outputs of {call.operation} overlap")
            overwritten.add(id(call))
        reaching.append((access, call))
    return overwritten


def _joined(accesses: list[Access]) -> list[Access]:
    """Merge adjacent accesses, so that writes which fill a storage together count as replacing it."""
    joined = accesses[:1]
    for access in accesses[1:]:
        last = joined[-1]
        if last.mode == access.mode and access.start - last.stop < (1 if access.mode == "w" else _MAX_GAP):
            joined[-1] = Access(last.storage, last.start, max(last.stop, access.stop), last.mode)
        else:
            joined.append(access)
    return joined
