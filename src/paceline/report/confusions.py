"""Which classes a model mistakes for which, as plain data that adds up over ranks."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FILE_NAME = "confusions.json"
WORST_KEPT = 24


class Mistake(NamedTuple):
    # What the model gave to the class that it chose.
    probability: float
    # The image's place in the validation set.
    image: int
    label: int
    predicted: int


@dataclass
class Confusions:
    # Images by (label, predicted class), right answers included. Sparse, so its size is bounded by the images'.
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def note_mistakes(self, mistakes: Iterable[Mistake]) -> None:
        self.worst = heapq.nlargest(WORST_KEPT, [*self.worst, *mistakes])

    def to_json(self) -> dict[str, Any]:
        return {
            "pairs": [[*pair, count] for pair, count in sorted(self.pairs.items())],
            "worst": [mistake._asdict() for mistake in self.worst],
        }

    @classmethod
    def from_json(cls, *parts: dict[str, Any]) -> "Confusions":
        """The sum of the parts."""
        total = cls()
        for part in parts:
            total.pairs.update({(label, predicted): count for label, predicted, count in part["pairs"]})
            total.note_mistakes(Mistake(**mistake) for mistake in part["worst"])
        return total
