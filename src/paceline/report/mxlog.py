"""Reading the log of an MXNet training script: one worker's, or the merged output of several.

MXNet's lines don't say which worker wrote them. Unless something has labelled them, the workers are counted by
how often a line repeats. As in MXNet's parse_log.py, the figures of repeated lines are averaged.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.errors import InputError
from paceline.report.figures import ratio
from paceline.report.history import History, Host, Reading, Restart, sampling_stride
from paceline.report.private import shareable

MAX_LINE = 2**14
# A file with no line of MXNet's in so many characters is something else, and isn't read to its end.
MAX_PREAMBLE = 2**24
_NUMBER = r"[-+]?(?:\d{1,40}(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)(?![\d,.])"
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# Workers that share a pipe may write into one line, so a line can hold several of these.
_EVENT = re.compile(
    rf"""Epoch\[(?P<epoch>\d{{1,9}})\]\s+(?:
        Batch\s*\[(?:\d+-)?(?P<batch>\d{{1,12}})\]\s+Speed:\s+(?P<speed>{_NUMBER})\s+samples/sec
            (?P<metrics>(?:\s+[\w-]+={_NUMBER})*)
        | (?P<name>(?:Train|Validation)-[\w-]{{1,80}}|Time\s+cost)=(?P<value>{_NUMBER}))
    | Update\[(?P<update>\d+)\]:\s+Change\s+learning\s+rate\s+to\s+(?P<rate>{_NUMBER})
    | start\s+with\s+arguments\s+Namespace\((?P<settings>(?:'[^']*'|"[^"]*"|\([^()]*\)|[^()'"])*+)""",
    re.VERBOSE,
)
_SETTING = re.compile(r"""\b(\w+)=(?:u?'([^']*)'|"([^"]*)"|(\[[^\]]*\]|\([^)]*\)|[^,]*))""")
# The labels of older MXNet releases, Paceline's launcher, mpirun --tag-output and srun --label.
_LABEL = re.compile(r"(Node\[\d+\])|^\[(?!\d+:)([\w.-]+:\d+)\] |^\[\d+,(\d+)\]<std|^ *(\d+): ")
# A last line that was cut short has fewer decimals than MXNet prints.
_TORN_END = re.compile(
    r"(?<=cost=)\d+\.?\d{0,2}$|(?<!cost=)(?<==)\d+\.?\d{0,5}$|(?<=rate to )[\d.]+(e-?\d?)?$"
)
LOSSES = ("cross-entropy", "nll-loss", "loss")

Figures = dict[str, float]


@dataclass
class _Epoch:
    # By batch, what each worker reported, with its label if it has one.
    reports: dict[int, list[tuple[str, Figures]]] = field(default_factory=lambda: defaultdict(list))
    # Such as Train-accuracy and Time, with a value from each worker.
    totals: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    last_batch: int = 0

    def total(self, *names: str) -> float:
        return _mean(value for name in names for value in self.totals.get(name, ()))


@dataclass
class _Attempt:
    settings: dict[str, str] = field(default_factory=dict)
    epochs: dict[int, _Epoch] = field(default_factory=lambda: defaultdict(_Epoch))
    # How many workers said that they had started before any of them reported.
    openings: int = 0

    @property
    def workers(self) -> int:
        epochs = self.epochs.values()
        reports = [rows for epoch in epochs for rows in epoch.reports.values()]
        if labels := {label for rows in reports for label, _ in rows if label}:
            return len(labels)
        repeats = [*map(len, reports), *(len(values) for e in epochs for values in e.totals.values())]
        return max(statistics.multimode(repeats), default=1)


def _mean(values: Iterable[float]) -> float:
    values = list(values)
    return ratio(sum(values), len(values))


def _mean_speed(speeds: Iterable[float]) -> float:
    """Reports cover equal numbers of samples, so it is their times that are averaged."""
    return ratio(1, _mean(1 / speed for speed in speeds if speed > 0))


def _events(path: Path) -> Iterator[re.Match[str]]:
    # Progress bars and C++ libraries leave stray bytes in a log, which must not spoil its other lines.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        patience: float = MAX_PREAMBLE
        while patience > 0 and (line := file.readline(MAX_LINE)):
            patience -= len(line)
            if "\x1b" in line:
                line = _COLOUR.sub("", line)
            for event in _EVENT.finditer(line if line.endswith("\n") else _TORN_END.sub("", line)):
                patience = math.inf
                yield event


class _Log:
    """A log's figures, sorted into the attempts at the run: its start, and each time that it was resumed."""

    def __init__(self, stride: int) -> None:
        self._stride, self._current = stride, _Attempt()
        self.attempts = [self._current]
        # For each change of the learning rate: the epoch and batch last seen, and the new rate.
        self.changes: dict[str, tuple[int, float, float]] = {}
        self._seen: tuple[int, float] = (0, 0)

    def add(self, event: re.Match[str]) -> None:
        if event["update"]:
            self.changes.setdefault(event["update"], (*self._seen, float(event["rate"])))
        elif not event["epoch"]:
            self._start({name: "".join(value) for name, *value in _SETTING.findall(event["settings"])})
        elif event["name"]:
            self._seen = (int(event["epoch"]), math.inf)
            totals = self._current.epochs[self._seen[0]].totals
            totals[event["name"].split()[0]].append(float(event["value"]))
        else:
            self._seen = number, batch = int(event["epoch"]), int(event["batch"])
            epoch = self._current.epochs[number]
            epoch.last_batch = max(epoch.last_batch, batch)
            # The sample is chosen by position, so that it has the same reports of every worker.
            if hash(self._seen) % self._stride == 0:
                pairs = (word.removeprefix("Train-").split("=") for word in event["metrics"].split())
                figures = {name: float(text) for name, text in pairs} | {"speed": float(event["speed"])}
                label = _LABEL.search(event.string, 0, event.start())
                epoch.reports[batch].append(("".join(label.groups("")) if label else "", figures))

    def _start(self, settings: dict[str, str]) -> None:
        """The start of another worker of a known attempt, or of a new attempt."""
        if self._current.epochs:
            # Logs that were joined end to end open one worker at a time, and share the epoch that they load.
            peers = [
                attempt
                for attempt in self.attempts
                if "dist" in settings.get("kv_store", "")
                and attempt.openings == 1
                and attempt.settings.get("load_epoch") == settings.get("load_epoch")
            ]
            if peers:
                self._current = peers[-1]
                return
            self._current = _Attempt()
            self.attempts.append(self._current)
        self._current.settings = settings
        self._current.openings += 1


def read_log(path: Path) -> History:
    log = _Log(sampling_stride(path))
    for event in _events(path):
        log.add(event)
    if not (attempts := [attempt for attempt in log.attempts if attempt.epochs]):
        raise InputError(
            f"{path} has no training lines such as 'Epoch[0] Batch [20] Speed: ...'. "
            "Give a run folder, or the standard error of an MXNet script, saved as plain UTF-8 text."
        )
    # What an attempt trained again replaces what came before.
    epochs: dict[int, tuple[_Epoch, int]] = {}
    for attempt in attempts:
        first, workers = min(attempt.epochs), attempt.workers
        epochs = {number: kept for number, kept in epochs.items() if number < first}
        epochs |= {number: (attempt.epochs[number], workers) for number in sorted(attempt.epochs)}

    settings = {name: text for name, text in attempts[-1].settings.items() if text not in ("", "None")}
    run = History(path, path.name, "unfinished", shareable(settings), workers=workers)
    if attempts[-1].settings:
        run.devices = workers * len(settings.get("gpus", "").split(","))
    per_epoch = _batches_per_epoch([epoch for epoch, _ in epochs.values()], settings, workers)
    ends = _add_curves(run, epochs, per_epoch)
    _add_speeds(run, epochs, per_epoch)
    if "num_epochs" not in settings:
        run.status = "unknown"
    elif run.epochs >= _setting(settings, "num_epochs"):
        run.status = "finished"
    # In a distributed job it is the servers that log a change, so a log without one proves nothing.
    rate = _setting(attempts[0].settings, "lr")
    for number, batch, new_rate in sorted(log.changes.values()):
        at = number + min(1, batch / per_epoch)
        run.rates += [(run.rates[-1][0] if run.rates else min(epochs), rate), (at, rate), (at, new_rate)]
        rate = new_rate
    if run.rates:
        run.rates.append((run.epochs, rate))
    resumed = [min(attempt.epochs) for attempt in attempts[1:]]
    run.restarts = [Restart(number, ends.get(number - 1, 0.0), math.nan) for number in resumed]
    run.restart_count = len(resumed)
    return run


def _setting(settings: dict[str, str], name: str) -> float:
    return float(settings[name]) if re.fullmatch(_NUMBER, settings.get(name, "")) else math.nan


def _batches_per_epoch(epochs: Sequence[_Epoch], settings: dict[str, str], workers: int) -> float:
    seen = 1 + max(epoch.last_batch for epoch in epochs)
    planned = ratio(_setting(settings, "num_examples"), workers * _setting(settings, "batch_size"))
    # MXNet never checks --num-examples against the data, so a whole epoch in the log is the better witness.
    is_whole = len(epochs) > 1 or "Time" in epochs[0].totals
    return planned if planned > seen and not is_whole else seen


def _add_curves(run: History, epochs: dict[int, tuple[_Epoch, int]], per_epoch: float) -> dict[int, float]:
    """Returns the time at which each epoch ended."""
    ends, clock, seconds = {}, 0.0, math.nan
    for number, (epoch, _) in epochs.items():
        if is_whole := "Time" in epoch.totals:
            seconds = epoch.total("Time")
        elif math.isnan(seconds):
            speed = _mean_speed(figures["speed"] for rows in epoch.reports.values() for _, figures in rows)
            seconds = ratio(per_epoch * _setting(run.settings, "batch_size"), speed)
        curve = []
        for batch, rows in sorted(epoch.reports.items()):
            share = (batch + 1) / per_epoch
            loss = _mean(figures[name] for _, figures in rows for name in LOSSES if name in figures)
            top1 = _mean(figures["accuracy"] for _, figures in rows if "accuracy" in figures)
            curve.append(Reading(number + share, clock + share * seconds, loss, top1))
        share = 1 if is_whole or not epoch.last_batch else (epoch.last_batch + 1) / per_epoch
        run.epochs, run.seconds = number + share, clock + share * seconds
        clock = ends[number] = clock + seconds
        train, val = (
            Reading(
                number + 1, clock, epoch.total(*(f"{p}-{n}" for n in LOSSES)), epoch.total(f"{p}-accuracy")
            )
            for p in ("Train", "Validation")
        )
        run.train += curve or [train]
        if any(name.startswith("Validation") for name in epoch.totals):
            run.val.append(val)
            run.val_top5 = epoch.total("Validation-top_k_accuracy_5")
    return ends


def _add_speeds(run: History, epochs: dict[int, tuple[_Epoch, int]], per_epoch: float) -> None:
    by_host = defaultdict(list)
    for number, (epoch, workers) in epochs.items():
        for batch, rows in sorted(epoch.reports.items()):
            at = number + (batch + 1) / per_epoch
            each = _mean(figures["speed"] for _, figures in rows)
            run.speeds.append((at, each * workers))
            for label, speed in [(label, figures["speed"]) for label, figures in rows if label] or [
                ("", each)
            ]:
                by_host[label].append((at, speed))
    run.speed = _mean_speed(speed for _, speed in run.speeds)
    unlabelled = f"mean of {run.workers} workers" if run.workers > 1 else "worker"
    run.hosts = [
        Host(label or unlabelled, _mean_speed(speed for _, speed in speeds), speeds)
        for label, speeds in sorted(by_host.items())
    ]
