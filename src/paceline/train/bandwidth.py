"""`paceline bandwidth`: the Trainer's own exchange, on random gradients of a real network's shapes."""

import dataclasses
import statistics
import time

import torch

from paceline.config.bandwidth import BandwidthConfig
from paceline.config.train import OptimizeOptions
from paceline.errors import InputError
from paceline.kv.engines import AsyncEngine
from paceline.kv.placement import Placement
from paceline.kv.rendezvous import join
from paceline.models import build_network
from paceline.train import hardware
from paceline.train.exchange import open_store
from paceline.train.optimizers import build_optimizer
from paceline.train.trainer import Trainer


def measure(config: BandwidthConfig, place: Placement) -> None:
    if config.gc_type == "auto":
        raise InputError(
            "--gc-type auto weighs the link against a training step, and there is none. Name a codec."
        )
    device = hardware.choose_device(config, place)
    net = build_network(
        config.network,
        num_layers=config.num_layers,
        num_classes=config.num_classes,
        image_shape=config.image_shape,
    ).to(device)
    group = join()
    hardware.share_cores(group, place)
    config = config.fill(kv_store="dist_sync" if group.num_workers > 1 else "device")
    group.require_same(
        {
            "--num-batches": config.num_batches,
            "--disp-batches": config.disp_batches,
            "--test-results": config.test_results,
        },
        "Use the same flags.",
    )
    rule = OptimizeOptions(optimizer="sgd" if config.optimizer == "none" else config.optimizer, lr=1e-6)
    trainer = Trainer(net, build_optimizer(net, rule, group.size), open_store(config))
    if not trainer.engine:
        raise InputError("one process has nothing to exchange. Use -g 2, or several workers.")
    if isinstance(trainer.engine, AsyncEngine) and config.max_staleness is not None:
        trainer.engine.max_staleness = config.max_staleness

    def say(line: str) -> None:
        if group.rank == 0:
            print(line, flush=True)

    parameters: list[torch.Tensor] = [parameter for parameter in net.parameters() if parameter.requires_grad]
    megabytes = sum(parameter.nbytes for parameter in parameters) / 1e6
    say(f"num of arrays = {len(parameters)}, total size = {megabytes:f} MB, {group.size} devices")
    # As in MXNet: what an exact ring all-reduce would move, over the time taken.
    moved_gb = megabytes / 1000 * 2 * max(1, group.size - 1) / group.size
    torch.manual_seed(group.rank)
    _round(config, trainer, parameters)
    rounds = []
    for number in range(1, config.num_batches + 1):
        rounds.append(_round(config, trainer, parameters))
        if number % config.disp_batches == 0 or number == config.num_batches:
            own = [statistics.fmean(column) for column in zip(*rounds, strict=True)]
            seconds, error, sent, received = map(max, zip(*group.gather(own), strict=True))
            say(
                f"iter {number}, {seconds:f} sec, {moved_gb / seconds:f} GB/sec per gpu, error {error:f}, "
                f"sent {sent:.0f} bytes, received {received:.0f} bytes"
            )
            rounds = []
    group.barrier()


def _round(config: BandwidthConfig, trainer: Trainer, parameters: list[torch.Tensor]) -> tuple[float, ...]:
    """Seconds, relative L1 error, and bytes sent and received."""
    assert trainer.engine
    store, device = trainer.store, trainer.device
    gradients = [torch.empty_like(parameter).uniform_(-1, 1) for parameter in parameters]
    # Asynchronous servers return weights, not a sum to compare.
    checks = config.test_results and not store.asynchronous
    exact = store.group.sum_(_joined(gradients)) / store.num_workers if checks else None
    trainer.reducer.note_backward(1)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    before = dataclasses.replace(trainer.engine.traffic)

    def clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    clock()
    store.barrier()
    start = clock()
    trainer.step() if store.asynchronous else trainer.reduce_gradients()
    seconds, error = clock() - start, -1.0
    if exact is not None:
        result = _joined([parameter.grad for parameter in parameters])  # type: ignore[misc]
        error = float((result - exact).abs().sum() / exact.abs().sum())
    if not store.asynchronous:
        start = clock()
        trainer.step()
        seconds += (clock() - start) * (config.optimizer != "none")
    traffic = trainer.engine.traffic
    return seconds, error, traffic.sent - before.sent, traffic.received - before.received


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu()
