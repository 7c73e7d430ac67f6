"""`Communication`: one call, or those of a `grouped()` block, as a job on a stream."""

from __future__ import annotations

import math
from collections.abc import Sequence

from devaddr.distributed import agreement
from devaddr.distributed.calls import Call
from devaddr.distributed.engine import Dialogue, Engine, Message, ReduceOp
from devaddr.distributed.errors import CommunicationError, MismatchError
from devaddr.distributed.wire import Span, Wire, host_copy
from devaddr.dtypes import DType
from devaddr.errors import ArgumentError
from devaddr.layout.layout import Layout
from devaddr.runtime.memory import Memory, Tensor
from devaddr.runtime.offload import Resident
from devaddr.runtime.order import Access, Op
from devaddr.runtime.storage import Region, Storage
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Outcome
from devaddr.runtime.work import Work

_PAIRWISE = 1  # the tag of `send` and `recv`
_MEETINGS = ("init", "barrier", "split")  # the comparison of calls is how they wait for every rank
_SLACK = 64  # bytes of alignment between the members of a batch
_NOWHERE = host_copy(b"\0")


class Line:
    """Calls that must reach the engine in the order in which they were made, whatever their streams."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.last: Op | None = None
        self.issued = self.started = 0


class Communication(Resident):
    def __init__(self, engine: Engine, calls: Sequence[Call], lines: Sequence[Line], check: bool) -> None:
        accesses, self._overwritten = _accesses(calls)
        super().__init__(accesses)
        self.name = calls[0].operation if len(calls) == 1 else "grouped"
        self._engine, self._calls, self._check = engine, calls, check
        self._tickets = [(line, line.issued) for line in lines]
        self._replaced = {a.storage for a in accesses if a.mode == "w" and a.stop - a.start == a.storage.nbytes}
        self._result: object = None

    def run(self, work: Work) -> None:
        engine, work.reports_overflow = self._engine, False
        wire = None
        try:
            engine.check_sound()
            self._take_turn()
            super().run(work)
            wire = Wire(engine, work)
            self._run_collectives(wire, work, [call for call in self._calls if not call.is_pairwise])
            self._run_messages(wire, work, [call for call in self._calls if call.is_pairwise])
        except MismatchError:
            raise
        except BaseException as error:  # the other ranks are now at another point than this one
            if wire and not engine.cancels:
                self.strand(work)
            engine.abort(f"{self.name} failed: {error}")
            if isinstance(error, CommunicationError):
                error.args = (f"{self.name}: {error}",)
            raise

    def conclude(self, work: Work, outcome: Outcome) -> None:
        outcome.result = self._result

    def close(self) -> None:
        super().close()
        self._calls, self._replaced, self._result = (), set(), None

    def _take_turn(self) -> None:
        for line, ticket in self._tickets:
            if line.started != ticket:
                raise CommunicationError("an earlier operation failed before its turn, so this rank is out of step")
            line.started += 1

    def _run_collectives(self, wire: Wire, work: Work, calls: list[Call]) -> None:
        if calls and (self._check or any(call.operation in _MEETINGS for call in calls)):
            agreement.check_collectives(wire, calls)
        reductions: dict[tuple[DType, ReduceOp, int | None], list[Span]] = {}
        for call, inputs, outputs in self._resolve(wire, work, calls):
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
                wire.engine.converse([_exchange(wire, call, inputs, outputs)])
            case Call("split", detail=(color, key)):
                self._result = wire.engine.split(color, key)

    def _run_messages(self, wire: Wire, work: Work, calls: list[Call]) -> None:
        """Those to each rank in order, and those from each rank: so the other end need not group them."""
        channels: dict[object, list[Call]] = {}
        for call in calls:
            channels.setdefault((call.operation, call.peer), []).append(call)
        mismatches = []

        def dialogue(channel: list[Call]) -> Dialogue:
            for call in channel:
                if self._check and (mismatch := (yield from agreement.check_message(wire, call))):
                    mismatches.append(mismatch)  # the other ends of the rest still count on them
                else:
                    yield from _exchange(wire, *self._resolve(wire, work, [call])[0])

        wire.engine.converse([dialogue(channel) for channel in channels.values()])
        if mismatches:
            raise mismatches[0]

    def _resolve(self, wire: Wire, work: Work, calls: list[Call]) -> list[tuple[Call, list[Memory], list[Memory]]]:
        """The memory of each call's inputs and outputs, ready to be read and written."""
        resolved = []
        for call in calls:
            in_place = call.inputs is call.outputs
            inputs = [] if in_place else [self._source(wire, call, piece) for piece in call.inputs]
            outputs = []
            for piece in call.outputs:
                outputs.append(memory := _memory(piece))
                if piece.layout.nbytes:
                    piece.storage.before_write(work, piece.storage in self._replaced)
                    work.began = True
                    if in_place and _may_be_dirty(piece):
                        work.drain()
                        work.copy(memory, wire.aside(piece.peek(), Tensor(memory, piece.layout)), piece.layout.nbytes)
            resolved.append((call, outputs if in_place else inputs, outputs))
        work.drain()
        return resolved

    def _source(self, wire: Wire, call: Call, piece: Region) -> Memory:
        memory = _memory(piece)
        if piece.layout.nbytes and (piece.storage.blank or _may_be_dirty(piece) or id(call) in self._overwritten):
            return wire.aside(piece.peek(), Tensor(memory, piece.layout))
        return memory


def _memory(piece: Region) -> Memory:
    return piece.storage.memory.at(piece.offset) if piece.layout.nbytes else _NOWHERE


def _may_be_dirty(piece: Region) -> bool:
    """Whether it may have padding that is not zero, which must not spread to other ranks."""
    layout = piece.layout
    element = layout.element
    return piece.storage.exposed and layout.nbytes * element.per_byte != math.prod(layout.shape) * element.step


def _exchange(wire: Wire, call: Call, inputs: list[Memory], outputs: list[Memory]) -> Dialogue:
    """A lone piece goes to or comes from the call's peer; otherwise each has the rank of its place."""

    def messages(pieces: Sequence[Region], memories: list[Memory]) -> list[Message]:
        peers = [call.peer] if len(pieces) == 1 and call.peer is not None else range(len(pieces))
        tag = _PAIRWISE if call.is_pairwise else 0
        return [Message(peer, memory, piece.layout.nbytes, tag) for peer, memory, piece in zip(peers, memories, pieces)]

    return wire.exchange(messages(call.inputs, inputs), messages(call.outputs, outputs), call.is_pairwise)


def _accesses(calls: Sequence[Call]) -> tuple[list[Access], set[int]]:
    """What the calls touch, neighbours joined; and the ids of those that write over their own input."""
    touched: dict[Storage, list[tuple[Access, Call]]] = {}
    for call in calls:
        in_place = call.inputs is call.outputs
        for piece in () if in_place else call.inputs:
            touched.setdefault(piece.storage, []).append((piece.access("r"), call))
        for piece in call.outputs:
            touched.setdefault(piece.storage, []).append((piece.access("rw" if in_place else "w"), call))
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
    """Entering an operation takes time in the square of its accesses to one storage."""
    joined = accesses[:1]
    for access in accesses[1:]:
        last = joined[-1]
        if last.mode == access.mode and access.start - last.stop < (1 if access.mode == "w" else _SLACK):
            joined[-1] = Access(last.storage, last.start, max(last.stop, access.stop), last.mode)
        else:
            joined.append(access)
    return joined
