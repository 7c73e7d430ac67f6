"""`trace`: allocations, copies and kernels, in the JSON format that Perfetto and Chrome open."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from devaddr import _core


class _Entry(NamedTuple):
    track: str
    kind: str
    start: float
    stop: float | None
    nbytes: int
    name: str | None


# One list for each open trace. Callers test this first, so tracing costs nothing when it is off.
recording: list[list[_Entry]] = []


def _collect(keep_tracing: bool) -> None:
    """Hand the allocations that the native core has seen to the open traces."""
    events = [_Entry(*event) for event in _core.take_trace_events(keep_tracing)]
    for entries in recording:
        entries += events


class Span:
    """The time from when work was queued until the host saw it end. Also an NVTX range, if NVTX is installed."""

    def __init__(self, track: str, kind: str, nbytes: int, name: str | None) -> None:
        self._entry = _Entry(track, kind, time.monotonic(), None, nbytes, name)
        self._range = (nvtx := _nvtx()) and nvtx.start_range(f"{kind} {name or ''}".strip(), domain="devaddr")

    def cancel(self) -> None:
        if self._range:
            _nvtx().end_range(self._range)

    def end(self) -> None:
        self.cancel()
        for entries in recording:
            entries.append(self._entry._replace(stop=time.monotonic()))


@cache
def _nvtx() -> Any:
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record every allocation, copy and kernel that ends within the block, and write them to `path`.

    The file is JSON that Perfetto opens. Times are as the host saw them.
    """
    import json

    entries: list[_Entry] = []
    process, origin = os.getpid(), time.monotonic()
    with open(path, "w", encoding="utf-8") as file:  # a bad path fails before the work, not after
        _collect(keep_tracing=True)
        recording.append(entries)
        try:
            yield
        finally:
            _collect(keep_tracing=len(recording) > 1)
            recording[:] = [other for other in recording if other is not entries]
            if os.getpid() == process:
                json.dump({"traceEvents": list(_events(entries, process, origin))}, file)


def _events(entries: list[_Entry], process: int, origin: float) -> Iterator[dict[str, Any]]:
    tracks: dict[str, int] = {}
    busy_until: dict[str, float] = {}
    for track, kind, start, stop, nbytes, name in entries:
        if track not in tracks:
            tracks[track] = len(tracks) + 1
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": tracks[track], "args": {"name": track}}
        timing: dict[str, Any] = {"ph": "i", "s": "t"}
        if stop is not None:  # a stream runs in order, so nothing began before the work ahead of it ended
            start = min(max(start, busy_until.get(track, origin)), stop)
            busy_until[track] = stop
            timing = {"ph": "X", "dur": (stop - start) * 1e6}
        yield {
            "name": f"{kind} {name}" if name else kind,
            "cat": kind,
            "pid": process,
            "tid": tracks[track],
            "ts": (start - origin) * 1e6,
            "args": {"bytes": nbytes, "name": name},
            **timing,
        }
