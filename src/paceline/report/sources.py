"""From the paths that a user gives to runs with distinct names."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from paceline.errors import InputError
from paceline.report.chart import COLOURS
from paceline.report.history import History
from paceline.report.mxlog import read_log
from paceline.report.runfolder import read_folder


def read_runs(paths: Sequence[str]) -> list[History]:
    if len(paths) > COLOURS:
        raise InputError(
            f"a report compares up to {COLOURS} runs, and {len(paths)} were given. Choose fewer."
        )
    runs = [_read(Path(path)) for path in paths]
    # Runs of the same name are told apart by the folder above, or else by number.
    for rename in (
        lambda run, _: f"{run.path.resolve().parent.name}/{run.name}",
        lambda run, n: f"{run.name} ({n})",
    ):
        counts = Counter(run.name for run in runs)
        for number, run in enumerate(runs, 1):
            if counts[run.name] > 1:
                run.name = rename(run, number).lstrip("/")
    return runs


def _read(path: Path) -> History:
    try:
        if path.name in ("metrics.jsonl", "summary.json") and path.is_file():
            path = path.parent
        return read_folder(path) if path.is_dir() else read_log(path)
    except OSError as error:
        raise InputError(
            f"can't read {error.filename or path}: {error.strerror}. Give a run folder or an MXNet log."
        ) from None
