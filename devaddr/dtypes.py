"""The table of dtypes: their names, their bits, and which casts can overflow."""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from devaddr.caching import cached_property
from devaddr.errors import ArgumentError, DTypeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DTypeLike: TypeAlias = object  # a name, or a dtype of NumPy, ml_dtypes or PyTorch
Overflow: TypeAlias = Literal["warn", "ignore", "saturate", "raise"]


class Specials(enum.IntEnum):
    """How a float spends its codes on values that are not numbers. Mirrored in `cast.h`."""

    IEEE = 0  # the top exponent holds infinity and the NaNs
    TOP_NAN = 1  # the largest magnitude is NaN; no infinity
    ZERO_NAN = 2  # negative zero is NaN; no infinity
    NONE = 3


@dataclass(frozen=True, eq=False)
class DType:
    """A dtype's name and bit fields. A complex type has the fields of its real part."""

    name: str
    kind: Literal["bool", "int", "float", "complex", "string"]
    bits: int
    signed: bool = True
    mantissa: int = 0
    bias: int = 0
    specials: Specials = Specials.IEEE

    def __str__(self) -> str:
        return self.name

    @cached_property
    def itemsize(self) -> int:
        """Bytes for one element of a host array."""
        return -(-self.bits // 8) * (2 if self.kind == "complex" else 1)

    @cached_property
    def alignment(self) -> int:
        return -(-self.bits // 8)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind == "string":
            return np.dtypes.StringDType()
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # slow to import, so only imported for the types that NumPy lacks

        if not hasattr(ml_dtypes, self.name):
            raise DTypeError(f"{self.name} needs a newer ml_dtypes than {ml_dtypes.__version__}")
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        top = (1 << (self.bits - self.signed)) - 1
        if not self.is_float:
            return (-top - 1 if self.signed else 0), top
        one = 1 << self.mantissa
        top -= {Specials.IEEE: one, Specials.TOP_NAN: 1}.get(self.specials, 0)
        highest = (1 + top % one / one) * 2.0 ** (top // one - self.bias)
        if self.signed:
            return -highest, highest
        return (0 if self.mantissa else 2.0**-self.bias), highest


_TABLE = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, signed=False),
        *(DType(f"int{bits}", "int", bits) for bits in (1, 2, 4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", "int", bits, signed=False) for bits in (1, 2, 4, 8, 16, 32, 64)),
        DType("float64", "float", 64, True, 52, 1023),
        DType("float32", "float", 32, True, 23, 127),
        DType("float16", "float", 16, True, 10, 15),
        DType("bfloat16", "float", 16, True, 7, 127),
        DType("float8_e3m4", "float", 8, True, 4, 3),
        DType("float8_e4m3", "float", 8, True, 3, 7),
        DType("float8_e5m2", "float", 8, True, 2, 15),
        DType("float8_e4m3fn", "float", 8, True, 3, 7, Specials.TOP_NAN),
        DType("float8_e5m3fnu", "float", 8, False, 3, 15, Specials.TOP_NAN),
        DType("float8_e8m0fnu", "float", 8, False, 0, 127, Specials.TOP_NAN),
        DType("float8_e4m3fnuz", "float", 8, True, 3, 8, Specials.ZERO_NAN),
        DType("float8_e4m3b11fnuz", "float", 8, True, 3, 11, Specials.ZERO_NAN),
        DType("float8_e5m2fnuz", "float", 8, True, 2, 16, Specials.ZERO_NAN),
        DType("float6_e2m3fn", "float", 6, True, 3, 1, Specials.NONE),
        DType("float6_e3m2fn", "float", 6, True, 2, 3, Specials.NONE),
        DType("float4_e2m1fn", "float", 4, True, 1, 1, Specials.NONE),
        DType("complex128", "complex", 64, True, 52, 1023),
        DType("complex64", "complex", 32, True, 23, 127),
        DType("complex32", "complex", 16, True, 10, 15),
        DType("bcomplex32", "complex", 16, True, 7, 127),
        DType("string", "string", 128, signed=False),
    )
}
BYTE, STRING = _TABLE["uint8"], _TABLE["string"]

# Only names that NumPy does not read as another supported type: "i8" stays its int64.
_ALIASES = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{full[0]}{bits}": f"{full}{bits}" for full in ("int", "uint") for bits in (16, 32, 64)},
    **{"fp" + name[5:]: name for name in _TABLE if name.startswith(("float8", "float6", "float4"))},
    "bf16": "bfloat16",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "fp4": "float4_e2m1fn",
    "chalf": "complex32",
    "cfloat": "complex64",
    "torch.float": "float32",
    "torch.int": "int32",
}
_known: dict[object, DType] = dict(_TABLE.items())


def resolve(spec: DTypeLike) -> DType:
    """The `DType` for a name, or for a dtype of NumPy, ml_dtypes or PyTorch. Byte order is ignored."""
    try:
        return _known[spec]
    except (KeyError, TypeError):
        pass
    if isinstance(spec, DType):
        return spec
    dtype = _parse(spec)
    if dtype is not STRING:  # not cached, since NumPy has a string dtype for each length
        _known[spec] = dtype
    return dtype


def every() -> list[DType]:
    """The dtypes that the installed NumPy and ml_dtypes support."""
    import ml_dtypes

    return [row for name, row in _TABLE.items() if row is STRING or hasattr(np, name) or hasattr(ml_dtypes, name)]


def _parse(spec: Any) -> DType:
    given = spec
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = _ALIASES.get(str(spec).lower(), str(spec).lower()).removeprefix("torch.")
        if found := _TABLE.get(_ALIASES.get(name, name)):
            return found
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str | type | np.dtype):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            numpy = np.dtype(spec)
            if found := STRING if numpy.kind in "UT" else _TABLE.get(numpy.name):
                return found
    import difflib

    close = difflib.get_close_matches(str(spec), _TABLE, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(_TABLE)}"
    raise DTypeError(f"unsupported dtype {given!r}; {hint}")


def part(dtype: DType) -> DType:
    """The type of each half of a complex number; any other type itself."""
    return _TABLE[f"{dtype.name.partition('complex')[0]}float{dtype.bits}"] if dtype.kind == "complex" else dtype


def check_cast(src: DType, dst: DType) -> None:
    if src.kind == "complex" and dst.kind != "complex":
        raise DTypeError(f"cannot cast {src} to {dst}: it would drop the imaginary part; pass .real")
    if (src is STRING) != (dst is STRING):
        raise DTypeError(f"cannot cast {src} to {dst}: strings and numbers do not convert")


def check_overflow(policy: object) -> None:
    if policy not in _POLICIES:
        raise ArgumentError(f"overflow={policy!r} is not one of {', '.join(map(repr, _POLICIES))}")


_POLICIES = get_args(Overflow)


@cache
def can_overflow(src: DType, dst: DType) -> bool:
    """Whether some value of `src` may not fit `dst`."""
    if src is dst or dst.kind == "bool":
        return False
    if src.is_float and src.specials != Specials.NONE:
        if not dst.is_float or dst.specials == Specials.NONE:
            return True  # NaN
        if src.specials == Specials.IEEE and dst.specials != Specials.IEEE:
            return True  # infinity
    return src.bounds[0] < dst.bounds[0] or src.bounds[1] > dst.bounds[1]
