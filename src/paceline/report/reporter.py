"""Turns a run's figures into MXNet's lines, the live display and the run folder's files."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.config.train import TrainConfig
from paceline.report.bottleneck import diagnose
from paceline.report.confusions import Confusions
from paceline.report.console import Console
from paceline.report.figures import duration
from paceline.report.files import RunFiles
from paceline.report.records import Position, Score, Window, side_by_side

LOSS_NAMES = {"ce": "cross-entropy", "nll": "nll-loss"}


class Reporter:
    """Every rank has one. Each worker's first rank speaks, and each run folder's keeper writes the files."""

    def __init__(
        self,
        config: TrainConfig,
        folder: Path,
        hosts: Sequence[str],
        worker: int,
        speaks: bool,
        started: float,
        faster: Sequence[str],
    ) -> None:
        self._config, self._folder, self._hosts = config, folder, hosts
        self._started, self._faster = started, faster
        self._names = [f"{host}:{number}" for number, host in enumerate(hosts)]
        label = self._names[worker] if len(hosts) > 1 else ""
        self._console = Console(folder / "logs" / f"worker-{worker}.log", label) if speaks else None
        self._files: RunFiles | None = None
        self._top_ks = [5] * (config.num_classes > 5) + [config.top_k] * (config.top_k > 0)

    def open_files(self, history: bytes) -> None:
        self._files = RunFiles(self._folder, history)

    @property
    def history(self) -> bytes:
        """What metrics.jsonl holds."""
        return bytes(self._files.history) if self._files else b""

    @property
    def seconds(self) -> float:
        """The run's time so far, without the gaps between its attempts."""
        return time.time() - self._started

    def say(self, line: str, on_terminal: str | None = None) -> None:
        if self._console:
            self._console.say(line, on_terminal)

    def progress(self, epoch: int, done: int, total: int) -> None:
        if self._console:
            self._console.show(
                description=f"Epoch {epoch + 1}/{self._config.num_epochs}", completed=done, total=total
            )

    def _metrics(self, score: Score) -> dict[str, float]:
        return (
            {"accuracy": score.top(1), "loss": score.loss}
            | {f"top_k_accuracy_{k}": score.top(k) for k in self._top_ks}
            | {LOSS_NAMES[name]: score.loss for name in self._config.loss}
        )

    def _record(self, kind: str, at: Position, figures: dict[str, Any]) -> None:
        if self._files:
            self._files.add({"kind": kind, "time": self.seconds} | dataclasses.asdict(at) | figures)

    def _scores(self, score: Score) -> dict[str, float]:
        return {"count": score.count, "loss": score.loss} | {
            f"top{k}": score.top(k) for k in (1, 5, *self._top_ks)
        }

    def _timing(self, workers: Sequence[Window]) -> dict[str, Any]:
        job = side_by_side(workers)
        return {
            "seconds": job.seconds,
            "samples_per_second": job.speed,
            "workers": [
                {
                    "host": host,
                    "samples_per_second": window.speed,
                    "data_s": window.data_s,
                    "compute_s": window.compute_s,
                    "network_s": window.network_s,
                }
                for host, window in zip(self._hosts, workers, strict=True)
            ],
        }

    def batches(self, at: Position, own: Window) -> None:
        """Print this worker's figures since its last report."""
        metrics = "".join(f"\t{name}={value:f}" for name, value in self._metrics(own.score).items())
        self.say(f"Epoch[{at.epoch}] Batch [{at.batch}]\tSpeed: {own.speed:.2f} samples/sec{metrics}", "")
        if self._console:
            self._console.show(
                figures=f"{own.speed:,.0f} images/s  loss {own.score.loss:.3f}  top-1 {own.score.top(1):.1%}"
            )

    def window(self, at: Position, workers: Sequence[Window], lr: float) -> None:
        self._record(
            "train", at, self._scores(side_by_side(workers).score) | {"lr": lr} | self._timing(workers)
        )

    def epoch(self, at: Position, workers: Sequence[Window]) -> None:
        job = side_by_side(workers)
        for name, value in self._metrics(job.score).items():
            self.say(f"Epoch[{at.epoch}] Train-{name}={value:f}", "")
        self.say(
            f"Epoch[{at.epoch}] Time cost={job.seconds:.3f}",
            f"Epoch {at.epoch + 1}  training    {self._brief(job.score)}  {job.speed:,.0f} images/s",
        )
        diagnosis = diagnose(self._config, workers, self._names, self._faster)
        self.say(
            f"Epoch[{at.epoch}] Bottleneck: {diagnosis}", f"Epoch {at.epoch + 1}  time        {diagnosis}"
        )
        self._record("epoch", at, self._scores(job.score) | self._timing(workers))

    def reading(self, at: Position, workers: Sequence[Window]) -> None:
        """An epoch of `--test-io`."""
        job = side_by_side(workers)
        self.say(f"Epoch[{at.epoch}] Read {job.score.count} images at {job.speed:.2f} samples/sec")
        self._record("read", at, {"count": job.score.count} | self._timing(workers))

    def staleness(self, at: Position, mean: float, worst: int, limit: int, dropped: float) -> None:
        self.say(
            f"Epoch[{at.epoch}] Staleness: mean {mean:.2f}, worst {worst}; "
            f"{dropped:.1%} of the gradients were past the limit of {limit}, and dropped"
        )
        self._record("staleness", at, {"mean": mean, "worst": worst, "limit": limit, "dropped": dropped})

    def validation(self, at: Position, score: Score) -> None:
        brief = f"Epoch {at.epoch + 1}  validation  {self._brief(score)}"
        for number, (name, value) in enumerate(self._metrics(score).items()):
            self.say(f"Epoch[{at.epoch}] Validation-{name}={value:f}", "" if number else brief)
        self._record("val", at, self._scores(score))

    def confusions(self, at: Position, class_names: Sequence[str], confusions: Confusions) -> None:
        if self._files:
            self._files.write_confusions({"step": at.step, "class_names": class_names} | confusions.to_json())

    def _brief(self, score: Score) -> str:
        tops = "".join(f"  top-{k} {score.top(k):6.1%}" for k in dict.fromkeys([1, *self._top_ks]))
        return f"loss {score.loss:.3f}{tops}"

    def close(self, summary: dict[str, Any]) -> None:
        seconds = self.seconds
        try:
            if self._files:
                self._files.close(summary | {"workers": len(self._hosts), "seconds": seconds})
                try:
                    self._files.write_page()
                except (
                    Exception
                ) as error:  # Whatever keeps the page from being written, the run itself is sound.
                    self.say(f"No report was written ({error}). To try again: paceline report {self._folder}")
            self.say(f"Total time: {duration(seconds)}")
        finally:
            if self._console:
                self._console.close()
