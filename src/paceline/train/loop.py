"""The training loop: fetch, forward, backward, exchange, update, report."""

import contextlib
import dataclasses
import time
from itertools import pairwise

import torch
import torch.nn.functional as F

from paceline.config.train import TrainConfig
from paceline.data.order import cut, derive_seed
from paceline.profiling import Profiler
from paceline.report.records import Outcome, Position, Score, Window, side_by_side
from paceline.report.reporter import Reporter
from paceline.train.damage import DamageList
from paceline.train.health import Health
from paceline.train.inputs import Inputs
from paceline.train.metrics import Meter
from paceline.train.monitor import monitoring
from paceline.train.prefix import PrefixCheckpoints
from paceline.train.schedule import Schedule
from paceline.train.trainer import Trainer


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        trainer: Trainer,
        inputs: Inputs,
        schedule: Schedule,
        reporter: Reporter,
        damage: DamageList,
        outcome: Outcome,
        checkpoints: PrefixCheckpoints | None,
        profiler: Profiler | None,
    ) -> None:
        self.config, self.trainer, self.inputs, self.schedule = config, trainer, inputs, schedule
        self.reporter, self.damage, self.outcome = reporter, damage, outcome
        self.checkpoints, self.profiler = checkpoints, profiler
        self.group = trainer.store.group
        self.health = Health(trainer.guard, reporter.say)
        self.meter = Meter([config.top_k], trainer.device)
        self.per_epoch = inputs.batches_per_epoch
        self.first_step = outcome.at.step
        self.epoch, self.batch, self.step = outcome.at.epoch, 0, outcome.at.step
        self.lr = 0.0
        self.last_window = Score()

    @property
    def out_of_steps(self) -> bool:
        return self.step - self.first_step == self.config.max_steps

    def run(self) -> None:
        while self.epoch < self.config.num_epochs and not self.out_of_steps:
            self.train_epoch()
            self.trainer.synchronize()
            if (
                self.checkpoints
                and self.batch == self.per_epoch
                and (path := self.checkpoints.save(self.outcome.at))
            ):
                self.reporter.say(f'Saved checkpoint to "{path}"')
            if "val" in self.inputs.loaders:
                self.validate()
            self.epoch, self.batch = self.epoch + 1, 0
        self.health.check_end(self.outcome.at, self.last_window, self.outcome.validation)

    def train_epoch(self) -> None:
        self.trainer.model.train()
        self.epoch_windows = [Window()] * self.group.num_workers
        self.clocks = self.read_clocks()
        batches = self.inputs.training(self.epoch, self.inputs.plan.training(self.config.num_examples))
        for start, end in pairwise(cut(self.per_epoch, self.schedule.batches_per_update)):
            self.trainer.reducer.expected_passes = end - start
            for self.batch in range(start + 1, end + 1):
                self.accumulate(*next(batches))
                if self.batch == end:
                    self.update()
                self.show_progress()
                is_last = self.batch == self.per_epoch or self.out_of_steps
                if is_last or self.batch % self.config.disp_batches == 0:
                    self.report()
            if self.out_of_steps:
                break
        self.reporter.epoch(self.outcome.at, self.epoch_windows)

    @property
    def run_batch(self) -> int:
        """The current batch's number in the whole run, from 1."""
        return self.epoch * self.per_epoch + self.batch

    def accumulate(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        if not len(labels):
            return
        # Dropout then depends on the position alone, and a resumed run needs no generator state.
        seed_device(
            self.trainer.device, derive_seed("dropout", self.config.seed, self.run_batch, self.group.rank)
        )
        with self.monitor():
            logits = forward(self.trainer, images)
            self.trainer.backward(F.cross_entropy(logits.float(), labels))
        self.meter.add(logits, labels)

    def update(self) -> None:
        previous, self.lr = self.lr, self.schedule.rate(self.run_batch)
        if self.config.lr_schedule == "step" and self.lr < previous:
            self.reporter.say(f"Update[{self.step + 1}]: Change learning rate to {self.lr:0.5e}")
        for options in self.trainer.optimizer.param_groups:
            options["lr"] = self.lr
        self.trainer.step()
        self.step += 1

    def monitor(self) -> contextlib.AbstractContextManager[None]:
        if not self.config.monitor or (self.run_batch - 1) % self.config.monitor:
            return contextlib.nullcontext()
        return monitoring(
            self.trainer.net,
            lambda name, rms: self.reporter.say(f"Batch: {self.run_batch:7d} {name:30s} {rms:g}"),
        )

    def show_progress(self, figures: str | None = None) -> None:
        if self.profiler and figures is None:
            self.profiler.note_batch()
        self.reporter.progress(self.epoch, self.run_batch, self.per_epoch * self.config.num_epochs, figures)

    def read_clocks(self) -> tuple[float, float, float]:
        return time.perf_counter(), self.inputs.feed.waited_s, self.trainer.network_seconds

    def report(self) -> None:
        score = self.meter.take()
        before, self.clocks = self.clocks, self.read_clocks()
        own = Window(score, *(now - then for now, then in zip(self.clocks, before, strict=True)))
        ranks = [Window.from_json(value) for value in self.group.gather(own.to_json())]
        workers = [
            side_by_side(ranks[r] for r in self.group.ranks_of(w)) for w in range(self.group.num_workers)
        ]
        job = side_by_side(workers)

        self.epoch_windows = [so_far + new for so_far, new in zip(self.epoch_windows, workers, strict=True)]
        self.last_window = job.score
        self.outcome.trained += job
        at = self.outcome.at = Position(
            self.epoch, self.batch, self.step, self.outcome.at.samples + job.score.count
        )
        self.show_progress(self.reporter.batches(at, workers[self.group.me.worker]))
        self.reporter.window(at, workers, self.lr or self.schedule.rate(self.run_batch))
        if "train" in self.inputs.loaders:
            self.damage.collect("train", self.inputs.loaders["train"])
        self.health.check(at)

    @torch.no_grad()
    def validate(self) -> None:
        self.trainer.model.eval()
        for images, labels in self.inputs.validation():
            if len(labels):
                self.meter.add(self.trainer.model(images), labels)
        scores = self.group.gather(dataclasses.asdict(self.meter.take()))
        self.damage.collect("val", self.inputs.loaders["val"])
        self.outcome.validation = sum((Score(**score) for score in scores), Score())
        self.reporter.validation(self.outcome.at, self.outcome.validation)


def seed_device(device: torch.device, seed: int) -> None:
    # `torch.manual_seed` would also queue work for every kind of device that isn't in use.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def forward(trainer: Trainer, images: torch.Tensor) -> torch.Tensor:
    if len(images) > 1:
        return trainer.model(images)
    # Batch norm refuses a single value per channel. Two copies of an image have the same statistics.
    return trainer.model(images.expand(2, -1, -1, -1), samples=1)[:1]
