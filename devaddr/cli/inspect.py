"""Show the shape, dtype, format and statistics of each tensor of a file or a run."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterable

from devaddr.cli import output, report, sources
from devaddr.cli.output import complain, figure, print_csv, print_json, print_table, printable, progress
from devaddr.debug.runs import GUESSED_ORDER, Item
from devaddr.debug.text import capped
from devaddr.errors import Error, FileFormatError, describe
from devaddr.files.found import Found, Place

_COLUMNS = ("dtype", "shape", "format", "device_shape", "min", "max", "mean", "norm", "nan", "inf", "zeros")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=sources.KINDS)
    parser.add_argument("--html", metavar="FILE", help="also write a report with plots")
    sources.configure(parser)


def run(args: argparse.Namespace) -> int:
    output.check_path("--html", args.html, ".html", ".htm")
    source = sources.opened(args.path, args)
    items, errors, results = source.labelled(), source.errors, {}
    if not items and not errors:
        raise FileFormatError(f"{args.path} holds no tensors" + "".join(f"; {note}" for note in source.notes))
    with progress(sum(item.nbytes for item in items.values())) as bar:
        for name, item in items.items():
            try:
                results[name] = item.stats(bar.update)
            except (Error, OSError) as error:
                errors.append(f"{name}: {describe(error)}")
    remarks = source.notes + [GUESSED_ORDER] * (not source.ordered and not source.is_checkpoint)
    remarks += _schemes(items.values())
    notes = [f"note: {remark}" for remark in remarks]
    notes += capped([f"{name} {items[name].note}" for name in results if items[name].note])
    padded = {name: count for name, stats in results.items() if (count := stats.nonzero_padding)}
    notes += capped([f"{name} has {count} nonzero elements of padding" for name, count in padded.items()])
    first_nan = next((name for name, stats in results.items() if stats.nan), None)
    notes += [] if first_nan is None else [f"first NaN: {first_nan}"]
    rows = [
        {
            "name": name,
            **dict(zip(("op", *Place._fields[1:]), items[name].place)),
            **vars(stats),
            "note": items[name].note,
        }
        for name, stats in results.items()
    ]
    if args.json:
        print_json({"tensors": rows, "first_nan": first_nan, "errors": errors, "notes": remarks})
    elif args.csv:
        print_csv(rows)
        for remark in remarks:
            complain("warning", remark)
    elif rows:
        heading = ["NAME", *(column.upper().replace("_", " ") for column in _COLUMNS)]
        print_table([heading, *([figure(row[column]) for column in ("name", *_COLUMNS)] for row in rows)])
        for note in notes:
            print(printable(note))
    for message in capped(errors):
        complain("error", message)
    if args.html:
        output.write_text(args.html, report.of_run(args.path, items, results, notes + capped(errors)))
    return 2 if errors else 0


def _schemes(items: Iterable[Item]) -> list[str]:
    """The table shows a scaled tensor by its real values, so these lines say how such tensors are stored."""
    scaled = [item.source.scaled for item in items if isinstance(item.source, Found) and item.source.scaled]
    counts = Counter(f"{parts.values.layout.dtype} with {scaling}" for scaling, parts in scaled)
    return [f"tensors stored as {scheme}, and shown by their real values: {count}" for scheme, count in counts.items()]
