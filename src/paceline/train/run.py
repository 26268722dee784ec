"""One device process of `paceline train`: builds the parts, runs the loop, and says how it ended."""

import contextlib
import gc
import os
import secrets
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from paceline import __version__
from paceline.config.load import to_toml
from paceline.config.train import TrainConfig
from paceline.data.dataset import describe, open_dataset
from paceline.errors import Paused
from paceline.files import atomic
from paceline.kv.engines import AsyncEngine
from paceline.kv.placement import Placement
from paceline.kv.rendezvous import join
from paceline.memory import keep_freed_memory
from paceline.models import build_network, resolve_depth
from paceline.models.saved import ModelCard, save_model
from paceline.profiling import Profiler
from paceline.report.ledger import Ledger
from paceline.report.reporter import Reporter
from paceline.train import banner, hardware, identity
from paceline.train.checkpoints import Checkpoint, find_newest
from paceline.train.damage import DamageList
from paceline.train.exchange import open_store, profiling_servers
from paceline.train.feed import Feed
from paceline.train.folder import MODEL_NAME, RunFolder
from paceline.train.freerun import Freerun
from paceline.train.inputs import Inputs
from paceline.train.keeping import Cursor, Keeping, saved_history
from paceline.train.lockstep import Lockstep
from paceline.train.optimizers import build_optimizer
from paceline.train.plan import make_plan
from paceline.train.prefix import PrefixCheckpoints
from paceline.train.readtest import test_reading
from paceline.train.schedule import Schedule, batches_per_update
from paceline.train.stopping import Stopping
from paceline.train.trainer import Trainer
from paceline.train.watchdog import Watchdog


