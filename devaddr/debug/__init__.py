"""Record the tensors of a run, and find the first that diverges."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from devaddr.debug.comparison import Diff, check_tolerances
from devaddr.debug.frameworks import is_structure, named_parts
from devaddr.debug.opening import open_run
from devaddr.debug.pairing import pair
from devaddr.debug.recorder import Recorder, recorded_run
from devaddr.debug.runs import Item, Run
from devaddr.debug.statistics import Stats
from devaddr.debug.values import Values
from devaddr.debug.verdict import RunDiff, compare_items, compare_runs
from devaddr.errors import FileFormatError, warn
from devaddr.files.found import Hints, Place
from devaddr.public import publish as _publish

__all__ = ["Diff", "Recorder", "RunDiff", "Stats", "diff", "stats"]


def stats(x: Any) -> Any:
    """The `Stats` of an address, an array or the path of a dump; for a run, a dict of them in execution order.

    A run is a directory, a file of several tensors, a `Recorder` or a dict of tensors.
    """
    run = _as_run(x)
    if run.errors:
        raise FileFormatError(run.errors[0])
    return run.items[0].stats() if run.lone else {name: item.stats() for name, item in run.labelled().items()}


def diff(a: Any, b: Any, *, rtol: float | None = None, atol: float | None = None) -> Any:
    """Compare `a` with the reference `b` by logical value: a `Diff` for two tensors, else a `RunDiff`.

    By default `rtol` follows the narrower dtype, `atol` is `rtol` times the size of `b`'s large values, and
    integers must be equal. In a run with neither tolerance given, error that grows as the precision explains
    passes, and a jump beyond that fails.
    """
    check_tolerances(rtol=rtol, atol=atol)
    first, second = _as_run(a), _as_run(b)
    pairing = pair(first, second, {})
    if first.lone and second.lone:
        (items,) = pairing.pairs.values()
        return compare_items(*items, rtol, atol)
    return compare_runs(pairing, rtol, atol)


def _as_run(x: Any) -> Run:
    if isinstance(x, Recorder):
        return recorded_run(x)
    if isinstance(x, str | os.PathLike):
        return open_run(os.fspath(x), Hints())
    if isinstance(x, Mapping):
        parts = (part for name, value in x.items() for part in named_parts(value, str(name)))
        return Run([Item(Place(name, slot), 0, partial(Values.of, tensor)) for name, slot, tensor in parts])
    if isinstance(x, tuple) and is_structure(x):
        warn(RuntimeWarning("the tensors of this tuple are stacked into one; pass a dict to keep them apart"))
    return Run([Item(Place("tensor"), 0, partial(Values.of, x))], lone=True)


_publish(globals())
