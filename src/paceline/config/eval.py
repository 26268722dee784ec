"""The options of `paceline eval`."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config.data import DataOptions
from paceline.config.options import FLAG, PATH, Settings, option, options_of, parse_flags, same_as
from paceline.config.rules import check_processes
from paceline.config.train import ProcessOptions
from paceline.config.use import ModelOptions, RunOptions
from paceline.errors import InputError


@dataclass(frozen=True)
class ScoreOptions(Settings):
    """Data and output."""

    data_val: str = option("", PATH, "The labelled images, in any form that train reads.", aliases=("--val",))
    data_val_idx: str = same_as(DataOptions, "data_val_idx")
    val_labels: str = same_as(DataOptions, "val_labels")
    dataset: str = option(
        "", options_of(DataOptions)["dataset"].kind, "A well-known set's test images instead."
    )
    data_dir: str = same_as(DataOptions, "data_dir")
    json: bool = option(False, FLAG, "Print top1, top5 and count as JSON.")
    details: bool = option(False, FLAG, "Give every class and every confused pair, in JSON too.")


@dataclass(frozen=True)
class SpreadOptions(Settings):
    """Devices and hosts."""

    gpus: tuple[int, ...] | None = same_as(ProcessOptions, "gpus")
    devices: int | None = same_as(ProcessOptions, "devices")
    nodes: int = same_as(ProcessOptions, "nodes")
    node_rank: int = same_as(ProcessOptions, "node_rank")
    address: str = same_as(ProcessOptions, "address")
    allow_public_address: bool = same_as(ProcessOptions, "allow_public_address")

    @property
    def processes(self) -> ProcessOptions:
        return ProcessOptions(**{name: getattr(self, name) for name in options_of(SpreadOptions)})


@dataclass(frozen=True)
class EvalConfig(ScoreOptions, ModelOptions, RunOptions, SpreadOptions):
    """Score a model on labelled images. To spread the work, start it as you would `train`."""


def from_command_line(argv: Sequence[str]) -> EvalConfig:
    flags = parse_flags(EvalConfig, argv, "eval")
    config = EvalConfig(given=frozenset(flags), **flags)
    if bool(config.data_val) == bool(config.dataset):
        raise InputError("give the images to score with either --data-val PATH or --dataset NAME.")
    if config.dataset and (config.data_val_idx or config.val_labels):
        raise InputError(
            "--data-val-idx and --val-labels would have no effect with --dataset. Leave them out."
        )
    if config.data_dir and not config.dataset:
        raise InputError("--data-dir would have no effect without --dataset. Leave it out.")
    check_processes(config.processes)
    return config
