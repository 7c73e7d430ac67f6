"""`load_weights` to float16, in device formats and in logical order, beside safetensors with PyTorch."""

from __future__ import annotations

import importlib.util
import mmap
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from devaddr import DeviceAddress, device, dtypes, load_weights, save_weights
from devaddr.cli.bench.engine import CONVERSIONS
from devaddr.cli.bench.measure import (
    Call,
    Case,
    Options,
    Result,
    best_of_each,
    bytes_of,
    check,
    excusing,
    release_memory,
)
from devaddr.cli.bench.peers import BLOCK, Blocking
from devaddr.dtypes import Array
from devaddr.engine.memory import map_pages
from devaddr.errors import ArgumentError, Error

_BY_RANK = {4: CONVERSIONS["conv_fz_f16"], 2: CONVERSIONS["mat_nz_f16"]}


def cases(options: Options) -> dict[str, Case]:
    for path in options.weights:
        if not os.path.isfile(path):
            raise ArgumentError(f"--weights {path!r} is not a file")
    return {_label(path, options): partial(race, path) for path in options.weights} or {"resnet_like": generated}


def _label(path: str, options: Options) -> str:
    """The first part of the path that tells it from the others: many files are called model.safetensors."""
    common = os.path.commonpath([os.path.dirname(os.path.abspath(other)) for other in options.weights])
    labels = {other: os.path.relpath(other, common).split(os.sep)[0] for other in options.weights}
    return labels[path] if len(set(labels.values())) == len(labels) else os.path.relpath(path, common)


def generated(options: Options) -> Result:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")
        arrays = (random.standard_normal(shape, np.float32) for shape in _resnet_shapes(options.quick))
        save_weights(path, {f"w{i}": DeviceAddress.from_host(array, device="cpu") for i, array in enumerate(arrays)})
        return race(path, options)


def _resnet_shapes(quick: bool) -> Iterator[tuple[int, ...]]:
    """Those of ResNet-50: convolutions, each with the four vectors of its batch norm, and a classifier."""
    channels, stages = (4, [1]) if quick else (64, [3, 4, 6, 3])
    convolutions = [(channels, 3, 7, 7)]
    for stage, blocks in enumerate(stages):
        width = convolutions[0][0] << stage
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    for shape in convolutions:
        yield from [shape, *[shape[:1]] * 4]
    yield from [(1000, channels), (1000,)]


def _is_blocked(shape: tuple[int, ...], is_float: bool) -> bool:
    """An attention mask of 1x1xHxW is no kernel, and would grow 256 times in FRACTAL_Z."""
    return is_float and len(shape) in _BY_RANK and not (len(shape) == 4 and shape[:2] == (1, 1))


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtypes.resolve(dtype).kind == "float"


def _format(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> object:
    return _BY_RANK[len(shape)].format if _is_blocked(shape, _is_float(dtype)) else None


def race(path: str, options: Options) -> Result:
    """The times are those in device formats. The race in logical order gives a figure."""
    blocked, plain = _race(path, True, options), _race(path, False, options)
    return blocked._replace(
        figures={f"plain, {peer} over ours": time / plain.ours for peer, time in plain.peers.items()}
    )


def _race(path: str, blocked: bool, options: Options) -> Result:
    target = device(options.device)
    expected = {
        name: _converted(np.asarray(stored), blocked) for name, stored in load_weights(path, device="cpu").items()
    }
    ours = partial(load_weights, path, device=target, dtype="float16", format=_format if blocked else None)
    for name, address in ours().items():
        check("devaddr", np.frombuffer(address.read_bytes(), np.uint8), expected[name])
    ways: dict[str, list[Call]] = {"devaddr": [ours]}
    if target == "cpu":
        ways["read and touch"] = [partial(_read_and_touch, path, sum(array.size for array in expected.values()))]
    absent: dict[str, str] = {}
    if importlib.util.find_spec("torch") and importlib.util.find_spec("safetensors"):
        import torch

        torch.set_num_threads(options.threads)
        with excusing("torch", absent):
            loaders = [
                partial(_load_with_torch, path, str(target), blocked, first) for first in (False, True)[: 1 + blocked]
            ]
            for loader in loaders:
                for name, tensor in loader().items():
                    check("torch", tensor.cpu().reshape(-1).view(torch.uint8).numpy(), expected[name])
            ways["torch"] = [*loaders]
    times = best_of_each(ways, options, settle=partial(release_memory, target))
    seconds, peers = times.pop("devaddr"), {"torch": times.pop("torch")} if "torch" in times else {}
    return Result(seconds, peers, times, absent=absent)


def _read_and_touch(path: str, nbytes: int) -> None:
    """The memory's share of a load: one look at each byte of the file, and new pages for the result."""
    np.memmap(path, np.uint8, "r").max()
    map_pages(nbytes or 1)[:: mmap.PAGESIZE] = 1


def _converted(array: Array, blocked: bool) -> Array:
    if array.dtype.kind == "T":
        raise Error("the file holds strings, which no peer loads")
    if _is_float(array.dtype):
        with np.errstate(over="ignore"):
            array = array.astype(np.float16)
    blocked = blocked and _is_blocked(array.shape, _is_float(array.dtype))
    return bytes_of(_BY_RANK[array.ndim].blocking.packed(array) if blocked else array)


def _load_with_torch(path: str, place: str, blocked: bool, cast_first: bool) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    def block(tensor: Any, blocking: Blocking) -> Any:
        shape = tuple(tensor.shape)
        tensor = tensor.half() if cast_first else tensor
        padding = [-size % BLOCK if axis in blocking.blocked else 0 for axis, size in enumerate(shape)]
        if any(padding):
            tensor = torch.nn.functional.pad(tensor, [side for after in reversed(padding) for side in (0, after)])
        blocks = tensor.view(blocking.split(shape))
        if cast_first and len(shape) == 2:  # the rows of blocks move as wide elements
            return blocks.view(torch.complex128).permute(blocking.order).contiguous().view(torch.float16)
        blocks = blocks.permute(blocking.order)
        return torch.empty(blocks.shape, dtype=torch.float16, device=place).copy_(blocks)

    loaded = {}
    for name, tensor in load_file(path, device=place).items():
        if blocked and _is_blocked(tuple(tensor.shape), tensor.is_floating_point()):
            loaded[name] = block(tensor, _BY_RANK[tensor.ndim].blocking)
        else:  # on the host it is only mapped so far
            loaded[name] = tensor.to(torch.float16 if tensor.is_floating_point() else tensor.dtype, copy=place == "cpu")
    if place != "cpu":
        torch.cuda.synchronize(place)
    return loaded
