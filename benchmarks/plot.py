"""Plots the results as an SVG: a bar for each ratio on a logarithmic axis, with a mark at its target."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.common import Result

_LEFT, _PER_DECADE, _ROW, _WIDTH = 330, 130, 34, 920
_MIN_RATIO = 0.05


def plot(results: Sequence[Result]) -> str:
    bottom = _ROW * len(results) + 10
    shapes = [f'<rect width="{_WIDTH}" height="{bottom + 50}" fill="white"/>']
    for tick in (0.1, 0.3, 1, 3, 10, 30, 100):
        shapes.append(f'<path d="M{_x(tick)} 5V{bottom}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for number, result in enumerate(results):
        top, colour = 12 + _ROW * number, "#3b6ea5" if result.met else "#c0504d"
        bound = "at least" if result.higher_is_better else "at most"
        shapes += [
            f'<text x="{_LEFT - 10}" y="{top + 14}" text-anchor="end">{escape(result.name)}</text>',
            f'<path d="M{_LEFT} {top + 10}H{_x(result.ratio)}" stroke="{colour}" stroke-width="20"/>',
            f'<path d="M{_x(result.target)} {top - 3}v26" stroke="black" stroke-width="2"/>',
            f'<text x="{_x(max(result.ratio, result.target)) + 8}" y="{top + 14}">'
            f"{result.ratio:.3g} ({bound} {result.target:g}{'' if result.met else ': missed'})</text>",
        ]
    legend = "Ratio to the baseline, on a logarithmic axis. The black mark is the target."
    shapes.append(f'<text x="{_LEFT}" y="{bottom + 38}">{legend}</text>')
    frame = f'viewBox="0 0 {_WIDTH} {bottom + 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _x(ratio: float) -> int:
    return round(_LEFT + _PER_DECADE * math.log10(max(ratio, _MIN_RATIO) / _MIN_RATIO))
