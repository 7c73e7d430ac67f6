"""Dumps beside `np.save`, `diff` beside the same metrics in NumPy, and runs of many tensors."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from devaddr import DeviceAddress, debug
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, check
from devaddr.errors import Error
from devaddr.runtime.spill import default_directory

_RTOL = _ATOL = 1e-3
_SLICE = 1 << 25  # values that NumPy takes at once: whole, its temporaries would need over 10 GiB
_PEAK = """
import sys, devaddr.debug
devaddr.debug.diff(*sys.argv[1:])
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def dump(options: Options) -> Result:
    values = np.random.default_rng(0).random((1 << 20 if options.quick else 128 << 20) // 4, np.float32)
    with _scratch() as folder, DeviceAddress.from_host(values, device=options.device) as address:
        path = Path(folder, "x.npy")
        check("devaddr", np.load(address.dump(path)), values)
        path.unlink()
        ways: dict[str, Call] = {"devaddr": partial(address.dump, path), "np.save": partial(np.save, path, values)}
        times = best_times(ways, options, settle=path.unlink)
    return Result(times.pop("devaddr"), times, {})


def diff(noise: float, options: Options) -> Result:
    """Two float32 dumps of 1 GiB, in which every value is off by up to `noise`. Each is timed once."""
    count, random = (1 << 20 if options.quick else 1 << 30) // 4, np.random.default_rng(0)
    with _scratch() as folder:
        paths = os.path.join(folder, "a.npy"), os.path.join(folder, "b.npy")
        values = random.random(count, np.float32) - np.float32(0.5)
        for path in paths:
            with DeviceAddress.from_dlpack(values) as address:
                address.dump(path)
            values += np.float32(noise) * random.random(count, np.float32)
        del values
        start = time.perf_counter()
        ours = debug.diff(*paths, rtol=_RTOL, atol=_ATOL)
        middle = time.perf_counter()
        theirs = _numpy_diff(*paths)
        end = time.perf_counter()
        if not all(math.isclose(getattr(ours, name), value, rel_tol=1e-9) for name, value in theirs.items()):
            raise Error("devaddr gave a wrong result")
        figures = {}
        if sys.platform == "linux":
            peak = subprocess.run([sys.executable, "-c", _PEAK, *paths], capture_output=True, check=True).stdout
            figures["MiB peak of the process"] = int(peak) / 1024
    return Result(middle - start, {"numpy": end - middle}, {}, figures)


@np.errstate(all="ignore")
def _numpy_diff(first: str, second: str) -> dict[str, float]:
    whole_a, whole_b = np.load(first, "r"), np.load(second, "r")
    sums, largest = np.zeros(7), np.zeros(3)
    for start in range(0, whole_a.size, _SLICE):
        narrow = whole_a[start : start + _SLICE], whole_b[start : start + _SLICE]
        a, b = (side.astype(np.float64) for side in narrow)
        error = np.abs(a - b)
        relative = np.where(error == 0, 0, error / np.abs(b))
        codes = [side.view(np.int32).astype(np.int64) for side in narrow]
        ulps = np.abs(np.subtract(*(np.where(code < 0, -(code & 0x7FFFFFFF), code) for code in codes)))
        mismatches = np.count_nonzero(~np.isclose(a, b, _RTOL, _ATOL, equal_nan=True))
        sums += (a @ a, b @ b, a @ b, error @ error, error.sum(), relative.sum(), mismatches)
        largest = np.maximum(largest, (error.max(), relative.max(), ulps.max()))
    aa, bb, ab, errors, absolute, relatives, wrong = sums
    return {
        **dict(zip(("max_abs", "max_rel", "max_ulps"), largest)),
        "cosine": ab / math.sqrt(aa * bb),
        "relative_l2": math.sqrt(errors / bb),
        "mean_abs": absolute / whole_a.size,
        "mean_rel": relatives / whole_a.size,
        "mismatches": wrong,
    }


def many_tensors(options: Options) -> Result:
    """Record a run of 10,000 tensors, and compare it with itself. If time is linear, the ratio is 1."""
    few = 10 if options.quick else 1000
    values = np.random.default_rng(0).random(256, np.float32)

    def seconds(count: int) -> float:
        with _scratch() as folder:
            start = time.perf_counter()
            with debug.Recorder(folder) as recorder:
                for number in range(count):
                    recorder.record(values, f"layer{number}")
            result = debug.diff(folder, folder)
            if not result or len(result.tensors) != count:
                raise Error("devaddr gave a wrong result")
            return time.perf_counter() - start

    tenth = min(seconds(few), seconds(few))
    return Result(seconds(10 * few), {}, {"10 runs of a tenth": 10 * tenth})


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=default_directory())


CASES: dict[str, Case] = {
    "dump": dump,
    "diff_passing": partial(diff, 1e-4),
    "diff_failing": partial(diff, 1e-2),
    "many_tensors": many_tensors,
}
