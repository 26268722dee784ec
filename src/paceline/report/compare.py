"""How much faster one run is than another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.report.figures import ratio
from paceline.report.history import History

# If runs differ in one of these, an image is not the same work in both.
WORK = ("network", "num_layers", "image_shape", "test_io")


class Scaling(NamedTuple):
    speed_up: float
    # The speed-up as a share of the growth in devices. NaN for runs of the same size or of different work.
    efficiency: float


def _sizes(runs: Sequence[History]) -> list[float]:
    """Device processes, or workers if a run doesn't tell."""
    devices = [run.devices for run in runs]
    return devices if all(count > 0 for count in devices) else [run.workers for run in runs]


def baseline(runs: Sequence[History]) -> History:
    """The first of the smallest runs whose speed is known."""
    timed = [run for run in runs if run.speed > 0] or list(runs)
    sizes = _sizes(timed)
    return timed[sizes.index(min(sizes))]


def other_work(run: History, base: History) -> list[str]:
    """The settings that keep the two from being a measure of scaling."""
    return [name for name in WORK if len({one.settings.get(name) for one in (run, base)} - {None}) > 1]


def scaling(run: History, base: History) -> Scaling:
    speed_up, growth = ratio(run.speed, base.speed), ratio(*_sizes([run, base]))
    return Scaling(
        speed_up, ratio(speed_up, growth) if growth != 1 and not other_work(run, base) else math.nan
    )


def common_top1(runs: Sequence[History]) -> float:
    """The highest accuracy that every validated run has reached."""
    return min((run.best_top1 for run in runs if math.isfinite(run.best_top1)), default=math.nan)


def seconds_to(run: History, top1: float) -> float:
    return next((one.seconds for one in run.val if one.top1 >= top1), math.nan)
