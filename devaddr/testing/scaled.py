"""The promise of `convert_scaled`, which a backend may leave out."""

from __future__ import annotations

import itertools
from typing import NamedTuple, TypeVar

import numpy as np

from devaddr import dtypes, engine
from devaddr.backends.protocol import Position
from devaddr.dtypes import Array
from devaddr.layout.layout import Element, device_element
from devaddr.layout.scaled_plan import Operand, Operands, Rule, ScaledPlan, Triple
from devaddr.testing.rig import MARGIN, NotOffered, Rig, require, same

T = TypeVar("T")


class Scheme(NamedTuple):
    real: str
    values: str
    scales: str
    rule: Rule
    zero_points: bool = False
    tensor_factor: str | None = None


class Geometry(NamedTuple):
    shape: Triple
    block: Triple
    gap: int = 0  # elements before the tensor, and after each row


# A compiler may take a while for each scheme, so only the first two are tried unless the check is thorough.
SCHEMES = (
    Scheme("bfloat16", "float4_e2m1fn", "float8_e4m3fn", "nvfp4", tensor_factor="scale"),
    Scheme("float32", "uint4", "float16", "minmax", zero_points=True),
    Scheme("bfloat16", "float8_e4m3fn", "float32", "absmax"),
    Scheme("float16", "int8", "bfloat16", "minmax", zero_points=True),
    Scheme("float32", "float8_e5m2", "float8_e8m0fnu", "ceil"),
    Scheme("bfloat16", "float6_e3m2fn", "float8_e8m0fnu", "floor"),
    Scheme("float16", "float8_e4m3fnuz", "float32", "absmax", tensor_factor="divisor"),
    Scheme("float32", "int2", "float32", "absmax"),
)
GEOMETRIES = (
    Geometry((2, 9, 80), (1, 1, 32)),
    Geometry((3, 7, 37), (2, 3, 5), gap=2),  # nothing is aligned, and rows end in half a byte
    Geometry((1, 40, 24), (1, 40, 1), gap=8),
)
_LARGE = Geometry((1, 300, 520), (1, 300, 520))  # a block that many threads must share


def scales(rig: Rig) -> None:
    """`convert_scaled` gives the bits and the overflow flag of the host engine, and writes nothing else."""
    if rig.backend.convert_scaled is None:
        raise NotOffered("the host converts")
    schemes, geometries = (SCHEMES, (*GEOMETRIES, _LARGE)) if rig.thorough else (SCHEMES[:2], GEOMETRIES)
    for scheme, geometry, is_finite in itertools.product(schemes, geometries, (True, False)):
        with Rig(rig.device) as own:
            compare(own, scheme, geometry, is_finite)


