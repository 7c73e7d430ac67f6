"""A run's ratios as one SVG: a row for each case, a mark for each contender, on a logarithmic axis."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from devaddr.cli.bench.measure import Options

_WIDTH, _MARGIN, _LABELS, _ROW, _LETTER = 860, 24, 215, 17, 6.8
_LONGEST_LABEL = 26
# Shapes tell contenders apart where colours do not.
_SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M-4-4h8v8h-8z",
    "M0-5.5 5 4H-5z",
    "M0-5.5 5.5 0 0 5.5-5.5 0z",
    "M0 5.5 5-4H-5z",
)
_COLOURS = ("#3b8fd9", "#e8743b", "#19a979", "#9a7fd1", "#d6569b", "#b5a126", "#8b949e")
_USUAL = {"numpy": 0, "torch": 1, "onednn": 2, "cupy": 2, "memcpy": 3}
# It has its own background, so it is legible even where the page's theme is not the system's.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --rule: #d8dee4; --band: #f3f5f7 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1; --rule: #30363d; --band: #161b22 }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.title { font-size: 15px; font-weight: 600 }
.faint { fill: var(--faint) }
.paper { fill: var(--paper) }
.band { fill: var(--band) }
.rule { stroke: var(--rule) }
.even { stroke: var(--ink) }
"""


def draw(records: Mapping[str, Any], machine: Mapping[str, Any], options: Options) -> str:
    ratios = [
        ratio for record in records.values() for case in record["cases"].values() for ratio in case["ratios"].values()
    ]
    low, high = math.floor(math.log2(min([0.5, *ratios]))), math.ceil(math.log2(max([2, *ratios])))

    def x(ratio: float) -> float:
        return round(_LABELS + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LABELS - 2 * _MARGIN), 1)

    step = math.ceil((high - low) / 12)
    ticks = [2.0**power for power in range(low, high + 1) if power % step == 0]
    about = "{processor}, {simd}, threads: {threads}".format(**machine)
    parts = [
        _text(_MARGIN, 32, "Their time over devaddr's: right of 1x, devaddr is faster", "title"),
        _text(_MARGIN, 51, about + ("; a quick run, whose times mean little" if options.quick else ""), "faint"),
    ]
    top = 86
    for suite, record in records.items():
        parts += _panel(suite, record["cases"], top, x, ticks)
        top += _ROW * len(record["cases"]) + 62
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {top - 18}" role="img">\n'
        f"<title>devaddr bench</title>\n<style>{_STYLE}</style>\n"
        '<rect class="paper" width="100%" height="100%" rx="8"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _panel(
    suite: str, cases: Mapping[str, Any], top: int, x: Callable[[float], float], ticks: list[float]
) -> Iterator[str]:
    looks: dict[str, int] = {}
    names = list(dict.fromkeys(other for case in cases.values() for other in case["ratios"]))
    for other in sorted(names, key=lambda name: name not in _USUAL):
        looks[other] = _USUAL.get(other, min(set(range(len(names))) - set(looks.values())))
    yield _text(_MARGIN, top, suite, "title")
    left: float = _LABELS
    for other in names:
        yield _mark(left + 5, top - 4, looks[other], other) + _text(left + 15, top, other)
        left += 34 + _LETTER * len(other)
    top += 10
    bottom = top + _ROW * len(cases)
    for y in range(top, bottom, 2 * _ROW):
        yield f'<rect class="band" x="{_MARGIN}" y="{y}" width="{_WIDTH - 2 * _MARGIN}" height="{_ROW}"/>'
    for tick in ticks:
        yield f'<path class="{"even" if tick == 1 else "rule"}" d="M{x(tick)} {top}V{bottom}"/>'
        yield _text(x(tick), bottom + 15, f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}", "faint", "middle")
    for y, (name, case) in zip(range(top, bottom, _ROW), cases.items()):
        yield _text(_MARGIN + 4, y + 13, name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :])
        for other, ratio in case["ratios"].items():
            yield _mark(x(ratio), y + _ROW / 2, looks[other], f"{name}, {other}: {ratio:.2f}x")


def _mark(x: float, y: float, look: int, title: str) -> str:
    shape, colour = _SHAPES[look % len(_SHAPES)], _COLOURS[look % len(_COLOURS)]
    place = f"translate({x:g} {y:g})"
    return f'<path transform="{place}" d="{shape}" fill="{colour}"><title>{html.escape(title)}</title></path>'


def _text(x: float, y: float, words: str, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" class="{kind}" text-anchor="{anchor}">{html.escape(words)}</text>'
