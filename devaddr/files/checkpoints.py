"""The one reader of checkpoints: a safetensors file, the shards that an index lists, or a model's folder."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from devaddr.errors import Error, FileFormatError, MissingFileError, naming_file, some
from devaddr.files import safetensors
from devaddr.files.kinds import other_kind
from devaddr.files.safetensors import ScaledRecord, part_name
from devaddr.layout.layout import Layout
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import Parts, Scaling, check_parts
from devaddr.runtime.checkpoint import Checkpoint, Region

MODEL, INDEX_SUFFIX, CONFIG = "model.safetensors", ".index.json", "config.json"
SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})(?P<suffix>(\..*)?)")

_INDEX = re.compile(r"(.*)\.index(\.[^.]+)?\.json", re.IGNORECASE)
_LARGEST_JSON = 100_000_000


class Stored(NamedTuple):
    layout: Layout
    region: Region

    @property
    def is_quantized(self) -> bool:
        """Whether it is the real values of a quantized weight that no `Scaling` describes."""
        return not self.region.is_verbatim


class Scaled(NamedTuple):
    scaling: Scaling
    parts: Parts[Stored]

    @property
    def is_quantized(self) -> bool:
        return True

    @property
    def layout(self) -> ScaledLayout:
        return ScaledLayout(self.scaling, self.parts.map(lambda part: part.layout))

    def checked(self) -> Scaled:
        try:
            check_parts(*self.layout)
        except Error as error:
            raise FileFormatError(str(error)) from None
        return self


class Listing(NamedTuple):
    tensors: dict[str, Stored]  # as the files have them
    scaled: dict[str, ScaledRecord]  # which of those are the parts of our own scaled tensors
    metadata: dict[str, str]
    folder: str  # where its config.json would be


def read_checkpoint(path: str) -> Listing:
    """Check every header, before any data is touched."""
    if os.path.isdir(path):
        return read_folder(path, _visible_files(path))
    if not os.path.lexists(path) and os.path.exists(path + INDEX_SUFFIX):  # as it was named to `save_weights`
        path += INDEX_SUFFIX
    return _read_shards(path) if path.lower().endswith(".json") else _read_file(path)


def is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def indexes_in(folder: str, names: Iterable[str] | None = None) -> list[str]:
    """The indexes of safetensors checkpoints, among these files or all. Other programs have an `.index.json` too."""

    def lists_shards(path: str) -> bool:
        try:
            return any(map(is_safetensors, weight_map(read_json(path, "an index"), path).values()))
        except FileFormatError:
            return False

    found = filter(None, map(_INDEX.fullmatch, _visible_files(folder) if names is None else names))
    return [index[0] for index in found if is_safetensors(index[1]) or lists_shards(os.path.join(folder, index[0]))]


def read_folder(folder: str, names: list[str], on_damage: Callable[[Exception], object] | None = None) -> Listing:
    """Its index decides. With none, it is the model beside a config.json, or else all the safetensors files.

    With `on_damage`, one of those files that cannot be read is reported there and left out.
    """
    indexes, files = indexes_in(folder, names), [*filter(is_safetensors, names)]
    if len(indexes) > 1:
        raise FileFormatError(f"{folder} has several indexes, so name one: {some(indexes)}")
    if indexes:
        return _read_shards(os.path.join(folder, indexes[0]))
    if not files:
        raise FileFormatError(f"{folder} has no safetensors file and no index{_what_it_has(folder)}")
    if own := model_files(names):  # variants, such as model.fp16.safetensors, are read only to see whether they clash
        files = [name for name in files if re.match("model[.-]", name)]
    _require(folder, folder, (*files, *_missing_shards(files)))
    listings = {}
    for name in files:
        try:
            listings[name] = _read_file(os.path.join(folder, name))
        except (FileFormatError, OSError) as error:
            if not on_damage or name in own or SHARD.fullmatch(name):
                raise
            on_damage(error)
    tensors: dict[str, Stored] = {}
    for listing in listings.values():
        for name, stored in listing.tensors.items():
            if (first := tensors.setdefault(name, stored)) is not stored:
                both = " and ".join(os.path.basename(each.region.name) for each in (first, stored))
                raise FileFormatError(f"{folder} is ambiguous: {both} both hold tensor {name!r}, so name one file")
    chosen = [listings[name] for name in own or listings]
    return _merged({name: each for listing in chosen for name, each in listing.tensors.items()}, chosen, folder)


def model_files(names: Collection[str]) -> list[str]:
    """Among a folder's files, model.safetensors or its shards, if a config.json makes them the model."""
    return [name for name in names if name == MODEL or is_shard_of(name, MODEL)] if CONFIG in names else []


def split_name(name: str) -> tuple[str, str]:
    """The stem and the suffix that the shards of a checkpoint have, given its name as one file."""
    return os.path.splitext(name) if is_safetensors(name) else (name, ".safetensors")


