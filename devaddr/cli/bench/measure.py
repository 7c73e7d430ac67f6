"""What every suite shares: its options, its result, the clock and the check."""

from __future__ import annotations

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from devaddr import Device
from devaddr.dtypes import Array
from devaddr.errors import Error

Key = TypeVar("Key")
Call: TypeAlias = Callable[[], object]

_ROUNDS = 5
_TURN = 0.03  # seconds that a call is repeated for, in each round


class Options(NamedTuple):
    threads: int
    device: str | None
    quick: bool
    weights: Sequence[str] = ()


class Result(NamedTuple):
    """Times in seconds."""

    ours: float
    peers: dict[str, float]  # other libraries that do the same job
    references: dict[str, float]  # other yardsticks, such as memcpy
    figures: Mapping[str, float] = {}  # whatever else was measured, with the unit in the name
    absent: Mapping[str, str] = {}  # why a peer that is installed has no time
    notes: Sequence[str] = ()  # lines to show below


Case: TypeAlias = Callable[[Options], Result]


def best_times(calls: Mapping[Key, Call], options: Options, settle: Call = lambda: None) -> dict[Key, float]:
    """The shortest time of each call. They take turns, so that a busy moment does not fall on one alone.

    `settle` runs after each call, off the clock.
    """
    best = dict.fromkeys(calls, math.inf)
    rounds, turn = (1, 0.0) if options.quick else (_ROUNDS, _TURN)
    for _ in range(rounds):
        for key, call in calls.items():
            best[key] = min(best[key], _turn(call, turn, settle))
    return best


def _turn(call: Call, seconds: float, settle: Call) -> float:
    best, deadline = math.inf, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
        settle()
        if time.perf_counter() >= deadline:
            return best


def best_of_each(ways: Mapping[str, Sequence[Call]], options: Options, settle: Call = lambda: None) -> dict[str, float]:
    """The shortest time of each contender, by any of its ways. Of many ways, a heat picks two for the race."""
    calls: dict[tuple[str, int], Call] = {}
    for name, own in ways.items():
        if len(own) > 2 and not options.quick:
            heat = {call: _turn(call, _TURN, settle) for call in own}
            own = sorted(heat, key=heat.__getitem__)[:2]
        calls |= {(name, way): call for way, call in enumerate(own)}
    times = best_times(calls, options, settle)
    return {name: min(seconds for (who, _), seconds in times.items() if who == name) for name in ways}


def release_memory(target: Device) -> None:
    """Between two loads. PyTorch caches device memory, as we do; but neither side keeps the host's, as at a start."""
    target.synchronize()
    if target == "cpu":
        target.empty_cache()
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def excusing(peer: str, absent: dict[str, str]) -> Iterator[None]:
    """If the peer cannot do a case, or does it wrong, note why and go on without it."""
    try:
        yield
    except Exception as error:  # each library refuses in its own way
        absent[peer] = str(error).strip().partition("\n")[0] or type(error).__name__


def check(who: str, got: Array, expected: Array) -> None:
    """A time counts only if the result is right to the bit."""
    same_type = (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if not (same_type and np.array_equal(bytes_of(got), bytes_of(expected))):
        raise Error(f"{who} gave a wrong result")


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
