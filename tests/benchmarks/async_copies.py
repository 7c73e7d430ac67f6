"""Asynchronous copies: small tensors in a batch against one by one, and how soon a held copy returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from devaddr import DeviceAddress, Task, batch_to_device, batch_to_host
from devaddr.cli.bench.measure import Case, Options, Result, best_times, check
from devaddr.dtypes import Array


def batch_upload(options: Options) -> Result:
    arrays = _small_arrays(options)
    ways = {
        "devaddr": lambda: batch_to_device(arrays, options.device).wait(),
        "one by one": lambda: [DeviceAddress.from_host(array, device=options.device) for array in arrays],
    }
    return _race(ways, arrays, options)


def batch_download(options: Options, apart: bool = False) -> Result:
    """The addresses come from one batch, or else each has a storage of its own."""
    arrays = _small_arrays(options)
    if apart:
        addresses = [DeviceAddress.from_host(array, device=options.device) for array in arrays]
    else:
        addresses = batch_to_device(arrays, options.device).wait()
    ways = {
        "devaddr": lambda: batch_to_host(addresses).wait(),
        "one by one": lambda: [address.sync_device_to_host() for address in addresses],
    }
    return _race(ways, arrays, options)


def _small_arrays(options: Options) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.random(size, np.float32) for size in random.integers(16, 257, 20 if options.quick else 1000)]


def _race(ways: Mapping[str, Callable[[], Sequence[Any]]], arrays: list[Array], options: Options) -> Result:
    for name, way in ways.items():
        for got, expected in zip(way(), arrays, strict=True):
            check(name, np.asarray(got), expected)
    times = best_times(ways, options)
    return Result(times.pop("devaddr"), {}, times)


def held_upload(options: Options) -> Result:
    """Ours is the time until the call returns; the reference also waits for the copy."""
    array = np.arange((1 << 20 if options.quick else 256 << 20) // 4, dtype=np.uint32)
    tasks: list[Task[None]] = []

    def start() -> None:
        tasks.append(address.async_host_to_device(array, hold=True))

    def finish() -> None:
        while tasks:
            tasks.pop().wait()

    def start_and_finish() -> None:
        start()
        finish()

    with DeviceAddress(array.shape, array.dtype, device=options.device) as address:
        start_and_finish()
        check("devaddr", address.sync_device_to_host(), array)
        times = best_times({"devaddr": start, "whole copy": start_and_finish}, options, settle=finish)
    return Result(times.pop("devaddr"), {}, times)


CASES: dict[str, Case] = {
    "batch_to_device": batch_upload,
    "batch_to_host": batch_download,
    "batch_to_host_apart": partial(batch_download, apart=True),
    "hold": held_upload,
}
