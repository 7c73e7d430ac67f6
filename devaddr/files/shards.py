"""Writing a checkpoint as shards and an index, under Hugging Face's names.

The index on disk always lists one whole checkpoint. New shards may have the names of old ones, so they are written in
a temporary folder. The index first switches to that folder, and then to the final names.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from devaddr.errors import FileFormatError, some, warn
from devaddr.files import atomic
from devaddr.files.checkpoints import (
    INDEX_SUFFIX,
    MODEL,
    indexes_in,
    is_shard_of,
    read_checkpoint,
    read_json,
    split_name,
    weight_map,
)
from devaddr.files.safetensors import Planned, stored_tensors

Write: TypeAlias = Callable[[str, list[str]], object]  # a file, with the tensors of these names

DEFAULT_SHARD = 5_000_000_000  # bytes

_OURS = "devaddr"  # in the metadata of an index that we wrote


def write_sharded(path: str, tensors: Mapping[str, Planned], max_bytes: int, write: Write) -> None:
    """`path` is what the checkpoint would be called as one file. A tensor over `max_bytes` has its own shard."""
    sizes, stored = {name: tensor.nbytes for name, tensor in tensors.items()}, stored_tensors(tensors)
    (folder, name), groups = os.path.split(path), _groups(sizes, max_bytes)
    stem, suffix = split_name(name)
    shards = {f"{stem}-{number:05}-of-{len(groups):05}{suffix}": names for number, names in enumerate(groups, 1)}
    shard_of = {
        part: shard for shard, names in shards.items() for part in stored_tensors({n: tensors[n] for n in names})
    }
    total_size = sum(nbytes for _, nbytes in stored.values())
    with _staging(path) as staged:
        for shard, names in shards.items():
            write(os.path.join(staged, shard), names)
        with atomic.locked(path):
            within = os.path.basename(staged)
            _write_index(path, staged, {part: f"{within}/{shard}" for part, shard in shard_of.items()}, total_size)
            for shard in shards:
                _link(os.path.join(staged, shard), os.path.join(folder, shard))
            _write_index(path, staged, shard_of, total_size)
            _remove(folder, [stem + suffix, *(old for old in _shards_on_disk(path) if old not in shards)])
    _warn_of_other_index(path, own=name + INDEX_SUFFIX)


def remove_old_shards(path: str) -> None:
    """`path` has just been written as one file. An index of ours lists that until its old shards are gone."""
    (folder, name), (index, _) = os.path.split(path), _index(path + INDEX_SUFFIX)
    if index and isinstance(metadata := index.get("metadata"), dict) and _OURS in metadata:
        tensors = read_checkpoint(path).tensors
        with _staging(path) as staged, atomic.locked(path):
            _write_index(path, staged, dict.fromkeys(tensors, name), sum(x.region.nbytes for x in tensors.values()))
            _remove(folder, [*_shards_on_disk(path), name + INDEX_SUFFIX])
    atomic.sweep_folders(path, lambda staged: _is_listed(path, staged))
    _warn_of_other_index(path, own=None)


@contextlib.contextmanager
def _staging(path: str) -> Iterator[str]:
    """A temporary folder for the files of a checkpoint. An error names the place that a file is meant for."""
    with atomic.staging(path, lambda staged: _is_listed(path, staged)) as staged:
        try:
            yield staged
        except OSError as error:
            if isinstance(error.filename, str) and os.path.dirname(error.filename) == staged:
                error.filename = os.path.join(os.path.dirname(path), os.path.basename(error.filename))
            raise


def _write_index(path: str, staged: str, shard_of: Mapping[str, str], total_size: int) -> None:
    """It replaces a link, as the shards do: the folder that the link leads to has other shards."""
    draft = os.path.join(staged, os.path.basename(path) + INDEX_SUFFIX)
    with atomic.replacing(draft) as descriptor, open(descriptor, "w", closefd=False) as file:
        json.dump({"metadata": {"total_size": total_size, _OURS: 1}, "weight_map": shard_of}, file, indent=2)
    _link(draft, path + INDEX_SUFFIX)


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


def _groups(sizes: Mapping[str, int], max_bytes: int) -> list[list[str]]:
    groups, room = [list[str]()], max_bytes
    for name, nbytes in sizes.items():
        if groups[-1] and nbytes > room:
            groups.append([])
            room = max_bytes
        groups[-1].append(name)
        room -= nbytes
    return groups


def _link(staged: str, final: str) -> None:
    """Give a file its final name as well. A shard needs the staged one too, which the index lists at this point."""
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
    return [other for other in os.listdir(folder or ".") if is_shard_of(other, name)]


def _remove(folder: str, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
