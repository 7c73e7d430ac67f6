"""Results as lines of text and as plain data. A ratio is their time over ours: above 1, devaddr is faster."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any

from devaddr.cli.bench.measure import Options, Result


def ratios(result: Result) -> dict[str, float]:
    return {name: seconds / result.ours for name, seconds in (result.peers | result.references).items()}


def record(results: Mapping[str, Result]) -> dict[str, Any]:
    cases = {
        name: {"seconds": {"devaddr": result.ours, **result.peers, **result.references}, "ratios": ratios(result)}
        for name, result in results.items()
    }
    return {"cases": cases, "summary": _summary(results)}


def _summary(results: Mapping[str, Result]) -> dict[str, Any] | None:
    """Against the fastest peer of each case."""
    leads = {name: min(result.peers.values()) / result.ours for name, result in results.items() if result.peers}
    if not leads:
        return None
    worst = min(leads, key=leads.__getitem__)
    return {"geometric_mean": statistics.geometric_mean(leads.values()), "worst": leads[worst], "worst_case": worst}


def heading(machine: Mapping[str, Any], options: Options) -> str:
    return (
        "{processor}, {simd}, threads: {threads}\n".format(**machine)
        + "Each line has devaddr's time, then the others' times over it: above 1x, devaddr is faster."
        + ("\nThis is a quick run: it checks results, and its times mean little." if options.quick else "")
    )


def row(name: str, result: Result) -> str:
    others = "".join(f"   {other} {ratio:6.2f}x" for other, ratio in ratios(result).items())
    return f"  {name} {result.ours * 1e3:9.3f} ms{others}"


def footing(summary: Mapping[str, Any]) -> str:
    return "  {geometric_mean:.2f}x the fastest peer by geometric mean; {worst:.2f}x on {worst_case}".format(**summary)
