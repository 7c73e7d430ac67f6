"""Time devaddr beside its peers, and check every result."""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import sys

from devaddr import set_num_threads
from devaddr.cli import info
from devaddr.cli.bench import report
from devaddr.cli.bench.measure import Case, Options
from devaddr.cli.output import print_json
from devaddr.errors import ArgumentError, Error

# A suite is a module of this package with `CASES: dict[str, Case]`. It is imported only to be run.
SUITES = {"engine": "engine", "async": "async_copies", "offload": "offload"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--case", action="append", metavar="GLOB", help="run only the cases whose names contain this; repeatable")
    add("--threads", type=int, default=1, metavar="N", help="for devaddr and its peers alike (default: 1)")
    add("--device", help="for the suites that use one (default: the default device)")
    add("--quick", action="store_true", help="small sizes, timed once: a check, not a measurement")


def run(args: argparse.Namespace) -> None:
    suites = {suite: cases for suite in args.suites or SUITES if (cases := _cases(suite, args.case or ["*"]))}
    if not suites:
        raise ArgumentError(f"no case matches {' or '.join(map(repr, args.case))}")
    options = Options(args.threads, args.device, args.quick)
    set_num_threads(options.threads)
    machine = info.host()
    text = sys.stderr if args.json else sys.stdout
    print(report.heading(machine, options), file=text)
    records = {}
    for suite, cases in suites.items():
        print(f"\n{suite}", file=text)
        results = {}
        for name, case in cases.items():
            try:
                results[name] = case(options)
            except Error as error:
                raise Error(f"{suite} {name}: {error}") from None
            print(report.row(name.ljust(max(map(len, cases))), results[name]), file=text, flush=True)
        records[suite] = report.record(results)
        if summary := records[suite]["summary"]:
            print(report.footing(summary), file=text)
    if args.json:
        torch = getattr(sys.modules.get("torch"), "__version__", None)
        print_json({"machine": machine | {"torch": torch}, "options": options._asdict(), "suites": records})


def _cases(suite: str, globs: list[str]) -> dict[str, Case]:
    if suite not in SUITES:
        raise ArgumentError(f"unknown suite {suite!r}; expected one of {', '.join(SUITES)}")
    cases = importlib.import_module(f"{__name__}.{SUITES[suite]}").CASES
    return {name: case for name, case in cases.items() if any(fnmatch.fnmatch(name, f"*{glob}*") for glob in globs)}
