"""A batch from a worker process, beside `torch.multiprocessing`."""

from __future__ import annotations

import multiprocessing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from devaddr import DeviceAddress
from devaddr.cli.bench import peers
from devaddr.cli.bench.measure import Case, Options, Result, best_times, check
from devaddr.dtypes import Array

_SHAPE = 3, 224, 224


def _images(count: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (count, *_SHAPE), np.uint8)


def _serve(connection: Connection, count: int, threads: int) -> None:
    """Answer each name of a library with a new batch in shared memory, made as a data loader makes one."""
    images = _images(count)
    makers: dict[str, Any] = {"devaddr": partial(DeviceAddress.from_host, images, shared=True)}
    if "torch" in peers.libraries(threads):
        import torch

        makers["torch"] = lambda: torch.from_numpy(images).share_memory_()
    while name := connection.recv():
        connection.send(makers[name]())


def _hand_over(count: int, options: Options) -> Result:
    count, context = 1 if options.quick else count, multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(theirs, count, options.threads), daemon=True)
    worker.start()
    theirs.close()

    def fetch(name: str) -> Array:
        ours.send(name)
        return np.from_dlpack(ours.recv())

    try:
        names = ["devaddr", *(["torch"] if "torch" in peers.libraries(options.threads) else [])]
        for name in names:
            check(name, fetch(name), _images(count))
        times = best_times({name: partial(fetch, name) for name in names}, options)
        ours.send(None)
    except BaseException:
        worker.kill()
        raise
    finally:
        worker.join()
    return Result(times.pop("devaddr"), times, {})


CASES: dict[str, Case] = {"1 image": partial(_hand_over, 1), "64 images": partial(_hand_over, 64)}
