"""What `paceline predict` prints: a table, JSON lines or CSV, each flushed image by image."""

import csv
import itertools
import json
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline.config.predict import PredictConfig
from paceline.use.text import as_cell, printable


class Prediction(NamedTuple):
    path: str
    # Best first.
    classes: list[str]
    probabilities: list[float]


def writer(config: PredictConfig) -> Callable[[Prediction], None]:
    return _write_json if config.json else _Csv().write if config.csv else _write_table


def _write_json(result: Prediction) -> None:
    print(json.dumps(result._asdict()), flush=True)


def _write_table(result: Prediction) -> None:
    pairs = zip(result.classes, result.probabilities, strict=True)
    rows = [f"{probability:8.1%}  {printable(name)}" for name, probability in pairs]
    print(printable(result.path), *rows, sep="\n", flush=True)


class _Csv:
    def __init__(self) -> None:
        self._has_header = False

    def write(self, result: Prediction) -> None:
        if not self._has_header:
            ranks = range(1, len(result.classes) + 1)
            self._row("path", ((f"class_{n}", f"probability_{n}") for n in ranks))
            self._has_header = True
        pairs = zip(result.classes, result.probabilities, strict=True)
        self._row(
            as_cell(result.path), ((as_cell(name), f"{probability:.6f}") for name, probability in pairs)
        )

    def _row(self, first: str, pairs: Iterable[tuple[str, str]]) -> None:
        csv.writer(sys.stdout, lineterminator="\n").writerow([first, *itertools.chain(*pairs)])
        sys.stdout.flush()
