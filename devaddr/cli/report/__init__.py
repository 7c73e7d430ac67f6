"""The HTML reports of `diff` and `inspect`: one page that loads nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from string import Template

import numpy as np

from devaddr.cli.output import figure
from devaddr.cli.report import plots
from devaddr.cli.report.plots import Chart, Point, text
from devaddr.debug import pictures
from devaddr.debug.comparison import Diff, diff_lines, meaningful_ulps
from devaddr.debug.pairing import Pairing
from devaddr.debug.runs import Item
from devaddr.debug.statistics import Stats, measure, rms
from devaddr.debug.values import Values
from devaddr.debug.verdict import RunDiff, error_of, run_lines
from devaddr.dtypes import STRING

_MOST_PICTURED = 24  # tensors: each is read again, and adds to the page
_MOST_ROWS = 2000


def of_diff(a: str, b: str, pairing: Pairing, result: RunDiff) -> str:
    tensors = result.tensors
    failed = [name for name, diff in tensors.items() if not diff]
    chosen = failed or sorted(tensors, key=lambda name: -(error_of(tensors[name]) or 0))
    cards = {name: _diff_card(*pairing.pairs[name], tensors[name]) for name in chosen[:_MOST_PICTURED]}
    columns = ("mismatches", "max_abs", "max_rel", "relative_l2", "noise_band", "cosine")
    rows = {
        name: {
            "result": "same" if diff else "differs",
            "shape": diff.shapes[0],
            "dtypes": ", ".join(dict.fromkeys(diff.dtypes)),
            **{column: getattr(diff, column) for column in columns},
            "max_ulps": meaningful_ulps(diff),
            "nan": sum(diff.nan),
        }
        for name, diff in tensors.items()
    }
    points = [
        Point(name, error_of(diff) if math.isfinite(diff.passing_atol) else None, not diff, diff.noise_band)
        for name, diff in tensors.items()
    ]
    verdict = "The runs agree" if result else "The runs differ" if tensors else "Nothing was compared"
    verdict += f", first at {failed[0]}" if failed else ""
    chart = Chart("Relative L2 error", "agrees", "differs", points)
    return _page(verdict, bool(result), f"A: {a}   B: {b}", run_lines(result), chart, rows, cards)


def of_run(path: str, items: Mapping[str, Item], results: Mapping[str, Stats], notes: Sequence[str]) -> str:
    suspect = {name: bool(stats.nan or stats.inf or stats.nonzero_padding) for name, stats in results.items()}
    chosen = sorted(results, key=lambda name: not suspect[name])[:_MOST_PICTURED]
    cards = {name: _stats_card(items[name].values(), results[name]) for name in chosen}
    rows = {
        name: {key: value for key, value in vars(stats).items() if key != "count"} for name, stats in results.items()
    }
    points = [Point(name, rms(stats), suspect[name]) for name, stats in results.items()]
    verdict = f"{len(results)} tensor{'s' * (len(results) != 1)}"
    chart = Chart("Root mean square", "finite", "NaN, infinity or nonzero padding", points)
    return _page(verdict, not any(suspect.values()), path, notes, chart, rows, cards)


def _drawable(*sides: Values | None) -> bool:
    return all(side and side.size and side.dtype is not STRING for side in sides)


def _diff_card(first: Item, second: Item, diff: Diff) -> str:
    a, b, figures = first.values(), second.values(), []
    if a and b and _drawable(a, b):
        ends = [end for stats in (measure(a), measure(b)) for end in (stats.min, stats.max) if end is not None] or [0]
        both = [pictures.histogram(pictures.real_blocks(side), min(ends), max(ends)) for side in (a, b)]
        figures.append(plots.histogram("Values of A (bars) and B (line)", *both))
        if diff.max_abs is not None:
            errors = pictures.histogram(pictures.error_blocks(a, b), 0, min(diff.max_abs, np.finfo(float).max))
            figures.append(plots.histogram("Absolute error", errors))
            where = pictures.heat_map(pictures.error_blocks(a, b), a.shape)
            figures.append(plots.heat_map("Where the error lies", where, a.shape))
    return _lines(diff_lines(diff, advice=False)) + f'<div class="figures">{"".join(figures)}</div>'


def _stats_card(values: Values | None, stats: Stats) -> str:
    figures = []
    if values and _drawable(values):
        spread = pictures.histogram(pictures.real_blocks(values), stats.min or 0, stats.max or 0)
        where = pictures.heat_map(pictures.real_blocks(values), values.shape)
        figures = [plots.histogram("Values", spread), plots.heat_map("Magnitude", where, values.shape)]
    return _lines([f"{stats.dtype} {stats.shape} in {stats.format}"]) + f'<div class="figures">{"".join(figures)}</div>'


def _lines(lines: Iterable[str]) -> str:
    joined = "\n".join(map(text, lines))
    return joined and f"<pre>{joined}</pre>"


def _page(
    verdict: str,
    good: bool,
    subject: str,
    summary: Sequence[str],
    chart: Chart,
    rows: Mapping[str, Mapping[str, object]],
    cards: Mapping[str, str],
) -> str:
    anchors = {name: f"tensor-{number}" for number, name in enumerate(cards)}
    columns = [key for key in next(iter(rows.values()), ()) if any(row[key] is not None for row in rows.values())]
    first = next((number for number, point in enumerate(chart.points) if point.bad), None)
    start = max(min((first or 0) - _MOST_ROWS // 2, len(rows) - _MOST_ROWS), 0)
    points, body = chart.points[start : start + _MOST_ROWS], []
    for number, point in enumerate(points, start):
        name = f'<a href="#{anchors[point.name]}">{text(point.name)}</a>' if point.name in cards else text(point.name)
        cells = f"{_cell(number + 1)}<td>{name}</td>" + "".join(_cell(rows[point.name][key]) for key in columns)
        body.append(f'<tr class="{"bad" * point.bad}">{cells}</tr>')
    sections = [f'<section id="{anchors[name]}"><h3>{text(name)}</h3>{card}</section>' for name, card in cards.items()]
    leading = first is not None  # its card is the first, and stands above the table
    return Template(resources.files(__name__).joinpath("page.html").read_text("utf-8")).substitute(
        verdict=text(verdict),
        mood="good" if good else "bad",
        subject=text(subject),
        summary=_lines(summary),
        plotted=chart.title,
        plot=plots.by_layer(chart._replace(points=points)),
        first="".join(sections[:leading]),
        listed=f" {start + 1} to {start + len(points)} of {len(rows)}" * (len(points) < len(rows)),
        head="".join(f"<th><button>{column.replace('_', ' ')}</button></th>" for column in ("#", "name", *columns)),
        rows="\n".join(body),
        pictured=f"{len(cards)} of {len(rows)}",
        cards="\n".join(sections[leading:]),
    )


def _cell(value: object) -> str:
    if isinstance(value, int | float) or value is None:
        key = str(-np.inf if value is None else value).replace("inf", "Infinity")
        return f'<td data-number="{key}">{figure(value)}</td>'
    return f"<td>{text(figure(value))}</td>"
