"""Estimate the share of an H100's issue slots that each kernel needs to keep up with memory; fail if one needs more.

Usage: SIMULATOR python .ci/issue_slots.py [PART OF A NAME], with nvidia-cuda-nvdisasm installed

The simulator runs the PTX for sm_90, with a counter in each basic block. The cubin's line table leads from machine
instructions to those blocks. Each basic block of the machine code is taken to run as often as most of its instructions.
"""

from __future__ import annotations

import importlib.metadata
import itertools
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import nvrtc as compiler
from kernel_stats import CASES, SCALED_CASES, Memory, transfers

from devaddr.backends.cuda import nvrtc, sources
from devaddr.backends.cuda.driver import Context, cu, initialize
from devaddr.backends.cuda.kernels import Kernels
from devaddr.backends.cuda.scaled import ScaledKernels
from devaddr.layout.plan import plan

SLOTS_PER_BYTE = 4 / 11.5  # in a cycle, a multiprocessor issues 4 warp instructions and has 11.5 bytes of 3 TB/s
TRANSFORM_TARGET, SCALED_TARGET = 0.35, 1.0
# These are bound by arithmetic: see docs/cuda-kernels.md. They may get no worse.
SCALED_MISSES = {"uint4_128, quantize": 1.05, "mxfp4, quantize": 1.15, "nvfp4, quantize": 1.4}
# Each block of threads gets about ten tiles of these shapes, as it does of the benchmark's on an H100.
SHAPES = {
    "flat_f32_f16": (30 << 12,),
    "flat_f32_e4m3": (30 << 12,),
    "act_5hd_f16": (1, 32, 56, 56),
    "img_u8_nhwc_f16": (2, 3, 224, 224),
    "mat_nz_f16": (32, 4096),
    "mat_nz_i8": (128, 4096),
}
_LINES = 1 << 15  # of PTX, at most


class Image(NamedTuple):
    ptx: str
    cubin: bytes


class Multiprocessor(Context):
    """Plans as one multiprocessor of an H100, and counts the machine instructions of its launches."""

    def __init__(self) -> None:
        super().__init__(0)
        self.counters, self.instructions = int(self(cu.cuMemAlloc, 4 * _LINES)), 0
        self.images: dict[int, Image] = {}

    def attribute(self, name: str) -> int:
        return 1 if name == "MULTIPROCESSOR_COUNT" else super().attribute(name)

    def __call__(self, function: Any, *args: Any) -> Any:
        if function is cu.cuOccupancyMaxActiveBlocksPerMultiprocessor:
            return 4  # three blocks fit, and a plan leaves room for one more
        if function is not cu.cuLaunchKernel:
            return super().__call__(function, *args)
        entries = np.zeros(_LINES, np.uint32)
        self(cu.cuMemsetD8, self.counters, 0, entries.nbytes)
        super().__call__(function, *args)
        self(cu.cuMemcpyDtoH, entries.ctypes.data, self.counters, entries.nbytes)
        image = self.images[int(args[0])]
        runs = entries[block_starts(image.ptx)]
        count = 0
        for block in reversed(machine_blocks(image.cubin)):
            own = int(statistics.median_high(runs[line] for line, _ in block))
            is_join = all("BSYNC" in text or "MOV" in text for _, text in block)  # it has the lines of the loop before
            count = min(own, count) if is_join else own
            self.instructions += len(block) * count
        return None

    def load(self, image: Image, name: str) -> Any:
        lines = image.ptx.splitlines()
        for number in set(block_starts(image.ptx)) - {0}:
            lines[number - 1] += (  # the first active lane of a warp counts
                "\n{ .reg .b32 m, l; .reg .b64 a; .reg .pred p; activemask.b32 m; mov.u32 l, %lanemask_lt;"
                f" and.b32 m, m, l; setp.eq.u32 p, m, 0; mov.u64 a, {self.counters + 4 * number};"
                " @p red.global.add.u32 [a], 1; }"
            )
        text = "\n".join(line for line in lines if not re.match(r"\s*\.(loc|file)\s", line))
        function = self(cu.cuModuleGetFunction, self(cu.cuModuleLoadData, text.encode() + b"\0"), name.encode())
        self.images[int(function)] = image
        return function


