"""The HTML reports of `diff` and `inspect`: one page that loads nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from string import Template

import numpy as np

from devaddr.cli.output import figure
from devaddr.cli.report import plots
from devaddr.cli.report.plots import Point, text
from devaddr.debug import pictures
from devaddr.debug.comparison import Diff
from devaddr.debug.pairing import Pairing, RunDiff
from devaddr.debug.runs import Item
from devaddr.debug.statistics import Stats, measure
from devaddr.debug.values import Values
from devaddr.dtypes import STRING

_MOST_PICTURED = 24  # tensors: each is read again, and adds to the page


def of_diff(a: str, b: str, pairing: Pairing, result: RunDiff) -> str:
    tensors = result.tensors
    failed = [name for name, diff in tensors.items() if not diff]
    chosen = failed or sorted(tensors, key=lambda name: -(tensors[name].relative_l2 or 0))
    cards = {name: _diff_card(*pairing.pairs[name], tensors[name]) for name in chosen[:_MOST_PICTURED]}
    columns = ("mismatches", "max_abs", "max_rel", "relative_l2", "cosine", "max_ulps")
    rows = {
        name: {
            "result": "same" if diff else "differs",
            "shape": diff.shapes[0],
            "dtypes": ", ".join(dict.fromkeys(diff.dtypes)),
            **{column: getattr(diff, column) for column in columns},
            "nan": sum(diff.nan),
        }
        for name, diff in tensors.items()
    }
    points = [Point(name, diff.relative_l2, not diff) for name, diff in tensors.items()]
    verdict = "The runs agree" if result else "The runs differ" if tensors else "Nothing was compared"
    plot = "Relative L2 error"
    return _page(verdict, bool(result), f"A: {a}   B: {b}", result._lines(), plot, points, rows, cards)


def of_run(path: str, items: Mapping[str, Item], results: Mapping[str, Stats], notes: Sequence[str]) -> str:
    suspect = {name: bool(stats.nan or stats.inf or stats.nonzero_padding) for name, stats in results.items()}
    chosen = sorted(results, key=lambda name: not suspect[name])[:_MOST_PICTURED]
    cards = {name: _stats_card(items[name].values(), results[name]) for name in chosen}
    rows = {
        name: {key: value for key, value in vars(stats).items() if key != "count"} for name, stats in results.items()
    }
    points = [Point(name, stats._rms, suspect[name]) for name, stats in results.items()]
    verdict = f"{len(results)} tensor{'s' * (len(results) != 1)}"
    return _page(verdict, not any(suspect.values()), path, notes, "Root mean square", points, rows, cards)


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
    return _lines(diff._lines()) + f'<div class="figures">{"".join(figures)}</div>'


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
    plotted: str,
    points: Sequence[Point],
    rows: Mapping[str, Mapping[str, object]],
    cards: Mapping[str, str],
) -> str:
    anchors = {name: f"tensor-{number}" for number, name in enumerate(cards)}
    columns = ["#", "name", *next(iter(rows.values()), ())]
    body = []
    for number, (point, row) in enumerate(zip(points, rows.values()), 1):
        name = f'<a href="#{anchors[point.name]}">{text(point.name)}</a>' if point.name in cards else text(point.name)
        cells = f"{_cell(number)}<td>{name}</td>{''.join(map(_cell, row.values()))}"
        body.append(f'<tr class="{"bad" * point.bad}">{cells}</tr>')
    return Template(resources.files(__name__).joinpath("page.html").read_text("utf-8")).substitute(
        verdict=text(verdict),
        mood="good" if good else "bad",
        subject=text(subject),
        summary=_lines(summary),
        plotted=plotted,
        plot=plots.by_layer(points),
        head="".join(f"<th><button>{column.replace('_', ' ')}</button></th>" for column in columns),
        rows="\n".join(body),
        pictured=f"{len(cards)} of {len(rows)}",
        cards="\n".join(
            f'<section id="{anchors[name]}"><h3>{text(name)}</h3>{cards[name]}</section>' for name in cards
        ),
    )


def _cell(value: object) -> str:
    if isinstance(value, int | float) or value is None:
        key = str(-np.inf if value is None else value).replace("inf", "Infinity")
        return f'<td data-number="{key}">{figure(value)}</td>'
    return f"<td>{text(figure(value))}</td>"
