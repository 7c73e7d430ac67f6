"""The tensors of files, streamed into new files in other layouts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from devaddr.dtypes import Array, Overflow
from devaddr.errors import ArgumentError, naming
from devaddr.files import npy, safetensors, shards
from devaddr.files.atomic import replacing
from devaddr.files.detect import place_metadata
from devaddr.files.found import Found, Place
from devaddr.files.names import file_stem
from devaddr.files.safetensors import Planned, part_name
from devaddr.layout.record import ScaledLayout
from devaddr.runtime.memory import PlainFile
from devaddr.transfer.copying import copy_silently
from devaddr.transfer.entries import destination, opened

Tensors: TypeAlias = Mapping[str, Planned]
Framing: TypeAlias = tuple[dict[str, int], dict[int, bytes]]  # each tensor's offset; and the header and the trailer

_PLACE_KEYS = *Place._fields, "order"  # of the metadata that places a tensor in a run
_OF_CHECKPOINT = "checkpoint."  # in a run, before a checkpoint's own key that is one of those, such as its step


class Rewriter:
    def __init__(self, found: Mapping[str, Found], overflow: Overflow, report: Callable[[int], object]) -> None:
        """`report` is told of the bytes that are written."""
        self._found, self._overflow, self._report = found, overflow, report
        self.overflowed: list[str] = []

    def to_file(self, path: str, tensors: Tensors, metadata: Mapping[str, str], max_bytes: int | None) -> None:
        """Or to shards, if they have more than `max_bytes`."""

        def write(file: str, names: Iterable[str]) -> None:
            own = {name: tensors[name] for name in names}
            self._write(file, own, FRAMINGS[Path(file).suffix.lower()](own, metadata), durable=True)

        if max_bytes and sum(tensor.nbytes for tensor in tensors.values()) > max_bytes:
            shards.write_sharded(path, tensors, max_bytes, write)
        else:
            write(path, tensors)
            shards.remove_old_shards(path)

    def to_run(self, folder: str, tensors: Tensors) -> None:
        """A .npy file for each."""
        os.makedirs(folder, exist_ok=True)
        for order, (name, tensor) in enumerate(tensors.items()):
            path, one = os.path.join(folder, f"{file_stem(name)}.npy"), {name: tensor}
            found = self._found[name]
            own = found.metadata
            if found.in_checkpoint:
                own = {_OF_CHECKPOINT + key if key in _PLACE_KEYS else key: value for key, value in own.items()}
            metadata = own | place_metadata(found.place, order)
            self._write(path, one, _as_npy(one, metadata), durable=os.path.exists(path))

    def _write(self, path: str, tensors: Tensors, framing: Framing, durable: bool) -> None:
        offsets, frame = framing
        with replacing(path, durable=durable) as descriptor:
            plain, watched = PlainFile(descriptor, path), _WatchedFile(descriptor, path, self._report)
            for offset, data in frame.items():
                plain.write(offset, np.frombuffer(data, np.uint8))
            for name, tensor in tensors.items():
                with naming("tensor", name), opened(self._found[name]) as src:
                    if copy_silently(destination(watched, offsets, name, tensor), src, self._overflow):
                        self.overflowed.append(name)
            os.ftruncate(descriptor, max(offset + len(data) for offset, data in frame.items()))


def merged_metadata(tensors: Iterable[Found], lone: bool) -> dict[str, str]:
    """That of all their files, but for what places one tensor in a run. Where they differ, the first wins."""
    merged: dict[str, str] = {}
    restored = {_OF_CHECKPOINT + key: key for key in _PLACE_KEYS}
    for found in tensors:
        for key, value in found.metadata.items():
            if lone or found.in_checkpoint:
                merged.setdefault(key, value)
            elif key not in _PLACE_KEYS:
                merged.setdefault(restored.get(key, key), value)
    return merged


def _as_safetensors(tensors: Tensors, metadata: Mapping[str, str]) -> Framing:
    header, offsets = safetensors.write_header(tensors, metadata)
    return offsets, {0: header, len(header) + sum(nbytes for _, nbytes in tensors.values()): b""}


def _as_npy(tensors: Tensors, metadata: Mapping[str, str]) -> Framing:
    if len(tensors) != 1:
        raise ArgumentError(f"a .npy file holds one tensor, not {len(tensors)}; choose one with --only")
    ((name, (layout, nbytes)),) = tensors.items()
    if isinstance(layout, ScaledLayout):
        header, entry, trailer = npy.scaled_frame(layout, metadata)
        offsets = {part_name(name, part): entry.offset + at for part, at in layout.offsets.items()}
    else:
        header, entry, trailer = npy.frame(layout, nbytes, metadata, raw=True)
        offsets = {name: entry.offset}
    return offsets, {0: header, entry.offset + entry.nbytes: trailer}


FRAMINGS = {".safetensors": _as_safetensors, ".npy": _as_npy}


class _WatchedFile(PlainFile):
    """Reports each write, so that the bar also moves within a tensor."""

    def __init__(self, descriptor: int, name: str, report: Callable[[int], object]) -> None:
        super().__init__(descriptor, name)
        self._report = report

    def write(self, offset: int, data: Array) -> None:
        super().write(offset, data)
        self._report(data.size)
