"""`--test-io`: reading, decoding and augmenting, with no network."""

import itertools
import time

import torch

from paceline.config.train import TrainConfig
from paceline.kv.group import Group
from paceline.report.records import Outcome, Position, Score, Window, side_by_side
from paceline.report.reporter import Reporter
from paceline.train.damage import DamageList
from paceline.train.inputs import Inputs, epochs_to_read


def _timed(inputs: Inputs, epoch: int, spans: list[slice]) -> tuple[int, float]:
    """The loader starts and ends idle, so the clock covers all the work on these images and on no others."""
    start = time.perf_counter()
    count = sum(len(batch.labels) for batch in inputs.read(epoch, spans))
    if inputs.feed.device.type != "cpu":
        torch.accelerator.synchronize()
    return count, time.perf_counter() - start


def test_reading(
    config: TrainConfig,
    inputs: Inputs,
    group: Group,
    reporter: Reporter,
    damage: DamageList,
    outcome: Outcome,
) -> None:
    per_epoch = inputs.batches_per_epoch
    total = min(per_epoch * epochs_to_read(config), config.max_steps or 2**63)
    for epoch in range(-(-total // per_epoch)):
        spans = itertools.islice(inputs.plan.training(config.num_examples), total - epoch * per_epoch)
        so_far, batch = [Window()] * group.num_workers, 0
        while stretch := list(itertools.islice(spans, config.disp_batches)):
            ranks = [Window(Score(n), s, data_s=s) for n, s in group.gather(_timed(inputs, epoch, stretch))]
            workers = [side_by_side(ranks[r] for r in group.ranks_of(w)) for w in range(group.num_workers)]
            so_far = [before + new for before, new in zip(so_far, workers, strict=True)]
            batch += len(stretch)
            outcome.trained += side_by_side(workers)
            outcome.at = Position(epoch, batch, epoch * per_epoch + batch, outcome.trained.score.count)
            reporter.progress(epoch, outcome.at.step, total)
            reporter.say(f"Batch [{batch}]\tSpeed: {workers[group.me.worker].speed:.2f} samples/sec")
            damage.collect("train", inputs.loaders["train"])
        reporter.reading(outcome.at, so_far)
