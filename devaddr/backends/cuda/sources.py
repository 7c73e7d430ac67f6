"""The kernels' source files: compiling and loading one, and how dtypes and divisors are written for them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from devaddr.backends.cuda import nvrtc
from devaddr.backends.cuda.driver import Context, cu
from devaddr.dtypes import DType

VECTOR = 16  # bytes: a thread's widest access

_HERE = Path(__file__).parent
_ENGINE = _HERE.parents[1] / "engine" / "native"
_HEADERS = _HERE / "batch.h", _HERE / "common.cuh", _HERE / "shortcut.cuh", _ENGINE / "cast.h", _ENGINE / "scaled.h"


def compile(name: str, macros: Mapping[str, object], capability: int) -> bytes:
    """The image of the file `name`.cu. Needs no driver."""
    headers = {path.name: path.read_text() for path in _HEADERS}
    return nvrtc.compile((_HERE / f"{name}.cu").read_text(), headers, macros, capability)


def load(context: Context, image: bytes, name: str) -> Any:
    """The handle of a kernel in an image, which is never unloaded."""
    return context(cu.cuModuleGetFunction, context(cu.cuModuleLoadData, image), name.encode())


def divisor(size: int, bits: int = 31) -> tuple[int, int]:
    """The fields of a `Divisor`."""
    return size, -(-(1 << bits) // size)


def fields(dtype: DType) -> tuple[int, ...]:
    """The `Fields` that describe a dtype."""
    return dtype.bits, dtype.signed, dtype.mantissa, dtype.bias, dtype.specials


def initializer(dtype: DType) -> str:
    """The same in C++, for a dtype that is compiled in."""
    return "{" + ",".join(f"{field:d}" for field in fields(dtype)) + "}"


def type_name(dtype: DType) -> str:
    """The C++ type of a dtype, or of its parts."""
    if dtype.kind == "bool":
        return "Bool"
    if dtype.kind == "int":
        return "SmallInt" if dtype.bits < 8 else f"Int<{'i' if dtype.signed else 'u'}{dtype.bits}>"
    if dtype.bits <= 8:
        return "Float8" if dtype.signed else "UFloat8"
    return "BFloat16" if dtype.mantissa == 7 else f"Float{dtype.bits}"
