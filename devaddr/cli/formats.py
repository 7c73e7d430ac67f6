"""List formats with their patterns, and draw what they make of a shape."""

from __future__ import annotations

import argparse
import math
from typing import Any

import devaddr
from devaddr import dtypes
from devaddr.cli import drawing
from devaddr.cli.arguments import parse_format, parse_shape, typed
from devaddr.cli.output import print_csv, print_json, print_table
from devaddr.layout import catalogue
from devaddr.layout.format import PLAIN, Format
from devaddr.layout.layout import device_layout


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("formats", nargs="*", type=typed(parse_format), metavar="FORMAT", help="by default, the whole catalogue")
    add("--shape", type=typed(parse_shape), help="a logical shape, such as 1x3x224x224")
    add("--dtype", type=typed(dtypes.resolve), default="float16", help="its dtype on the device (default: float16)")


def run(args: argparse.Namespace) -> None:
    if args.dtype is dtypes.STRING:
        raise devaddr.DTypeError(f"strings have no fixed size, and lie only in {PLAIN}; choose a numeric --dtype")
    rows = []
    for format in args.formats or map(Format, devaddr.formats()):
        try:
            sizes = {} if args.shape is None else _sizes(format, args.shape, args.dtype)
        except devaddr.FormatError:
            if args.formats:
                raise
            continue  # the listing shows the formats that can hold the shape
        rows.append({"name": str(format), "pattern": _pattern(format), **sizes})
    if args.json:
        print_json({"formats": rows})
    elif args.csv:
        print_csv(rows)
    elif args.shape is None:
        print_table([("FORMAT", "PATTERN"), *((row["name"], row["pattern"]) for row in rows)])
    else:
        cells = ((row["name"], row["device_shape"], row["nbytes"], f"{row['padding']:.0%}") for row in rows)
        print_table([("FORMAT", "DEVICE SHAPE", "BYTES", "PADDING"), *cells])
        for format in args.formats:
            print("", *drawing.draw(format, args.shape, args.dtype), sep="\n")


def _pattern(format: Format) -> str:
    definition = catalogue.lookup(format.name)
    return definition.grouped if definition.grouped and format.groups > 1 else definition.pattern


def _sizes(format: Format, shape: tuple[int, ...], dtype: dtypes.DType) -> dict[str, Any]:
    layout = device_layout(shape, dtype, format)
    padding = 1 - math.prod(shape) / math.prod(layout.stored_shape) if layout.nbytes else 0.0
    return {"device_shape": layout.stored_shape, "nbytes": layout.nbytes, "padding": padding}
