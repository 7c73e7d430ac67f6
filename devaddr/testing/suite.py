"""Runs the promises, in an order that lets one fault be blamed on one of them."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from devaddr.runtime import registry
from devaddr.runtime.device import Device
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.task import check_timeout
from devaddr.testing import addresses, optional, required, scaled
from devaddr.testing.rig import Broken, NotOffered, Rig

Promise: TypeAlias = Callable[[Rig], None]  # its docstring says what is promised
Status: TypeAlias = Literal["kept", "broken", "absent", "unchecked"]

TIMEOUT = 600.0

# Each stage relies on those before it. After a failure, later stages would report false faults, or crash.
_STAGES: tuple[tuple[Promise, ...], ...] = (
    (required.events,),
    (required.download,),
    (required.upload,),
    (required.distinct_buffers,),
    (required.copy, required.zero, required.host_arrays),
    (required.queue_order, required.wait, required.threads, required.free),
    (required.large,),
    (required.out_of_memory, optional.pinned, optional.peers, optional.pointers),
    (optional.foreign_queues, optional.layouts, optional.casts, scaled.scales),
    (addresses.formats, addresses.views, addresses.ordering, addresses.offload, addresses.dumps, addresses.pools),
)


@dataclass(frozen=True)
class Result:
    """What became of one promise."""

    name: str  #: such as "upload"
    promise: str  #: in a sentence
    #: "absent" is an optional part that the backend does not offer; "unchecked" follows a broken promise.
    status: Status
    detail: str = ""  #: the evidence or the reason, unless it was kept


def check(device: DeviceLike = None, *, thorough: bool = False, timeout: float | None = TIMEOUT) -> list[Result]:
    """Try every promise on a device that nothing else is using. It conforms if none is "broken".

    `thorough` casts between all pairs of dtypes, and tries offsets past 4 GiB if so large a buffer can
    be had. A promise is broken if it takes over `timeout` seconds.
    """
    return list(results(registry.device(device), thorough, check_timeout(timeout)))


def results(device: Device, thorough: bool, timeout: float | None) -> Iterator[Result]:
    obstacle = ""
    for stage in _STAGES:
        broken = ""
        for promise in stage:
            if obstacle:
                yield _result(promise, "unchecked", obstacle)
            elif result := _attempt(promise, Rig(device, thorough), timeout):
                broken = broken or (result.name if result.status == "broken" else "")
                yield result
            else:
                obstacle = f"the check of {promise.__name__} is still running"
                yield _result(promise, "broken", f"it did not end within {timeout} s")
        obstacle = obstacle or (broken and f"it comes after {broken}")


def _attempt(promise: Promise, rig: Rig, timeout: float | None) -> Result | None:
    """Check a promise on a thread of its own. Return None if it hangs."""
    outcome = []

    def run() -> None:
        try:
            with rig:
                promise(rig)
            outcome.append(_result(promise, "kept"))
        except NotOffered as reason:
            outcome.append(_result(promise, "absent", str(reason)))
        except Broken as reason:
            outcome.append(_result(promise, "broken", str(reason)))
        except BaseException as error:
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            where = f"{frame.f_code.co_name}, {Path(frame.f_code.co_filename).name}:{line}"
            outcome.append(_result(promise, "broken", f"{type(error).__name__}: {error} (in {where})"))

    thread = threading.Thread(target=run, name=f"devaddr conformance {promise.__name__}", daemon=True)
    thread.start()
    thread.join(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))
    return outcome[0] if outcome else None


def _result(promise: Promise, status: Status, detail: str = "") -> Result:
    return Result(promise.__name__, promise.__doc__ or "", status, detail)
