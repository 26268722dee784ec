"""What goes into a run's checkpoints, and how it comes out again."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.config.train import TrainConfig
from paceline.errors import PacelineError
from paceline.kv.codecs import Compression
from paceline.kv.engines import SyncEngine
from paceline.models.saved import ModelCard
from paceline.report.ledger import Ledger
from paceline.report.reporter import Reporter
from paceline.train.checkpoints import Checkpoint, Writer
from paceline.train.damage import DamageList
from paceline.train.folder import RunFolder
from paceline.train.precision import running_statistics
from paceline.train.state import load_own_state, load_trainer_state, own_state, trainer_state
from paceline.train.trainer import Trainer

METRICS = "run/metrics.jsonl"


@dataclass
class Cursor:
    """Where the loop stands."""

    epoch: int = 0
    # Of this epoch: the batches done, and for dist_async the positions in its order that are done.
    batch: int = 0
    offset: int = 0
    # Whether the epoch's training has been reported, so that only its validation is left.
    closing: bool = False
    step: int = 0
    # Where `--load-epoch` put the run's start.
    first_step: int = 0
    lr: float = 0.0

    @property
    def is_between_epochs(self) -> bool:
        return not self.batch and not self.offset

    def is_at_end(self, config: TrainConfig) -> bool:
        return self.epoch >= config.num_epochs or self.step - self.first_step >= (
            config.max_steps or math.inf
        )

    def begin_next_epoch(self) -> None:
        self.epoch, self.batch, self.offset, self.closing = self.epoch + 1, 0, 0, False


def saved_history(checkpoint: Checkpoint | None) -> bytes:
    return (
        checkpoint.common[METRICS].numpy().tobytes() if checkpoint and METRICS in checkpoint.common else b""
    )


class Keeping:
    """Every method but `is_due` is collective."""

    def __init__(
        self,
        config: TrainConfig,
        trainer: Trainer,
        folder: RunFolder,
        card: ModelCard,
        identity: dict[str, Any],
        ledger: Ledger,
        damage: DamageList,
        reporter: Reporter,
    ) -> None:
        self._config, self._trainer, self._folder, self._identity = config, trainer, folder, identity
        self._ledger, self._damage, self._reporter = ledger, damage, reporter
        self._group, self.card = trainer.store.group, card
        self._attempt, self._saves = self._group.on_first(lambda: secrets.token_hex(8)), 0
        self._saved_at = time.monotonic()
        self.best: dict[str, Any] | None = None
        weights = dict(trainer.net.named_parameters()).keys() | running_statistics(trainer.net)
        self.writer = Writer(folder, self._group.rank, card.to_metadata(), weights)

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.checkpoint_seconds

    def note_validation(self, cursor: Cursor, top1: float) -> None:
        if self.best is None or top1 > self.best["top1"]:
            self.best = {"top1": top1, "step": cursor.step, "epoch": cursor.epoch}

    def _exchange(self) -> list[Any] | None:
        """What the residuals depend on, besides the number of ranks."""
        trainer = self._trainer
        if not isinstance(trainer.engine, SyncEngine) or trainer.is_tuning:
            return None
        return [
            trainer.engine.compression.type,
            bool(trainer.store.servers),
            [b.length for b in trainer.reducer.buckets],
        ]

    def save(self, cursor: Cursor, with_state: bool = True) -> None:
        """A run's first checkpoint needs no state: the seed, or the epoch that it loads, gives that."""
        self.writer.wait()
        self._tell_problems()
        trainer, self._saves = self._trainer, self._saves + 1
        progress = self._identity | {
            "save": f"{self._attempt}-{self._saves}",
            "step": cursor.step,
            "cursor": vars(cursor),
            "best": self.best,
            "ledger": self._ledger.to_json(),
            "seconds": self._reporter.seconds,
            "damaged": {role: sorted(known) for role, known in self._damage.known.items()},
            "codec": trainer.engine.compression.type if trainer.engine and not trainer.is_tuning else None,
            "exchange": self._exchange(),
        }
        common: dict[str, torch.Tensor] = {}
        if with_state:
            statistics = trainer.mean_statistics()
            if self._folder.is_keeper:
                common = trainer_state(trainer)
                common |= {name: mean for name, mean in statistics.items() if name in common}
                common[METRICS] = torch.from_numpy(np.frombuffer(self._reporter.history, np.uint8).copy())
        has_own = with_state and (self._group.size > 1 or trainer.engine)
        self.writer.save(progress, common, own_state(trainer) if has_own else {})
        # Servers must not move on while a keeper is still reading them.
        self._group.barrier()
        self._saved_at = time.monotonic()
        self._folder.announce(cursor.step)

    def _tell_problems(self) -> bool:
        """Whether the last save reached at least one keeper's disk."""
        outcomes = self._group.gather([self._folder.is_keeper, self.writer.take_problem()])
        for problem in dict.fromkeys(problem for _, problem in outcomes if problem):
            self._reporter.say(f"{problem}. Earlier checkpoints are kept.")
        return any(is_keeper and not problem for is_keeper, problem in outcomes)

    def finish(self, required: bool) -> None:
        self.writer.wait()
        if not self._tell_problems() and required:
            raise PacelineError(
                "the run was asked to stop, but couldn't save. It can go on from an earlier checkpoint."
            )

    def restore(self, checkpoint: Checkpoint) -> Cursor:
        progress, trainer = checkpoint.progress, self._trainer
        load_trainer_state(trainer, checkpoint.common)
        if trainer.tuner and trainer.engine and (codec := progress["codec"]):
            trainer.tuner.done = True
            codec = "2bit" if codec == "powersgd" and trainer.store.servers else codec
            trainer.engine.compress(Compression(codec, rank=trainer.store.compression.rank))
        if checkpoint.own:
            load_own_state(trainer, checkpoint.own, with_residuals=progress["exchange"] == self._exchange())
        self._ledger.load(progress["ledger"])
        self._damage.known = {role: set(known) for role, known in progress["damaged"].items()}
        self.best = progress["best"]
        return Cursor(**progress["cursor"])
