"""The plots of a report, as inline SVG and PNG."""

from __future__ import annotations

import base64
import html
import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from devaddr.cli.output import figure, printable
from devaddr.debug.pictures import HeatMap, Histogram
from devaddr.dtypes import Array
from devaddr.layout.pattern import Index

_RAMP = np.array([(247, 249, 252), (158, 202, 225), (49, 130, 189), (8, 48, 107)])
_NOT_FINITE = (214, 39, 40)
_MOST_NAMES, _LONGEST_NAME = 24, 30  # along the axis


class Point(NamedTuple):
    name: str
    value: float | None
    bad: bool
    band: float | None = None  # the most that counts as noise


class Chart(NamedTuple):
    title: str
    fine: str  # what the legend calls each kind of point
    bad: str
    points: Sequence[Point]


def text(value: object) -> str:
    return html.escape(printable(value))


def by_layer(chart: Chart) -> str:
    """On a logarithmic axis, with zero below it, and what has no finite value above it."""
    left, right, top, bottom, points = 120, 990, 64, 220, chart.points
    powers = [
        math.log10(value)
        for point in points
        for value in (point.value, point.band)
        if 0 < (value or 0) < math.inf and value
    ]
    low = math.floor(min(powers, default=0))
    high = max(math.ceil(max(powers, default=0)), low + 1)

    def y(power: float) -> float:
        return round(bottom - (power - low) / (high - low) * (bottom - top), 1)

    def height(value: float | None) -> float:
        return bottom + 22 if value == 0 else y(math.log10(value)) if value and value < math.inf else top - 22

    rules = [(y(power), f"1e{power}") for power in range(low, high + 1, (high - low) // 8 + 1)] + [(bottom + 22, "0")]
    rules += [(top - 22, "no value")] * any(height(point.value) < top for point in points)
    parts = [
        f'<path class="rule" d="M{left} {at}H{right}"/><text x="{left - 8}" y="{at + 4}" class="end">{label}</text>'
        for at, label in rules
    ]
    places = [
        (round(left + (number + 0.5) / len(points) * (right - left), 1), height(point.value))
        for number, point in enumerate(points)
    ]
    half, radius = (right - left) / 2 / (len(points) or 1), 3.5 if len(points) < 150 else 2
    bands = [(x, height(point.band)) for point, (x, _) in zip(points, places) if point.band]
    if bands:
        edge = "L".join(f"{x - half:.1f} {at}H{x + half:.1f}" for x, at in bands)
        parts.append(f'<path class="noise" d="M{edge}V{bottom + 22}H{bands[0][0] - half:.1f}"/>')
        parts.append(f'<path class="edge" d="M{edge}"/>')
    parts.append(f'<polyline class="trend" points="{" ".join(f"{x},{at}" for x, at in places)}"/>')
    for point, (x, at) in zip(points, places):
        title = f"<title>{text(point.name)}: {figure(point.value)}</title>"
        parts.append(
            f'<circle class="{"bad" if point.bad else "fine"}" cx="{x}" cy="{at}" r="{radius}">{title}</circle>'
        )
    for point, (x, _) in [pair for pair in zip(points, places) if pair[0].bad][:1]:
        side, shift = ("end", -6) if x > (left + right) / 2 else ("", 6)
        parts.append(f'<path class="mark" d="M{x} 22V{bottom + 22}"/>')
        parts.append(f'<text x="{x + shift}" y="32" class="bad {side}">{text(point.name[-70:])}</text>')
    every = len(points) // (_MOST_NAMES + 1) + 1
    for point, (x, _) in list(zip(points, places))[every // 2 :: every]:
        name = point.name if len(point.name) <= _LONGEST_NAME else "…" + point.name[1 - _LONGEST_NAME :]
        parts.append(f'<text class="end" transform="translate({x + 3} {bottom + 36}) rotate(-40)">{text(name)}</text>')
    parts += _legend(chart, bool(bands), left, right)
    return f'<svg viewBox="0 0 1000 {bottom + 160}" role="img">{"".join(parts)}</svg>'


def _legend(chart: Chart, banded: bool, left: int, right: int) -> list[str]:
    keys = [("fine", chart.fine), ("bad", chart.bad), *[("noise", "noise band")] * banded]
    parts, x = [f'<text x="{right}" y="11" class="end">{len(chart.points)} tensors, in order</text>'], left
    for kind, meaning in keys:
        parts.append(f'<rect class="{kind}" x="{x}" y="2" width="10" height="10" rx="{5 * (kind != "noise")}"/>')
        parts.append(f'<text x="{x + 15}" y="11">{meaning}</text>')
        x += 35 + 7 * len(meaning)
    return ['<g class="legend">', *parts, "</g>"]


def histogram(caption: str, bars: Histogram, line: Histogram | None = None) -> str:
    """Counts are on a logarithmic scale, so that a single outlier shows."""
    most = math.log1p(max(1, *(each.counts.max() for each in (bars, line or bars))))

    def outline(counts: Array) -> str:
        steps = (f"V{130 - 125 * math.log1p(count) / most:.1f}h{320 / len(counts):.2f}" for count in counts)
        return f"M0 130{''.join(steps)}V130"

    return (
        f'<figure><figcaption>{caption}, log count</figcaption><svg viewBox="0 0 320 150" role="img">'
        f'<path class="bars" d="{outline(bars.counts)}"/>'
        + (f'<path class="outline" d="{outline(line.counts)}"/>' if line else "")
        + f'<text y="146">{bars.low:.3g}</text><text x="320" y="146" class="end">{bars.high:.3g}</text></svg></figure>'
    )


def heat_map(caption: str, where: HeatMap, shape: Index) -> str:
    finite = np.isfinite(where.cells)
    most = where.cells[finite].max(initial=0)
    level = np.where(finite, where.cells, 0) / (most or 1) * (len(_RAMP) - 1)
    pixels = np.stack([np.interp(level, range(len(_RAMP)), channel) for channel in _RAMP.T], axis=-1)
    pixels[~finite] = _NOT_FINITE
    down, across = figure(shape[: where.split] or (1,)), figure(shape[where.split :] or (1,))
    key = f"{down} down, {across} across; darkest is {most:.3g}" + ("" if finite.all() else "; red is NaN or inf")
    source = base64.b64encode(_png(pixels.astype(np.uint8))).decode()
    return (
        f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="data:image/png;base64,{source}">'
        f"<small>{key}</small></figure>"
    )


def _png(pixels: Array) -> bytes:
    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
