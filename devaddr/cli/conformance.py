"""Check that a device's backend keeps the promises of the protocol. The status is 1 if it breaks one."""

from __future__ import annotations

import argparse
import math

import devaddr
from devaddr.cli.output import print_json, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", help="such as cpu or opencl:0 (default: the default device)")
    parser.add_argument("--thorough", action="store_true", help="cast between all pairs of dtypes, and pass 4 GiB")
    parser.add_argument("--timeout", type=seconds, metavar="SECONDS", help="for each promise (default: 600)")


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(args: argparse.Namespace) -> int:
    from devaddr.testing import suite

    device, results = devaddr.device(args.device), []
    for result in suite.results(device, args.thorough, args.timeout or suite.TIMEOUT):
        results.append(result)
        if not args.json:  # as they come, so that a crash shows how far it got
            status = "BROKEN" if result.status == "broken" else result.status
            print(f"{status:9}  {result.name:16}  {result.promise}", flush=True)
            if result.status == "broken":
                print(f"{'':27}  {printable(result.detail)}", flush=True)
    broken = [result.name for result in results if result.status == "broken"]
    if args.json:
        print_json({"device": str(device), "conforms": not broken, "results": [vars(each) for each in results]})
    else:
        print(f"{device} breaks: {', '.join(broken)}" if broken else f"{device} conforms")
    return int(bool(broken))
