"""`--test-io`: one epoch of reading, decoding and augmenting, with no network."""

import time

from paceline.config.train import TrainConfig
from paceline.kv.group import Group
from paceline.report.records import Outcome, Position, Score, Window, side_by_side
from paceline.report.reporter import Reporter
from paceline.train.damage import DamageList
from paceline.train.inputs import Inputs


def test_reading(
    config: TrainConfig,
    inputs: Inputs,
    group: Group,
    reporter: Reporter,
    damage: DamageList,
    outcome: Outcome,
) -> None:
    total = min(inputs.batches_per_epoch, config.max_steps or inputs.batches_per_epoch)
    count, since = 0, time.perf_counter()
    for number, batch in zip(
        range(1, total + 1), inputs.read(0, inputs.plan.training(config.num_examples)), strict=False
    ):
        count += len(batch.labels)
        reporter.progress(0, number, total)
        if number % config.disp_batches == 0 or number == total:
            before, since = since, time.perf_counter()
            ranks = [Window(Score(n), seconds) for n, seconds in group.gather([count, since - before])]
            worker = side_by_side(ranks[rank] for rank in group.ranks_of(group.me.worker))
            reporter.say(f"Batch [{number}]\tSpeed: {worker.speed:.2f} samples/sec")
            damage.collect("train", inputs.loaders["train"])
            outcome.trained += side_by_side(ranks)
            outcome.at, count = Position(0, number, number, outcome.trained.score.count), 0
    reporter.say(f"Read {outcome.at.samples} images at {outcome.trained.speed:.2f} samples/sec")
