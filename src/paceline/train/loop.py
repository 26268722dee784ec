"""A run from epoch to epoch: train, validate, save, and stop when asked to.

Training goes in stretches, each up to the end of the epoch or the next checkpoint. `lockstep` and `freerun`
hold the two ways to train one.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.config.train import TrainConfig
from paceline.data.order import derive_seed
from paceline.profiling import Profiler
from paceline.report.ledger import Ledger
from paceline.report.records import Window, side_by_side
from paceline.report.reporter import Reporter
from paceline.train import batchwise
from paceline.train.damage import DamageList
from paceline.train.health import Health
from paceline.train.inputs import Inputs
from paceline.train.keeping import Cursor, Keeping
from paceline.train.metrics import Meter
from paceline.train.monitor import monitoring
from paceline.train.plan import Plan
from paceline.train.prefix import PrefixCheckpoints
from paceline.train.schedule import Schedule
from paceline.train.scoring import Scorer
from paceline.train.stopping import Stopping
from paceline.train.trainer import Trainer
from paceline.train.watchdog import Watchdog


@dataclass
class Loop(ABC):
    config: TrainConfig
    trainer: Trainer
    inputs: Inputs
    plan: Plan
    schedule: Schedule
    cursor: Cursor
    ledger: Ledger
    reporter: Reporter
    damage: DamageList
    keeping: Keeping
    stopping: Stopping
    watchdog: Watchdog
    prefix: PrefixCheckpoints | None
    profiler: Profiler | None

    def __post_init__(self) -> None:
        self.group = self.trainer.store.group
        self.per_epoch = self.schedule.batches_per_epoch
        self.health = Health(self.trainer.guard, self.reporter.say)
        self.sizes = batchwise.sizes(self.config)
        self.meter = Meter([self.config.top_k], self.trainer.device)

    @abstractmethod
    def train_stretch(self) -> None:
        """Advance the cursor, and leave all that was trained in the ledger."""

    def run(self) -> str:
        """Returns why the run has saved and stopped, or nothing if it is done."""
        config, cursor = self.config, self.cursor
        while not (cursor.is_at_end(config) and cursor.is_between_epochs):
            if not cursor.closing and not cursor.is_at_end(config):
                self.trainer.model.train()
                self.clocks = self.read_clocks()
                self.train_stretch()
                self.collect_damage("train")
            if cursor.batch == self.per_epoch and self.close_epoch():
                cursor.begin_next_epoch()
            self.keeping.save(cursor)
            # At --max-steps the save comes first, so that a run which is extended has no trace of having ended.
            if cursor.is_at_end(config) and (cursor.is_between_epochs or self.close_epoch()):
                break
            if reason := next(filter(None, self.group.gather(self.wants_to_stop())), ""):
                self.keeping.finish(required=True)
                return reason
        self.keeping.finish(required=False)
        self.health.check_end(self.ledger.outcome.at, self.ledger.outcome.validation)
        return ""

    def close_epoch(self) -> bool:
        """Report and validate. Returns False if a request to stop cut that short."""
        at = self.ledger.outcome.at
        if not self.cursor.closing:
            if self.ledger.has_unreported:
                self.report()
            self.reporter.epoch(at, self.ledger.take_epoch())
            self.trainer.synchronize()
            if self.prefix and at.batch == self.per_epoch and (path := self.prefix.save(at)):
                self.reporter.say(f'Saved checkpoint to "{path}"')
            self.cursor.closing = True
        with self.trainer.averaged():
            return "val" not in self.inputs.loaders or self.validate()

    def validate(self) -> bool:
        self.trainer.model.eval()
        scorer, is_whole = Scorer([self.config.top_k], self.trainer.device), True
        for batch in self.inputs.validation():
            self.watchdog.tick()
            if not (is_whole := not self.wants_to_stop()):
                break
            scorer.add(
                self.trainer.model, self.inputs.feed, [batch], self.keeping.card.preprocessing.mirrored
            )
        if not all(self.group.gather(is_whole)):
            return False
        self.collect_damage("val")
        score, confusions = scorer.total(self.group)
        self.ledger.outcome.validation = score
        self.reporter.validation(self.ledger.outcome.at, score)
        self.reporter.confusions(self.ledger.outcome.at, self.keeping.card.class_names, confusions)
        if self.cursor.batch == self.per_epoch:
            self.keeping.note_validation(self.cursor, score.top(1))
        return True

    def wants_to_stop(self) -> str:
        return self.stopping.reason(self.keeping.writer.last_duration_s)

    def accumulate(self, images: torch.Tensor, labels: torch.Tensor, span: slice) -> None:
        """One forward and backward pass."""
        self.watchdog.tick()
        if not len(labels):
            return
        # Dropout and mixing then depend on the position alone, and a resumed run needs no generator state.
        config, position = self.config, (self.config.seed, self.cursor.epoch, span.start)
        _seed_device(self.trainer.device, derive_seed("dropout", *position))
        stage = (self.run_batch * len(self.sizes) - 1) // (config.num_epochs * self.per_epoch)
        images = batchwise.shrink(images, self.sizes[max(0, stage)])
        images, own_share = batchwise.mix(images, config, derive_seed("mixing", *position))
        with self.monitor():
            if len(images) > 1:
                logits = self.trainer.model(images)
            else:
                # Batch norm refuses a single value per channel. Two copies of an image have the same statistics.
                logits = self.trainer.model(images.expand(2, -1, -1, -1), samples=1)[:1]
            self.trainer.backward(
                batchwise.mixed_loss(logits.float(), labels, own_share, config.label_smoothing)
            )
        self.meter.add(logits, labels)

    @property
    def run_batch(self) -> int:
        """The current batch's number in the whole run, from 1."""
        return self.cursor.epoch * self.per_epoch + self.cursor.batch

    def set_rate(self, share: float = 1.0) -> None:
        previous, self.cursor.lr = self.cursor.lr, self.schedule.rate(self.run_batch)
        if self.config.lr_schedule == "step" and self.cursor.lr < previous:
            self.reporter.say(
                f"Update[{self.cursor.step + 1}]: Change learning rate to {self.cursor.lr:0.5e}"
            )
        for options in self.trainer.optimizer.param_groups:
            options["lr"] = self.cursor.lr * share * options.get("lr_scale", 1)

    def monitor(self) -> contextlib.AbstractContextManager[None]:
        if not self.config.monitor or (self.run_batch - 1) % self.config.monitor:
            return contextlib.nullcontext()
        return monitoring(
            self.trainer.net,
            lambda name, rms: self.reporter.say(f"Batch: {self.run_batch:7d} {name:30s} {rms:g}"),
        )

    def note_batch(self) -> None:
        if self.profiler:
            self.profiler.note_batch()
        self.reporter.progress(self.cursor.epoch, self.run_batch, self.per_epoch * self.config.num_epochs)

    def read_clocks(self) -> tuple[float, float, float]:
        return time.perf_counter(), self.inputs.feed.waited_s, self.trainer.network_seconds

    def take_window(self) -> Window:
        """This rank's figures since the last call. Waits for the device."""
        score = self.meter.take()
        before, self.clocks = self.clocks, self.read_clocks()
        return Window(score, *(now - then for now, then in zip(self.clocks, before, strict=True)))

    def book(self, ranks: Sequence[Window]) -> None:
        group, cursor = self.group, self.cursor
        workers = [side_by_side(ranks[rank] for rank in group.ranks_of(w)) for w in range(group.num_workers)]
        self.ledger.add(workers, cursor.epoch, cursor.batch, cursor.step)

    def report(self) -> None:
        at, workers = self.ledger.outcome.at, self.ledger.take_window()
        self.reporter.batches(at, workers[self.group.me.worker])
        self.reporter.window(at, workers, self.cursor.lr or self.schedule.rate(self.run_batch))
        self.health.check(at, side_by_side(workers).score)

    def collect_damage(self, role: str) -> None:
        if role in self.inputs.loaders:
            self.damage.collect(role, self.inputs.loaders[role])


def _seed_device(device: torch.device, seed: int) -> None:
    # `torch.manual_seed` would also queue work for every kind of device that isn't in use.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
