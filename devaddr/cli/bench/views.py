"""Views and partial copies on `cpu`, at the sizes of SmolLM2-135M, beside PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from devaddr import DeviceAddress
from devaddr.cli.bench import peers
from devaddr.cli.bench.calls import Way, time_calls
from devaddr.cli.bench.measure import Case, Options, Result
from devaddr.dtypes import Array

_CACHE, _WEIGHT = (3, 2048, 64), (576, 1536)
_LAYER_PAGE = 3 * 16 * 64  # the keys of 16 tokens in one layer


class _Library(NamedTuple):
    tensor: Callable[[Array], Any]  # a copy of an array
    copy: Callable[[Any, Any], object]
    gather: Callable[[Any, Any, Any], object]
    indices: Callable[[Array], Any]


_OURS = _Library(
    partial(DeviceAddress.from_host, device="cpu"),
    DeviceAddress.sync_device_to_device,
    lambda out, pool, index: out.index_copy(pool, src_index=index).wait(),
    np.asarray,
)


def _torch() -> _Library:
    import torch

    return _Library(
        torch.tensor,
        torch.Tensor.copy_,
        lambda out, pool, index: torch.index_select(pool, 0, index, out=out),
        torch.tensor,
    )


def _values(*shape: int) -> Array:
    return np.random.default_rng(0).random(shape, np.float32)


def _view(library: _Library) -> Way:
    values, position = _values(*_CACHE), itertools.cycle(range(_CACHE[1])).__next__
    cache = library.tensor(values)
    return Way(lambda: cache[:, position()], values[:, 0])


def _append(library: _Library) -> Way:
    values, position = _values(*_CACHE), itertools.cycle(range(_CACHE[1])).__next__
    cache, row = library.tensor(values), library.tensor(values[:, -1])
    values[:, 0] = values[:, -1]

    def append() -> None:
        cache[:, position()] = row

    return Way(append, values, cache)


def _columns(library: _Library) -> Way:
    values = _values(*_WEIGHT)
    weight, out = library.tensor(values), library.tensor(values[:, :512])
    return Way(lambda: library.copy(out, weight[:, 512:1024]), values[:, 512:1024], out)


def _transpose(library: _Library) -> Way:
    values = _values(*_WEIGHT)
    weight, out = library.tensor(values), library.tensor(values.reshape(_WEIGHT[::-1]))
    return Way(lambda: library.copy(out, weight.permute(1, 0)), values.T, out)


def _gather(count: int, page: int, library: _Library) -> Way:
    values, order = _values(4 * count, page), np.random.default_rng(0).permutation(4 * count)[:count]
    pool, out, index = library.tensor(values), library.tensor(values[:count]), library.indices(order)
    return Way(lambda: library.gather(out, pool, index), values[order], out)


def _case(make: Callable[[_Library], Way], repeats: int, options: Options) -> Result:
    ways = {"devaddr": make(_OURS)}
    if "torch" in peers.libraries(options.threads):
        ways["torch"] = make(_torch())
    return time_calls(ways, options, 1 if options.quick else repeats)


CASES: dict[str, Case] = {
    "view": partial(_case, _view, 1000),
    "append": partial(_case, _append, 1000),
    "columns": partial(_case, _columns, 10),
    "transpose": partial(_case, _transpose, 10),
    "64 small pages": partial(_case, partial(_gather, 64, _LAYER_PAGE), 10),
    "512 small pages": partial(_case, partial(_gather, 512, _LAYER_PAGE), 1),
    "64 large pages": partial(_case, partial(_gather, 64, 30 * _LAYER_PAGE), 1),
}
