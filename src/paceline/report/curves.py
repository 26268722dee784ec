"""The charts of a report. With several runs, each has one colour throughout."""

import math
from collections.abc import Iterator, Sequence

from paceline.report.chart import COLOURS, Series, chart_html
from paceline.report.history import History
from paceline.report.markup import Markup, card, note

PALE = "Bold lines are validation, and pale ones training."


def _chart_card(
    title: str, series: Sequence[Series], x_title: str, y_title: str, marks: Sequence[float], *notes: str
) -> Iterator[Markup]:
    """Nothing, if there is nothing to draw."""
    if shown := [one for one in series if any(math.isfinite(x + y) for x, y in one.points)]:
        from_zero = y_title not in ("loss", "top-1, %")
        yield card(
            title, chart_html(shown, x_title, y_title, y_from_zero=from_zero, marks=marks), map(note, notes)
        )


def _time_unit(runs: Sequence[History]) -> tuple[str, int]:
    longest = max((run.seconds for run in runs if math.isfinite(run.seconds)), default=0)
    return ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 300 else ("seconds", 1)


def _marks(runs: Sequence[History], clock: str = "epoch", per_unit: int = 1) -> list[float]:
    return [getattr(one, clock) / per_unit for one in runs[0].restarts] if len(runs) == 1 else []


def learning_cards(runs: Sequence[History]) -> Iterator[Markup]:
    clocks = (("epoch", "epoch", "epochs", 1), ("seconds", "time", *_time_unit(runs)))
    for figure, title, y_title, scale in (("top1", "Accuracy", "top-1, %", 100), ("loss", "Loss", "loss", 1)):
        for clock, by, x_title, per_unit in clocks:
            series = []
            for colour, run in enumerate(runs):
                train, val = (
                    [(getattr(one, clock) / per_unit, getattr(one, figure) * scale) for one in readings]
                    for readings in (run.train, run.val)
                )
                if len(runs) == 1:
                    series += [Series("training", train, 0), Series("validation", val, 1)]
                else:
                    series += [Series("" if val else run.name, train, colour, faint=True)]
                    series += [Series(run.name, val, colour)]
            notes = [PALE] * (len(runs) > 1)
            yield from _chart_card(
                f"{title} by {by}", series, x_title, y_title, _marks(runs, clock, per_unit), *notes
            )


def pace_cards(runs: Sequence[History]) -> Iterator[Markup]:
    several, marks = len(runs) > 1, _marks(runs)
    rates = [Series(run.name * several, run.rates, colour) for colour, run in enumerate(runs)]
    yield from _chart_card("Learning rate", rates, "epochs", "rate", marks)
    if several:
        speeds = [Series(run.name, run.speeds, colour) for colour, run in enumerate(runs)]
        yield from _chart_card("Speed", speeds, "epochs", "images/s", marks)
    else:
        hosts = runs[0].slowest_hosts(COLOURS)
        speeds = [Series(host.name, host.speeds, colour) for colour, host in enumerate(hosts)]
        yield from _chart_card("Speed per host", speeds, "epochs", "images/s", marks)
