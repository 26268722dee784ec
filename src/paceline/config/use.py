"""The options by which `eval`, `predict` and `export` open a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.config.data import AugmentOptions, DataOptions
from paceline.config.options import NAME, PATH, Settings, integer, option, options_of, parse_value
from paceline.config.train import MAX_BATCH, NetworkOptions
from paceline.errors import InputError, suggest

_TRAIN = options_of(DataOptions) | options_of(AugmentOptions)


def _instead(name: str, default: Any, help: str) -> Any:
    return option(default, _TRAIN[name].kind, help, auto="the model's")


@dataclass(frozen=True)
class Overrides(Settings):
    """What a model's files leave out. MXNet's record neither class names nor preprocessing."""

    network: str = option(
        "", NAME, "The module:function of a model that your own code builds. Naming it lets it run."
    )
    classes: str = _instead("classes", "", "A text file that names the model's outputs, one per line.")
    image_shape: tuple[int, int, int] | None = _instead("image_shape", None, "The network's input.")
    val_resize: int = _instead("val_resize", 0, "Scale the short side to this, then crop the centre.")
    rgb_mean: tuple[float, ...] = _instead("rgb_mean", (), "Subtracted from pixel values of 0 to 255.")
    rgb_std: tuple[float, ...] = _instead("rgb_std", (), "Divides them after that.")


@dataclass(frozen=True)
class ModelOptions(Overrides):
    """Model."""

    model: str = option(
        "", PATH, "A run folder, a model file, a timm name, or an MXNet .params file.", positional=True
    )

    @property
    def overrides(self) -> dict[str, Any]:
        """For `open_model(config.model, **config.overrides)`."""
        return {name: value for name in options_of(Overrides) if (value := getattr(self, name))}


@dataclass(frozen=True)
class RunOptions(Settings):
    """Speed."""

    batch_size: int = option(
        0, integer(1, MAX_BATCH), "Images at once on each device.", auto="by the device and the input's size"
    )
    data_nthreads: int = option(0, integer(1, 1024), "Decoding threads for each device.", auto="one per core")
    dtype: str = option(
        "float32",
        options_of(NetworkOptions)["dtype"].kind,
        "The arithmetic of convolutions and matrix products.",
        auto="float32; for eval of a run folder, the run's",
    )


def read_overrides(values: Mapping[str, Any]) -> Overrides:
    """Keyword arguments, checked as the flags of the same names are."""
    known = options_of(Overrides)
    for name in values.keys() - known.keys():
        raise InputError(
            f"'{name}' is not a setting of a model.{suggest(name, known)} Use {', '.join(known)}."
        )
    return Overrides(**{name: parse_value(Overrides, name, v, name) for name, v in values.items() if v})