class Run:
    def __init__(self, config: TrainConfig, place: Placement, started: float, stopping: Stopping) -> None:
        """Does what this host can check alone, so that a typo doesn't wait for the other hosts."""
        self.place, self.started, self.stopping = place, started, stopping
        keep_freed_memory()
        self.device = hardware.choose_device(config, place)
        self.data, config = open_dataset(config)
        self.net, self.layout = None, torch.channels_last
        if not config.test_io:
            config = config.fill(
                num_layers=resolve_depth(config.network, config.num_layers, config.image_shape)
            )
            self.net = _build_network(config).to(self.device)
            self.layout = hardware.fastest_layout(self.net, config.image_shape)
        self.config = config.fill(mom=0.0 if config.optimizer == "rmsprop" else config.mom)
        self.checkpoint: Checkpoint | None = None
        self.trainer: Trainer | None = None
        self.keeping: Keeping | None = None
        # Lines from before there is a log to put them in.
        self.notes: list[str] = []

    def execute(self, argv: Sequence[str], stopped_by_failure: Callable[[], bool]) -> None:
        """`stopped_by_failure` tells whether a stop signal is due to the failure of a sibling process."""
        self.group = group = join()
        self.config = self.config.fill(kv_store="dist_sync" if group.num_workers > 1 else "device")
        self.facts = identity.data_facts(self.data)
        identity.require_same_job(self.config, self.facts, group)
        self.folder = RunFolder(self.config.out, group, identity.chosen_settings(self.config))
        with contextlib.ExitStack() as stack:
            stack.callback(self.folder.release)
            if self.folder.exists_anywhere():
                self._look_for_checkpoint()
            self._plan()
            if self._has_finished():
                if group.rank == group.ranks_of(group.me.worker)[0]:
                    print(
                        f"The run in {self.folder.path} has finished. To go on, give it more epochs or steps."
                    )
                return
            self._build()
            # All checks have passed, so bad input never leaves a run folder behind.
            self.folder.take()
            if not self.checkpoint:
                group.on_each(self.folder.require_no_results)
            self._work(argv, stopped_by_failure)

    def _look_for_checkpoint(self) -> None:
        self.folder.take()
        self.checkpoint = find_newest(self.folder, self.group, self.notes.append)
        if not self.checkpoint:
            self.group.on_each(self.folder.require_no_results)
            return
        saved = self.checkpoint.progress
        identity.require_same_data(str(self.folder.path), self.facts, saved)
        if (config := identity.reuse_choices(self.config, saved)) is not self.config:
            self.data, self.config = open_dataset(config)

    def _plan(self) -> None:
        config, saved = self.config, self.checkpoint.progress if self.checkpoint else None
        self.plan = make_plan(config, self.group, str(self.folder.path), saved)
        shares = self.plan.shares
        per_update = batches_per_update(config, shares.global_batch_size)
        self.schedule = Schedule(config, shares.batches_in(config.num_examples), per_update)
        self.config = config = config.fill(warmup_epochs=self.schedule.warmup_epochs)
        self.identity = identity.describe_run(config, self.facts) | self.plan.to_json()
        self.identity |= {"run": self.group.on_first(lambda: secrets.token_hex(8)), "restarts": 0}
        self.identity["model_prefix"] = self.group.on_first(lambda: config.model_prefix)
        if saved:
            identity.require_same_run(str(self.folder.path), self.identity, saved)
            self.finished_at = self.group.on_first(self.folder.finished_at)
            restarts = saved["restarts"] + (self.finished_at is None)
            restarts = max(restarts, int(os.environ.get("PACELINE_RESTARTS", 0)))
            self.identity |= {"run": saved["run"], "given": saved["given"], "restarts": restarts}

    def _has_finished(self) -> bool:
        if not self.checkpoint:
            return False
        cursor = Cursor(**self.checkpoint.progress["cursor"])
        if cursor.is_at_end(self.config) and self.finished_at == cursor.step:
            self.folder.announce(cursor.step)
            return True
        return False

    def _build(self) -> None:
        config, group, saved = self.config, self.group, self.checkpoint.progress if self.checkpoint else {}
        cores = hardware.share_cores(group, self.place)
        threads = -(-config.data_nthreads // len(group.ranks_of(group.me.worker))) or cores
        feed = Feed(self.data.preprocessing, self.device, self.layout)
        self.inputs = Inputs(config, self.data, self.plan.room, feed, threads)
        self.card = ModelCard(
            config.network, config.num_layers, self.data.class_names, self.data.preprocessing
        )
        self.ledger, self.cursor = Ledger(group.num_workers), Cursor()
        self.prefix: PrefixCheckpoints | None = None
        self.profiler: Profiler | None = None
        if not saved:
            group.on_each(self._prepare_profiler)
        if self.net is None:
            return
        optimizer = build_optimizer(self.net, config, self.plan.shares.global_batch_size)
        self.trainer = Trainer(
            self.net,
            optimizer,
            open_store(config, may_be_alone=bool(saved)),
            dtype=getattr(torch, config.dtype),
            compile=config.compile and hardware.can_compile(self.device),
            say=lambda line: self.reporter.say(line),
        )
        if isinstance(self.trainer.engine, AsyncEngine) and config.max_staleness is not None:
            self.trainer.engine.max_staleness = config.max_staleness
        if self.identity["model_prefix"]:
            has_state = bool(self.checkpoint and self.checkpoint.common)
            owned = saved.get("model_prefix") == self.identity["model_prefix"]
            self.prefix = PrefixCheckpoints(config, self.trainer, self.card, owned)
            if config.load_epoch is not None and not has_state:
                at = self.ledger.outcome.at = self.prefix.load(config.load_epoch)
                self.cursor = Cursor(at.epoch, step=at.step, first_step=at.step)

    def _prepare_profiler(self) -> None:
        if self.config.profile_worker_suffix:
            self.profiler = Profiler(self.config.profile_worker_suffix, self.group.rank, self.group.size)

    def _work(self, argv: Sequence[str], stopped_by_failure: Callable[[], bool]) -> None:
        config, group, folder = self.config, self.group, self.folder
        self.reporter = reporter = Reporter(
            config,
            folder.path,
            [group.members[group.ranks_of(worker)[0]].host for worker in range(group.num_workers)],
            group.me.worker,
            speaks=group.rank == group.ranks_of(group.me.worker)[0],
            started=self.started - (self.checkpoint.progress["seconds"] if self.checkpoint else 0),
            faster=hardware.faster_flags(config, self.device),
        )
        self.damage = DamageList(group, reporter.say)
        ending = {"status": "finished"}
        try:
            for line in (
                f"Paceline {__version__}, writing to {folder.path}",
                *describe(config, self.data),
                *self.notes,
            ):
                reporter.say(line)
            # Without this, each full collection would walk through all of torch's modules.
            gc.freeze()
            if not self.trainer:
                self._open_files()
                folder.announce(0)
                test_reading(config, self.inputs, group, reporter, self.damage, self.ledger.outcome)
            elif reason := self._train(self.trainer):
                ending = {"status": "interrupted"}
                again = ["paceline", "train", *argv, *([] if config.out else ["--out", str(folder.path)])]
                # The launcher knows the whole command, and prints that.
                how = "" if "PACELINE_WORKER" in os.environ else f". To go on: {shlex.join(again)}"
                reporter.say(f"Saved step {self.cursor.step} and stopped for {reason}{how}")
        except KeyboardInterrupt:
            ending = {"status": "failed" if stopped_by_failure() else "interrupted"}
            raise
        except Exception as error:
            ending = {"status": "failed", "error": str(error)}
            raise
        finally:
            if self.keeping:
                self.keeping.writer.wait()
            if self.profiler:
                self.profiler.stop()
            reporter.close(ending | self._summary())
        # The first process to end may end the others, so none does before all files are written.
        group.barrier()
        if ending["status"] == "interrupted":
            raise Paused

    def _open_files(self) -> None:
        if self.folder.is_keeper:
            with atomic(self.folder.path / "config.toml") as partial:
                partial.write_text(to_toml(self.config), encoding="utf-8")
            self.reporter.open_files(saved_history(self.checkpoint))

    def _train(self, trainer: Trainer) -> str:
        config, reporter = self.config, self.reporter
        for line in banner.training_lines(config, trainer, self.plan, self.schedule):
            reporter.say(line)
        self.keeping = keeping = Keeping(
            config, trainer, self.folder, self.card, self.identity, self.ledger, self.damage, reporter
        )
        if self.checkpoint and self.checkpoint.common:
            self.cursor = cursor = keeping.restore(self.checkpoint)
            reporter.say(f"Resuming at step {cursor.step}: epoch {cursor.epoch}, batch {cursor.batch}")
        else:
            # This marks the folder as the run's own, before anything else is in it.
            keeping.save(self.cursor, with_state=False)
            keeping.finish(required=False)
        self.folder.announce(self.cursor.step)
        self._open_files()
        self.checkpoint = None
        if self.profiler:
            self.profiler.start()

        name = f"rank {self.group.rank} on {self.group.me.host}"
        with (
            Watchdog(config.stall_seconds, name, self.stopping.reason) as watchdog,
            profiling_servers(config, trainer.store),
        ):
            self.stopping.begin_saving()
            loop = Freerun if trainer.store.asynchronous else Lockstep
            parts = (self.inputs, self.plan, self.schedule, self.cursor, self.ledger, reporter, self.damage)
            reason = loop(
                config, trainer, *parts, keeping, self.stopping, watchdog, self.prefix, self.profiler
            ).run()
            if not reason and self.folder.is_keeper:
                save_model(self.folder.path / MODEL_NAME, trainer.net, self.card)
                reporter.say(f'Saved model to "{self.folder.path / MODEL_NAME}"')
        return reason

    def _summary(self) -> dict[str, Any]:
        outcome, trainer = self.ledger.outcome, self.trainer
        score = outcome.validation
        return {
            "run": self.identity["run"],
            "steps": outcome.at.step,
            "samples": outcome.at.samples,
            "samples_per_second": outcome.trained.speed,
            "val_top1": score and score.top(1),
            "val_top5": score and score.top(5),
            "val_loss": score and score.loss,
            "val_count": score.count if score else 0,
            "best": self.keeping and self.keeping.best,
            "skipped_images": len(self.damage),
            "skipped_steps": int(trainer.guard.skipped) if trainer else 0,
            "restarts": self.identity["restarts"],
            "device_processes": self.group.size,
            "compression": trainer.engine.compression.type if trainer and trainer.engine else "none",
        }


def _build_network(config: TrainConfig) -> nn.Module:
    torch.manual_seed(config.seed)
    return build_network(
        config.network,
        num_layers=config.num_layers,
        num_classes=config.num_classes,
        image_shape=config.image_shape,
        initializer=config.initializer,
    )
