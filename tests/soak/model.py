"""The oracle: what an address may hold, given which of its writes are known to have succeeded."""

import functools
import math
from typing import NamedTuple

import numpy as np
import oracle

PERIOD = 101  # values are whole numbers below this, which every dtype of the soak holds exactly


@functools.cache
def _ramp(size):
    return (np.arange(size + PERIOD) % PERIOD).astype("int8")


def pattern(shape, first):
    """Values that the first one decides, so that a mix of two writes shows."""
    size = math.prod(shape)
    return _ramp(1 << size.bit_length())[first : first + size].reshape(shape)


class Wrong(AssertionError):
    pass


@functools.cache
def numbered(shape):
    """The number of each value, in logical order. The same view of this says which values a view has."""
    return np.arange(math.prod(shape), dtype="int32").reshape(shape)


@functools.cache
def _positions(shape, format, dtype):
    """Where each value lies in memory, in elements."""
    stored = oracle.pack(numbered(shape) + 1, format, blocked_for=dtype).ravel()
    return np.argsort(stored)[-math.prod(shape) :].astype("int32")


class Part(NamedTuple):
    """Some of a tensor's values, in the shape of a view."""

    numbers: np.ndarray
    span: range  # of memory, from the lowest of them to the highest
    solid: tuple  # the spans that it writes without gaps
    members: tuple = ()  # the spans of the parts that it joins

    @classmethod
    def of(cls, base, numbers):
        format = base.format.name
        positions = numbers if format == "NCHW" else _positions(base.shape, format, base.dtype)[numbers]
        span = range(positions.min(), positions.max() + 1)
        return cls(numbers, span, (span,) if len(span) == numbers.size else ())

    def beside(self, other):
        """Both, as one operation accesses them."""
        span = range(min(self.span.start, other.span.start), max(self.span.stop, other.span.stop))
        return Part(np.stack([self.numbers, other.numbers]), span, self.solid + other.solid, (self.span, other.span))


class Possibility(NamedTuple):
    values: np.ndarray | None  # None: a write of all of it failed midway, so that reads must be refused
    conditions: tuple = ()  # pairs of a task and whether it succeeds
    damaged: frozenset = frozenset()  # the spans of partial writes that failed midway

    def given(self, *conditions):
        return self._replace(conditions=self.conditions + conditions)

    def read(self, part):
        """The values of `part`, or with None of the whole. None if the read must be refused."""
        if self.values is None or any(not part or _overlap(span, part.span) for span in self.damaged):
            return None
        return np.asarray(self.values.ravel()[part.numbers]) if part else self.values

    def written(self, part, values, shape):
        if self.values is None and not (part.solid == (part.span,) and part.numbers.size == math.prod(shape)):
            return self
        new = np.empty(shape, "int8") if self.values is None else self.values.copy()
        new.ravel()[part.numbers] = values
        left = frozenset(span for span in self.damaged if not any(_within(span, solid) for solid in part.solid))
        return Possibility(new, self.conditions, left)


class Model(tuple):
    """Possibilities. Without faults and interrupts, only one is left once the tasks have ended.

    Where a method takes a `part`, None is the whole tensor, with its padding.
    """

    @classmethod
    def of(cls, values):
        return cls([Possibility(values)])

    def or_damaged(self):
        return Model([*self, Possibility(None)])

    def read(self, part):
        """The model of a copy of `part`."""
        return Model(Possibility(each.read(part), each.conditions) for each in self)

    def written(self, source, result, part=None, shape=None):
        """After `source`, a model, is written to `part` of this `shape`. `result` is what `Actor.attempt` returned."""
        new = [each for each in source if each.read(None) is not None]
        damaged = [Possibility(None)]
        if part:
            new = [old.written(part, each.values, shape).given(*each.conditions) for old in self for each in new]
            # A failed batch damages each destination; on a device with no kernel, also what lies between them.
            ways = {frozenset(part.members or [part.span]), frozenset([part.span])}
            damaged = [old._replace(damaged=old.damaged | spans) for old in self for spans in ways]
        if result.task:
            new = [each.given((result.task, True)) for each in new]
            return Model(new + [each.given((result.task, False)) for each in (*self, *damaged)])
        if result.succeeded:
            return Model(new)
        return Model([*self, *(new if result.may_have_run else ()), *damaged])

    def narrowed(self, succeeded):
        """Without what the ends of tasks rule out. `succeeded(task)` is None if that is not known yet."""
        left = {}
        for values, conditions, damaged in self:
            ends = [(task, wanted, succeeded(task)) for task, wanted in dict.fromkeys(conditions)]
            if all(end in (None, wanted) for _, wanted, end in ends):
                still_open = tuple((task, wanted) for task, wanted, end in ends if end is None)
                left[id(values), still_open, damaged] = Possibility(values, still_open, damaged)
        return Model(left.values())

    def confirm(self, found, what, part=None):
        """The model after `found` was read from `part`."""
        options = [each.read(part) for each in self]
        fit = [each for each, values in zip(self, options) if values is not None and np.array_equal(found, values)]
        if fit:
            return Model(fit) if part else Model.of(fit[0].values)
        options = [None if values is None else values.ravel()[[0, -1]].tolist() for values in options]
        raise Wrong(f"wrong values in {what}: from {found.ravel()[0]} to {found.ravel()[-1]}, expected {options}")

    def refused(self, what, part=None):
        """The model after a read of `part` was refused as damaged."""
        if left := [each for each in self if each.read(part) is None]:
            return Model(left)
        raise Wrong(f"{what} is refused as damaged, but no write of it has failed")


def _overlap(a, b):
    return a.start < b.stop and b.start < a.stop


def _within(inner, outer):
    return outer.start <= inner.start and inner.stop <= outer.stop
