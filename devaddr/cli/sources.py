"""The tensors of a file, whichever kind it is."""

from __future__ import annotations

import argparse
import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from devaddr import dtypes
from devaddr.cli.arguments import parse_format, parse_shape, typed
from devaddr.errors import ArgumentError, FileFormatError
from devaddr.files import npy, safetensors
from devaddr.files.safetensors import Entry
from devaddr.layout.layout import Layout
from devaddr.runtime.memory import PlainFile


class Source(NamedTuple):
    file: PlainFile
    layouts: dict[str, Layout]  # what each tensor is
    entries: dict[str, Entry]  # how its values lie in the file
    metadata: dict[str, str]
    checkpoint: bool  # as opposed to a lone array


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a .npy input that another tool wrote").add_argument
    add("--from-format", type=typed(parse_format), metavar="FORMAT", help="the format that its array is in")
    add("--shape", type=typed(parse_shape), help="its logical shape, such as 1x3x224x224")
    add("--from-dtype", type=typed(dtypes.resolve), metavar="DTYPE", help="the dtype that its bits really are")


@contextlib.contextmanager
def opened(path: str, args: argparse.Namespace) -> Iterator[Source]:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FileFormatError(f"{path}: not a regular file")
    with open(path, "rb", buffering=0) as stream:
        is_npy = stream.read(len(npy.MAGIC)) == npy.MAGIC or path.lower().endswith(".npy")
        yield (_array if is_npy else _checkpoint)(PlainFile(stream.fileno(), path), args)


def _array(file: PlainFile, args: argparse.Namespace) -> Source:
    if args.from_format and args.shape is None:
        raise ArgumentError("--from-format needs --shape, the logical shape, which padding hides")
    try:
        layout, entry, metadata = npy.read_header(
            file.descriptor, file.name, shape=args.shape, dtype=args.from_dtype, format=args.from_format
        )
    except npy.UntypedError as error:
        raise FileFormatError(f"{error}; name the type with --from-dtype") from None
    name = Path(file.name).stem
    return Source(file, {name: layout}, {name: entry}, metadata, checkpoint=False)


def _checkpoint(file: PlainFile, args: argparse.Namespace) -> Source:
    entries, metadata = safetensors.read_header(file.descriptor, file.name)
    if (args.shape, args.from_dtype, args.from_format) != (None, None, None):
        raise ArgumentError(f"{file.name} describes its tensors; --shape, --from-format and --from-dtype are for .npy")
    return Source(file, {name: entry.layout for name, entry in entries.items()}, entries, metadata, checkpoint=True)
