"""Reading a run folder, in whatever state its run left it."""

import itertools
import json
import math
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.files import read_text
from paceline.report import confusions
from paceline.report.figures import ratio
from paceline.report.history import History, Host, Reading, Restart, Validation, sampling_stride
from paceline.report.private import shareable, without_paths

FORMAT_VERSION = 1
SPLIT = ("data_s", "compute_s", "network_s")
# A smaller step between the wall clock and the run's own clock is jitter.
MIN_GAP_S = 0.25
# What reading a value of the wrong shape raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
Record = dict[str, Any]


def read_folder(folder: Path) -> History:
    if not (folder / "metrics.jsonl").is_file():
        inner = [path.parent for path in itertools.islice(folder.glob("*/metrics.jsonl"), 1)]
        remedy = f"Name the runs in it, such as {inner[0]}." if inner else "Give the --out of a training run."
        raise InputError(f"{folder} is not a run folder: it has no metrics.jsonl. {remedy}")
    run = History(folder, folder.resolve().name, "unfinished")
    _add_table(run, "config.toml", tomllib.loads, _add_settings)
    _add_metrics(run, _read_records(run))
    _add_table(run, "summary.json", json.loads, _add_summary)
    _add_table(run, confusions.FILE_NAME, json.loads, _add_confusions)
    return run


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _add_table(
    run: History, name: str, parse: Callable[[str], Record], add: Callable[[History, Record], None]
) -> None:
    """A report can do without any of these files."""
    if not (path := run.path / name).exists():
        return
    try:
        table = parse(read_text(str(path), "run's file"))
        if not (is_newer := table.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION):
            add(run, table)
    except MALFORMED:
        run.notes.append(f"{name} can't be read, and was left out.")
        return
    if is_newer:
        raise InputError(f"{path} was written by a newer Paceline. Upgrade to read it.")


def _add_settings(run: History, settings: Record) -> None:
    run.settings = shareable(settings)


def _add_summary(run: History, summary: Record) -> None:
    run.status, run.workers = str(summary["status"]), int(summary["workers"])
    run.speed = _number(summary["samples_per_second"]) or run.speed
    run.seconds, run.devices = _number(summary["seconds"]), _number(summary.get("device_processes"))
    run.restart_count = int(summary["restarts"])
    if error := summary.get("error"):
        run.notes.append(f"The run failed: {without_paths(error)}")
    for name, what in (("skipped_images", "Damaged images"), ("skipped_steps", "Steps that overflowed")):
        if summary.get(name):
            run.notes.append(f"{what} were skipped: {summary[name]:,}.")


def _add_confusions(run: History, table: Record) -> None:
    names, found = list(map(str, table["class_names"])), confusions.Confusions.from_json(table)
    labels = {label for pair in found.pairs for label in pair}
    labels |= {label for mistake in found.worst for label in (mistake.label, mistake.predicted)}
    counts = [*found.pairs.values(), *(mistake.image + 1 for mistake in found.worst)]
    if not all(type(n) is int and 0 <= n < len(names) for n in labels) or min(counts, default=1) < 1:
        raise ValueError("out of range")
    if found.pairs:
        run.validation = Validation(int(table["step"]), names, found)


def _sampled_lines(path: Path) -> Iterator[bytes]:
    stride, reports = sampling_stride(path), itertools.count()
    with open(path, "rb") as file:
        for line in file:
            if not line.startswith(b'{"kind": "train"') or next(reports) % stride == 0:
                yield line


def _checked(raw: Record) -> Record:
    """The record with every figure as a float."""
    record: Record = {name: float(raw[name]) for name in ("epoch", "batch", "time")}
    if not all(map(math.isfinite, record.values())):
        raise ValueError("no position")
    for name in ("date", "count", "loss", "top1", "top5", "lr", "seconds", "samples_per_second"):
        record[name] = _number(raw.get(name))
    record["workers"] = [
        (f"{one['host']}:{place}", _number(one.get("samples_per_second")), *(float(one[n]) for n in SPLIT))
        for place, one in enumerate(raw.get("workers", ()))
    ]
    return record | {"kind": str(raw["kind"])}


def _read_records(run: History) -> list[Record]:
    records, damaged = [], 0
    for line in _sampled_lines(run.path / "metrics.jsonl"):
        try:
            records.append(_checked(json.loads(line)))
        except MALFORMED:
            # A last line without its end is being written, or its run was killed. Nothing is amiss.
            damaged += line.endswith(b"\n") and not line.isspace()
    if damaged:
        run.notes.append(f"Lines of metrics.jsonl that can't be read were left out: {damaged:,}.")
    return records


def _batches_per_epoch(records: Sequence[Record], num_examples: str) -> float:
    most = max(1, *(record["batch"] for record in records))
    first = records[0]
    if first["epoch"] != records[-1]["epoch"] or not num_examples.isdecimal() or not first["count"] > 0:
        return most
    # No epoch is known to be whole, but the first report gives the size of a batch.
    return max(most, math.ceil(int(num_examples) * first["batch"] / first["count"]))


def _add_metrics(run: History, records: Sequence[Record]) -> None:
    if not records:
        run.notes.append("The run has reported no figures.")
        return
    per_epoch = _batches_per_epoch(records, run.settings.get("num_examples", ""))
    kinds: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        record["at"] = record["epoch"] + record["batch"] / per_epoch
        kinds[record["kind"]].append(record)
    reports, epochs = kinds["train"], kinds["epoch"] + kinds["read"]
    run.train, run.val = (
        [Reading(r["at"], r["time"], r["loss"], r["top1"]) for r in kinds[kind]] for kind in ("train", "val")
    )
    run.rates = [(r["at"], r["lr"]) for r in reports]
    run.speeds = [(r["at"], r["samples_per_second"]) for r in reports or epochs]
    run.epochs, run.seconds = records[-1]["at"], records[-1]["time"]
    run.val_top5 = kinds["val"][-1]["top5"] if run.val else math.nan

    # The epochs' totals are exact even where the reports are a sample.
    done = epochs[-1]["at"] if epochs else -math.inf
    totals = epochs + [r for r in reports if r["at"] > done]
    run.speed = ratio(sum(r["count"] for r in totals), sum(r["seconds"] for r in totals))
    run.hosts = _hosts(totals, reports or epochs)
    run.workers = len(totals[-1]["workers"]) if totals else 1
    run.restarts = _restarts(records)
    run.restart_count = len(run.restarts)


def _hosts(totals: Sequence[Record], reports: Sequence[Record]) -> list[Host]:
    """A job that was regrouped has all the hosts that it ever had."""
    speeds, stretches = defaultdict(list), defaultdict(list)
    for record in reports:
        for name, speed, *_ in record["workers"]:
            speeds[name].append((record["at"], speed))
    for record in totals:
        for name, speed, *split in record["workers"]:
            stretches[name].append((speed * sum(split), *split))
    hosts = []
    for name, rows in stretches.items():
        samples, *split = map(sum, zip(*rows, strict=True))
        hosts.append(Host(name, ratio(samples, sum(split)), speeds[name], tuple(split)))
    return hosts


def _restarts(records: Sequence[Record]) -> list[Restart]:
    """A run's own clock stands still between its attempts, so each one puts it further behind the date."""
    # The least lag from each record on, since a process that was held up lags for one record only.
    lags = list(itertools.accumulate((r["date"] - r["time"] for r in reversed(records)), min))[::-1]
    return [
        Restart(record["at"], record["time"], after - before)
        for record, (before, after) in zip(records, itertools.pairwise(lags), strict=False)
        if after - before > MIN_GAP_S
    ]
