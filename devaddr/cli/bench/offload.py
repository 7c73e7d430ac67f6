"""Offload and prefetch beside plain copies and raw I/O, and the cost of an eviction."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np

from devaddr import DeviceAddress, device
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, check
from devaddr.dtypes import Array
from devaddr.engine.memory import map_pages
from devaddr.runtime.spill import default_directory

_NBYTES = 128 << 20
_ROUNDS = 5
_RAW_REQUEST = 16 << 20
_SMALL = 256

Way = tuple[Call, Call]  # out of the device, and back in


def move(tier: Literal["host", "file"], back: bool, options: Options) -> Result:
    """Each round moves new bytes out and back. The limit keeps device memory cached, as under real pressure."""
    target = device(options.device)
    values = np.arange((1 << 20 if options.quick else _NBYTES) // 4, dtype=np.uint32)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=default_directory()))
        target.set_memory_limit(1 << 60, directory=folder)
        stack.callback(target.empty_cache)
        stack.callback(target.set_memory_limit)
        address = stack.enter_context(DeviceAddress.from_host(values, device=target))
        ways: dict[str, Way] = {"devaddr": (lambda: address.offload(tier).wait(), lambda: address.prefetch().wait())}
        if tier == "host":
            pinned, twin = target.pinned_empty(values.shape, values.dtype), stack.enter_context(address.__copy__())
            ways["plain copy"] = partial(twin.sync_device_to_host, pinned), partial(twin.sync_host_to_device, pinned)
        else:
            ways["raw I/O"] = stack.enter_context(_raw_io(os.path.join(folder, "raw"), values))
            ways |= _savers(folder, values)
        best = dict.fromkeys(ways, math.inf)
        for _ in range(1 if options.quick else _ROUNDS):
            values += 1
            address.sync_host_to_device(values)  # or the offload would have nothing to write
            for name, way in ways.items():
                best[name] = min(best[name], [_seconds(call) for call in way][back])
            check("devaddr", address.sync_device_to_host(), values)
    return Result(best.pop("devaddr"), {}, best)


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def _raw_io(path: str, values: Array) -> Iterator[Way]:
    """Sequential, on reused memory like ours, and direct wherever the spill file is."""
    pages = map_pages(values.nbytes)
    pages[:] = values.view(np.uint8)
    requests = [(pages[at : at + _RAW_REQUEST].data, at) for at in range(0, pages.size, _RAW_REQUEST)]
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_DIRECT", 0), 0o600)
    except OSError:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield (
            lambda: [os.pwrite(descriptor, part, at) for part, at in requests],
            lambda: [os.preadv(descriptor, [part], at) for part, at in requests],
        )
    finally:
        os.close(descriptor)


def _savers(folder: str, values: Array) -> dict[str, Way]:
    """A save counts until the data has left memory, since that is what an offload is for."""

    def way(path: str, save: Call, load: Call) -> Way:
        def save_and_uncache() -> None:
            save()
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        return save_and_uncache, load

    path = os.path.join(folder, "a.npy")
    ways = {"numpy": way(path, partial(np.save, path, values), partial(np.load, path))}
    if importlib.util.find_spec("torch"):
        import torch

        path, tensor = os.path.join(folder, "a.pt"), torch.from_numpy(values.view(np.int32))
        ways["torch"] = way(path, partial(torch.save, tensor, path), partial(torch.load, path))
    return ways


def eviction(options: Options) -> Result:
    """Ours is a `use()` that evicts one address among 100,000; the reference does so among 1,000."""
    few, many = (10, 100) if options.quick else (1000, 100_000)
    return Result(_eviction_among(many, options), {}, {f"among {few}": _eviction_among(few, options)})


def _eviction_among(count: int, options: Options) -> float:
    target, values = device(options.device), np.arange(_SMALL, dtype=np.uint8)
    addresses = [DeviceAddress.from_host(values, device=target) for _ in range(count)]
    turns = itertools.cycle(addresses)  # the next is always the one that was evicted last

    def use_next() -> None:
        for address in itertools.islice(turns, batch):
            with address.use():
                pass

    batch = 1 if options.quick else 100
    target.set_memory_limit(target.memory_stats().allocated - _SMALL, policy="lru")
    try:
        seconds = best_times({"use": use_next}, options)["use"]
    finally:
        target.set_memory_limit()
    check("devaddr", addresses[1].sync_device_to_host(), values)
    return seconds / batch


CASES: dict[str, Case] = {
    "host offload": partial(move, "host", False),
    "host prefetch": partial(move, "host", True),
    "file offload": partial(move, "file", False),
    "file prefetch": partial(move, "file", True),
    "eviction": eviction,
}
