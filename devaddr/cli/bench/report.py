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
        name: {
            "seconds": {"devaddr": result.ours, **result.peers, **result.references},
            "ratios": ratios(result),
            "figures": dict(result.figures),
            "absent": dict(result.absent),
            "notes": list(result.notes),
        }
        for name, result in results.items()
    }
    return {"cases": cases, "summary": _summary(results)}


def _summary(results: Mapping[str, Result]) -> dict[str, Any] | None:
    """Against the fastest peer of each case; and under "each", against every contender of several cases."""
    leads = {name: min(result.peers.values()) / result.ours for name, result in results.items() if result.peers}
    if len(leads) < 2:
        return None
    each: dict[str, dict[str, float]] = {}
    for name, result in results.items():
        for other, ratio in ratios(result).items():
            each.setdefault(other, {})[name] = ratio
    return _spread(leads) | {
        "peers": list(dict.fromkeys(peer for result in results.values() for peer in result.peers)),
        "each": {other: _spread(own) for other, own in each.items() if len(own) > 1},
    }


def _spread(leads: Mapping[str, float]) -> dict[str, Any]:
    worst = min(leads, key=leads.__getitem__)
    mean = statistics.geometric_mean(leads.values())
    return {"geometric_mean": mean, "worst": leads[worst], "worst_case": worst, "cases": len(leads)}


def heading(machine: Mapping[str, Any], options: Options) -> str:
    return (
        "{processor}, {simd}, threads: {threads}\n".format(**machine)
        + "Each line has devaddr's time, then the others' times over it: above 1x, devaddr is faster."
        + ("\nThis is a quick run: it checks results, and its times mean little." if options.quick else "")
    )


def row(name: str, result: Result) -> str:
    others = "".join(f"   {other} {ratio:6.2f}x" for other, ratio in ratios(result).items())
    figures = "".join(f"   {label}: {round(value, 1):g}" for label, value in result.figures.items())
    absent = "".join(f"   {peer} left out: {reason}" for peer, reason in result.absent.items())
    time = f"{result.ours * 1e3:9.3f} ms" if result.ours >= 1e-4 else f"{result.ours * 1e6:9.3f} us"
    return f"  {name} {time}{others}{figures}{absent}" + "".join(f"\n      {note}" for note in result.notes)


def footing(summary: Mapping[str, Any]) -> str:
    lines = {f"the faster of {' and '.join(summary['peers'])}": summary} if len(summary["peers"]) > 1 else {}
    lines |= summary["each"]
    line = "    {:{}} {geometric_mean:6.2f}x over {cases} cases; worst {worst:.2f}x, on {worst_case}"
    width = max(map(len, lines))
    return "\n".join(["  Geometric means, against", *(line.format(name, width, **of) for name, of in lines.items())])
