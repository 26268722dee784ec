"""The lines that say what a run is about to do."""

from collections.abc import Iterator

import torch

from paceline.config.load import read_recipe
from paceline.config.options import as_text, flag
from paceline.config.train import TrainConfig
from paceline.models.saved import ModelCard
from paceline.train import hardware
from paceline.train.plan import Plan
from paceline.train.schedule import Schedule
from paceline.train.trainer import Trainer


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _choices(config: TrainConfig) -> Iterator[str]:
    if config.pretrained:
        why = "" if "pretrained" in config.given else ", which beats random weights on so few photos"
        yield f"Fine-tuning {config.pretrained}{why}"
    names = [*config.decided]
    if config.recipe == "fast":
        names += [name for name, value in read_recipe("fast").items() if getattr(config, name) == value]
    if shown := [name for name in dict.fromkeys(names) if name not in ("rgb_mean", "rgb_std")]:
        flags = " ".join(f"{flag(name)} {as_text(getattr(config, name))}" for name in shown)
        yield f"Chosen{' by the fast recipe' * (config.recipe == 'fast')} (any flag overrides): {flags}"


def training_lines(
    config: TrainConfig, card: ModelCard, trainer: Trainer, plan: Plan, schedule: Schedule
) -> Iterator[str]:
    device, store, group = trainer.device, trainer.store, trainer.store.group
    yield from _choices(config)
    name = f"{card.network}-{card.num_layers}" if card.num_layers else card.network
    yield f"Network: {name}, {_count(sum(p.numel() for p in trainer.net.parameters()), 'parameter')}, {config.dtype}"

    sizes = [plan.shares.device_batch_sizes[rank] for rank in group.ranks_of(group.me.worker)]
    threads = f", {_count(torch.get_num_threads(), 'thread')} each" if device.type == "cpu" else ""
    exchange = f"store {config.kv_store}"
    if store.servers:
        exchange += f" with {_count(len(store.servers.endpoints), 'server')}"
    if config.gc_type != "none":
        exchange += f"; compression {config.gc_type}"
    workers = _count(group.num_workers, "worker")
    yield f"Devices: {len(sizes)} x {hardware.describe(device)}{threads}; {workers}; {exchange}"

    total, k = plan.shares.global_batch_size, schedule.batches_per_update
    yield (
        f"Batch: {' or '.join(map(str, sorted(set(sizes))))} per device, {sum(sizes)} per worker, "
        f"{total} global{f', {k * total} per update' if k > 1 else ''}; "
        f"{config.optimizer}, {config.lr_schedule} schedule, peak learning rate {schedule.peak():.4g}"
    )
    if plan.shares != plan.room:
        room = plan.room.device_batch_sizes[group.rank]
        yield f"Keeping the run's global batch of {total}, in passes of at most {room} per device"
    if config.compile and not hardware.can_compile(device):
        yield "No C++ compiler was found, so the network runs uncompiled"
    if flags := hardware.faster_flags(config, device):
        yield f"Likely faster on this hardware: {' '.join(flags)}"
