"""The oracle: what an address may hold, given which of its writes are known to have succeeded."""

import functools
import math
from typing import NamedTuple

import numpy as np

PERIOD = 101  # values are whole numbers below this, which every dtype of the soak holds exactly


@functools.cache
def _ramp(size):
    return (np.arange(size + PERIOD) % PERIOD).astype("int8")


def pattern(shape, first):
    """Values that the first one decides, so that a mix of two writes shows."""
    size = math.prod(shape)
    return _ramp(size)[first : first + size].reshape(shape)


class Wrong(AssertionError):
    pass


class Possibility(NamedTuple):
    values: np.ndarray | None  # None: a write failed midway, so that reads must be refused
    conditions: tuple = ()  # pairs of a task and whether it succeeds


class Model(tuple):
    """Possibilities. Without faults and interrupts, only one is left once the tasks have ended."""

    @classmethod
    def of(cls, values):
        return cls([Possibility(values)])

    def written(self, source, result, rows=...):
        """After `source`, a model, is written to `rows`. `result` is what `Actor.attempt` returned."""
        new = [
            Possibility(_overlay(old.values, rows, values), old.conditions + conditions)
            for old in ([Possibility(None)] if rows is ... else self)
            for values, conditions in source
            if values is not None
        ]
        damaged = [Possibility(None)]
        if result.task:
            new = [Possibility(values, (*conditions, (result.task, True))) for values, conditions in new]
            old = [Possibility(values, (*conditions, (result.task, False))) for values, conditions in (*self, *damaged)]
            return Model(new + old)
        if result.succeeded:
            return Model(new)
        return Model([*self, *(new if result.may_have_run else ()), *damaged])

    def narrowed(self, succeeded):
        """Without what the ends of tasks rule out. `succeeded(task)` is None if that is not known yet."""
        left = {}
        for values, conditions in self:
            ends = [(task, wanted, succeeded(task)) for task, wanted in conditions]
            if all(end in (None, wanted) for _, wanted, end in ends):
                still_open = tuple((task, wanted) for task, wanted, end in ends if end is None)
                left[id(values), still_open] = Possibility(values, still_open)
        return Model(left.values())

    def confirm(self, found, what):
        """The model after `found` was read."""
        for values, _ in self:
            if values is not None and found.shape == values.shape and np.array_equal(found, values):
                return Model.of(values)
        options = [None if values is None else values.ravel()[[0, -1]].tolist() for values, _ in self]
        raise Wrong(f"wrong values in {what}: from {found.ravel()[0]} to {found.ravel()[-1]}, expected {options}")

    @property
    def may_be_damaged(self):
        return any(values is None for values, _ in self)


def _overlay(old, rows, values):
    if rows is ...:
        return values
    if old is None:
        return None  # or repaired, if only these rows were damaged: so the soak writes rows only over known values
    new = old.copy()
    new[rows] = values
    return new
