"""A run as a report shows it, whether it was read from a run folder or from a log. NaN means unknown."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from paceline.errors import InputError
from paceline.report.confusions import Confusions

MAX_FILE_BYTES = 4 * 2**30
# A chart has a few hundred points, so of a larger file's batch reports only a sample of this size is parsed.
SAMPLED_BYTES = 4 * 2**20


class Reading(NamedTuple):
    # Epochs done, with a fraction.
    epoch: float
    seconds: float
    loss: float
    top1: float


@dataclass
class Host:
    name: str
    # Samples per second, over the whole run and by epoch.
    speed: float
    speeds: list[tuple[float, float]]
    # The seconds spent on data, compute and network, if known.
    split: tuple[float, ...] = ()


class Restart(NamedTuple):
    # The last figures that were kept from before it.
    epoch: float
    seconds: float
    # From there until the next attempt began.
    lost_s: float


@dataclass
class Validation:
    """The last validation, class by class."""

    step: int
    class_names: list[str]
    confusions: Confusions


@dataclass
class History:
    path: Path
    name: str
    status: str
    settings: dict[str, str] = field(default_factory=dict)
    train: list[Reading] = field(default_factory=list)
    val: list[Reading] = field(default_factory=list)
    # The learning rate, by epoch.
    rates: list[tuple[float, float]] = field(default_factory=list)
    # The whole job's samples per second, over the run and by epoch.
    speed: float = math.nan
    speeds: list[tuple[float, float]] = field(default_factory=list)
    hosts: list[Host] = field(default_factory=list)
    workers: int = 1
    devices: float = math.nan
    epochs: float = math.nan
    seconds: float = math.nan
    val_top5: float = math.nan
    restart_count: int = 0
    restarts: list[Restart] = field(default_factory=list)
    validation: Validation | None = None
    # What a reader must know to trust the figures.
    notes: list[str] = field(default_factory=list)

    @property
    def last_val(self) -> Reading:
        return self.val[-1] if self.val else Reading(math.nan, math.nan, math.nan, math.nan)

    @property
    def best_top1(self) -> float:
        return max((one.top1 for one in self.val if math.isfinite(one.top1)), default=math.nan)

    def slowest_hosts(self, count: int) -> list[Host]:
        """In their own order. Synchronous workers keep one pace, and the slowest is the one that waits least."""
        slowest = sorted(self.hosts, key=lambda host: host.split[-1] if host.split else host.speed)[:count]
        return sorted(slowest, key=self.hosts.index)


def sampling_stride(path: Path) -> int:
    """One in so many of the file's batch reports is to be read."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 4 GiB, too large for a report. Is it the right file?")
    return 1 + size // SAMPLED_BYTES
