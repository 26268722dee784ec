"""A run's running totals. They go into checkpoints, so a resumed run reports as an unbroken one would."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from paceline.report.records import Outcome, Position, Score, Window, side_by_side


class Ledger:
    def __init__(self, workers: int) -> None:
        self.outcome = Outcome()
        # Per worker: since the last report, and since the start of the epoch.
        self._unreported = self._epoch = [Window()] * workers

    def add(self, workers: Sequence[Window], epoch: int, batch: int, step: int) -> None:
        job = side_by_side(workers)
        self._unreported = [before + new for before, new in zip(self._unreported, workers, strict=True)]
        self._epoch = [before + new for before, new in zip(self._epoch, workers, strict=True)]
        self.outcome.trained += job
        self.outcome.at = Position(epoch, batch, step, self.outcome.at.samples + job.score.count)

    @property
    def has_unreported(self) -> bool:
        return any(window.score.count for window in self._unreported)

    def take_window(self) -> list[Window]:
        windows, self._unreported = self._unreported, [Window()] * len(self._unreported)
        return windows

    def take_epoch(self) -> list[Window]:
        windows, self._epoch = self._epoch, [Window()] * len(self._epoch)
        return windows

    def to_json(self) -> dict[str, Any]:
        windows = {"unreported": self._unreported, "epoch": self._epoch}
        return dataclasses.asdict(self.outcome) | {k: [w.to_json() for w in ws] for k, ws in windows.items()}

    def load(self, saved: dict[str, Any]) -> None:
        self.outcome.at = Position(**saved["at"])
        self.outcome.trained = Window.from_json(saved["trained"])
        self.outcome.validation = saved["validation"] and Score(**saved["validation"])
        self._unreported, self._epoch = self._fit(saved["unreported"]), self._fit(saved["epoch"])

    def _fit(self, saved: list[dict[str, Any]]) -> list[Window]:
        windows, count = [Window.from_json(value) for value in saved], len(self._epoch)
        if len(windows) == count:
            return windows
        # The job's totals stay right on another number of workers, though the split among them is lost.
        job = side_by_side(windows)
        return [job, *[dataclasses.replace(job, score=Score())] * (count - 1)]
