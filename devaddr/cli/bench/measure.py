"""What every suite shares: its options, its result, the clock and the check."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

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


class Result(NamedTuple):
    """Times in seconds."""

    ours: float
    peers: dict[str, float]  # other libraries that do the same job
    references: dict[str, float]  # other yardsticks, such as memcpy


Case: TypeAlias = Callable[[Options], Result]


def best_times(calls: Mapping[Key, Call], options: Options, settle: Call = lambda: None) -> dict[Key, float]:
    """The shortest time of each call. They take turns, so that a busy moment does not fall on one alone.

    `settle` runs after each call, off the clock.
    """
    best = dict.fromkeys(calls, math.inf)
    rounds, turn = (1, 0.0) if options.quick else (_ROUNDS, _TURN)
    for _ in range(rounds):
        for key, call in calls.items():
            deadline = time.perf_counter() + turn
            while True:
                start = time.perf_counter()
                call()
                best[key] = min(best[key], time.perf_counter() - start)
                settle()
                if time.perf_counter() >= deadline:
                    break
    return best


def check(who: str, got: Array, expected: Array) -> None:
    """A time counts only if the result is right to the bit."""
    same_type = (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if not (same_type and np.array_equal(bytes_of(got), bytes_of(expected))):
        raise Error(f"{who} gave a wrong result")


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
