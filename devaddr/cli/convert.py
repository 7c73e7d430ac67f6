"""Convert the tensors of a file or a run to other formats and dtypes."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from devaddr import dtypes
from devaddr.cli import sources
from devaddr.cli.arguments import choose, parse_format, rule_of, selects
from devaddr.cli.output import complain, print_csv, print_json, printable, progress
from devaddr.cli.rewriting import FRAMINGS, Rewriter, Sized
from devaddr.dtypes import STRING, Overflow
from devaddr.errors import ArgumentError, FileFormatError, naming
from devaddr.files.found import Found, Place
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_layout


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "WHICH is a tensor's name, a glob of names, or a rank such as 4d. Options with it repeat, and the last "
        "match wins: --dtype fp16 --format 4d=FRACTAL_Z --format fc.weight=FRACTAL_NZ"
    )
    add = parser.add_argument
    add("input", help=sources.KINDS)
    add("output", help="a name that ends in .safetensors or .npy, which may be the input, or in / for a directory")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--format", type=rule_of(parse_format), metavar="[WHICH=]FORMAT", help="default: logical order", **repeated)
    add("--dtype", type=rule_of(dtypes.resolve), metavar="[WHICH=]DTYPE", help="default: unchanged", **repeated)
    add("--only", metavar="WHICH", help="leave the other tensors out", **repeated)
    add("--overflow", choices=get_args(Overflow), default="warn", help="for values that do not fit (default: warn)")
    sources.configure(parser, "--from-")


def run(args: argparse.Namespace) -> int:
    to_folder = args.output.endswith(os.sep) or os.path.isdir(args.output)
    if not to_folder and Path(args.output).suffix.lower() not in FRAMINGS:
        raise ArgumentError(f"{args.output}: the output's name must end in {', '.join(FRAMINGS)} or {os.sep}")
    from_folder = os.path.isdir(args.input)
    if to_folder and from_folder and Path(args.output).resolve().is_relative_to(Path(args.input).resolve()):
        raise ArgumentError(f"{args.output} is within {args.input}, which would then hold each tensor twice")
    source = sources.opened(args.input, args)
    found = {
        name: replace(item.source, place=item.place)
        for name, item in source.labelled().items()
        if isinstance(item.source, Found)
    }
    if not found and (source.errors or source.items or from_folder):
        raise FileFormatError(next(iter(source.errors), f"{args.input} holds the values of no tensor"))
    tensors = _targets(found, source.lone, args)
    with progress(sum(nbytes for _, nbytes in tensors.values())) as bar:
        rewriter = Rewriter(found, args.overflow, bar.update)
        if to_folder:
            overflowed = rewriter.to_folder(args.output, tensors)
        else:
            overflowed = rewriter.to_file(args.output, tensors, _metadata(found.values(), source.lone))
    _report(args, tensors, overflowed)
    for name in tensors:
        if found[name].note:
            complain("warning", f"tensor {name!r} {found[name].note}")
    if (left_out := len(source.items) - len(found)) and not args.only:
        complain("warning", f"left out {left_out} tensors of which the run has only statistics")
    for error in source.errors:
        complain("error", error)
    return 2 if source.errors else 0


def _metadata(tensors: Iterable[Found], lone: bool) -> dict[str, str]:
    """That of all their files, but for what places one tensor in a run. Where they differ, the first wins."""
    merged: dict[str, str] = {}
    for found in tensors:
        for key, value in found.metadata.items():
            if lone or found.in_checkpoint or key not in (*Place._fields, "order"):
                merged.setdefault(key, value)
    return merged


def _report(args: argparse.Namespace, tensors: Sized, overflowed: list[str]) -> None:
    if overflowed:
        others = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        complain("warning", f"overflow in the cast of tensor {overflowed[0]!r}{others}; see --overflow")
    rows = [{"name": name, **_describe(*tensor)} for name, tensor in tensors.items()]
    if args.json:
        print_json({"output": args.output, "tensors": rows, "overflowed": overflowed})
    elif args.csv:
        print_csv(rows)
    else:
        what = "{dtype} {shape} in {format}".format(**rows[0]) if len(rows) == 1 else f"{len(rows)} tensors"
        print(printable(f"{args.output}: {what}, {sum(nbytes for _, nbytes in tensors.values())} bytes"))


def _targets(found: Mapping[str, Found], lone: bool, args: argparse.Namespace) -> Sized:
    """What each tensor is to become. Every choice is checked before any data is read."""
    layouts = {name: each.layout for name, each in found.items()}
    for selector in (*args.only, *(rule.selector for rule in (*args.format, *args.dtype))):
        if selector is not None and not any(selects(selector, name, of.shape) for name, of in layouts.items()):
            raise ArgumentError(f"{selector!r} selects none of the {len(layouts)} tensors of {args.input}")
    tensors = {}
    for name, old in layouts.items():
        if args.only and not any(selects(selector, name, old.shape) for selector in args.only):
            continue
        with naming("tensor", name):
            # A checkpoint's counters and indices are cast only when they are selected.
            dtype = choose(args.dtype, name, old.shape, old.dtype, old.dtype.kind == "float" or lone)
            dtypes.check_cast(old.dtype, dtype)
            format = old.format if dtype is STRING else choose(args.format, name, old.shape, PLAIN)
            if found[name].blocked and format != PLAIN:
                raise ArgumentError(f"it cannot become {format}: it {found[name].note}")
            if not found[name].entry.layout.dense:
                raise ArgumentError("it was saved as a view with gaps or repeats; save a contiguous copy")
            new = device_layout(old.shape, dtype, format)
        tensors[name] = new, found[name].entry.nbytes_as(new)
    return tensors


def _describe(layout: Layout, nbytes: int) -> dict[str, Any]:
    return {
        "shape": layout.shape,
        "dtype": layout.dtype.name,
        "format": str(layout.format),
        "device_shape": layout.stored_shape,
        "nbytes": nbytes,
    }
