"""The options of `paceline bandwidth`: those of MXNet's measure.py."""

from dataclasses import dataclass

from paceline.config.data import MAX_CLASSES, DataOptions
from paceline.config.options import NAME, SWITCH, Settings, choice, integer, option, options_of, parse_flags
from paceline.config.rules import PROCESS_MOOT, check_processes, refuse_moot
from paceline.config.train import OPTIMIZERS, ProcessOptions


@dataclass(frozen=True)
class MeasureOptions(Settings):
    """What to measure."""

    network: str = option("resnet", NAME, "The network whose gradients are exchanged.")
    num_layers: int | None = option(None, integer(1, 10_000), "Its depth.", auto="152 for resnet")
    image_shape: tuple[int, int, int] = option(
        (3, 224, 224), options_of(DataOptions)["image_shape"].kind, "Its input."
    )
    num_classes: int = option(1000, integer(2, MAX_CLASSES), "Its outputs.")
    num_batches: int = option(5, integer(1), "How many exchanges to time, after one that isn't.")
    disp_batches: int = option(1, integer(1), "Print the mean of every so many.")
    test_results: bool = option(
        True, SWITCH, "Compare each result with the exact sum; the error is -1 if not."
    )
    optimizer: str = option("none", choice("none", *OPTIMIZERS), "Also time this optimizer's update.")


@dataclass(frozen=True)
class BandwidthConfig(MeasureOptions, ProcessOptions):
    """Time the exchange of a network's gradients among devices and hosts. Start it as you would `train`."""


def from_command_line(argv: list[str]) -> BandwidthConfig:
    flags = parse_flags(BandwidthConfig, argv, "bandwidth")
    config = BandwidthConfig(given=frozenset(flags), **flags)
    for rule in PROCESS_MOOT:
        for name in config.given.intersection(rule.names) if rule.when(config) else ():
            refuse_moot(name, rule)
    check_processes(config)
    return config.fill(num_layers=152 if config.network == "resnet" else None)
