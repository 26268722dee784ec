"""The model file: safetensors weights, with all that is needed to use them in its metadata."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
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
from paceline.models.spec import Spec

FORMAT_VERSION = 1
MODEL_NAME = "model.safetensors"
MAX_LAYERS = 10_000


@dataclass(frozen=True)
class ModelCard:
    network: str
    num_layers: int | None
    class_names: list[str]
    preprocessing: Preprocessing
    # An MXNet symbol's JSON, for the network "mxnet-graph".
    graph: str | None = dataclasses.field(default=None, repr=False)

    @property
    def spec(self) -> Spec:
        return Spec(len(self.class_names), self.preprocessing.image_shape, self.num_layers)

    def to_metadata(self) -> dict[str, str]:
        return {
            "network": self.network,
            "num_layers": json.dumps(self.num_layers),
            "class_names": json.dumps(self.class_names),
            "preprocessing": json.dumps(dataclasses.asdict(self.preprocessing)),
        } | ({} if self.graph is None else {"graph": self.graph})

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ModelCard":
        rules: dict[str, Any] = json.loads(metadata["preprocessing"])
        rules |= {key: tuple(rules[key]) for key in ("image_shape", "mean", "std")}
        return cls(
            metadata["network"],
            json.loads(metadata["num_layers"]),
            json.loads(metadata["class_names"]),
            Preprocessing(**rules),
            metadata.get("graph"),
        )


def copy_out(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """CPU copies in the standard layout, each with its own memory even where weights are tied."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


class Damaged(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged: {reason}. Use another copy.")
        self.reason = reason


def card_of(path: Path, metadata: Mapping[str, str]) -> ModelCard:
    """The card of a file that anyone may have written."""
    try:
        card = ModelCard.from_metadata(metadata)
        card.preprocessing.check()
        names, layers = card.class_names, card.num_layers
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise ValueError("its class names are not a list of names")
        if not (layers is None or (isinstance(layers, int) and 0 < layers <= MAX_LAYERS)):
            raise ValueError(f"its depth is not within 1 to {MAX_LAYERS:,}")
    except KeyError as error:
        raise Damaged(path, f"its metadata has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise Damaged(path, f"its metadata can't be used ({error})") from None
    return card


def checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """CRC-32 of the other metadata, then of each tensor's name, type, shape and bytes, in order of name."""
    total = zlib.crc32(
        json.dumps({k: v for k, v in metadata.items() if k != "crc32"}, sort_keys=True).encode()
    )
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = (
            zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total) if tensor.numel() else total
        )
    return f"{total:08x}"


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    metadata = {
        "format": "pt",
        "format_version": str(FORMAT_VERSION),
        "paceline_version": __version__,
    } | metadata
    try:
        with atomic(path) as partial:
            # The library makes its file private. Made first, ours has the mode that the umask gives.
            partial.touch()
            mode = partial.stat().st_mode
            safetensors.torch.save_file(tensors, partial, metadata | {"crc32": checksum(tensors, metadata)})
            partial.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise PacelineError(f"can't write {path}: {error}") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("format_version", "")
            if not version.isdecimal():
                raise Damaged(path, "it has no Paceline format version")
            if int(version) > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer Paceline. Upgrade to read it.")
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise Damaged(path, str(error)) from None


def read_metadata(path: Path) -> dict[str, str]:
    """Quick, and so not checked against the checksum."""
    with _opened(path) as file:
        return file.metadata()


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with _opened(path) as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    if metadata.get("crc32") != checksum(tensors, metadata):
        raise Damaged(path, "its checksum is wrong")
    return tensors, metadata


def save_model(path: Path, net: nn.Module, card: ModelCard) -> None:
    write_tensors(path, copy_out(net.state_dict()), card.to_metadata())
