"""Turns a run's figures into MXNet's lines, the live display and the run folder's files."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.config.train import TrainConfig
from paceline.report.console import Console
from paceline.report.folder import RunFiles
from paceline.report.records import Position, Score, Window, side_by_side

LOSS_NAMES = {"ce": "cross-entropy", "nll": "nll-loss"}


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if not minutes else f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


class Reporter:
    """Every rank has one. Each worker's first rank speaks, and rank 0 also writes the files."""

    def __init__(
        self,
        config: TrainConfig,
        folder: Path,
        hosts: Sequence[str],
        worker: int,
        speaks: bool,
        started: float,
    ) -> None:
        self._config, self._hosts, self._worker, self._started = config, hosts, worker, started
        label = f"{hosts[worker]}:{worker}" if len(hosts) > 1 else ""
        self._console = Console(folder / "logs" / f"worker-{worker}.log", label) if speaks else None
        self._files = RunFiles(folder) if speaks and worker == 0 else None
        self._top_ks = sorted({5} if config.num_classes > 5 else set()) + (
            [config.top_k] if config.top_k else []
        )

    def say(self, line: str, on_terminal: str | None = None) -> None:
        if self._console:
            self._console.say(line, on_terminal)

    def progress(self, epoch: int, done: int, total: int, figures: str | None = None) -> None:
        if self._console:
            self._console.show(f"Epoch {epoch + 1}/{self._config.num_epochs}", done, total, figures)

    def _metrics(self, score: Score) -> dict[str, float]:
        return (
            {"accuracy": score.top(1), "loss": score.loss}
            | {f"top_k_accuracy_{k}": score.top(k) for k in self._top_ks}
            | {LOSS_NAMES[name]: score.loss for name in self._config.loss}
        )

    def _record(self, kind: str, at: Position, score: Score, more: dict[str, Any], tag: str = "") -> None:
        if not self._files:
            return
        figures = {"loss": score.loss, "top1": score.top(1), "top5": score.top(5)}
        figures |= {f"top{k}": score.top(k) for k in self._top_ks}
        scalars = {f"{tag}/{name}": value for name, value in figures.items()} if tag else {}
        if kind == "train":
            scalars |= {"train/lr": more["lr"], "train/samples_per_second": more["samples_per_second"]}
        head = {"kind": kind, "time": time.time() - self._started, "epoch": at.epoch, "batch": at.batch}
        self._files.add(
            head | {"step": at.step, "samples": at.samples, "count": score.count} | figures | more, scalars
        )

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

    def batches(self, at: Position, own: Window) -> str:
        """Print this worker's figures since its last report, and return them for the live display."""
        metrics = "".join(f"\t{name}={value:f}" for name, value in self._metrics(own.score).items())
        self.say(f"Epoch[{at.epoch}] Batch [{at.batch}]\tSpeed: {own.speed:.2f} samples/sec{metrics}", "")
        return f"{own.speed:,.0f} images/s  loss {own.score.loss:.3f}  top-1 {own.score.top(1):.1%}"

    def window(self, at: Position, workers: Sequence[Window], lr: float) -> None:
        self._record("train", at, side_by_side(workers).score, {"lr": lr} | self._timing(workers), "train")

    def epoch(self, at: Position, workers: Sequence[Window]) -> None:
        job = side_by_side(workers)
        for name, value in self._metrics(job.score).items():
            self.say(f"Epoch[{at.epoch}] Train-{name}={value:f}", "")
        self.say(
            f"Epoch[{at.epoch}] Time cost={job.seconds:.3f}",
            f"Epoch {at.epoch + 1}  training    {self._brief(job.score)}  {job.speed:,.0f} images/s",
        )
        self._record("epoch", at, job.score, self._timing(workers))

    def validation(self, at: Position, score: Score) -> None:
        brief = f"Epoch {at.epoch + 1}  validation  {self._brief(score)}"
        for number, (name, value) in enumerate(self._metrics(score).items()):
            self.say(f"Epoch[{at.epoch}] Validation-{name}={value:f}", "" if number else brief)
        self._record("val", at, score, {}, "val")

    def _brief(self, score: Score) -> str:
        tops = "".join(f"  top-{k} {score.top(k):6.1%}" for k in dict.fromkeys([1, *self._top_ks]))
        return f"loss {score.loss:.3f}{tops}"

    def close(self, summary: dict[str, Any]) -> None:
        seconds = time.time() - self._started
        try:
            if self._files:
                self._files.close(summary | {"workers": len(self._hosts), "seconds": seconds})
            self.say(f"Total time: {duration(seconds)}")
        finally:
            if self._console:
                self._console.close()
