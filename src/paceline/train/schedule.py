"""The learning rate, as a function of the number of batches, so that a resumed run stays on its curve."""

import math
from dataclasses import dataclass

from paceline.config.train import SGD_FAMILY, OptimizeOptions

WARMUP_POWERS = {"linear": 1.0, "power2": 2.0, "sqrt": 0.5}
# The shape of PyTorch's OneCycleLR.
ONECYCLE_RISE, ONECYCLE_START, ONECYCLE_END = 0.3, 1 / 25, 1 / 25e4


def batches_per_update(options: OptimizeOptions, global_batch_size: int) -> int:
    return max(1, -(-options.macrobatch_size // global_batch_size))


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Schedule:
    options: OptimizeOptions
    batches_per_epoch: int
    batches_per_update: int

    @property
    def gain(self) -> int:
        """What a macrobatch multiplies the rate by, once it has warmed up."""
        scales = self.options.optimizer in SGD_FAMILY and self.options.warmup_strategy != "lars"
        return self.batches_per_update if scales else 1

    @property
    def warmup_epochs(self) -> float:
        return (
            5.0 if self.gain > 1 and "warmup_epochs" not in self.options.given else self.options.warmup_epochs
        )

    def rate(self, batch: int) -> float:
        """The rate of the update that ends with this batch of the run, counted from 1."""
        return self.options.lr * self._decay(batch) * self._warmup(batch)

    def peak(self) -> float:
        total = self.options.num_epochs * self.batches_per_epoch
        turns = (self.warmup_epochs, *self.options.lr_step_epochs, ONECYCLE_RISE * self.options.num_epochs)
        batches = {*range(1, total, max(1, total // 500)), total}
        batches |= {min(total, max(1, round(epoch * self.batches_per_epoch))) for epoch in turns}
        return max(map(self.rate, batches))

    def _decay(self, batch: int) -> float:
        options = self.options
        total = options.num_epochs * self.batches_per_epoch
        match options.lr_schedule:
            case "poly":
                return (1 - batch / total) ** options.lr_power
            case "cosine":
                return _half_cosine(1, 0, (batch - 1) / total)
            case "onecycle":
                top = ONECYCLE_RISE * total
                if batch < top:
                    return _half_cosine(ONECYCLE_START, 1, (batch - 1) / (top - 1))
                return _half_cosine(1, ONECYCLE_END, (batch - top) / (total - top))
        drops = sum(batch > epoch * self.batches_per_epoch for epoch in options.lr_step_epochs)
        return min(1, options.lr_factor) ** drops

    def _warmup(self, batch: int) -> float:
        if not self.warmup_epochs:
            return self.gain
        progress = min(1, batch / (self.warmup_epochs * self.batches_per_epoch))
        start = 1 if self.gain > 1 else 0
        return start + (self.gain - start) * progress ** WARMUP_POWERS[self.options.warmup_strategy]
