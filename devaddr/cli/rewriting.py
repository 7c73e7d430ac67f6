"""The tensors of files, streamed into new files in other layouts. Each call returns the names that overflowed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from devaddr.dtypes import STRING, Array, Overflow
from devaddr.errors import ArgumentError, naming
from devaddr.files import npy, safetensors
from devaddr.files.atomic import replacing
from devaddr.files.detect import place_metadata
from devaddr.files.found import Found
from devaddr.files.names import file_stem
from devaddr.layout.layout import Layout, byte_layout
from devaddr.runtime.memory import FileMemory, PlainFile
from devaddr.runtime.storage import View
from devaddr.transfer.copying import copy_silently
from devaddr.transfer.entries import opened

Sized: TypeAlias = Mapping[str, tuple[Layout, int]]
Framing: TypeAlias = tuple[bytes, dict[str, int], bytes]  # the header, each tensor's offset, the trailer


class Rewriter(NamedTuple):
    found: Mapping[str, Found]
    overflow: Overflow
    report: Callable[[int], object]  # is told of the bytes that are written

    def to_file(self, path: str, tensors: Sized, metadata: Mapping[str, str]) -> list[str]:
        return self._write(path, tensors, FRAMINGS[Path(path).suffix.lower()](tensors, metadata), durable=True)

    def to_folder(self, folder: str, tensors: Sized) -> list[str]:
        """A .npy file for each, which together are a run."""
        os.makedirs(folder, exist_ok=True)
        overflowed = []
        for order, (name, tensor) in enumerate(tensors.items()):
            path, one = os.path.join(folder, f"{file_stem(name)}.npy"), {name: tensor}
            metadata = self.found[name].metadata | place_metadata(self.found[name].place, order)
            overflowed += self._write(path, one, _as_npy(one, metadata), durable=os.path.exists(path))
        return overflowed

    def _write(self, path: str, tensors: Sized, framing: Framing, durable: bool) -> list[str]:
        header, offsets, trailer = framing
        overflowed = []
        with replacing(path, durable=durable) as descriptor:
            plain, watched = PlainFile(descriptor, path), _WatchedFile(descriptor, path, self.report)
            plain.write(0, np.frombuffer(header, np.uint8))
            for name, (layout, nbytes) in tensors.items():
                found, stored = self.found[name], byte_layout(nbytes) if layout.dtype is STRING else layout
                dst = View.of(FileMemory(watched, offsets[name]), stored)
                with naming("tensor", name), opened(found) as src:
                    if copy_silently(dst, src, self.overflow):
                        overflowed.append(name)
            plain.write(len(header) + sum(nbytes for _, nbytes in tensors.values()), np.frombuffer(trailer, np.uint8))
        return overflowed


def _as_safetensors(tensors: Sized, metadata: Mapping[str, str]) -> Framing:
    return *safetensors.write_header(tensors, metadata), b""


def _as_npy(tensors: Sized, metadata: Mapping[str, str]) -> Framing:
    if len(tensors) != 1:
        raise ArgumentError(f"a .npy file holds one tensor, not {len(tensors)}; choose one with --only")
    ((name, (layout, nbytes)),) = tensors.items()
    header, entry, trailer = npy.frame(layout, nbytes, metadata, raw=True)
    return header, {name: entry.offset}, trailer


FRAMINGS = {".safetensors": _as_safetensors, ".npy": _as_npy}


class _WatchedFile(PlainFile):
    """Reports each write, so that the bar also moves within a tensor."""

    def __init__(self, descriptor: int, name: str, report: Callable[[int], object]) -> None:
        super().__init__(descriptor, name)
        self._report = report

    def write(self, offset: int, data: Array) -> None:
        super().write(offset, data)
        self._report(data.size)
