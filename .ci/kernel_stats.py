"""Print what the CUDA simulator counts for each benchmark case, and fail if a target is missed.

Usage: python .ci/kernel_stats.py [path of cudasim's `run`]
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from devaddr.backends.cuda.driver import Context, cu, initialize  # noqa: E402
from devaddr.backends.cuda.kernels import Kernels  # noqa: E402
from devaddr.dtypes import resolve  # noqa: E402
from devaddr.layout.format import Format  # noqa: E402
from devaddr.layout.layout import Layout, device_layout  # noqa: E402
from devaddr.layout.plan import plan  # noqa: E402


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    plain: str
    dtype: str
    format: Format
    sparse: bool = False  # its sectors are partly padding, which reading back cannot use


ND, NHWC, BLOCKED, Z, NZ = map(Format, ("ND", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"))
CASES = [
    Case("flat_f64_f32", (1 << 17,), "float64", "float32", ND),
    Case("flat_f32_f16", (1 << 17,), "float32", "float16", ND),
    Case("flat_f32_bf16", (1 << 17,), "float32", "bfloat16", ND),
    Case("flat_f32_e4m3", (1 << 17,), "float32", "float8_e4m3fn", ND),
    Case("act_nhwc_f32", (1, 64, 56, 56), "float32", "float32", NHWC),
    Case("act_5hd_f16", (1, 64, 56, 56), "float32", "float16", BLOCKED),
    Case("img_u8_nhwc_f16", (2, 3, 224, 224), "uint8", "float16", NHWC),
    Case("img_c3_5hd_f16", (1, 3, 224, 224), "float32", "float16", BLOCKED, sparse=True),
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
    Case("c17_5hd", (4, 17, 56, 56), "float32", "float16", BLOCKED, sparse=True),
    Case("conv_1x1", (256, 1024, 1, 1), "float32", "float16", Z),
    Case("conv_7x7", (64, 64, 7, 7), "float32", "float16", Z),
    Case("stem_7x7", (512, 3, 7, 7), "float32", "float16", Z, sparse=True),
]


def transfers() -> Iterator[tuple[Layout, Layout]]:
    """Each case there, then back."""
    for case in CASES:
        plain = device_layout(case.shape, resolve(case.plain), ND)
        formatted = device_layout(case.shape, resolve(case.dtype), case.format)
        yield from [(plain, formatted), (formatted, plain)]


def launch_all() -> None:
    initialize()
    context = Context(0)
    kernels = Kernels(context)
    for src, dst in transfers():
        source, target = (int(context(cu.cuMemAlloc, layout.nbytes)) for layout in (src, dst))
        context(cu.cuMemsetD8, source, 0, src.nbytes)
        kernels.launch(0, plan(src, dst), target, source, False, 0)
        context(cu.cuCtxSynchronize)


def misses(stats: dict[str, Any], sparse: bool = False) -> list[str]:
    met = {
        "load sectors": stats["loads"]["sector_use"] >= (0.45 if sparse else 0.9),
        "store sectors": stats["stores"]["sector_use"] >= 0.9,
        "load width": stats["loads"]["bytes_per_access"] >= 12,
        "store width": stats["stores"]["bytes_per_access"] >= 12,
        "banks": stats["bank_conflict_factor"] < 1.1,
        "divisions": stats["divisions"] == 0,
        "local memory": stats["local_bytes"] == 0,
    }
    return [target for target, ok in met.items() if not ok]


def cells(stats: dict[str, Any]) -> str:
    loads, stores = stats["loads"], stats["stores"]
    return (
        f"{loads['sector_use']:.2f} / {stores['sector_use']:.2f} | "
        f"{loads['bytes_per_access']:.1f} / {stores['bytes_per_access']:.1f} | "
        f"{stats['bank_conflict_factor']:.2f}"
    )


def main(simulator: str) -> int:
    with tempfile.NamedTemporaryFile("r") as log:
        subprocess.run([simulator, "--stats", log.name, sys.executable, __file__, "--launch"], check=True)
        launches = [stats for stats in map(json.loads, log) if "warp_instructions" in stats]
    if len(launches) != 2 * len(CASES):
        sys.exit(f"{2 * len(CASES)} transforms took {len(launches)} launches")
    failed = False
    print("| Case | Sectors | Bytes | Banks | Back: sectors | Bytes | Banks |\n" + "|---" * 7 + "|")
    for case, there, back in zip(CASES, launches[::2], launches[1::2]):
        missed = [*misses(there), *(f"{target}, back" for target in misses(back, case.sparse))]
        print(f"| {case.name} | {cells(there)} | {cells(back)} |", *(f"MISSED {each}" for each in missed))
        failed |= bool(missed)
    return failed


if __name__ == "__main__":
    if sys.argv[1:] == ["--launch"]:
        launch_all()
    else:
        sys.exit(main(sys.argv[1] if sys.argv[1:] else str(ROOT.parent / "shared/cudasim/run")))
