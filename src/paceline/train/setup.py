"""The parts of a run, built and checked: data, network, store, plan, and the checkpoint to go on from."""

import functools
import os
import secrets
from collections.abc import Callable

import torch
from torch import nn

from paceline.config import fast
from paceline.config.train import TrainConfig
from paceline.data.dataset import fit_input, open_images
from paceline.kv.engines import AsyncEngine
from paceline.kv.placement import Placement
from paceline.kv.rendezvous import join
from paceline.memory import keep_freed_memory
from paceline.profiling import Profiler
from paceline.report.ledger import Ledger
from paceline.train import hardware, identity
from paceline.train.checkpoints import Checkpoint, find_newest
from paceline.train.exchange import open_store
from paceline.train.feed import Feed
from paceline.train.folder import RunFolder
from paceline.train.inputs import Inputs
from paceline.train.keeping import Cursor
from paceline.train.network import Origin
from paceline.train.optimizers import build_optimizer
from paceline.train.plan import make_plan
from paceline.train.prefix import PrefixCheckpoints
from paceline.train.schedule import Schedule, batches_per_update
from paceline.train.trainer import Trainer


class Setup:
    def __init__(self, config: TrainConfig, place: Placement) -> None:
        """Does what this host can check alone, so that a typo doesn't wait for the other hosts."""
        self.place = place
        keep_freed_memory()
        self.device = hardware.choose_device(config, place)
        self.data, self.config = open_images(config)
        self.net: nn.Module | None = None
        self.layout = torch.channels_last
        if config.recipe != "fast":
            self._settle(self.config)
        self.checkpoint: Checkpoint | None = None
        self.trainer: Trainer | None = None
        # Lines from before there is a log to put them in.
        self.notes: list[str] = []

    def _settle(self, config: TrainConfig, facts: fast.Facts | None = None) -> None:
        """Fill in the settings and build the network. With `facts`, the fast recipe makes its choices."""
        if facts:
            config = fast.choose_model(config, facts)
        self.origin = Origin(config)
        self.data, config = fit_input(self.data, self.origin.with_defaults(config))
        if facts:
            self.data, config = fit_input(self.data, fast.choose_training(config, facts))
        if not config.test_io:
            self.net, self.card = self.origin.build(config, self.data)
            self.layout = hardware.fastest_layout(self.net.to(self.device), config.image_shape)
            config = config.fill(network=self.card.network, num_layers=self.card.num_layers)
        self.config = config.fill(mom={"rmsprop": 0.0, "muon": 0.8}.get(config.optimizer, config.mom))

    def join(self) -> None:
        """Meet the other processes, and make sure that they have the same data and settings."""
        self.group = join()
        self.config = self.config.fill(kv_store="dist_sync" if self.group.num_workers > 1 else "device")
        if self.config.recipe == "fast":
            facts = hardware.job_facts(self.data, self.device, self.group)
            self.group.on_each(lambda: self._settle(self.config, facts))
        self.facts = identity.data_facts(self.data)
        identity.require_same_job(self.config, self.facts, self.group)
        self.folder = RunFolder(self.config.out, self.group, identity.chosen_settings(self.config))

    def prepare(self, say: Callable[[str], None]) -> bool:
        """Take the run folder and build the parts. Returns False if the run there has already finished."""
        if self.folder.exists_anywhere():
            self._look_for_checkpoint()
        self._plan()
        if self._has_finished():
            return False
        self._build(say)
        # All checks have passed, so bad input never leaves a run folder behind.
        self.folder.take()
        if not self.checkpoint:
            self.group.on_each(self.folder.require_no_results)
        return True

    def _look_for_checkpoint(self) -> None:
        self.folder.take()
        self.checkpoint = find_newest(self.folder, self.group, self.notes.append)
        if not self.checkpoint:
            self.group.on_each(self.folder.require_no_results)
            return
        saved = self.checkpoint.progress
        identity.require_same_data(str(self.folder.path), self.facts, saved)
        if (config := identity.reuse_choices(self.config, saved)) is not self.config:
            self._settle(config)

    def _plan(self) -> None:
        config, saved = self.config, self.checkpoint.progress if self.checkpoint else None
        self.plan = make_plan(config, self.group, str(self.folder.path), saved)
        shares = self.plan.shares
        per_update = batches_per_update(config, shares.global_batch_size)
        self.schedule = Schedule(config, shares.batches_in(config.num_examples), per_update)
        compiles = hardware.repays_compiling(
            config, self.device, self.schedule.batches_per_epoch, self.group.size
        )
        self.config = config = config.fill(warmup_epochs=self.schedule.warmup_epochs, compile=compiles)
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

    def _build(self, say: Callable[[str], None]) -> None:
        config, group, saved = self.config, self.group, self.checkpoint.progress if self.checkpoint else {}
        cores = hardware.share_cores(group, self.place)
        threads = -(-config.data_nthreads // len(group.ranks_of(group.me.worker))) or cores
        feed = Feed(self.data.preprocessing, self.device, self.layout)
        self.inputs = Inputs(config, self.data, self.plan.room, feed, threads)
        self.ledger, self.cursor = Ledger(group.num_workers), Cursor()
        self.prefix: PrefixCheckpoints | None = None
        self.profiler: Profiler | None = None
        if not saved:
            group.on_each(self._prepare_profiler)
        if self.net is None:
            return
        has_state = bool(self.checkpoint and self.checkpoint.common)
        if not has_state:
            group.on_first(functools.partial(self.origin.load_weights, self.net, self.card))
        optimizer = build_optimizer(
            self.net, config, self.plan.shares.global_batch_size, self.origin.fresh, config.dtype
        )
        self.trainer = Trainer(
            self.net,
            optimizer,
            open_store(config, may_be_alone=bool(saved)),
            dtype=getattr(torch, config.dtype),
            compile=config.compile and hardware.can_compile(self.device),
            one_pass=self.schedule.batches_per_update == 1 and self.plan.shares == self.plan.room,
            average=config.weight_average,
            say=say,
        )
        if isinstance(self.trainer.engine, AsyncEngine) and config.max_staleness is not None:
            self.trainer.engine.max_staleness = config.max_staleness
        if self.identity["model_prefix"]:
            owned = saved.get("model_prefix") == self.identity["model_prefix"]
            self.prefix = PrefixCheckpoints(config, self.trainer, self.card, owned)
            if config.load_epoch is not None and not has_state:
                at = self.ledger.outcome.at = self.prefix.load(config.load_epoch)
                self.cursor = Cursor(at.epoch, step=at.step, first_step=at.step)

    def _prepare_profiler(self) -> None:
        if self.config.profile_worker_suffix:
            self.profiler = Profiler(self.config.profile_worker_suffix, self.group.rank, self.group.size)
