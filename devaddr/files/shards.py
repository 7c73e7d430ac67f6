"""The `.index.json` of a checkpoint that is split over several safetensors files."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from devaddr.errors import FileFormatError

T = TypeVar("T")

_LARGEST = 100_000_000


def read_sharded(path: str, read_shard: Callable[[str], Mapping[str, T]]) -> dict[str, T]:
    """The tensors that the index lists, in its order. `read_shard` gives those of one file, by name."""
    index = _read_index(path)
    held = {shard: read_shard(shard) for shard in dict.fromkeys(index.values())}
    for name, shard in index.items():
        if name not in held[shard]:
            raise FileFormatError(f"{path}: it puts tensor {name!r} in {shard}, which does not hold it")
    return {name: held[shard][name] for name, shard in index.items()}


def _read_index(path: str) -> dict[str, str]:
    """The path of each tensor's shard. Shards lie in the index's folder, or below it."""
    try:
        if os.path.getsize(path) > _LARGEST:
            raise ValueError("it is too large")
        with open(path, "rb") as file:
            index = json.load(file)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is not the JSON index of a checkpoint: {error}") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise FileFormatError(f"{path} has no 'weight_map' from tensor names to file names")
    for shard in set(shards.values()):
        if os.path.isabs(shard) or ".." in shard.split("/") or "\0" in shard or not shard:
            raise FileFormatError(f"{path} names the shard {shard!r}, which is not within its folder")
    return {name: os.path.join(os.path.dirname(path), shard) for name, shard in shards.items()}