def compare(rig: Rig, scheme: Scheme, geometry: Geometry, is_finite: bool) -> None:
    """Runs each kernel on the device and on the host. Unless `is_finite`, some inputs are NaN or infinite."""
    shape, block, gap = geometry
    planes, rows, columns = (-(-size // each) for size, each in zip(shape, block))
    blocks = planes, rows, columns
    real, values, scale = (device_element(dtypes.resolve(name)) for name in scheme[:3])
    plan = ScaledPlan(
        "quantize", shape, block, _rows(real, shape, gap), _rows(values, shape, gap), _rows(scale, blocks, 1),
        _columns(values, blocks) if scheme.zero_points else None, scheme.rule, scheme.tensor_factor,  # type: ignore[arg-type]
    )  # fmt: skip
    assert plan.values
    memory = Operands(
        _numbers(rig, real, _nbytes(plan.real, shape), is_finite),
        rig.random_bytes(_nbytes(plan.values, shape)),
        rig.random_bytes(_nbytes(plan.scales, blocks)),
        rig.random_bytes(_nbytes(plan.zero_points, blocks)) if plan.zero_points else None,
        np.array([0.037], np.float32).view(np.uint8) if plan.tensor_factor else None,
    )
    extents = _rows(Element(dtypes.resolve("float32")), (planes, rows, 3 * columns), 1)
    extents = extents._replace(strides=(*extents.strides[:2], 12))
    measuring = ScaledPlan("measure", shape, block, plan.real, None, extents)
    _compare(rig, measuring, Operands(memory.real, None, rig.random_bytes(_nbytes(extents, blocks))), gap)
    _compare(rig, plan, memory, gap)
    memory.real[:] = _numbers(rig, real, memory.real.size, is_finite)  # which the scales do not fit
    _compare(rig, plan._replace(rule=None), memory, gap)
    if not is_finite and memory.values is not None:
        memory.values[::7] = rig.random_bytes(memory.values[::7].size)
        memory.scales[::5] = rig.random_bytes(memory.scales[::5].size)
    for saturate in False, True:
        _compare(rig, plan._replace(kernel="dequantize", rule=None, saturate=saturate), memory, gap)


def _compare(rig: Rig, plan: ScaledPlan, memory: Operands[Array], gap: int) -> None:
    """Leaves the result in `memory`."""
    leads = dict(zip(Operands._fields, (gap * plan.real.element.step, gap, 4, 1, 4)))  # bytes before each operand
    given = {name: data for name, data in zip(leads, memory) if data is not None}
    host = {
        name: np.concatenate([rig.random_bytes(leads[name]), data, rig.random_bytes(MARGIN)])
        for name, data in given.items()
    }
    positions = {name: Position(rig.buffer_with(data), leads[name]) for name, data in host.items()}
    pointers = {name: engine.pointer(data) + leads[name] for name, data in host.items()}
    flag = Position(rig.buffer_with(np.zeros(8, np.uint8)), 4)
    assert rig.backend.convert_scaled
    rig.backend.convert_scaled(rig.queue, plan, _operands(positions), flag)
    overflowed = engine.run_scaled(plan, _operands(pointers))

    types = ", ".join(str(each.element.dtype) for each in (plan.real, plan.values, plan.scales) if each)
    what = f"{plan.kernel} of {plan.shape} in blocks of {plan.block} ({types}, rule {plan.rule})"
    for name, expected in host.items():
        same(rig.read(positions[name].buffer, expected.size), expected, f"{what}, in {name}")
        given[name][:] = expected[leads[name] : -MARGIN]
    flagged = bool(rig.read(flag.buffer, 8)[4:].any())
    require(flagged == overflowed, f"{what}: the flag is {'set without' if flagged else 'clear despite'} overflow")


def _operands(named: dict[str, T]) -> Operands[T]:
    return Operands(named["real"], named.get("values"), named["scales"], *map(named.get, Operands._fields[3:]))


def _rows(element: Element, shape: Triple, gap: int) -> Operand:
    row = -(-(shape[2] + gap) // element.per_byte) * element.per_byte * element.step
    return Operand(element, (shape[1] * row, row, element.step))


def _columns(element: Element, shape: Triple) -> Operand:
    """With neighbouring rows together, so that those of 4 bits share bytes."""
    return Operand(element, (shape[1] * shape[2] * element.step, element.step, shape[1] * element.step))


def _nbytes(operand: Operand, shape: Triple) -> int:
    return -(-shape[0] * operand.strides[0] // operand.element.per_byte)


def _numbers(rig: Rig, element: Element, nbytes: int, is_finite: bool) -> Array:
    """Runs of values of one size each: ordinary ones, ties, subnormals and zeros."""
    count, dtype = nbytes // element.step, element.dtype
    tiny = 2.0 ** (2 - dtype.bias - dtype.mantissa)
    sizes = rig.random.choice([1, 1, 0.01, 300, dtype.bounds[1] / 8, tiny, 0], count // 70 + 1).repeat(70)[:count]
    values = rig.random.normal(size=count)
    values[::3] = np.rint(values[::3] * 8) / 8
    values *= sizes
    if not is_finite:
        values[rig.random.integers(0, count, 3)] = np.nan, np.inf, -np.inf
    return values.astype(dtype.numpy).view(np.uint8)
