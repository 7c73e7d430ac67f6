"""Ranks compare the signatures of their calls before data moves, since MPI and NCCL do not detect a mismatch."""

from __future__ import annotations

import json
import struct
from collections.abc import Generator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from xxhash import xxh3_128_digest as digest

from devaddr.distributed.calls import Call, is_plain
from devaddr.distributed.engine import Message, Step, ranks
from devaddr.distributed.errors import MismatchError
from devaddr.distributed.wire import Wire, host_copy
from devaddr.layout.format import PLAIN, to_record
from devaddr.layout.layout import Layout

Signature: TypeAlias = Mapping[str, Any]

_SUMMARY = struct.Struct("<16sQ")  # the digest of a rank's signatures, and the length of its payload
_HEADER_BYTES = 1024  # a byte that is 1 for a send and 0 for a recv, then the tensor's signature
_FROM_SENDER, _FROM_RECEIVER = 2, 3  # tags


def check_collectives(wire: Wire, calls: Sequence[Call]) -> None:
    """Raises the same error on every rank. If the signatures match, only their digests are exchanged."""
    signatures = ",".join(
        [_call_signature(call.operation, call.layout, call.peer, call.op, call.detail) for call in calls]
    )
    routes = [
        [[_tensor_signature(piece.layout) for piece in side] for side in (call.inputs, call.outputs)]
        for call in calls
        if call.operation == "all_to_all"
    ]
    payload = f"[[{signatures}],{json.dumps(routes) if routes else []}]".encode()
    summary = _SUMMARY.pack(digest(signatures.encode()), len(payload))
    digests, lengths = zip(*map(_SUMMARY.unpack, wire.all_gather_bytes(summary)))
    if len(set(digests)) == 1 and not routes:
        return
    all_signatures, all_routes = zip(*map(json.loads, wire.all_gather_bytes(payload.ljust(max(lengths)))))
    _compare_calls(all_signatures)
    for everyone in zip(*all_routes):
        for src, (sent, _) in enumerate(everyone):
            for dst, (_, expected) in enumerate(everyone):
                if sent[dst] != expected[src]:
                    raise _mismatch("all_to_all", src, dst, sent[dst], expected[src])


def check_message(wire: Wire, call: Call) -> Generator[Step, None, MismatchError | None]:
    """Exchange headers with the peer of a `send` or `recv`. Both ends return the mismatch, if there is one."""
    assert call.layout and call.peer is not None
    sending, me = call.operation == "send", wire.engine.rank
    header, answer = bytes([sending]) + _header(call.layout), host_copy(bytes(_HEADER_BYTES))
    own, other = (_FROM_SENDER, _FROM_RECEIVER) if sending else (_FROM_RECEIVER, _FROM_SENDER)
    outgoing, incoming = (
        Message(call.peer, host_copy(header), _HEADER_BYTES, own),
        Message(call.peer, answer, _HEADER_BYTES, other),
    )
    yield from wire.exchange([outgoing], [incoming])
    theirs = answer.bytes(_HEADER_BYTES).tobytes()
    if theirs[0] == sending:  # two sends or two recvs, which only an engine without tags pairs up
        both = ranks(sorted([me, call.peer]))
        return MismatchError(f"{both} both call {call.operation}; to send and receive at once, use grouped()")
    if theirs[1:] == header[1:]:
        return None
    if sending:
        return _mismatch("send", me, call.peer, json.loads(header[1:]), json.loads(theirs[1:]))
    return _mismatch("recv", call.peer, me, json.loads(theirs[1:]), json.loads(header[1:]))


@lru_cache(maxsize=4096)
def _tensor_signature(layout: Layout) -> Signature:
    """Includes the format's pattern, since ranks may have registered one name with different patterns."""
    format = PLAIN if is_plain(layout) else layout.format
    pattern = "" if format is PLAIN else f" ({to_record(format)['pattern']})"
    return {"shape": str(layout.shape), "dtype": layout.dtype.name, "format": f"{format}{pattern}"}


@lru_cache(maxsize=4096)
def _call_signature(operation: str, layout: Layout | None, root: int | None, op: str, detail: object) -> str:
    setting = {"check": detail} if operation == "init" else {}
    return json.dumps(
        {"operation": operation, "op": op, "root": root, **setting, **(_tensor_signature(layout) if layout else {})}
    )


@lru_cache(maxsize=4096)
def _header(layout: Layout) -> bytes:
    most = _HEADER_BYTES // 4
    texts = {field: json.dumps(text)[1:-1].replace("\\", "") for field, text in _tensor_signature(layout).items()}
    brief = {f: t if len(t) <= most else f"{t[:most]}... {digest(t.encode()).hex()}" for f, t in texts.items()}
    return json.dumps(brief).encode().ljust(_HEADER_BYTES - 1)


def _compare_calls(everyone: Sequence[Sequence[Signature]]) -> None:
    if counts := _difference("number of grouped operations", [len(calls) for calls in everyone]):
        raise MismatchError(f"the ranks disagree: {counts}")
    for place, calls in enumerate(zip(*everyone)):
        where = f" (call {place} of the grouped() block)" if len(everyone[0]) > 1 else ""
        if operations := _difference("operation", [call["operation"] for call in calls]):
            raise MismatchError(f"the ranks disagree{where}: {operations}")
        if found := [text for field in calls[0] if (text := _difference(field, [call[field] for call in calls]))]:
            raise MismatchError(f"the ranks disagree in {calls[0]['operation']}{where}: {'; '.join(found)}")


def _difference(field: str, values: Sequence[object]) -> str | None:
    holders: dict[object, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    sides = [f"{value} on {ranks(numbers)}" for value, numbers in holders.items()]
    return f"{field} is {' but '.join(sides)}" if len(sides) > 1 else None


def _mismatch(operation: str, src: int, dst: int, sent: Signature, expected: Signature) -> MismatchError:
    gives, wants = (", ".join(f"{f} {side[f]}" for f in sent if sent[f] != expected[f]) for side in (sent, expected))
    return MismatchError(f"the ranks disagree in {operation}: rank {src} sends {gives} but rank {dst} expects {wants}")
