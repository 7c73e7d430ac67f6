"""`ScaledPlan`: one run of a kernel between real values and a scaled tensor. Every engine gives the same bits.

The kernels see three axes: planes, rows and columns. A block has a size on each, the first block starts at the first
element, and the last block on an axis may be ragged. docs/scaled.md has the arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from devaddr.layout.layout import Element

T = TypeVar("T")
U = TypeVar("U")

Triple: TypeAlias = tuple[int, int, int]
Rule: TypeAlias = Literal["absmax", "minmax", "floor", "ceil", "nvfp4"]


class Operand(NamedTuple):
    """How a tensor lies in memory. Its first element starts a byte, and is aligned for its dtype."""

    element: Element  # never swapped
    strides: Triple  # not negative; in bytes, or in nibbles if it is packed


class ScaledPlan(NamedTuple):
    """The three kernels:

    - "quantize" reads `real` and writes `values`. With a `rule` it finds and writes `scales` and `zero_points`, and
      without one it reads them. It reports an overflow if an input is NaN or infinite.
    - "dequantize" reads the rest and writes `real`. It reports an overflow if the final cast has one.
    - "measure" reads `real`, and writes three neighbouring float32 at each block's place in `scales`: the least of its
      finite values and 0, the greatest of those, and NaN if it has any other value or else 0. Quantizing these gives
      the scale and the zero point of the block, so a block can be larger than what is in memory at once.
    """

    kernel: Literal["quantize", "dequantize", "measure"]
    shape: Triple  # no size is 0
    block: Triple  # no size is larger than that of `shape`
    real: Operand  # float32, bfloat16 or float16. Its columns are contiguous
    values: Operand | None  # at most 8 bits. Its columns are contiguous, and each row starts a byte
    scales: Operand  # one for each block: a float of at most 32 bits
    zero_points: Operand | None = None  # one for each block, in the dtype of `values`
    rule: Rule | None = None
    tensor_factor: Literal["scale", "divisor"] | None = None  # one float32, which is only read
    saturate: bool = False  # in the final cast of "dequantize"

    @property
    def can_overflow(self) -> bool:
        return self.kernel == "quantize" or (self.kernel == "dequantize" and self.real.element.dtype.bits < 32)


class Operands(NamedTuple, Generic[T]):
    """Where the first element of each operand lies. An operand that the plan lacks is None."""

    real: T
    values: T | None
    scales: T
    zero_points: T | None = None
    tensor_factor: T | None = None

    def map(self, function: Callable[[T], U]) -> Operands[U]:
        mapped: list[Any] = [None if operand is None else function(operand) for operand in self]
        return Operands(*mapped)
