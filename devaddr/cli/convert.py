"""Convert the tensors of a safetensors or .npy file to other formats and dtypes."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from devaddr import dtypes
from devaddr.cli import sources
from devaddr.cli.arguments import choose, parse_format, rule_of, selects
from devaddr.cli.output import complain, print_json, printable, progress
from devaddr.dtypes import STRING, Array, Overflow
from devaddr.errors import ArgumentError
from devaddr.files import npy, safetensors
from devaddr.files.atomic import replacing
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, byte_layout, device_layout
from devaddr.runtime.memory import FileMemory, PlainFile, Tensor
from devaddr.weights import copy_entry, naming, stored_size

Sized: TypeAlias = Mapping[str, tuple[Layout, int]]
Framing: TypeAlias = tuple[bytes, dict[str, int], bytes]  # the header, each tensor's offset, the trailer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "WHICH is a tensor's name, a glob of names, or a rank such as 4d. Options with it repeat, and the last "
        "match wins: --dtype fp16 --format 4d=FRACTAL_Z --format fc.weight=FRACTAL_NZ"
    )
    add = parser.add_argument
    add("input", help="a safetensors or .npy file")
    add("output", help="a name that ends in .safetensors or .npy; it may be the input")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--format", type=rule_of(parse_format), metavar="[WHICH=]FORMAT", help="default: logical order", **repeated)
    add("--dtype", type=rule_of(dtypes.resolve), metavar="[WHICH=]DTYPE", help="default: unchanged", **repeated)
    add("--only", metavar="WHICH", help="leave the other tensors out", **repeated)
    add("--overflow", choices=get_args(Overflow), default="warn", help="for values that do not fit (default: warn)")
    sources.configure(parser)


def run(args: argparse.Namespace) -> None:
    if not (framing := _FRAMINGS.get(Path(args.output).suffix.lower())):
        raise ArgumentError(f"{args.output}: the output's name must end in {' or '.join(_FRAMINGS)}")
    with sources.opened(args.input, args) as source:
        tensors = _targets(source, args)
        overflowed = _write(args.output, source, tensors, framing(tensors, source.metadata), args.overflow)
    if overflowed:
        others = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        complain("warning", f"overflow in the cast of tensor {overflowed[0]!r}{others}; see --overflow")
    described = {name: _describe(*tensor) for name, tensor in tensors.items()}
    if args.json:
        print_json({"output": args.output, "tensors": described, "overflowed": overflowed})
    else:
        what = f"{len(tensors)} tensors"
        if len(tensors) == 1:
            what = "{dtype} {shape} in {format}".format(**described[min(described)])
        print(printable(f"{args.output}: {what}, {sum(nbytes for _, nbytes in tensors.values())} bytes"))


def _targets(source: sources.Source, args: argparse.Namespace) -> Sized:
    """What each tensor is to become. Every choice is checked before any data is read."""
    for selector in (*args.only, *(rule.selector for rule in (*args.format, *args.dtype))):
        if selector is not None and not any(selects(selector, name, of.shape) for name, of in source.layouts.items()):
            raise ArgumentError(f"{selector!r} selects none of the {len(source.layouts)} tensors of {args.input}")
    tensors = {}
    for name, old in source.layouts.items():
        if args.only and not any(selects(selector, name, old.shape) for selector in args.only):
            continue
        with naming(name):
            # A checkpoint's counters and indices are cast only when they are selected.
            dtype = choose(args.dtype, name, old.shape, old.dtype, old.dtype.kind == "float" or not source.checkpoint)
            dtypes.check_cast(old.dtype, dtype)
            format = old.format if dtype is STRING else choose(args.format, name, old.shape, PLAIN)
            new = device_layout(old.shape, dtype, format)
        tensors[name] = new, stored_size(source.entries[name], new)
    return tensors


def _as_safetensors(tensors: Sized, metadata: Mapping[str, str]) -> Framing:
    return *safetensors.write_header(tensors, metadata), b""


def _as_npy(tensors: Sized, metadata: Mapping[str, str]) -> Framing:
    if len(tensors) != 1:
        raise ArgumentError(f"a .npy file holds one tensor, not {len(tensors)}; choose one with --only")
    ((name, (layout, nbytes)),) = tensors.items()
    header, entry, trailer = npy.frame(layout, nbytes, metadata, raw=True)
    return header, {name: entry.offset}, trailer


_FRAMINGS = {".safetensors": _as_safetensors, ".npy": _as_npy}


class _WatchedFile(PlainFile):
    """Reports each write, so that the bar also moves within a tensor."""

    def __init__(self, descriptor: int, name: str, report: Callable[[int], object]) -> None:
        super().__init__(descriptor, name)
        self._report = report

    def write(self, offset: int, data: Array) -> None:
        super().write(offset, data)
        self._report(data.size)


def _write(path: str, source: sources.Source, tensors: Sized, framing: Framing, overflow: Overflow) -> list[str]:
    """Stream the tensors from file to file, and return the names of those that overflowed."""
    header, offsets, trailer = framing
    end = len(header) + sum(nbytes for _, nbytes in tensors.values())
    overflowed = []
    with replacing(path) as descriptor, progress(end + len(trailer)) as bar:
        file = _WatchedFile(descriptor, path, bar.update)
        file.write(0, np.frombuffer(header, np.uint8))
        for name, (layout, nbytes) in tensors.items():
            dst = Tensor(FileMemory(file, offsets[name]), byte_layout(nbytes) if layout.dtype is STRING else layout)
            with naming(name):
                if copy_entry(dst, source.file, source.entries[name], overflow):
                    overflowed.append(name)
        file.write(end, np.frombuffer(trailer, np.uint8))
    return overflowed


def _describe(layout: Layout, nbytes: int) -> dict[str, Any]:
    return {
        "shape": layout.shape,
        "dtype": layout.dtype.name,
        "format": str(layout.format),
        "device_shape": layout.stored_shape,
        "nbytes": nbytes,
    }
