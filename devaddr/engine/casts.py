"""A cast of one contiguous run, for code that works through a tensor in small blocks."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from devaddr import engine
from devaddr.dtypes import Array, DType
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Element, host_layout
from devaddr.layout.plan import plan


def cast(run: Array, src: DType, dst: DType, saturate: bool = False, out: Array | None = None) -> Array:
    """The bits of `run`, taken as `src`, in a new vector of `dst`, or at the start of `out`."""
    result = np.empty(run.size, dst.numpy) if out is None else out[: run.size]
    _program(run.size, src, dst).run(result, run, saturate)
    return result


@lru_cache(maxsize=256)
def _program(count: int, src: DType, dst: DType) -> engine.Program:
    return engine.compiled(plan(host_layout((count,), Element(src), PLAIN), host_layout((count,), Element(dst), PLAIN)))
