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

from devaddr.errors import FileFormatError, warn
from devaddr.files import atomic
from devaddr.files.checkpoints import INDEX_SUFFIX, SHARD, read_json, shard_name, weight_map
from devaddr.files.safetensors import Planned, stored_tensors

Write: TypeAlias = Callable[[str, list[str]], object]  # a file, with the tensors of these names

_OURS = "devaddr"  # in the metadata of an index that we wrote


def write_sharded(path: str, tensors: Mapping[str, Planned], most: int, write: Write) -> None:
    """`path` is what the checkpoint would be called as one file. A tensor over `most` bytes has its own shard."""
    sizes, stored = {name: tensor.nbytes for name, tensor in tensors.items()}, stored_tensors(tensors)
    (folder, name), groups = os.path.split(path), _groups(sizes, most)
    stem, suffix = os.path.splitext(name)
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
        write_index(os.path.basename(staged))
        for shard in shards:
            _publish(os.path.join(staged, shard), os.path.join(folder, shard))
        write_index("")
    _remove(folder, [name, *(old for old in _shards_on_disk(path) if old not in shards)])


def retire_shards(path: str) -> None:
    """`path` has just been written as one file. An index of that name would go on to be the folder's authority."""
    index, listed = _index(path)
    if listed and os.path.basename(path) not in listed:
        if isinstance(metadata := index.get("metadata"), dict) and _OURS in metadata:
            _remove(os.path.dirname(path), [os.path.basename(path) + INDEX_SUFFIX, *_shards_on_disk(path)])
        else:
            warn(
                RuntimeWarning(f"{path}{INDEX_SUFFIX} still lists other files, so their folder will not read as {path}")
            )
    atomic.sweep_folders(path, lambda staged: _is_listed(path, staged))


def _groups(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    groups, room = [list[str]()], most
    for name, nbytes in sizes.items():
        if groups[-1] and nbytes > room:
            groups.append([])
            room = most
        groups[-1].append(name)
        room -= nbytes
    return groups


def _publish(staged: str, final: str) -> None:
    """The index lists `staged`, so that has to stay."""
    twin = staged + ".twin"
    try:
        os.link(staged, twin)
    except OSError:  # a file system with no hard links
        shutil.copyfile(staged, twin)
    os.replace(twin, final)


def _index(path: str) -> tuple[Any, set[str]]:
    """The index of that name, and the shards that it lists."""
    try:
        index = read_json(path + INDEX_SUFFIX, "an index")
        return index, set(weight_map(index, path).values())
    except (FileNotFoundError, FileFormatError):
        return None, set()


def _is_listed(path: str, staged: str) -> bool:
    return os.path.basename(staged) in map(os.path.dirname, _index(path)[1])


def _shards_on_disk(path: str) -> list[str]:
    folder, name = os.path.split(path)
    found = filter(None, map(SHARD.fullmatch, os.listdir(folder or ".")))
    return [shard[0] for shard in found if shard["stem"] + shard["suffix"] == name]


def _remove(folder: str, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
