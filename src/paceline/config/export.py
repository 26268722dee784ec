"""The options of `paceline export`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.options import FLAG, PATH, Settings, choice, option, parse_flags
from paceline.config.use import ModelOptions
from paceline.errors import InputError

SUFFIXES = {"onnx": ".onnx", "torch": ".pt2"}


@dataclass(frozen=True)
class ExportOptions(Settings):
    """Output."""

    format: str = option(
        "onnx", choice(*SUFFIXES), "ONNX, or a torch.export program.", auto="by --out's ending, else onnx"
    )
    out: str = option("", PATH, "The file to write.", auto="beside the model's file, or here for a timm name")
    overwrite: bool = option(False, FLAG, "Replace that file if it exists.")


@dataclass(frozen=True)
class ExportConfig(ModelOptions, ExportOptions):
    """Write a model, with its preprocessing rules and class names, as one file that runs without Paceline."""


def from_command_line(argv: Sequence[str]) -> ExportConfig:
    flags = parse_flags(ExportConfig, argv, "export")
    config = ExportConfig(given=frozenset(flags), **flags)
    suffix = os.path.splitext(config.out)[1]
    config = config.fill(format="torch" if suffix == SUFFIXES["torch"] else "onnx")
    if config.out and suffix != SUFFIXES[config.format]:
        raise InputError(
            f"--out {config.out} must end in {SUFFIXES[config.format]} for --format {config.format}."
        )
    return config
