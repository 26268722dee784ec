"""Scoring a network on labelled images, for a run's validation and for `paceline eval` alike."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from paceline.data.loader import Batch
from paceline.kv.group import Group
from paceline.report.confusions import WORST_KEPT, Confusions, Mistake
from paceline.report.records import Score
from paceline.train.feed import Feed
from paceline.train.metrics import Meter

Forward = Callable[[torch.Tensor], torch.Tensor]
# Answers wait on the device for this many batches, so that the host rarely waits for it.
HELD_BATCHES = 64


def logits_of(net: Forward, images: torch.Tensor, mirrored: bool) -> torch.Tensor:
    """With `mirrored`, the mean over each image and its mirror image."""
    logits = net(images).float()
    return (logits + net(images.flip(3)).float()) / 2 if mirrored else logits


class Scorer:
    def __init__(self, top_ks: Sequence[int], device: torch.device) -> None:
        self._meter, self._confusions = Meter(top_ks, device), Confusions()
        self._held: list[tuple[Batch, torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def add(self, net: Forward, feed: Feed, batches: Iterable[Batch], mirrored: bool) -> None:
        for batch in batches:
            if len(batch.labels):
                images, labels = feed.normalise(batch)
                logits = logits_of(net, images, mirrored)
                self._meter.add(logits, labels)
                best = logits.softmax(1).amax(1).nan_to_num(0)
                self._held.append((dataclasses.replace(batch, images=None), logits.argmax(1), best))
            if len(self._held) == HELD_BATCHES:
                self._read_held()

    def _read_held(self) -> None:
        for batch, on_device, probabilities in self._held:
            predicted, sure = on_device.cpu().numpy(), probabilities.cpu().numpy()
            self._confusions.pairs.update(zip(batch.labels.tolist(), predicted.tolist(), strict=True))
            wrong = np.flatnonzero(predicted != batch.labels)
            self._confusions.note_mistakes(
                Mistake(float(sure[at]), int(batch.indexes[at]), int(batch.labels[at]), int(predicted[at]))
                for at in wrong[np.argsort(-sure[wrong], kind="stable")[:WORST_KEPT]]
            )
        self._held.clear()

    def total(self, group: Group) -> tuple[Score, Confusions]:
        """The figures of all ranks together. Collective."""
        self._read_held()
        parts = group.gather([dataclasses.asdict(self._meter.take()), self._confusions.to_json()])
        scores, confusions = zip(*parts, strict=True)
        return sum((Score(**score) for score in scores), Score()), Confusions.from_json(*confusions)
