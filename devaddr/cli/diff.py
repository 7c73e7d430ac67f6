"""Compare two files or runs, and name the first tensor that diverges."""

from __future__ import annotations

import argparse
from typing import Any

from devaddr.cli import output, report, sources
from devaddr.cli.output import complain, figure, print_csv, print_json, print_table, printable, progress
from devaddr.debug.comparison import Diff, check_tolerances
from devaddr.debug.pairing import RunDiff, compare_runs, pair
from devaddr.debug.runs import Run
from devaddr.files.tables import read_pairs

_COLUMNS = ("mismatches", "max_abs", "relative_l2", "cosine", "max_ulps")
_MOST_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if they agree, 1 if they differ, and 2 if there was trouble."
    add = parser.add_argument
    add("a", metavar="A", help=sources.KINDS)
    add("b", metavar="B", help="the same; relative errors are relative to it")
    add("--rtol", type=float, help="default: by the narrower dtype")
    add("--atol", type=float, help="default: rtol times the size of B's large values")
    add("--map", metavar="FILE", help="a CSV file of two columns: a name in A, and its name in B")
    add("--common", action="store_true", help="ignore the tensors that only one side has")
    add("--all", action="store_true", help=f"list every tensor, not just the first {_MOST_ROWS} that differ")
    add("--html", metavar="FILE", help="also write a report with plots")
    sources.configure(parser)


def run(args: argparse.Namespace) -> int:
    check_tolerances(rtol=args.rtol, atol=args.atol)
    output.check_path("--html", args.html, ".html", ".htm")
    renames = read_pairs(args.map) if args.map else {}
    runs = sources.opened(args.a, args, loose=True), sources.opened(args.b, args, loose=True)
    _warn_of_unknown(args.map, renames, *runs)
    pairing = pair(*runs, renames)
    if args.common:
        pairing = pairing._replace(only_a=(), only_b=())
    with progress(sum(a.nbytes for a, _ in pairing.pairs.values())) as bar:
        result = compare_runs(pairing, args.rtol, args.atol, bar.update)
    if args.json:
        summary = ("passed", "first_divergence", "first_nan", "first_faulty_operator", "only_a", "only_b", "errors")
        tensors = [{"name": name, **vars(diff)} for name, diff in result.tensors.items()]
        print_json({key: getattr(result, key) for key in summary} | {"tensors": tensors})
    elif args.csv:
        rows = [_flat(name, diff) for name, diff in result.tensors.items()]
        rows += [{"name": name, "result": "only in A"} for name in result.only_a]
        print_csv(rows + [{"name": name, "result": "only in B"} for name in result.only_b])
    else:
        _print(result, args.all)
    for message in result.errors or ([] if result.tensors else [f"{args.a} and {args.b} have no tensor in common"]):
        complain("error", message)
    if args.html:
        output.write_text(args.html, report.of_diff(args.a, args.b, pairing, result))
    return 2 if result.errors or not result.tensors else 0 if result else 1


def _warn_of_unknown(path: str, renames: dict[str, str], a: Run, b: Run) -> None:
    """Not an error: a map may have a heading, or be meant for a larger run."""
    for side, run, column in (("A", a, renames), ("B", b, renames.values())):
        names = {*run.labelled(), *(item.place.name for item in run.items)} if renames else ()
        if unknown := [name for name in column if name not in names]:
            others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            complain("warning", f"{side} lacks {unknown[0]!r}{others}, which {path} has in its column for {side}")


def _flat(name: str, diff: Diff) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "result": "same" if diff else "differs"}
    for key, value in vars(diff).items():
        if key in ("shapes", "dtypes", "worst_values", "nan", "inf"):
            row |= {f"{key.removesuffix('s')}_{side}": part for side, part in zip("ab", value or (None, None))}
        elif key != "passed":
            row[key] = "; ".join(value) if key == "diagnosis" else value
    return row


def _print(result: RunDiff, everything: bool) -> None:
    listed = [(name, diff) for name, diff in result.tensors.items() if everything or not diff]
    shown = listed if everything else listed[:_MOST_ROWS]
    if shown:
        heading = ["NAME", "RESULT", *(column.upper().replace("_", " ") for column in _COLUMNS)]
        rows = (
            [name, "same" if diff else "DIFFERS", *(figure(getattr(diff, column)) for column in _COLUMNS)]
            for name, diff in shown
        )
        print_table([heading, *rows])
        print(f"and {len(listed) - len(shown)} more; see --all\n" if len(shown) < len(listed) else "")
    for line in result._lines():
        print(printable(line))
