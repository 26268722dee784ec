"""One device process of `paceline train`: builds the parts, runs the loop, and says how it ended."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline import __version__, kv
from paceline.config.load import shared_settings, to_toml
from paceline.config.options import as_text, flag
from paceline.config.train import TrainConfig
from paceline.data.dataset import Dataset, describe, open_dataset
from paceline.data.order import BatchPlan, derive_seed, share
from paceline.data.source import fingerprint
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.kv.placement import Placement
from paceline.kv.rendezvous import join
from paceline.memory import keep_freed_memory
from paceline.models import build_network, resolve_depth
from paceline.models.saved import ModelCard, save_model
from paceline.profiling import Profiler
from paceline.report.folder import MODEL_NAME, claim
from paceline.report.records import Outcome
from paceline.report.reporter import Reporter
from paceline.train import banner, hardware
from paceline.train.damage import DamageList
from paceline.train.feed import Feed
from paceline.train.inputs import Inputs
from paceline.train.loop import Loop
from paceline.train.optimizers import build_optimizer
from paceline.train.prefix import PrefixCheckpoints
from paceline.train.readtest import test_reading
from paceline.train.schedule import Schedule, batches_per_update
from paceline.train.trainer import Trainer


class Run:
    """Constructing one does all the checks, so bad input never leaves a run folder behind."""

    def __init__(self, config: TrainConfig, place: Placement, started: float) -> None:
        self._started = started
        keep_freed_memory()
        # What this host can check alone comes first, so that a typo doesn't wait for the other hosts.
        self.device = hardware.choose_device(config, place)
        self.data, config = open_dataset(config)
        net, layout = None, torch.channels_last
        if not config.test_io:
            config = config.fill(
                num_layers=resolve_depth(config.network, config.num_layers, config.image_shape)
            )
            net = _build_network(config).to(self.device)
            layout = hardware.fastest_layout(net, config.image_shape)

        self.group = group = join()
        config = config.fill(kv_store="dist_sync" if group.num_workers > 1 else "device")
        config = config.fill(mom=0.0 if config.optimizer == "rmsprop" else config.mom)
        _require_same_job(config, self.data, group)
        store = kv.create(config.kv_store)
        plan = _plan_batches(config, group)
        cores = hardware.share_cores(group, place)
        threads = -(-config.data_nthreads // len(group.ranks_of(group.me.worker))) or cores
        self.inputs = Inputs(
            config, self.data, plan, Feed(self.data.preprocessing, self.device, layout), threads
        )
        self.schedule = Schedule(
            config, self.inputs.batches_per_epoch, batches_per_update(config, plan.global_batch_size)
        )
        self.config = config = config.fill(warmup_epochs=self.schedule.warmup_epochs)
        self.card = ModelCard(
            config.network, config.num_layers, self.data.class_names, self.data.preprocessing
        )
        self.outcome = Outcome()

        self.trainer = self.checkpoints = None
        self.profiler: Profiler | None = None
        if net is not None:
            optimizer = build_optimizer(net, config, plan.global_batch_size)
            compiled = config.compile and hardware.can_compile(self.device)
            self.trainer = Trainer(
                net, optimizer, store, dtype=getattr(torch, config.dtype), compile=compiled
            )
            if group.on_first(lambda: bool(config.model_prefix)):
                self.checkpoints = PrefixCheckpoints(config, self.trainer, self.card)
                if config.load_epoch is not None:
                    self.outcome.at = self.checkpoints.load(config.load_epoch)
        group.on_each(self._prepare_profiler)

    def _prepare_profiler(self) -> None:
        if self.config.profile_worker_suffix:
            self.profiler = Profiler(self.config.profile_worker_suffix, self.group.rank, self.group.size)

    def execute(self, stopped_by_failure: Callable[[], bool]) -> None:
        """`stopped_by_failure` tells whether a stop signal is due to the failure of a sibling process."""
        config, group = self.config, self.group
        first_folder = group.on_first(lambda: claim(config.out, to_toml(config)))
        folder = Path(config.out or first_folder)
        hosts = [group.members[group.ranks_of(worker)[0]].host for worker in range(group.num_workers)]
        speaks = group.rank == group.ranks_of(group.me.worker)[0]
        reporter = Reporter(config, folder, hosts, group.me.worker, speaks, self._started)
        damage = DamageList(group, reporter.say)
        ending = {"status": "finished"}
        try:
            reporter.say(f"Paceline {__version__}, writing to {folder}")
            for line in describe(config, self.data):
                reporter.say(line)
            # Without this, each full collection would walk through all of torch's modules.
            gc.freeze()
            if self.trainer:
                self._train(self.trainer, reporter, damage, folder)
            else:
                test_reading(config, self.inputs, group, reporter, damage, self.outcome)
            # No rank may report success before rank 0 has saved the model.
            group.barrier()
        except KeyboardInterrupt:
            ending = {"status": "failed" if stopped_by_failure() else "interrupted"}
            raise
        except Exception as error:
            ending = {"status": "failed", "error": str(error)}
            raise
        finally:
            if self.profiler:
                self.profiler.stop()
            reporter.close(ending | self._summary(len(damage)))

    def _train(self, trainer: Trainer, reporter: Reporter, damage: DamageList, folder: Path) -> None:
        config = self.config
        for line in banner.training_lines(
            config, trainer.net, self.device, self.group, self.inputs.plan, self.schedule
        ):
            reporter.say(line)
        if config.compile and not hardware.can_compile(self.device):
            reporter.say("No C++ compiler was found, so the network runs uncompiled")
        if self.profiler:
            self.profiler.start()
        parts = (self.inputs, self.schedule, reporter, damage, self.outcome, self.checkpoints, self.profiler)
        Loop(config, trainer, *parts).run()
        if self.group.rank == 0:
            save_model(folder / MODEL_NAME, trainer.net, self.card)
            reporter.say(f'Saved model to "{folder / MODEL_NAME}"')

    def _summary(self, skipped_images: int) -> dict[str, Any]:
        outcome, score = self.outcome, self.outcome.validation
        return {
            "steps": outcome.at.step,
            "samples": outcome.at.samples,
            "samples_per_second": outcome.trained.speed,
            "val_top1": score and score.top(1),
            "val_top5": score and score.top(5),
            "val_loss": score and score.loss,
            "val_count": score.count if score else 0,
            "skipped_images": skipped_images,
            "skipped_steps": int(self.trainer.guard.skipped) if self.trainer else 0,
            "restarts": 0,
            "device_processes": self.group.size,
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


def _require_same_job(config: TrainConfig, data: Dataset, group: Group) -> None:
    if group.size > 1:
        facts = {
            "Paceline's version": __version__,
            "the training set": fingerprint(data.train) if data.train else "none",
            "the validation set": fingerprint(data.val) if data.val else "none",
            "the class list": f"{len(data.class_names)} names with checksum {derive_seed(*data.class_names):x}",
        }
        group.require_same(facts, "Give every host the same data and version.")
        settings = {flag(name): as_text(value) for name, value in shared_settings(config).items()}
        group.require_same(settings, "Start every node with the same settings.")


def _plan_batches(config: TrainConfig, group: Group) -> BatchPlan:
    siblings = group.ranks_of(group.me.worker)

    def own_size() -> int:
        if config.device_batch_size:
            return config.device_batch_size
        if config.batch_size < len(siblings):
            raise InputError(
                f"--batch-size {config.batch_size} is divided among {len(siblings)} devices, so some would get "
                "no images. Raise it, or use fewer devices."
            )
        part = share(config.batch_size, [1] * len(siblings), siblings.index(group.rank))
        return part.stop - part.start

    return BatchPlan(tuple(group.on_each(own_size)), group.rank)
