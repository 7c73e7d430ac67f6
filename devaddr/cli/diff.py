"""Compare two files or runs, and name the first tensor that diverges."""

from __future__ import annotations

import argparse
import math
from typing import Any

from devaddr.cli import output, report, sources
from devaddr.cli.output import complain, figure, print_csv, print_json, print_table, printable, progress
from devaddr.debug.comparison import Diff, check_tolerances, meaningful_ulps
from devaddr.debug.pairing import pair, unknown_names
from devaddr.debug.runs import Run, at_operator
from devaddr.debug.text import capped
from devaddr.debug.verdict import RunDiff, compare_runs, passing_tolerance, run_lines
from devaddr.errors import MOST_LISTED, some
from devaddr.files.tables import read_pairs

_COLUMNS = ("mismatches", "max_abs", "relative_l2", "noise_band", "cosine", "max_ulps")
_SUMMARY = ("passed", "first_divergence", "first_nan", "first_faulty_operator", "only_a", "only_b", "errors")
_MOST_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if they agree, 1 if they differ, and 2 if there was trouble."
    add = parser.add_argument
    add("a", metavar="A", help=sources.KINDS)
    add("b", metavar="B", help="the same; relative errors are relative to it")
    add("--rtol", type=float, help="default: by the narrower dtype; in a run, by the noise so far")
    add("--atol", type=float, help="default: rtol times the size of B's large values")
    add("--map", metavar="FILE", help="a CSV file: a name in A, its name in B, and any notes")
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
    trouble = [] if pairing.pairs else [_nothing_pairs(args, *runs)]
    if args.common:
        pairing = pairing._replace(only_a=(), only_b=())
    with progress(sum(a.nbytes for a, _ in pairing.pairs.values())) as bar:
        result = compare_runs(pairing, args.rtol, args.atol, bar.update)
    if args.json:
        summary = {key: getattr(result, key) for key in (*_SUMMARY, "largest_jump", "notes")}
        summary |= dict(zip(("passing_rtol", "passing_atol"), _passing(result)))
        print_json(summary | {"tensors": [{"name": name, **vars(diff)} for name, diff in result.tensors.items()]})
    elif args.csv:
        rows = [_flat(name, diff) for name, diff in result.tensors.items()]
        rows += [{"name": name, "result": "only in A"} for name in result.only_a]
        print_csv(rows + [{"name": name, "result": "only in B"} for name in result.only_b])
        for note in result.notes:
            complain("warning", note)
    else:
        _print(result, args.all)
    for message in capped(result.errors, None if args.all else MOST_LISTED) or trouble:
        complain("error", message)
    if args.html:
        output.write_text(args.html, report.of_diff(args.a, args.b, pairing, result))
    return 2 if result.errors or not result.tensors else 0 if result else 1


def _nothing_pairs(args: argparse.Namespace, a: Run, b: Run) -> str:
    """The error message, with the names that a map would use: each operator once, whatever its slots and steps."""
    names = (dict.fromkeys(at_operator(item.place).name for item in run.items) for run in (a, b))
    ours, theirs = (some(list(side)) or "no tensors" for side in names)
    return f"{args.a} and {args.b} have no tensor in common: A has {ours}; B has {theirs}; pair them with --map"


def _passing(result: RunDiff) -> tuple[float, float]:
    """The atol is infinite if no tolerance passes the whole run."""
    rtol, _ = passing_tolerance(result)
    return rtol, max((diff.passing_atol for diff in result.tensors.values()), default=math.inf)


def _warn_of_unknown(path: str, renames: dict[str, str], a: Run, b: Run) -> None:
    """Warn of names that match no tensor. That is no error: a map may have a heading, or be meant for a larger run."""
    for side, run, column in (("A", a, renames), ("B", b, renames.values())):
        if renames and (unknown := unknown_names(run, column)):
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
        cells = [vars(diff) | {"max_ulps": meaningful_ulps(diff)} for _, diff in shown]
        columns = [column for column in _COLUMNS if any(row[column] is not None for row in cells)]
        heading = ["NAME", "RESULT", *(column.upper().replace("_", " ") for column in columns)]
        rows = (
            [name, "same" if diff else "DIFFERS", *(figure(row[column]) for column in columns)]
            for (name, diff), row in zip(shown, cells)
        )
        print_table([heading, *rows])
        print(f"and {len(listed) - len(shown)} more; see --all\n" if len(shown) < len(listed) else "")
    for line in run_lines(result, None if everything else MOST_LISTED):
        print(printable(line))
