"""The report's line and bar charts, as inline SVG and HTML. Every name in them is escaped."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from statistics import fmean

from launch.report.history import Series

# A line chart's size and margins, in SVG units.
WIDTH = 340
HEIGHT = 170
LEFT = 46
RIGHT = 14
TOP = 8
BOTTOM = 22
MAX_POINTS = 300
FEW_POINTS = 30  # a line with no more points than this shows a marker at each


def line_chart(title: str, lines: Mapping[str, Series], from_zero: bool) -> str:
    """Return a figure of values by step, or an empty string if no line has any.

    A line's colour follows its index in `lines`, so pass an empty series for one that a run lacks.
    With `from_zero`, the vertical axis includes 0. `page.css` has the classes.
    """
    drawn = {
        colour: (name, list(_points(series)))
        for colour, (name, series) in enumerate(lines.items())
        if series.steps
    }
    if not drawn:
        return ""
    all_points = [point for _, points in drawn.values() for point in points]
    steps, values = zip(*all_points, strict=True)
    x_ticks = _ticks(0, max(steps), whole=True)
    y_ticks = _ticks(min(0, *values) if from_zero else min(values), max(values))

    def x(step: float) -> str:
        return f"{LEFT + step / x_ticks[-1] * (WIDTH - LEFT - RIGHT):.1f}"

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
    legend = ""
    for colour, (name, points) in drawn.items():
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        marks.append(f'<polyline class="c{colour}" points="{path}"/>')
        classes = f"c{colour} few" if len(points) <= FEW_POINTS else f"c{colour}"
        marks += [
            f'<circle class="{classes}" cx="{x(step)}" cy="{y(value)}" r="3">'
            f"<title>{escape(name)} at step {step:,}: {short(value)}</title></circle>"
            for step, value in points
        ]
        if len(lines) > 1:
            legend += f'<span class="c{colour}">{escape(name)}</span>'
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}, by step">'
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


def _points(series: Series) -> Iterator[tuple[int, float]]:
    """Yield up to `MAX_POINTS` of (step, value), averaging neighbours to keep the page small."""
    size = -(-len(series.steps) // MAX_POINTS)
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
