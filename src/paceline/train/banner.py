"""The lines that say what a run is about to do."""

from collections.abc import Iterator

import torch

from paceline.config.train import TrainConfig
from paceline.data.order import BatchPlan
from paceline.kv.group import Group
from paceline.train import hardware
from paceline.train.schedule import Schedule


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def training_lines(
    config: TrainConfig,
    net: torch.nn.Module,
    device: torch.device,
    group: Group,
    plan: BatchPlan,
    schedule: Schedule,
) -> Iterator[str]:
    name = f"{config.network}-{config.num_layers}" if config.num_layers else config.network
    yield f"Network: {name}, {_count(sum(p.numel() for p in net.parameters()), 'parameter')}, {config.dtype}"
    sizes = [plan.device_batch_sizes[rank] for rank in group.ranks_of(group.me.worker)]
    threads = f", {_count(torch.get_num_threads(), 'thread')} each" if device.type == "cpu" else ""
    yield (
        f"Devices: {len(sizes)} x {hardware.describe(device)}{threads}; "
        f"{_count(group.num_workers, 'worker')}; store {config.kv_store}"
    )
    k = schedule.batches_per_update
    yield (
        f"Batch: {' or '.join(map(str, sorted(set(sizes))))} per device, {sum(sizes)} per worker, "
        f"{plan.global_batch_size} global{f', {k * plan.global_batch_size} per update' if k > 1 else ''}; "
        f"{config.optimizer}, {config.lr_schedule} schedule, peak learning rate {schedule.peak():.4g}"
    )
    if flags := hardware.faster_flags(config, device):
        yield f"Likely faster on this hardware: {' '.join(flags)}"
