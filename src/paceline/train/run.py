"""One device process of `paceline train`: runs the loop, and says how it ended."""

import gc
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from paceline import __version__
from paceline.config.load import to_toml
from paceline.config.train import TrainConfig
from paceline.data.dataset import describe
from paceline.errors import Paused
from paceline.files import atomic
from paceline.kv.placement import Placement
from paceline.models.saved import MODEL_NAME, save_model
from paceline.report.reporter import Reporter
from paceline.train import banner, hardware
from paceline.train.damage import DamageList
from paceline.train.exchange import profiling_servers
from paceline.train.freerun import Freerun
from paceline.train.keeping import Keeping, saved_history
from paceline.train.lockstep import Lockstep
from paceline.train.readtest import test_reading
from paceline.train.setup import Setup
from paceline.train.stopping import Stopping
from paceline.train.trainer import Trainer
from paceline.train.watchdog import Watchdog


class Run:
    def __init__(self, config: TrainConfig, place: Placement, started: float, stopping: Stopping) -> None:
        self.setup, self.started, self.stopping = Setup(config, place), started, stopping
        self.keeping: Keeping | None = None

    def execute(self, argv: Sequence[str], stopped_by_failure: Callable[[], bool]) -> None:
        """`stopped_by_failure` tells whether a stop signal is due to the failure of a sibling process."""
        setup = self.setup
        setup.join()
        try:
            if setup.prepare(lambda line: self.reporter.say(line)):
                self._work(argv, stopped_by_failure)
            elif setup.group.leads_worker:
                print(f"The run in {setup.folder.path} has finished. To go on, give it more epochs or steps.")
        finally:
            setup.folder.release()

    def _work(self, argv: Sequence[str], stopped_by_failure: Callable[[], bool]) -> None:
        setup = self.setup
        config, group, folder = setup.config, setup.group, setup.folder
        self.reporter = reporter = Reporter(
            config,
            folder.path,
            [group.members[group.ranks_of(worker)[0]].host for worker in range(group.num_workers)],
            group.me.worker,
            speaks=group.leads_worker,
            started=self.started - (setup.checkpoint.progress["seconds"] if setup.checkpoint else 0),
            faster=hardware.faster_flags(config, setup.device),
        )
        self.damage = DamageList(group, reporter.say)
        ending = {"status": "finished"}
        try:
            for line in (
                f"Paceline {__version__}, writing to {folder.path}",
                *describe(config, setup.data),
                *setup.notes,
            ):
                reporter.say(line)
            # Without this, each full collection would walk through all of torch's modules.
            gc.freeze()
            if not setup.trainer:
                self._open_files()
                folder.announce(0)
                test_reading(config, setup.inputs, group, reporter, self.damage, setup.ledger.outcome)
            elif reason := self._train(setup.trainer):
                ending = {"status": "interrupted"}
                again = ["paceline", "train", *argv, *([] if config.out else ["--out", str(folder.path)])]
                # The launcher knows the whole command, and prints that.
                how = "" if "PACELINE_WORKER" in os.environ else f". To go on: {shlex.join(again)}"
                reporter.say(f"Saved step {setup.cursor.step} and stopped for {reason}{how}")
        except KeyboardInterrupt:
            ending = {"status": "failed" if stopped_by_failure() else "interrupted"}
            raise
        except Exception as error:
            ending = {"status": "failed", "error": str(error)}
            raise
        finally:
            if self.keeping:
                self.keeping.writer.wait()
            if setup.profiler:
                setup.profiler.stop()
            reporter.close(ending | self._summary())
        # The first process to end may end the others, so none does before all files are written.
        group.barrier()
        if ending["status"] == "interrupted":
            raise Paused

    def _open_files(self) -> None:
        setup = self.setup
        if setup.folder.is_keeper:
            with atomic(setup.folder.path / "config.toml") as partial:
                partial.write_text(to_toml(setup.config), encoding="utf-8")
            self.reporter.open_files(saved_history(setup.checkpoint))

    def _train(self, trainer: Trainer) -> str:
        setup = self.setup
        config, reporter = setup.config, self.reporter
        for line in banner.training_lines(config, setup.card, trainer, setup.plan, setup.schedule):
            reporter.say(line)
        self.keeping = keeping = Keeping(
            config, trainer, setup.folder, setup.card, setup.identity, setup.ledger, self.damage, reporter
        )
        if setup.checkpoint and setup.checkpoint.common:
            setup.cursor = cursor = keeping.restore(setup.checkpoint)
            reporter.say(f"Resuming at step {cursor.step}: epoch {cursor.epoch}, batch {cursor.batch}")
        else:
            # This marks the folder as the run's own, before anything else is in it.
            keeping.save(setup.cursor, with_state=False)
            keeping.finish(required=False)
        setup.folder.announce(setup.cursor.step)
        self._open_files()
        setup.checkpoint = None
        if setup.profiler:
            setup.profiler.start()

        name = f"rank {setup.group.rank} on {setup.group.me.host}"
        with (
            Watchdog(config.stall_seconds, name, self.stopping.reason) as watchdog,
            profiling_servers(config, trainer.store),
        ):
            self.stopping.begin_saving()
            loop = Freerun if trainer.store.asynchronous else Lockstep
            parts = (
                setup.inputs,
                setup.plan,
                setup.schedule,
                setup.cursor,
                setup.ledger,
                reporter,
                self.damage,
            )
            reason = loop(
                config, trainer, *parts, keeping, self.stopping, watchdog, setup.prefix, setup.profiler
            ).run()
            if not reason and setup.folder.is_keeper:
                with trainer.averaged():
                    save_model(setup.folder.path / MODEL_NAME, trainer.net, setup.card)
                reporter.say(f'Saved model to "{setup.folder.path / MODEL_NAME}"')
        return reason

    def _summary(self) -> dict[str, Any]:
        setup = self.setup
        outcome, trainer = setup.ledger.outcome, setup.trainer
        score = outcome.validation
        return {
            "run": setup.identity["run"],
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
            "restarts": setup.identity["restarts"],
            "device_processes": setup.group.size,
            "compression": trainer.engine.compression.type if trainer and trainer.engine else "none",
        }
