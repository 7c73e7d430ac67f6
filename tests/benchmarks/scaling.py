"""Ten times the size: how the time of a transfer grows, and whether its extra memory does."""

from __future__ import annotations

import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from devaddr import Device, DeviceAddress, device
from devaddr.cli.bench.engine import CONVERSIONS
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, bytes_of, check
from devaddr.dtypes import Array
from devaddr.runtime.device import state_of

_CASE = CONVERSIONS["act_5hd_f16"]
_MIB = 1 << 20


def grow(limit: int, upload: bool, options: Options) -> Result:
    """Ours is the time at the larger size. The reference is ten times that at the smaller."""
    target = device(options.device)
    item = (16, 4, 4) if options.quick else _CASE.shape[1:]
    nbytes = 4 * math.prod(item)
    count = 1 if options.quick else max(1, int(min(limit, _room(target)) / nbytes / 10))
    (small, small_extra), (large, large_extra) = (_measure((n, *item), upload, options) for n in (count, 10 * count))
    figures = {"MiB": 10 * count * nbytes / _MIB, "time over a tenth's": large / small}
    if small_extra is not None and large_extra is not None:
        figures |= {"extra MiB": large_extra / _MIB, "a tenth's extra MiB": small_extra / _MIB}
    return Result(large, {}, {"10 tenths": 10 * small}, figures)


def _measure(shape: tuple[int, ...], upload: bool, options: Options) -> tuple[float, int | None]:
    """The time of a transfer, and the resident memory that it adds to its two ends."""
    target = device(options.device)
    # Every item differs, and is checked alone: there may be no room for a second array.
    first = np.random.default_rng(0).integers(1024, size=shape[1:]).astype(np.float32)

    def item(index: int) -> Array:
        return np.roll(first, index)

    values = np.empty(shape, np.float32)
    for index in range(len(values)):
        values[index] = item(index)
    with DeviceAddress.from_host(values, _CASE.device_dtype, _CASE.format, device=target) as address:
        last = bytes_of(_CASE.blocking.packed(values[-1:].astype(address.dtype)))
        check("devaddr", np.frombuffer(address.read_bytes(address.nbytes - last.size), np.uint8), last)
        transfer = partial(address.sync_host_to_device if upload else address.sync_device_to_host, values)
        transfer()  # its kernel may have to be compiled
        target.empty_cache()  # so that staging counts
        extra = _extra_memory(transfer)
        seconds = best_times({"devaddr": transfer}, options)["devaddr"]
        values.fill(-1)
        for index, got in enumerate(address.sync_device_to_host(values)):
            check("devaddr", got, item(index))
    target.empty_cache()
    return seconds, extra


def _extra_memory(call: Call) -> int | None:
    """Peak resident bytes during the call, over those before it. Only Linux lets the peak start anew."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
        before = _proc_bytes("/proc/self/status", "VmRSS")
    except OSError:
        return None
    call()
    return max(0, _proc_bytes("/proc/self/status", "VmHWM") - before)


def _room(target: Device) -> float:
    """Half of the memory: the host array takes that, and its float16 twin half as much again."""
    limits = [state_of(target).backend.capacity or math.inf]
    try:
        limits.append(_proc_bytes("/proc/meminfo", "MemAvailable"))
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no such file, or no limit
        pass
    return min(limits) / 2


def _proc_bytes(path: str, field: str) -> int:
    if not (match := re.search(rf"^{field}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)):
        raise OSError(f"{path} has no {field}")
    return int(match[1]) << 10


CASES: dict[str, Case] = {
    f"{name}/{direction}": partial(grow, limit, direction == "upload")
    for name, limit in {"400MiB": 400 * _MIB, "4GiB": 4096 * _MIB}.items()
    for direction in ("upload", "download")
}
