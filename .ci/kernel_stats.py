"""Print what the CUDA simulator counts for the benchmark's cases and for odd shapes, and fail if a target is missed.

Usage: python .ci/kernel_stats.py SIMULATOR, the path of cudasim's `run` script
"""

from __future__ import annotations

import ctypes
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from devaddr import formats  # noqa: E402
from devaddr.backends.cuda.driver import Context, cu, initialize  # noqa: E402
from devaddr.backends.cuda.kernels import Kernels, schedule  # noqa: E402
from devaddr.backends.cuda.scaled import ScaledKernels  # noqa: E402
from devaddr.dtypes import resolve  # noqa: E402
from devaddr.errors import Error  # noqa: E402
from devaddr.layout.format import Format  # noqa: E402
from devaddr.layout.layout import Layout, device_element, device_layout, host_layout  # noqa: E402
from devaddr.layout.plan import Plan, plan  # noqa: E402
from devaddr.layout.scaled_plan import Operand, Rule, ScaledPlan  # noqa: E402


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    plain: str
    dtype: str
    format: Format
    sliced: Any = ()  # an index of the plain tensor: only that part is read


ND, NHWC, BLOCKED, Z, NZ = map(Format, ("ND", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"))
CASES = [
    Case("flat_f64_f32", (1 << 17,), "float64", "float32", ND),
    Case("flat_f32_f16", (1 << 17,), "float32", "float16", ND),
    Case("flat_f32_bf16", (1 << 17,), "float32", "bfloat16", ND),
    Case("flat_f32_e4m3", (1 << 17,), "float32", "float8_e4m3fn", ND),
    Case("act_nhwc_f32", (1, 64, 56, 56), "float32", "float32", NHWC),
    Case("act_5hd_f16", (1, 64, 56, 56), "float32", "float16", BLOCKED),
    Case("img_u8_nhwc_f16", (2, 3, 224, 224), "uint8", "float16", NHWC),
    Case("img_c3_5hd_f16", (1, 3, 224, 224), "float32", "float16", BLOCKED),
    Case("conv_fz_f16", (64, 512, 3, 3), "float32", "float16", Z),
    Case("mat_nz_f16", (64, 4096), "float32", "float16", NZ),
    Case("mat_nz_i8", (128, 4096), "int8", "int8", Format("FRACTAL_NZ", c0=16)),
    Case("ragged_nz_bf16", (8, 197, 197), "float32", "bfloat16", NZ),
    Case("small_5hd_f16", (1, 256, 14, 14), "float32", "float16", BLOCKED),
    Case("odd_flat", (300_007,), "float32", "float16", ND),
    Case("odd_nhwc", (2, 64, 55, 55), "float32", "float32", NHWC),
    Case("odd_5hd", (2, 64, 55, 55), "float32", "float16", BLOCKED),
    Case("odd_nz", (333, 1001), "float32", "float16", NZ),
    Case("c3_nhwc", (2, 3, 227, 227), "float32", "float16", NHWC),
    Case("c17_nhwc", (4, 17, 56, 56), "float32", "float16", NHWC),
    Case("c17_5hd", (4, 17, 56, 56), "float32", "float16", BLOCKED),
    Case("conv_1x1", (256, 1024, 1, 1), "float32", "float16", Z),
    Case("conv_7x7", (64, 64, 7, 7), "float32", "float16", Z),
    Case("stem_7x7", (512, 3, 7, 7), "float32", "float16", Z),
    Case("depthwise", (96, 1, 3, 3), "float32", "float16", Format("FRACTAL_Z", groups=96)),
    Case("short_nz_i8", (272, 266), "int8", "int8", NZ),
    Case("odd_nibbles", (301, 1001), "int8", "int4", NZ),
    Case("pow2_nhwc", (1, 16, 128, 128), "float32", "float32", NHWC),
    Case("stepped_5hd", (1, 32, 64, 128), "float32", "float16", BLOCKED, np.s_[..., ::2]),
    Case("cropped_5hd", (1, 32, 60, 112), "float32", "float16", BLOCKED, np.s_[..., 3:-9, 5:-7]),
]

ODD_SHAPES = 4  # for each format of the catalogue
ODD_CASTS = [("float32", "float16"), ("float32", "float32"), ("uint8", "float16"), ("int8", "int8"), ("int8", "int4")]
# Short rows that are not aligned cannot meet every target: see docs/cuda-kernels.md. No more than these may miss.
ODD_MISSES = {"load sectors": 36, "store sectors": 22, "store bytes": 25, "banks": 6, "launches": 9}


def odd_cases() -> Iterator[Case]:
    """Seeded shapes of the kind that each format is for: activations, weights or matrices."""
    catalogue = [Format(name) for name in sorted(formats())]
    for format in [*catalogue, Format("FRACTAL_Z", groups=3), Format("FRACTAL_Z", groups=32)]:
        dice, found = random.Random(repr(format)), 0
        while found < ODD_SHAPES:
            channels, k = (
                dice.choice([3, 17, 64, dice.randint(1, 300), dice.randint(1, 300)]),
                dice.choice([1, 3, 5, 7]),
            )
            if re.search("COL|_NZ|SCALES", format.name):
                shape = (dice.randint(20, 1200), dice.randint(20, 1200))
            elif re.search("HWC?N|_Z|OI|Goi", format.name):
                shape = (dice.randint(5, 600) // format.groups * format.groups, channels, *[k] * dice.randint(2, 3))
            else:
                sizes = [dice.choice([7, 14, 32, dice.randint(2, 120)]) for _ in range(dice.randint(2, 3))]
                shape = (dice.randint(1, 9), channels, *sizes)
            plain, dtype = dice.choice(ODD_CASTS)
            try:
                stored = math.prod(format.device_shape(shape, dtype))
            except Error:  # another rank
                continue
            if 50_000 < stored < 200_000:
                found += 1
                yield Case(f"{format} {shape} {plain} {dtype}", shape, plain, dtype, format)


class Transfer(NamedTuple):
    name: str
    src: Layout
    dst: Layout


def transfers(cases: Iterable[Case]) -> Iterator[Transfer]:
    """Each case there, then back."""
    for case in cases:
        part = np.empty(case.shape, case.plain)[case.sliced]
        plain = device_layout(part.shape, resolve(case.plain), ND)
        formatted = device_layout(part.shape, resolve(case.dtype), case.format)
        yield Transfer(case.name, host_layout(part.shape, plain.element, ND, part.strides), formatted)
        yield Transfer(f"{case.name}, back", formatted, plain)


class ScaledCase(NamedTuple):
    """A bfloat16 matrix."""

    name: str
    shape: tuple[int, int]
    block: tuple[int, int]
    values: str
    scales: str
    rule: Rule
    launches: int = 1  # to quantize it

    @property
    def is_aligned(self) -> bool:
        return self.shape[1] % 8 == 0

    @property
    def nbytes(self) -> int:
        """Of the matrix and its values."""
        return math.prod(self.shape) * (16 + resolve(self.values).bits) // 8

    def plans(self) -> list[ScaledPlan]:
        def operand(dtype: str, shape: tuple[int, ...]) -> Operand:
            element = device_element(resolve(dtype))
            row = -(-shape[1] // element.per_byte) * element.per_byte * element.step
            return Operand(element, (0, row, element.step))

        blocks = tuple(-(-size // block) for size, block in zip(self.shape, self.block))
        parts = operand("bfloat16", self.shape), operand(self.values, self.shape), operand(self.scales, blocks)
        zero_points = operand(self.values, blocks) if self.rule == "minmax" else None
        factor: Any = "scale" if self.rule == "nvfp4" else None
        there = ScaledPlan("quantize", (1, *self.shape), (1, *self.block), *parts, zero_points, self.rule, factor)
        return [there, there._replace(kernel="dequantize", rule=None)]


E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
SCALED_CASES = [
    ScaledCase("fp8_128x128", (256, 1024), (128, 128), E4M3, "float32", "absmax"),
    ScaledCase("fp8_ragged", (200, 1000), (128, 128), E4M3, "float32", "absmax"),
    ScaledCase("fp8_row", (64, 4096), (1, 4096), E4M3, "float32", "absmax"),
    ScaledCase("fp8_tensor", (64, 4096), (64, 4096), E4M3, "float32", "absmax", launches=4),
    ScaledCase("int8_row", (64, 4096), (1, 4096), "int8", "float32", "absmax"),
    ScaledCase("int8_column", (2048, 256), (2048, 1), "int8", "float32", "absmax", launches=4),
    ScaledCase("uint4_128", (64, 4096), (1, 128), "uint4", "float16", "minmax"),
    ScaledCase("mxfp8", (64, 4096), (1, 32), E4M3, E8M0, "ceil"),
    ScaledCase("mxfp4", (64, 4096), (1, 32), E2M1, E8M0, "floor"),
    ScaledCase("nvfp4", (64, 4096), (1, 16), E2M1, E4M3, "nvfp4"),
    ScaledCase("mxfp4_odd", (65, 1001), (1, 32), E2M1, E8M0, "floor"),
]


class Memory:
    """Room for the operands of any case. `real` holds ordinary numbers of any dtype."""

    def __init__(self, context: Context) -> None:
        self.real, self.other, self.scales, self.zero_points = (int(context(cu.cuMemAlloc, 4 << 20)) for _ in range(4))
        context(cu.cuMemsetD8, self.real, 0x3C, 4 << 20)

    def launch(self, kernels: ScaledKernels, plan: ScaledPlan) -> None:
        real = self.real + (plan.kernel == "dequantize") * (2 << 20)
        zero_points, factor = self.zero_points * bool(plan.zero_points), self.real * bool(plan.tensor_factor)
        kernels.launch(0, plan, real, self.other, self.scales, zero_points, factor, 0)


def launch_all() -> None:
    """Prints how many launches each transfer takes."""
    initialize()
    context = Context(0)
    memory, kernels, scaled = Memory(context), Kernels(context), ScaledKernels(context)
    calls = ctypes.CDLL("libcuda.so.1").cudasimCalls

    def count(launch: Callable[..., None], *arguments: object) -> None:
        before = calls(b"cuLaunchKernel")
        launch(*arguments)
        context(cu.cuCtxSynchronize)
        print(calls(b"cuLaunchKernel") - before)

    for case in SCALED_CASES:
        for each in case.plans():
            count(memory.launch, scaled, each)
    context(cu.cuMemsetD8, memory.real, 0, 4 << 20)
    for _, src, dst in transfers([*CASES, *odd_cases()]):
        count(kernels.launch, 0, plan(src, dst), memory.other, memory.real, False, 0)


class Figures(NamedTuple):
    load_sectors: float
    store_sectors: float
    load_bytes: float
    store_bytes: float
    banks: float
    launches: int
    divisions: int
    local_bytes: int

    @staticmethod
    def of(launches: list[dict[str, Any]]) -> Figures:
        def mean(side: str, figure: str) -> float:
            busy = [launch[side] for launch in launches if launch[side]["bytes"]]
            return float(sum(each["bytes"] for each in busy) / sum(each["bytes"] / each[figure] for each in busy))

        sectors, widths = (
            [mean(side, key) for side in ("loads", "stores")] for key in ("sector_use", "bytes_per_access")
        )
        banks, *others = (
            max(each[key] or 0 for each in launches) for key in ("bank_conflict_factor", "divisions", "local_bytes")
        )
        return Figures(sectors[0], sectors[1], widths[0], widths[1], banks, len(launches), *others)

    def misses(self, transfer: Transfer) -> list[str]:
        met = {
            "load sectors": self.load_sectors >= 0.9 * most_sector_use(plan(transfer.src, transfer.dst)),
            "store sectors": self.store_sectors >= 0.9,
            "load bytes": self.load_bytes >= 12,
            "store bytes": self.store_bytes >= 12,
            "banks": self.banks < 1.1,
            "launches": self.launches == 1,
            "divisions": not self.divisions,
            "local bytes": not self.local_bytes,
        }
        return [target for target, ok in met.items() if not ok]

    def __str__(self) -> str:
        return "{:.2f} / {:.2f} | {:.1f} / {:.1f} | {:.2f}".format(*self)


def most_sector_use(plan: Plan) -> float:
    """What the layout allows: of the sectors that hold wanted values, the share of 16-byte halves that hold some."""
    boxes = (sum(np.ix_(*(np.arange(d.size) * d.src for d in box.dims)), np.array(box.src)) for box in plan.copies)
    offsets = np.concatenate([box.ravel() for box in boxes]) // plan.src.per_byte
    return np.count_nonzero(np.bincount(offsets // 16)) / np.count_nonzero(np.bincount(offsets // 32)) / 2


def scaled_misses(case: ScaledCase, there: Figures, back: Figures) -> list[str]:
    """The means include the scales, which go one by one. Rows that are not aligned are only coalesced."""
    sectors, width = (0.8, 12) if case.is_aligned else (0.3, 1)
    met = {
        "sectors": min(*there[:2], *back[:2]) >= sectors,
        "bytes of real values": min(there.load_bytes, back.store_bytes) >= width,
        "banks": max(there.banks, back.banks) < 1.1,
        "launches": (there.launches, back.launches) == (case.launches, 1),
        "divisions or local bytes": not any((*there[-2:], *back[-2:])),
    }
    return [target for target, ok in met.items() if not ok]


def planning_ms(transfer: Transfer) -> float:
    """From a plan's boxes to its launches, without the driver's answer to how many blocks fit."""
    boxes = plan(transfer.src, transfer.dst)
    return 1e3 * min(timeit.repeat(lambda: schedule(boxes).launches(lambda *_: 396, True), number=1, repeat=5))


def main(simulator: str) -> int:
    with tempfile.NamedTemporaryFile("r") as log:
        counts = subprocess.check_output([simulator, "--stats", log.name, sys.executable, __file__, "--launch"])
        launches = (stats for stats in map(json.loads, log) if "warp_instructions" in stats)
        figures = [Figures.of([next(launches) for _ in range(int(count))]) for count in counts.split()]
    scaled, figures = figures[: 2 * len(SCALED_CASES)], figures[2 * len(SCALED_CASES) :]
    named, odd = figures[: 2 * len(CASES)], figures[2 * len(CASES) :]

    print("| Case | Sectors | Bytes | Banks | Back: sectors | Bytes | Banks |\n" + "|---" * 7 + "|")
    for case, there, back in zip(CASES, named[::2], named[1::2]):
        print(f"| {case.name} | {there} | {back} |")
    faults = [f"{each.name}: {miss}" for each, own in zip(transfers(CASES), named) for miss in own.misses(each)]

    missed = {each.name: own.misses(each) for each, own in zip(transfers(odd_cases()), odd)}
    print(f"\n| {len(odd)} odd transforms | Misses | Median | Worst |\n" + "|---" * 4 + "|")
    for field, values in zip(Figures._fields, zip(*odd)):
        target, worst = field.replace("_", " "), min if field.startswith(("load", "store")) else max
        count = sum(target in misses for misses in missed.values())
        print(f"| {target} | {count} | {np.median(values):.3g} | {worst(values):.3g} |")
        if count > ODD_MISSES.get(target, 0):
            faults += [f"{name}: {target}" for name, misses in missed.items() if target in misses]
    print(f"| any | {sum(map(bool, missed.values()))} | | |")

    print("\n| Quantize | Sectors | Bytes | Banks | Dequantize: sectors | Bytes | Banks |\n" + "|---" * 7 + "|")
    for scheme, there, back in zip(SCALED_CASES, scaled[::2], scaled[1::2]):
        print(f"| {scheme.name} | {there} | {back} |")
        faults += [f"{scheme.name}: {miss}" for miss in scaled_misses(scheme, there, back)]

    print("\n| Planning, in ms | Median | Worst | Over 0.3 |\n" + "|---" * 4 + "|")
    for name, cases in ("named", CASES), ("odd", odd_cases()):
        times = np.array([planning_ms(each) for each in transfers(cases)])
        print(f"| {len(times)} {name} transforms | {np.median(times):.2f} | {times.max():.2f} | {sum(times > 0.3)} |")
    for fault in faults:
        print("MISSED", fault)
    return bool(faults)


if __name__ == "__main__":
    if sys.argv[1:] == ["--launch"]:
        launch_all()
    else:
        sys.exit(main(sys.argv[1]) if sys.argv[1:] else __doc__)