def is_shard_of(name: str, whole: str) -> bool:
    return bool((shard := SHARD.fullmatch(name)) and (shard["stem"], shard["suffix"]) == split_name(whole))


def _read_file(path: str) -> Listing:
    file = Checkpoint(path)
    opened = file.open()
    entries, metadata, scaled = safetensors.read_header(opened.descriptor, path)
    tensors = {name: Stored(layout, Region(file, offset, nbytes)) for name, (layout, offset, nbytes) in entries.items()}
    return Listing(tensors, scaled, metadata, os.path.dirname(path))


def _read_shards(path: str) -> Listing:
    """The tensors that an index lists, in its order. If a save replaces the index meanwhile, those of the new one."""
    while True:
        with open(path, "rb") as index:  # while it is open, no other file can have its inode
            try:
                listing = _read_listed(path)
            except (FileFormatError, OSError):
                if os.path.samestat(os.fstat(index.fileno()), os.stat(path)):
                    raise
            else:
                if os.path.samestat(os.fstat(index.fileno()), os.stat(path)):
                    return listing


def _read_listed(path: str) -> Listing:
    folder, shard_of = os.path.dirname(path), weight_map(read_json(path, "the JSON index of a checkpoint"), path)
    _require(path, folder, shard_of.values())
    shards = {shard: _read_file(os.path.join(folder, shard)) for shard in dict.fromkeys(shard_of.values())}
    for name, shard in shard_of.items():
        if name not in shards[shard].tensors:
            where = os.path.join(folder, shard)
            raise FileFormatError(f"{path}: it puts tensor {name!r} in {where}, which does not hold it")
    tensors = {name: shards[shard].tensors[name] for name, shard in shard_of.items()}
    return _merged(tensors, shards.values(), folder)


def read_json(path: str, what: str) -> Any:
    with open(path, "rb") as file, naming_file(path):
        try:
            if os.path.getsize(path) > _LARGEST_JSON:
                raise ValueError("it is too large")
            return json.load(file)
        except (ValueError, RecursionError) as error:
            starts_as_json = isinstance(error, json.JSONDecodeError) and error.doc[: error.pos].strip()
            kind = None if starts_as_json else other_kind(file.fileno(), path)
            raise FileFormatError(f"{path} is not {what}: {kind or error}") from None


def weight_map(index: object, path: str) -> dict[str, str]:
    """The shard of each tensor. Shards lie in the index's folder, or below it."""
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise FileFormatError(f"{path} has no 'weight_map' from tensor names to file names")
    for shard in set(shards.values()):
        if os.path.isabs(shard) or ".." in shard.split("/") or "\0" in shard or not shard:
            raise FileFormatError(f"{path} names the shard {shard!r}, which is not within its folder")
    return shards


def _missing_shards(names: Iterable[str]) -> Iterator[str]:
    """Those that the names of the others count. Writers differ in the number of digits, and some count from 0."""
    sets: dict[tuple[str, str, str], list[str]] = {}
    for shard in filter(None, map(SHARD.fullmatch, names)):
        sets.setdefault((shard["stem"], shard["count"], shard["suffix"]), []).append(shard["number"])
    for (stem, count, suffix), numbers in sets.items():
        present, digits = set(map(int, numbers)), min(map(len, numbers))
        first = 0 if 0 in present else 1
        for number in range(first, first + int(count)):
            if number not in present:
                yield f"{stem}-{number:0{digits}}-of-{count}{suffix}"


def _require(checkpoint: str, folder: str, shards: Iterable[str]) -> None:
    if missing := [shard for shard in dict.fromkeys(shards) if not os.path.exists(os.path.join(folder, shard))]:
        error = MissingFileError(f"{checkpoint} is incomplete: it lacks {some(missing)}")
        error.errno, error.filename = errno.ENOENT, os.path.join(folder, missing[0])
        raise error


def _merged(tensors: dict[str, Stored], files: Iterable[Listing], folder: str) -> Listing:
    """With the metadata of all its files. Where they differ, the first wins."""
    whole = Listing(tensors, {}, {}, folder)
    for file in files:
        for key, value in file.metadata.items():
            whole.metadata.setdefault(key, value)
        for name, record in file.scaled.items():
            if any(tensors.get(own) is file.tensors[own] for own in (part_name(name, part) for part in record.parts)):
                whole.scaled[name] = record
    return whole


def _visible_files(folder: str) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if not entry.name.startswith(".") and not entry.is_dir())


def _what_it_has(folder: str) -> str:
    entries = sorted(os.scandir(folder), key=lambda entry: -(entry.is_file() and entry.stat().st_size))
    if not (entries := [entry for entry in entries if not entry.name.startswith(".")]):
        return ": it is empty"
    kind = None
    if entries[0].is_file():
        with open(entries[0].path, "rb") as file:
            kind = other_kind(file.fileno(), entries[0].name)
    return f", only {some([entry.name for entry in entries])}" + (f". {entries[0].name}: {kind}" if kind else "")
