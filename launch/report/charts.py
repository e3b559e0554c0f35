"""The report's line and bar charts, as inline SVG and HTML. Every name in them is escaped."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from launch.report.history import Curve, Series

# A line chart's size and margins, in SVG units.
WIDTH = 340
HEIGHT = 170
LEFT = 46
RIGHT = 18
TOP = 8
BOTTOM = 22
MAX_POINTS = 300
COLOURS = 10  # as many as `page.css` has
FEW_POINTS = 30  # a line with no more points than this shows a marker at each


class _Point(NamedTuple):
    x: float
    y: float
    text: str  # shown when the pointer is on it


def line_chart(
    title: str,
    lines: Mapping[str, Series],
    from_zero: bool,
    marked_step: int | None = None,
    *,
    unit: str = "step",
    has_legend: bool = True,
) -> str:
    """Return a figure of values by step, or an empty string if no line has any.

    A line's colour follows its index in `lines`, so pass an empty series for one that a run lacks.
    With `from_zero`, the vertical axis includes 0. `page.css` has the classes.
    """
    # Many lines get fewer points each, which keeps the page small.
    most = min(MAX_POINTS, 3 * MAX_POINTS // max(len(lines), 1))
    drawn = {
        name: [_Point(x, y, f"at {unit} {x:,}: {short(y)}") for x, y in _points(series, most)]
        for name, series in lines.items()
    }
    if not any(drawn.values()):
        return ""
    steps, values, _ = zip(*chain(*drawn.values()), strict=True)
    x_ticks = _ticks(0, max(marked_step or 0, *steps), whole=True)
    y_ticks = _ticks(min(0, *values) if from_zero else min(values), max(values))
    guide = [] if marked_step is None else [(marked_step, y_ticks[n]) for n in (0, -1)]
    return _figure(title, f"by {unit}", drawn, x_ticks, y_ticks, guide, has_legend)


def calibration_chart(title: str, curves: Mapping[str, Curve], has_legend: bool = True) -> str:
    """Return a figure of what was observed by what was predicted, or "" if no curve has points.

    Those of a calibrated model lie on the diagonal.
    """
    drawn = {
        name: [_Point(x, y, f"predicts {short(x)}, and has {short(y)}") for x, y in curve]
        for name, curve in curves.items()
    }
    values = [value for curve in curves.values() for point in curve for value in point]
    if not values:
        return ""
    ticks = _ticks(min(values), max(values))
    diagonal = [(ticks[n], ticks[n]) for n in (0, -1)]
    return _figure(title, "observed by predicted", drawn, ticks, ticks, diagonal, has_legend)


def legend(names: Iterable[str]) -> str:
    """Return each line's name behind its colour. An empty name only takes up a colour."""
    spans = (f'<span class="c{n}">{escape(name)}</span>' for n, name in enumerate(names) if name)
    return " ".join(spans)


def _figure(
    title: str,
    axes: str,
    lines: Mapping[str, list[_Point]],
    x_ticks: list[float],
    y_ticks: list[float],
    guide: Sequence[tuple[float, float]],
    has_legend: bool,
) -> str:
    """Draw lines over a grid. `guide` has the two ends of a dashed line, or nothing."""

    def x(value: float) -> str:
        from_left = (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])
        return f"{LEFT + from_left * (WIDTH - LEFT - RIGHT):.1f}"

    def y(value: float) -> str:
        from_top = (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0])
        return f"{TOP + from_top * (HEIGHT - TOP - BOTTOM):.1f}"

    marks = [
        f'<path class="grid" d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{short(tick)}</text>'
        for tick in y_ticks
    ]
    marks += [
        f'<text x="{x(tick)}" y="{HEIGHT - 5}" text-anchor="middle">{short(tick)}</text>'
        for tick in x_ticks
    ]
    if guide:
        ends = " ".join(f"{x(a)} {y(b)}" for a, b in guide)
        marks.append(f'<path class="guide" d="M{ends}"/>')
    for colour, (name, points) in enumerate(lines.items()):
        if not points:
            continue
        path = " ".join(f"{x(point.x)},{y(point.y)}" for point in points)
        marks.append(f'<polyline class="c{colour}" points="{path}"/>')
        classes = f"c{colour} few" if len(points) <= FEW_POINTS else f"c{colour}"
        marks += [
            f'<circle class="{classes}" cx="{x(point.x)}" cy="{y(point.y)}" r="3">'
            f"<title>{escape(name)} {point.text}</title></circle>"
            for point in points
        ]
    names = [name if points else "" for name, points in lines.items()]
    key = legend(names) if has_legend and len(lines) > 1 else ""
    return (
        f"<figure><figcaption>{escape(title)} {key}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}, {axes}">'
        f"{''.join(marks)}</svg></figure>"
    )


def bar_chart(title: str, bars: Mapping[str, float]) -> str:
    """Return a figure of bars, the longest first. Those too short to see are left out."""
    longest = max(bars.values(), default=0)
    rows = "".join(
        f'<span>{escape(name)}</span><i style="width:{100 * value / longest:.1f}%"></i>'
        f"<span>{value:,.2f}</span>"
        for name, value in sorted(bars.items(), key=lambda bar: -bar[1])
        if value > longest / 200
    )
    caption = f"<figcaption>{escape(title)}</figcaption>"
    return f'<figure>{caption}<div class="bars">{rows}</div></figure>' if rows else ""


def short(value: float) -> str:
    """Format a number with four digits and a suffix, as in 1.234M."""
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"


def _points(series: Series, most: int) -> Iterator[tuple[int, float]]:
    """Yield up to `most` of (step, value), averaging neighbours to keep the page small."""
    size = -(-len(series.steps) // most) or 1
    for start in range(0, len(series.steps), size):
        yield series.steps[start : start + size][-1], fmean(series.values[start : start + size])


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Return about five round numbers, from at most `low` to at least `high`.

    With `whole`, they are integers.
    """
    span = max(high - low, abs(high) / 100) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * 5 >= span)
    if whole:
        step = max(step, 1)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [n * step for n in range(first, last + 1)]
