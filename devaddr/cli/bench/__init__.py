"""Time devaddr beside its peers, and check every result."""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType

from devaddr import set_num_threads
from devaddr.cli import info
from devaddr.cli.bench import chart, report
from devaddr.cli.bench.measure import Case, Options
from devaddr.cli.output import check_path, print_json, write_text
from devaddr.errors import ArgumentError, Error

# A suite is a module with `CASES: dict[str, Case]` or `cases(options)`, and optionally `why_not(options)`, which gives
# a reason to skip it. It is imported only to be run.
SUITES = {
    "engine": "devaddr.cli.bench.engine",
    "scaled": "devaddr.cli.bench.scaled",
    "overhead": "devaddr.cli.bench.overhead",
    "views": "devaddr.cli.bench.views",
    "weights": "devaddr.cli.bench.weights",
    "models": "devaddr.cli.bench.models",
    "offload": "devaddr.cli.bench.offload",
    "cuda": "devaddr.cli.bench.cuda",
    "distributed": "devaddr.cli.bench.collectives",
}
FOR_MAINTAINERS = ("shapes", "sweep", "sharing", "scaling", "async", "dumps")  # the suites of tests/benchmarks


def configure(parser: argparse.ArgumentParser, suites: Mapping[str, str] = SUITES) -> None:
    parser.set_defaults(known_suites=suites)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)} (default: all)")
    add("--case", action="append", metavar="GLOB", help="run only the cases whose names contain this; repeatable")
    add("--threads", type=int, default=1, metavar="N", help="for devaddr and its peers alike (default: 1)")
    add("--device", help="for the suites that use one (default: the default device)")
    add("--quick", action="store_true", help="small sizes, timed once: a check, not a measurement")
    add("--weights", action="append", metavar="PATH", help="a safetensors file for the suite weights; repeatable")
    add("--chart", metavar="FILE.svg", help="also draw the ratios")


def run(args: argparse.Namespace) -> None:
    options = Options(args.threads, args.device, args.quick, args.weights or ())
    check_path("--chart", args.chart, ".svg")
    modules = {suite: _module(suite, args.known_suites) for suite in args.suites or args.known_suites}
    suites = {suite: cases for suite in modules if (cases := _cases(modules[suite], args.case or ["*"], options))}
    if not suites:
        raise ArgumentError(f"no case matches {' or '.join(map(repr, args.case))}")
    skipped = {suite: reason for suite in suites if (reason := _why_not(modules[suite], options))}
    for suite, reason in skipped.items():
        if args.suites or len(skipped) == len(suites):
            raise Error(f"the suite {suite} cannot run: {reason}")
    set_num_threads(options.threads)
    machine = info.host()
    text = sys.stderr if args.json else sys.stdout
    print(report.heading(machine, options), file=text)
    records = {}
    for suite, cases in suites.items():
        if suite in skipped:
            print(f"\n{suite} is skipped: {skipped[suite]}", file=text)
            continue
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
    if args.chart:
        write_text(args.chart, chart.draw(records, machine, options))


def _module(suite: str, known: Mapping[str, str]) -> ModuleType:
    if suite in known:
        return importlib.import_module(known[suite])
    if suite in FOR_MAINTAINERS:
        raise ArgumentError(
            f"the suite {suite} has moved: in devaddr's checkout, run `python tests/benchmarks {suite}`"
        )
    raise ArgumentError(f"unknown suite {suite!r}; expected one of {', '.join(known)}")


def _why_not(module: ModuleType, options: Options) -> str | None:
    return module.why_not(options) if hasattr(module, "why_not") else None


def _cases(module: ModuleType, globs: list[str], options: Options) -> dict[str, Case]:
    cases = module.cases(options) if hasattr(module, "cases") else module.CASES
    return {name: case for name, case in cases.items() if any(fnmatch.fnmatch(name, f"*{glob}*") for glob in globs)}