def compile_for_h100(source: str, headers: dict[str, str], macros: dict[str, object], capability: int) -> Image:
    options = ["-arch=sm_90", "-std=c++17", "-fmad=false", "-lineinfo", *(f"-D{k}={v}" for k, v in macros.items())]
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    _, program = compiler.nvrtcCreateProgram(source.encode(), b"devaddr.cu", len(headers), texts, names)
    (failed,) = compiler.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if failed:
        compiler.nvrtcGetProgramLog(program, log := bytes(compiler.nvrtcGetProgramLogSize(program)[1]))
        sys.exit(log.decode())
    compiler.nvrtcGetPTX(program, ptx := bytes(compiler.nvrtcGetPTXSize(program)[1]))
    compiler.nvrtcGetCUBIN(program, cubin := bytes(compiler.nvrtcGetCUBINSize(program)[1]))
    return Image(ptx.decode().partition("\t.section")[0].rstrip("\0"), cubin)


@cache
def block_starts(ptx: str) -> list[int]:
    """For each line, counted from 1, the line after which its basic block starts."""
    starts, lines = [0, 0], ptx.splitlines()
    entry = next(number for number, line in enumerate(lines, 1) if line.startswith("\tld.param"))
    for number, line in enumerate(lines, 1):
        starts.append(number if number == entry or re.match(r"\$L__BB\w+:|\s*@!?%p\d+ bra", line) else starts[-1])
    return starts


@cache
def machine_blocks(cubin: bytes) -> list[list[tuple[int, str]]]:
    """The basic blocks, as instructions with their lines of PTX. The slow path of a division is left out."""
    (program,) = (file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([program.locate(), "-c", "-gp", file.name], text=True)
    blocks: list[list[tuple[int, str]]] = [[]]
    line = 0
    for text in itertools.takewhile(lambda text: not text.startswith("$__internal"), listing.splitlines()):
        if place := re.search(r'ptx_txt", line (\d+)', text):
            line = int(place[1])
        elif (instruction := re.match(r"\s+/\*\w+\*/\s+(.*) ?;", text)) and instruction[1] != "NOP":
            blocks[-1].append((line, instruction[1]))
        if re.match(r"\.L_x_\d+:|.*\b(BRA|EXIT)\b", text):
            blocks.append([])
    return [block for block in blocks if block and not any("CALL" in text for _, text in block)]


def shares(wanted: str) -> Iterator[tuple[str, float, float]]:
    """The name, the share and the target of each case."""
    initialize()
    context = Multiprocessor()
    nvrtc.compile, sources.load = compile_for_h100, Multiprocessor.load  # type: ignore[assignment]
    memory, kernels, scaled = Memory(context), Kernels(context), ScaledKernels(context)

    def share(nbytes: int) -> float:
        instructions, context.instructions = context.instructions, 0
        return instructions / nbytes / SLOTS_PER_BYTE

    for name, src, dst in transfers(case._replace(shape=SHAPES[case.name]) for case in CASES if case.name in SHAPES):
        if wanted in name and "back" not in name:
            kernels.launch(0, plan(src, dst), memory.other, memory.real, False, 0)
            yield name, share(src.nbytes + dst.nbytes), TRANSFORM_TARGET
    for case in SCALED_CASES:
        for each in case.plans() if wanted in case.name and case.is_aligned else ():
            memory.launch(scaled, each)
            again = 2 * math.prod(case.shape) if each.rule and case.launches > 1 else 0  # it is read twice
            name = f"{case.name}, {each.kernel}"
            yield name, share(case.nbytes + again), SCALED_MISSES.get(name, SCALED_TARGET)


def main(wanted: str = "") -> int:
    print("| Case | Issue slots |\n|---|---|")
    missed = False
    for name, share, target in shares(wanted):
        print(f"| {name} | {share:.0%} |" + f" MISSED {target:.0%}" * (share > target), flush=True)
        missed |= share > target
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
