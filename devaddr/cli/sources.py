"""The options that describe a file, and opening a file or a run by them."""

from __future__ import annotations

import argparse

from devaddr import dtypes
from devaddr.cli.arguments import parse_format, parse_shape, typed
from devaddr.debug.opening import open_run
from devaddr.debug.runs import Run
from devaddr.errors import FileFormatError
from devaddr.files.found import Hints
from devaddr.files.npy import UntypedError

KINDS = "a directory of dumps, or a .npy, safetensors, .pt, CANN, ATB or raw file"


def configure(parser: argparse.ArgumentParser, prefix: str = "--") -> None:
    """`prefix` is for a command in which `--dtype` and `--format` describe the output."""
    add = parser.add_argument_group("raw bytes, or a .npy file that another tool packed").add_argument
    add("--shape", type=typed(parse_shape), help="the logical shape, such as 1x3x224x224")
    add(f"{prefix}dtype", dest="from_dtype", type=typed(dtypes.resolve), metavar="DTYPE", help="what the bits are")
    add(f"{prefix}format", dest="from_format", type=typed(parse_format), metavar="FORMAT", help="how they are laid out")
    parser.set_defaults(dtype_option=f"{prefix}dtype")


def opened(path: str, args: argparse.Namespace, loose: bool = False, raw: bool = False) -> Run:
    try:
        return open_run(path, Hints(args.shape, args.from_dtype, args.from_format, loose, raw))
    except UntypedError as error:
        if args.from_dtype is not None:
            raise
        raise FileFormatError(f"{error}; name the type with {args.dtype_option}") from None
