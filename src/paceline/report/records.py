"""The figures of a run, as plain data that adds up over ranks and over time."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Score:
    count: int = 0
    # Over the samples whose loss is finite.
    loss_sum: float = 0.0
    non_finite: int = 0
    # Samples whose class is among the best k, by k as text, which is how JSON keeps it.
    hits: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.count + other.count,
            self.loss_sum + other.loss_sum,
            self.non_finite + other.non_finite,
            {k: self.hits.get(k, 0) + other.hits.get(k, 0) for k in self.hits | other.hits},
        )

    def __neg__(self) -> "Score":
        return Score(-self.count, -self.loss_sum, -self.non_finite, {k: -n for k, n in self.hits.items()})

    @property
    def loss(self) -> float:
        return self.loss_sum / (self.count - self.non_finite) if self.count > self.non_finite else math.nan

    def top(self, k: int) -> float:
        return self.hits.get(str(k), 0) / self.count if self.count else math.nan


@dataclass(frozen=True)
class Window:
    """A stretch of training, on one rank or on several side by side."""

    score: Score = field(default_factory=Score)
    seconds: float = 0.0
    data_s: float = 0.0
    network_s: float = 0.0

    def __add__(self, later: "Window") -> "Window":
        return Window(
            self.score + later.score,
            self.seconds + later.seconds,
            self.data_s + later.data_s,
            self.network_s + later.network_s,
        )

    def __sub__(self, earlier: "Window") -> "Window":
        return self + Window(-earlier.score, -earlier.seconds, -earlier.data_s, -earlier.network_s)

    @property
    def compute_s(self) -> float:
        return max(0.0, self.seconds - self.data_s - self.network_s)

    @property
    def speed(self) -> float:
        return self.score.count / self.seconds if self.seconds else 0.0

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Window":
        return cls(Score(**value["score"]), value["seconds"], value["data_s"], value["network_s"])


def side_by_side(windows: Iterable[Window]) -> Window:
    """Ranks that worked at the same time, as one: their samples add up, and their waits are averaged."""
    windows = list(windows)
    total = sum(windows, Window())
    longest = max(window.seconds for window in windows)
    return Window(total.score, longest, total.data_s / len(windows), total.network_s / len(windows))


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    # Batches done in this epoch.
    batch: int = 0
    # Updates and samples since the start of training.
    step: int = 0
    samples: int = 0


@dataclass
class Outcome:
    """How far a run has come. It is kept current, so that a run which fails still reports true numbers."""

    at: Position = field(default_factory=Position)
    trained: Window = field(default_factory=Window)
    validation: Score | None = None
