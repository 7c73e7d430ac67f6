"""The `devaddr` command. A subcommand is a module: its docstring, `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from devaddr import __version__
from devaddr.cli import bench, conformance, convert, demo, diff, formats, info, inspect
from devaddr.cli.output import complain
from devaddr.errors import ArgumentError, Error, describe

COMMANDS = {
    "info": info,
    "formats": formats,
    "convert": convert,
    "inspect": inspect,
    "diff": diff,
    "demo": demo,
    "bench": bench,
    "conformance": conformance,
}
_TABULAR = (formats, convert, inspect, diff)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # or a new flag could break a script's abbreviation

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}; see '{self.prog} --help'")


def configure(parser: argparse.ArgumentParser, command: ModuleType, **options: Any) -> None:
    command.configure(parser, **options)
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print the result as JSON")
    if command in _TABULAR:
        style.add_argument("--csv", action="store_true", help="print the table as CSV")
    parser.set_defaults(run=command.run)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="devaddr", description="Tensor storage: device memory, formats, dtypes and copies.")
    parser.add_argument("--version", action="version", version=f"devaddr {__version__}")
    parser.set_defaults(run=lambda args: parser.print_help())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        configure(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__), command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return execute(_parser(), argv)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Return the exit status. A failure is one line on stderr, and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tensor's name may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            status = args.run(args) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 128 + signal.SIGPIPE
    except (Error, OSError, MemoryError) as error:
        complain("error", describe(error) or "out of memory")
        return 2
    return status
