"""Conversions on the host that need no entry in the order: between two arrays, or small and unopposed."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias

from devaddr import _core, dtypes, engine
from devaddr.dtypes import DType, Overflow
from devaddr.layout.layout import Layout
from devaddr.layout.plan import plan
from devaddr.runtime import trace
from devaddr.runtime.guard import guarded
from devaddr.runtime.memory import Tensor
from devaddr.runtime.storage import Region
from devaddr.runtime.threads import LOCK

# The program; the distances from source to destination between which the two may overlap; and the cast.
Conversion: TypeAlias = tuple[_core.Program, int, int, tuple[DType, DType]]

_QUICK = 512 << 10  # bytes that are converted sooner than an operation is entered


def at_once(dst: Region | Tensor, src: Region | Tensor, overflow: Overflow) -> bool | None:
    """Convert, and return whether a value overflowed; or return None if this takes an operation."""
    if type(dst) is type(src) is Tensor:
        return _convert(dst, src, overflow)
    if dst.layout.nbytes + src.layout.nbytes > _QUICK:
        return None
    if type(dst) is Region and dst.storage.blank and dst.is_whole:
        return _into_blank(dst, src, overflow)
    with LOCK:  # with nothing to wait for, a moment under the lock orders it as well as an entry would
        return _convert(dst, src, overflow)


@guarded
def _into_blank(dst: Region, src: Region | Tensor, overflow: Overflow) -> bool | None:
    dtypes.check_cast(src.layout.dtype, dst.layout.dtype)
    try:
        dst.storage.hold()
        with LOCK:
            if (overflowed := _convert(dst, src, overflow)) is not None:
                dst.storage.blank = False
            return overflowed
    finally:
        dst.storage.unhold()


@guarded
def first_write(dst: Region, src: Tensor) -> bool | None:
    """`at_once` into a new storage that only the caller knows of, and so at any size."""
    storage = dst.storage
    try:
        storage.hold()
        with LOCK:
            to = not trace.recording and dst.idle_pointer(True)
        if not to:
            return None
        overflowed = conversion(src.layout, dst.layout)[0].run(to, src.idle_pointer(False), False)
        storage.blank = False
        return overflowed
    finally:
        storage.unhold()


def _convert(dst: Region | Tensor, src: Region | Tensor, overflow: Overflow) -> bool | None:
    to, source = dst.idle_pointer(True), src.idle_pointer(False)
    if not to or not source:
        return None
    program, low, high, _ = conversion(src.layout, dst.layout)
    return None if low < to - source < high else program.run(to, source, overflow == "saturate")


@lru_cache(maxsize=2048)
def conversion(src: Layout, dst: Layout) -> Conversion:
    return engine.compiled(plan(src, dst)), *dst.clash(src), (src.dtype, dst.dtype)
