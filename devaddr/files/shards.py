"""Writing a checkpoint as shards and an index, under Hugging Face's names.

The index on disk always lists one whole checkpoint. New shards may have the names of old ones, so they are written in
a temporary folder. The index first switches to that folder, and then to the final names.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from devaddr.errors import FileFormatError, some, warn
from devaddr.files import atomic
from devaddr.files.checkpoints import (
    INDEX_SUFFIX,
    MODEL,
    SHARD,
    indexes_in,
    is_safetensors,
    read_json,
    shard_name,
    weight_map,
)
from devaddr.files.safetensors import Planned, stored_tensors

Write: TypeAlias = Callable[[str, list[str]], object]  # a file, with the tensors of these names

DEFAULT_SHARD = 5_000_000_000  # bytes

_OURS = "devaddr"  # in the metadata of an index that we wrote


def write_sharded(path: str, tensors: Mapping[str, Planned], most: int, write: Write) -> None:
    """`path` is what the checkpoint would be called as one file. A tensor over `most` bytes has its own shard."""
    sizes, stored = {name: tensor.nbytes for name, tensor in tensors.items()}, stored_tensors(tensors)
    (folder, name), groups = os.path.split(path), _groups(sizes, most)
    stem, suffix = _split(name)
    shards = {shard_name(stem, number, len(groups), suffix): names for number, names in enumerate(groups, 1)}

    def write_index(within: str) -> None:
        places = {
            name: os.path.join(within, shard)
            for shard, names in shards.items()
            for name in stored_tensors({each: tensors[each] for each in names})
        }
        index = {
            "metadata": {"total_size": sum(nbytes for _, nbytes in stored.values()), _OURS: 1},
            "weight_map": places,
        }
        with atomic.replacing(path + INDEX_SUFFIX) as descriptor, open(descriptor, "w", closefd=False) as file:
            json.dump(index, file, indent=2)

    with atomic.staging(path, lambda staged: _is_listed(path, staged)) as staged:
        for shard, names in shards.items():
            try:
                write(os.path.join(staged, shard), names)
            except OSError as error:
                if error.filename == os.path.join(staged, shard):
                    error.filename = os.path.join(folder, shard)
                raise
        with atomic.locked(path):
            write_index(os.path.basename(staged))
            for shard in shards:
                _link(os.path.join(staged, shard), os.path.join(folder, shard))
            write_index("")
            _remove(folder, [stem + suffix, *(old for old in _shards_on_disk(path) if old not in shards)])
    _warn_of_other_index(path, own=name + INDEX_SUFFIX)


def remove_old_shards(path: str) -> None:
    """`path` has just been written as one file. While an index is in its folder, readers follow that instead."""
    (folder, name), (index, listed) = os.path.split(path), _index(path + INDEX_SUFFIX)
    if listed and name not in listed and isinstance(metadata := index.get("metadata"), dict) and _OURS in metadata:
        with atomic.locked(path):
            _remove(folder, [name + INDEX_SUFFIX, *_shards_on_disk(path)])
    atomic.sweep_folders(path, lambda staged: _is_listed(path, staged))
    _warn_of_other_index(path, own=None)


def _warn_of_other_index(path: str, own: str | None) -> None:
    """Warn if an index hides the new file: the index of its name, or for `model.safetensors` any in its folder."""
    folder, name = os.path.split(path)
    others = []
    if name == MODEL or os.path.exists(path + INDEX_SUFFIX):
        for index in indexes_in(folder or ".", None if name == MODEL else [name + INDEX_SUFFIX]):
            _, listed = _index(os.path.join(folder, index))
            if index != own and name not in listed:
                others.append(index)
    if others:
        warn(RuntimeWarning(f"{some(others)} still lists other files, so its folder will not read as {path}"))


def _split(name: str) -> tuple[str, str]:
    return os.path.splitext(name) if is_safetensors(name) else (name, ".safetensors")


def _groups(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    groups, room = [list[str]()], most
    for name, nbytes in sizes.items():
        if groups[-1] and nbytes > room:
            groups.append([])
            room = most
        groups[-1].append(name)
        room -= nbytes
    return groups


def _link(staged: str, final: str) -> None:
    """Give a shard its final name as well. It keeps the staged one, which the index lists at this point."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(final, staged)
    twin = staged + ".twin"
    try:
        os.link(staged, twin)
    except OSError:  # a file system with no hard links
        shutil.copy(staged, twin)
    os.replace(twin, final)


def _index(path: str) -> tuple[Any, set[str]]:
    """The index, and the shards that it lists; nothing if it is missing or damaged."""
    try:
        index = read_json(path, "an index")
        return index, set(weight_map(index, path).values())
    except (FileNotFoundError, FileFormatError):
        return None, set()


def _is_listed(path: str, staged: str) -> bool:
    return os.path.basename(staged) in map(os.path.dirname, _index(path + INDEX_SUFFIX)[1])


def _shards_on_disk(path: str) -> list[str]:
    folder, name = os.path.split(path)
    found = filter(None, map(SHARD.fullmatch, os.listdir(folder or ".")))
    return [shard[0] for shard in found if (shard["stem"], shard["suffix"]) == _split(name)]


def _remove(folder: str, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
