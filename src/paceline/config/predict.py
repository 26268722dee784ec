"""The options of `paceline predict`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.data import MAX_CLASSES
from paceline.config.options import (
    FLAG,
    PATH,
    Settings,
    comma_list,
    flag,
    integer,
    option,
    options_of,
    parse_flags,
)
from paceline.config.use import ModelOptions, RunOptions
from paceline.errors import InputError


@dataclass(frozen=True)
class LabelOptions(Settings):
    """Images and output."""

    paths: tuple[str, ...] = option(
        (), PATH, "Image files, and folders to search at any depth.", positional=True, words=True
    )
    top_k: int = option(5, integer(1, MAX_CLASSES), "How many classes to give for each image.")
    json: bool = option(False, FLAG, "Print a line of JSON for each image.")
    csv: bool = option(False, FLAG, "Print CSV, with a row for each image.")
    gpus: tuple[int, ...] | None = option(
        None,
        comma_list(integer(0, 1023), "N", [0, 1]),
        "The GPU to use. '' means the CPU.",
        auto="the first, unless the images are few",
    )


@dataclass(frozen=True)
class PredictConfig(ModelOptions, LabelOptions, RunOptions):
    """Label images with a model. A file that can't be read is named, and the exit status is then 2."""


def from_command_line(argv: Sequence[str]) -> PredictConfig:
    flags, places = _apart(argv)
    values = parse_flags(PredictConfig, [*flags, "--", *places[:2]], "predict")
    values["paths"] = tuple(map(PATH.parse, places[1:]))
    config = PredictConfig(given=frozenset(values), **values)
    if config.json and config.csv:
        raise InputError("--json and --csv are two forms of the same output. Choose one.")
    return config


def _apart(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags with their values, and the other words. Paths may stand among the flags, and hold commas."""
    bare = [
        "-h",
        "--help",
        *(flag(name) for name, spec in options_of(PredictConfig).items() if spec.kind is FLAG),
    ]
    flags: list[str] = []
    places: list[str] = []
    for word in (words := iter(argv)):
        if word == "--":
            places += words
        elif not word.startswith("-"):
            places.append(word)
        else:
            takes_next = "=" not in word and not any(name.startswith(word) for name in bare)
            flags += [word, *itertools.islice(words, takes_next)]
    return flags, places
