"""Line charts, as a part of a page or as an SVG file.

Places in a plot are percentages, so it stretches to any width while its text and lines keep their size.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.report.markup import Markup, join, shorten, tag

Point = tuple[float, float]
# A line with more points is drawn through the means of neighbours.
MAX_POINTS = 300
MAX_DOTS = 40
# As many as chart.css defines.
COLOURS = 10
# Beyond this a difference of two values could overflow.
LARGEST = 1e300


@dataclass(frozen=True)
class Series:
    name: str
    # In the order in which they are joined. A value that isn't finite leaves a gap.
    points: Sequence[Point]
    # A place in the palette; by default the series' own place in the chart.
    colour: int | None = None
    # Thin and pale, for a curve that is background to another of its colour.
    faint: bool = False


def stylesheet(name: str) -> Markup:
    return Markup(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _is_drawn(point: Point) -> bool:
    return abs(point[0]) < LARGEST and abs(point[1]) < LARGEST


def _thin(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= MAX_POINTS:
        return points
    inner, size = points[1:-1], math.ceil(len(points) / MAX_POINTS)
    means = []
    for start in range(0, len(inner), size):
        xs, ys = zip(*(list(filter(_is_drawn, inner[start : start + size])) or [inner[start]]), strict=True)
        means.append((sum(xs) / len(xs), sum(ys) / len(ys)))
    return [points[0], *means, points[-1]]


class _Axis:
    def __init__(self, values: Sequence[float], from_zero: bool, ends_on_tick: bool) -> None:
        low, high = min(values, default=0), max(values, default=1)
        if from_zero or high - low <= 1e-9 * abs(high):
            low, high = min(low, 0), max(high, 0)
        if high - low < 1 / LARGEST:
            high = low + 1
        power = 10.0 ** math.floor(math.log10((high - low) / 6))
        self._step = next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 6)
        first = math.floor(low / self._step + 1e-9)
        last = math.ceil(high / self._step - 1e-9) if ends_on_tick else math.floor(high / self._step + 1e-9)
        self.ticks = [n * self._step for n in range(first, last + 1)]
        self._low, self._high = self.ticks[0], max(high, self.ticks[-1])

    def percent(self, value: float) -> float:
        return round(100 * (value - self._low) / (self._high - self._low), 2)

    def label(self, tick: float) -> str:
        if not tick:
            return "0"
        if self._step < 1e-4 or self._high >= 1e6:
            return f"{tick:.3g}"
        return f"{tick:,.{max(0, -math.floor(math.log10(self._step)))}f}"


def _style(series: Series, place: int) -> str:
    return f"c{(place if series.colour is None else series.colour) % COLOURS}{' faint' * series.faint}"


def _plot(
    series: Sequence[Series], x_title: str, y_title: str, y_from_zero: bool, marks: Sequence[float]
) -> Iterator[Markup]:
    """What fills the plot's box. The labels lie outside it, to the left and below."""
    lines = [_thin(one.points) for one in series]
    drawn = [point for line in lines for point in line if _is_drawn(point)]
    xs = [x for x, _ in drawn]
    across = _Axis(xs, from_zero=2 * min(xs, default=0) <= max(xs, default=0), ends_on_tick=False)
    up = _Axis([y for _, y in drawn], y_from_zero, ends_on_tick=True)

    for tick in up.ticks:
        y = f"{100 - up.percent(tick):g}%"
        yield tag("line", x2="100%", y1=y, y2=y, class_="rule")
        yield tag("text", up.label(tick), x=-7, y=y, dy=4, text_anchor="end")
    for tick in across.ticks:
        x = f"{across.percent(tick):g}%"
        yield tag("text", across.label(tick), x=x, y="100%", dy=18, text_anchor="middle")
    yield tag("text", x_title, x="50%", y="100%", dy=36, text_anchor="middle")
    sideways = tag("text", y_title, y=-52, transform="rotate(-90)", text_anchor="middle")
    yield tag("svg", sideways, y="50%", overflow="visible")
    for place in sorted({across.percent(mark) for mark in marks}):
        if 0 <= place <= 100:
            yield tag("line", x1=f"{place:g}%", x2=f"{place:g}%", y2="100%", class_="mark")

    for place, (one, line) in enumerate(zip(series, lines, strict=True)):
        stretches = [list(points) for is_drawn, points in itertools.groupby(line, _is_drawn) if is_drawn]
        steps = "".join(
            "M" + " ".join(f"{across.percent(x):g},{100 - up.percent(y):.4g}" for x, y in stretch)
            for stretch in stretches
        )
        path = tag("path", tag("title", one.name), d=Markup(steps), class_="line")
        has_dots = len(line) <= MAX_DOTS and not one.faint
        dots = (
            tag(
                "circle",
                tag("title", f"{one.name}: {y:,.5g} at {x:,.5g}"),
                cx=f"{across.percent(x):g}%",
                cy=f"{100 - up.percent(y):.4g}%",
                r=2.5,
            )
            for stretch in stretches
            if has_dots or len(stretch) == 1
            for x, y in stretch
        )
        box = tag("svg", path, viewBox="0 0 100 100", preserveAspectRatio="none", overflow="visible")
        yield tag("g", box, dots, class_=_style(one, place))


def key(name: str, style: str) -> Markup:
    """A name after a swatch of its colour."""
    return tag("span", tag("i", class_=style), name, class_="key")


def chart_html(
    series: Sequence[Series],
    x_title: str,
    y_title: str,
    *,
    y_from_zero: bool = False,
    marks: Sequence[float] = (),
) -> Markup:
    """For a page that has chart.css and page.css. `marks` are places on the x axis, drawn as dashed lines."""
    plot = _plot(series, x_title, y_title, y_from_zero, marks)
    legend = (key(one.name, _style(one, place)) for place, one in enumerate(series) if one.name)
    picture = tag("svg", plot, class_="chart", role="img", aria_label=f"{y_title} against {x_title}")
    return join([tag("div", picture, class_="frame"), tag("div", legend, class_="legend")])


def chart_svg(
    series: Sequence[Series],
    x_title: str,
    y_title: str,
    *,
    title: str = "",
    y_from_zero: bool = False,
    width: int = 720,
    height: int = 400,
) -> str:
    """The text of an .svg file. It brings its own background, light or dark as the reader prefers."""
    left, right, top, row, letter = 76, 24, 48 if title else 20, 20, 7
    legend, x, y = [], left, 0
    for place, one in enumerate(series):
        # A file can't measure its text, so the rows are filled by a generous guess.
        name = shorten(one.name, (width - left - right - 24) // letter)
        if x + 24 + letter * len(name) > width - right:
            x, y = left, y + row
        swatch = tag("path", d=f"M{x},{y - 4}h16", class_="line")
        legend.append(tag("g", swatch, tag("text", name, x=x + 22, y=y), class_=_style(one, place)))
        x += 40 + letter * len(name)
    legend_top = height - 16 - y
    plot = _plot(series, x_title, y_title, y_from_zero, ())
    picture = tag(
        "svg",
        tag("title", title or f"{y_title} against {x_title}"),
        tag("style", stylesheet("chart.css")),
        tag("rect", width="100%", height="100%", rx=8, class_="paper"),
        tag("text", title, x=left, y=28, class_="heading"),
        tag(
            "svg",
            plot,
            x=left,
            y=top,
            width=width - left - right,
            height=max(row, legend_top - 60 - top),
            overflow="visible",
        ),
        tag("g", legend, transform=f"translate(0 {legend_top})"),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        class_="chart",
        role="img",
    )
    return f"{picture}\n"
