"""Runs plans on host memory, with SIMD and threads. The work is done in `native/`."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TypeAlias, get_args

from devaddr import _core
from devaddr._core import pointer
from devaddr.dtypes import Array
from devaddr.errors import ArgumentError
from devaddr.layout.layout import Element
from devaddr.layout.plan import PagedPlan, Plan
from devaddr.layout.scaled_plan import Operands, Rule, ScaledPlan

__all__ = [
    "Program", "compiled", "num_threads", "pointer", "run", "run_scaled", "set_num_threads", "simd_level",
    "simd_levels",
]  # fmt: skip

_KINDS = ("bool", "int", "float", "complex")  # as in kernels.h
_SCALED_KERNELS = ("quantize", "dequantize", "measure")  # as in scaled_program.h
_MOST_THREADS = 1024
_DEFAULT_THREADS = 16  # at most: a few cores fill the memory bus

Program: TypeAlias = _core.Program | _core.PagedProgram

simd_levels = _core.levels


@cache
def simd_level() -> str:
    """The best level that this processor runs, or the one that `DEVADDR_SIMD` names."""
    levels = simd_levels()
    level = os.environ.get("DEVADDR_SIMD", "").strip().lower() or levels[-1]
    if level not in levels:
        raise ArgumentError(f"DEVADDR_SIMD={level} is not a level that this processor has: {', '.join(levels)}")
    return level


def set_num_threads(n: int) -> None:
    """Set how many threads the host engine may use for one transfer, the calling one included.

    The default is `DEVADDR_NUM_THREADS`, else the usable cores, up to 16. The bytes do not depend on it.
    """
    if not hasattr(n, "__index__") or not 1 <= operator.index(n) <= _MOST_THREADS:
        raise ArgumentError(f"the number of threads must be an integer from 1 to {_MOST_THREADS}, not {n!r}")
    _core.set_num_threads(operator.index(n))


def num_threads() -> int:
    if not _core.num_threads():  # settled on first use, so that a bad setting cannot break the import
        _core.set_num_threads(_default_threads())
    return _core.num_threads()


def run(plan: Plan, dst: Array | int | None, src: Array | int | None, saturate: bool = False) -> bool:
    """Run `plan` from first element to first element, and return whether a value overflowed.

    Without `dst`, only find that out.
    """
    return compiled(plan).run(dst, src, saturate)


def run_scaled(plan: ScaledPlan, pointers: Operands[int]) -> bool:
    """Run `plan`, and return whether a value overflowed."""
    return _scaled_program(plan).run(pointers)


def compiled(plan: Plan) -> Program:
    return plan.compiled(_paged_program if isinstance(plan, PagedPlan) else _compiler(1))


@cache
def _compiler(pages: int) -> Callable[[Plan], _core.Program]:
    def program(plan: Plan) -> _core.Program:
        ends = _describe(plan.src), _describe(plan.dst)
        return _core.Program(_level(), *ends, plan.copies, plan.zeros, plan.layered, pages)

    return program


def _paged_program(plan: Plan) -> Program:
    program = _core.PagedProgram()
    for page, src, dst in plan.repeats:
        # The count decides whether the writes bypass the caches. Rounded, it takes few programs.
        program.add(page.compiled(_compiler(1 << len(src).bit_length() - 1)), src, dst, len(src))
    return program


@lru_cache(maxsize=256)
def _scaled_program(plan: ScaledPlan) -> _core.ScaledProgram:
    parts = plan.real, plan.values, plan.scales, plan.zero_points
    operands = [part and (_describe(part.element), part.strides) for part in parts]
    kernel, rule = _SCALED_KERNELS.index(plan.kernel), get_args(Rule).index(plan.rule) if plan.rule else -1
    divides = plan.tensor_factor == "divisor"
    return _core.ScaledProgram(_level(), kernel, plan.shape, plan.block, operands, rule, divides, plan.saturate)


@cache
def _level() -> int:
    num_threads()
    return simd_levels().index(simd_level())


@cache
def _describe(element: Element) -> tuple[int, ...]:
    dtype = element.dtype
    fields = dtype.bits, dtype.signed, dtype.mantissa, dtype.bias, dtype.specials, *element[1:]
    return _KINDS.index(dtype.kind), *map(int, fields)


def _default_threads() -> int:
    if text := os.environ.get("DEVADDR_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
            raise ArgumentError(f"DEVADDR_NUM_THREADS={text} is not an integer from 1 to {_MOST_THREADS}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _DEFAULT_THREADS)
