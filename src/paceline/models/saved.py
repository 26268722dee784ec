"""The model file: safetensors weights, with all that is needed to use them in its metadata."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from paceline import __version__
from paceline.data.preprocess import Preprocessing
from paceline.errors import InputError, PacelineError
from paceline.files import atomic

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelCard:
    network: str
    num_layers: int | None
    class_names: list[str]
    preprocessing: Preprocessing

    def to_metadata(self) -> dict[str, str]:
        return {
            "format": "pt",
            "format_version": str(FORMAT_VERSION),
            "paceline_version": __version__,
            "network": self.network,
            "num_layers": json.dumps(self.num_layers),
            "class_names": json.dumps(self.class_names),
            "preprocessing": json.dumps(dataclasses.asdict(self.preprocessing)),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ModelCard":
        rules: dict[str, Any] = json.loads(metadata["preprocessing"])
        rules |= {key: tuple(rules[key]) for key in ("image_shape", "mean", "std")}
        return cls(
            metadata["network"],
            json.loads(metadata["num_layers"]),
            json.loads(metadata["class_names"]),
            Preprocessing(**rules),
        )


def copy_out(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """CPU copies in the standard layout, each with its own memory even where weights are tied."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    try:
        with atomic(path) as partial:
            safetensors.torch.save_file(tensors, partial, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise PacelineError(f"can't write {path}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged or can't be read: {error}. Use another copy.") from None
    if "paceline_version" not in metadata:
        raise InputError(f"{path} was not written by Paceline.")
    if metadata.get("format_version") != str(FORMAT_VERSION):
        raise InputError(
            f"{path} was written by Paceline {metadata['paceline_version']}. Upgrade to read it."
        )
    return tensors, metadata


def save_model(path: Path, net: nn.Module, card: ModelCard) -> None:
    write_tensors(path, copy_out(net.state_dict()), card.to_metadata())
