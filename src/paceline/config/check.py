"""The options of `paceline check`."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.data import AugmentOptions, DataOptions
from paceline.config.load import build
from paceline.config.options import FLAG, PATH, Settings, flag, option, options_of, parse_flags, same_as
from paceline.config.train import TrainConfig
from paceline.errors import InputError

# The options that `paceline train` has under another name.
RENAMED = {"data": "data_train", "labels": "train_labels"}


@dataclass(frozen=True)
class CheckOptions(Settings):
    """Data and output."""

    data: str = option("", PATH, "The training images, as for --data-train.", positional=True)
    labels: str = option("", PATH, "The label file of that folder.", aliases=("--train-labels",))
    data_val: str = option("", PATH, "Validation images, to check and to compare with.", aliases=("--val",))
    val_labels: str = same_as(DataOptions, "val_labels")
    classes: str = same_as(DataOptions, "classes")
    json: bool = option(False, FLAG, "Print the findings as JSON.")
    sheet: str = option("", PATH, "Write a .png or .jpg of samples as training sees them.")
    image_shape: tuple[int, int, int] = same_as(DataOptions, "image_shape")
    cache_size: int = same_as(DataOptions, "cache_size")
    seed: int = same_as(TrainConfig, "seed")


@dataclass(frozen=True)
class CheckConfig(CheckOptions, AugmentOptions):
    """Read every image of a data set and report what is wrong. The exit status is 2 if anything is."""


def from_command_line(argv: Sequence[str]) -> tuple[CheckConfig, TrainConfig]:
    """The command's options, and the settings with which training would read the same data."""
    flags = parse_flags(CheckConfig, argv, "check")
    config = CheckConfig(given=frozenset(flags), **flags)
    for name in (*options_of(AugmentOptions), "image_shape", "cache_size", "seed"):
        if name in flags and not config.sheet:
            raise InputError(f"{flag(name)} would have no effect without --sheet. Leave it out.")
    if config.sheet and not config.sheet.lower().endswith((".png", ".jpg", ".jpeg")):
        raise InputError(f"--sheet {config.sheet} must end in .png or .jpg.")
    shared = {
        RENAMED.get(name, name): value for name, value in flags.items() if name not in ("json", "sheet")
    }
    return config, build(shared)
