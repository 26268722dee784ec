"""The options of `paceline predict`."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.data import MAX_CLASSES
from paceline.config.options import (
    FLAG,
    PATH,
    Settings,
    comma_list,
    integer,
    option,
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
    values = parse_flags(PredictConfig, argv, "predict")
    config = PredictConfig(given=frozenset(values), **values)
    if config.json and config.csv:
        raise InputError("--json and --csv are two forms of the same output. Choose one.")
    return config
