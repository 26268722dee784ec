"""MXNet's numbered checkpoints: `--model-prefix`, `--save-period` and `--load-epoch`."""

import glob
import json
import os
from pathlib import Path

import torch

from paceline.config.train import SGD_FAMILY, TrainConfig
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.models.saved import ModelCard, copy_out, read_tensors, write_tensors
from paceline.report.records import Position
from paceline.train.state import load_trainer_state, trainer_state
from paceline.train.trainer import Trainer

SUFFIX = ".safetensors"


def mxnet_checkpoint(config: TrainConfig) -> str:
    """MXNet's file for `--load-epoch`, if the prefix is an MXNet model's. Its graph then is the network."""
    if config.load_epoch is None or not os.path.exists(f"{config.model_prefix}-symbol.json"):
        return ""
    ours = f"{config.model_prefix}-{config.load_epoch:04d}{SUFFIX}"
    return ours if os.path.exists(ours) else f"{ours.removesuffix(SUFFIX)}.params"


class PrefixCheckpoints:
    """Rank 0 alone touches the files, so hosts need no shared disk. Every method is collective."""

    def __init__(self, config: TrainConfig, trainer: Trainer, card: ModelCard, owned: bool) -> None:
        """`owned` says that the files under the prefix are this very run's, from before it was resumed."""
        self._config, self._trainer = config, trainer
        self._group: Group = trainer.store.group
        rule = "sgd" if config.optimizer in SGD_FAMILY else config.optimizer
        self._facts = card.to_metadata() | {"optimizer": rule}
        if not owned:
            self._group.on_first(self._check_room)

    def _path(self, epoch: int) -> Path:
        return Path(f"{self._config.model_prefix}-{epoch:04d}{SUFFIX}")

    def _saved_epochs(self) -> list[int]:
        start = f"{self._config.model_prefix}-"
        numbers = [
            p.removeprefix(start).removesuffix(SUFFIX) for p in glob.glob(f"{glob.escape(start)}*{SUFFIX}")
        ]
        return sorted(int(number) for number in numbers if number.isdecimal() and len(number) >= 4)

    def _check_room(self) -> None:
        config, saved = self._config, self._saved_epochs()
        if config.load_epoch is not None and config.load_epoch not in saved and not mxnet_checkpoint(config):
            hint = f"The latest is epoch {saved[-1]}." if saved else "Check --model-prefix."
            raise InputError(f"there is no checkpoint {self._path(config.load_epoch)}. {hint}")
        if later := [epoch for epoch in saved if (config.load_epoch or 0) < epoch <= config.num_epochs]:
            raise InputError(
                f"{self._path(later[0])} exists, and this run would overwrite it. Go on with --load-epoch "
                f"{saved[-1]}, choose another --model-prefix, or move the files away."
            )
        folder = self._path(0).parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"can't make {folder}: {error.strerror}. Choose another --model-prefix."
            ) from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"can't write in {folder}. Choose another --model-prefix.")

    def save(self, at: Position) -> Path | None:
        """Save at the end of an epoch, if one is due."""
        if (at.epoch + 1) % self._config.save_period:
            return None
        path = self._path(at.epoch + 1)
        if self._group.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            progress = json.dumps({"step": at.step, "samples": at.samples})
            write_tensors(path, copy_out(trainer_state(self._trainer)), self._facts | {"progress": progress})
        return path

    def load(self, epoch: int) -> Position:
        if mxnet_checkpoint(self._config).endswith(".params"):
            # The network was built with its weights, and the file holds nothing else.
            return Position(epoch, 0, 0, 0)
        state: dict[str, torch.Tensor] = {}

        def read() -> dict[str, int]:
            tensors, metadata = read_tensors(self._path(epoch))
            # Read and written again, an older file's card gains the keys that it lacks.
            metadata |= ModelCard.from_metadata(metadata).to_metadata()
            for fact in ("network", "num_layers", "class_names", "preprocessing", "optimizer"):
                if metadata.get(fact) != self._facts[fact]:
                    raise InputError(
                        f"{self._path(epoch)} was trained with {fact} {metadata.get(fact, 'unknown')[:200]}, "
                        f"and this run has {self._facts[fact][:200]}. Use the settings that it was saved with."
                    )
            state.update(tensors)
            return json.loads(metadata["progress"])

        progress = self._group.on_first(read)
        try:
            load_trainer_state(self._trainer, self._group.broadcast_named(state))
        except RuntimeError as error:
            raise InputError(f"{self._path(epoch)} doesn't fit the network: {str(error)[:400]}") from None
        return Position(epoch, 0, progress["step"], progress["samples"])
