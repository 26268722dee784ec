"""The report: one HTML file with no scripts, which asks for nothing from the network."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from paceline import __version__
from paceline.files import atomic
from paceline.report import compare
from paceline.report.chart import key, stylesheet
from paceline.report.curves import learning_cards, pace_cards
from paceline.report.figures import UNKNOWN, duration, figure, ratio, speed
from paceline.report.history import History, Host
from paceline.report.markup import Content, Markup, card, join, note, table, tag
from paceline.report.matrix import confusion_cards

FILE_NAME = "report.html"
# Every report begins so, which tells it from a file that must not be overwritten.
OPENING = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Paceline'
)
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
MAX_ROWS = 32
MAX_SETTINGS = 300
SPLIT_COLOURS = {"Data": "c1", "Compute": "c0", "Network": "c3"}


def may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(len(OPENING)) in (OPENING, "")


def write_page(path: Path, runs: Sequence[History], pictures: Mapping[str, Markup] | None = None) -> None:
    """`pictures` has a card of mistakes for some runs, by name."""
    with atomic(path) as partial:
        partial.write_text(_page(runs, pictures or {}), encoding="utf-8")


def _page(runs: Sequence[History], pictures: Mapping[str, Markup]) -> str:
    several = len(runs) > 1
    title = (
        runs[0].name
        if not several
        else " and ".join(r.name for r in runs)
        if len(runs) == 2
        else f"{len(runs)} runs"
    )
    head = [
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        # Without an icon, a browser asks the page's server for one.
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{title} · Paceline"),
        tag("style", stylesheet("chart.css"), stylesheet("page.css")),
    ]
    summary = "A comparison of training runs" if several else _describe(runs[0])
    body: list[Content] = [
        tag("header", tag("h1", title), tag("p", summary)),
        tag("div", _comparison(runs), class_="cards") if several else _tiles(runs[0]),
        [tag("p", f"{run.name}: " * several, text, class_="alert") for run in runs for text in run.notes],
        _section("Learning", learning_cards(runs)),
        _section("Pace", [*pace_cards(runs), *_hosts(runs), *_restarts(runs)]),
    ]
    for run in runs:
        if run.validation:
            cards = [*confusion_cards(run.validation), pictures.get(run.name, Markup())]
            body.append(_section(f"Classes: {run.name}" if several else "Classes", cards))
    body += [_section("Settings", _settings(runs)), tag("footer", f"Written by Paceline {__version__}")]
    return f'{OPENING} {__version__}">{join(head)}</head>\n{tag("body", body)}</html>\n'


def _section(title: str, cards: Iterable[Markup]) -> Content:
    content = join(cards)
    return content and tag("section", tag("h2", title), tag("div", content, class_="cards"))


def _describe(run: History) -> str:
    network = "-".join(run.settings[name] for name in ("network", "num_layers") if name in run.settings)
    data = run.settings.get("dataset") or run.settings.get("data_train")
    size = f"{run.workers:,} worker{'s' * (run.workers != 1)}"
    if run.devices > run.workers:
        size += f", {run.devices:,.0f} devices"
    status = run.status if run.status != "unknown" else ""
    return " · ".join(filter(None, [status.capitalize(), " on ".join(filter(None, [network, data])), size]))


def _epochs(run: History) -> str:
    return figure(run.epochs, ",.2f").rstrip("0").rstrip(".")


def _tiles(run: History) -> Markup:
    tiles = {
        "Validation top-1": figure(run.last_val.top1, ".2%"),
        "Best top-1": figure(run.best_top1, ".2%"),
        "Validation top-5": figure(run.val_top5, ".2%"),
        "Epochs": _epochs(run),
        "Time": duration(run.seconds),
        "Images/s": speed(run.speed),
        "Restarts": f"{run.restart_count:,}",
    }
    return _definitions({name: text for name, text in tiles.items() if text != UNKNOWN}, "tiles")


def _definitions(values: Mapping[str, str], kind: str) -> Markup:
    return tag(
        "dl", (tag("div", tag("dt", name), tag("dd", text)) for name, text in values.items()), class_=kind
    )


def _comparison(runs: Sequence[History]) -> Iterator[Markup]:
    base, target = compare.baseline(runs), compare.common_top1(runs)
    results, scalings, notes = [], [], []
    for colour, run in enumerate(runs):
        name, scaling = key(run.name, f"c{colour}"), compare.scaling(run, base)
        results.append(
            [
                name,
                figure(run.last_val.top1, ".2%"),
                _epochs(run),
                duration(run.seconds),
                duration(compare.seconds_to(run, target)),
                run.status,
                f"{run.restart_count:,}",
            ]
        )
        scalings.append(
            [
                name,
                figure(scaling.speed_up, ".2f", "x"),
                figure(scaling.efficiency, ".0%"),
                speed(run.speed),
                f"{run.workers:,}",
                figure(run.devices),
            ]
        )
        if differences := compare.other_work(run, base):
            notes.append(
                note(f"{run.name} does other work per image: it differs in {', '.join(differences)}.")
            )
    reached = f"Time to {target:.1%}" if math.isfinite(target) else "Time to top-1"
    yield card(
        "Results",
        table(["Run", "Top-1", "Epochs", "Time", reached, "Status", "Restarts"], results),
        wide=True,
    )
    yield card(
        "Scaling",
        table(["Run", "Speed-up", "Scaling efficiency", "Images/s", "Workers", "Devices"], scalings),
        note(
            f"Speed-up is images per second against {base.name}. "
            "Scaling efficiency is the speed-up divided by the growth in devices."
        ),
        notes,
        wide=True,
    )


def _split(host: Host) -> list[str]:
    if not sum(host.split) > 0:
        return [UNKNOWN] * len(SPLIT_COLOURS) + [""]
    shares = [ratio(seconds, sum(host.split)) for seconds in host.split]
    parts = zip(shares, SPLIT_COLOURS.values(), strict=True)
    bar = tag("div", (tag("i", style=f"width:{share:.1%}", class_=c) for share, c in parts), class_="split")
    return [*(figure(share, ".0%") for share in shares), bar]


def _hosts(runs: Sequence[History]) -> Iterator[Markup]:
    has_split = any(host.split for run in runs for host in run.hosts)
    rows, notes = [], []
    for colour, run in enumerate(runs):
        for host in run.slowest_hosts(MAX_ROWS):
            name = key(f"{run.name}, {host.name}", f"c{colour}") if len(runs) > 1 else host.name
            rows.append([name, speed(host.speed), *_split(host) * has_split])
        if len(run.hosts) > MAX_ROWS:
            notes.append(
                note(f"Of the {len(run.hosts):,} workers of {run.name}, these wait least for others.")
            )
    heads = [*(key(*part) for part in SPLIT_COLOURS.items()), "Share of time"] * has_split
    if rows:
        title = "Where the time went" if has_split else "Hosts"
        yield card(title, table(["Host", "Images/s", *heads], rows, "figures hosts"), notes, wide=True)


def _restarts(runs: Sequence[History]) -> Iterator[Markup]:
    rows = [
        [run.name, figure(one.epoch, ",.2f"), duration(one.seconds), duration(one.lost_s)]
        for run in runs
        for one in run.restarts[-MAX_ROWS:]
    ]
    if rows:
        yield card(
            "Restarts",
            table(["Run", "Resumed from epoch", "Time into the run", "Time lost"], rows),
            note(
                f"Each time that a run was resumed or extended, up to its last {MAX_ROWS}. "
                "The charts leave out the time lost, and for a single run mark these places with dashed lines."
            ),
            wide=True,
        )


def _settings(runs: Sequence[History]) -> Iterator[Markup]:
    known = [run for run in runs if run.settings]
    names = list(dict.fromkeys(name for run in known for name in run.settings))[:MAX_SETTINGS]
    values = {name: [run.settings.get(name, UNKNOWN) for run in known] for name in names}
    if rows := [[name, *texts] for name, texts in values.items() if len(set(texts)) > 1]:
        yield card("Differences", table(["Setting", *(run.name for run in known)], rows, "words"), wide=True)
    if same := {name: texts[0] for name, texts in values.items() if len(set(texts)) == 1}:
        yield card(
            "In common" if len(known) > 1 else known[0].name, _definitions(same, "settings"), wide=True
        )
