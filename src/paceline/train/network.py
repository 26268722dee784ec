"""A run's network and its card: new, or a pretrained one with a head to fit the data."""

from dataclasses import replace

import torch
from torch import nn

from paceline.config.fine_tuning import fine_tuning_defaults
from paceline.config.train import TrainConfig
from paceline.data.dataset import Dataset
from paceline.errors import InputError
from paceline.models.build import build_network, resolve_depth
from paceline.models.opening import read_card, with_trusted_network
from paceline.models.pretrained import build_for_tuning
from paceline.models.probe import probe
from paceline.models.saved import ModelCard
from paceline.train import batchwise
from paceline.train.prefix import mxnet_checkpoint


class Origin:
    """Where the network comes from: `--pretrained`, an MXNet checkpoint of `--load-epoch`, or `--network`."""

    def __init__(self, config: TrainConfig) -> None:
        self._model = config.pretrained or mxnet_checkpoint(config)
        self._own_code = config.network if ":" in config.network else ""
        self._card: ModelCard | None = None
        if self._model:
            card = read_card(self._model, config.image_shape if config.is_set("image_shape") else None)
            self._card = with_trusted_network(self._model, card, self._own_code)
        self.fresh: set[str] = set()

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        if not self._card:
            return config
        rules = self._card.preprocessing
        config = config.decide(rgb_mean=rules.mean, rgb_std=rules.std, image_shape=rules.image_shape)
        return fine_tuning_defaults(config) if config.pretrained else config

    def build(self, config: TrainConfig, data: Dataset) -> tuple[nn.Module, ModelCard]:
        """Pretrained weights aren't in it yet."""
        torch.manual_seed(config.seed)
        if self._card:
            if not config.pretrained:
                self._card = self._going_on(self._card, data.class_names)
            card = replace(self._card, class_names=data.class_names, preprocessing=data.preprocessing)
            net, self.fresh = self._for_tuning(card, with_weights=False)
        else:
            depth = resolve_depth(config.network, config.num_layers, config.image_shape)
            card = ModelCard(config.network, depth, data.class_names, data.preprocessing)
            net = build_network(
                config.network,
                num_layers=depth,
                num_classes=config.num_classes,
                image_shape=config.image_shape,
                initializer=config.initializer,
            )
        if config.start_size:
            smallest = replace(card.spec, image_shape=(config.image_shape[0], *batchwise.sizes(config)[0]))
            probe(card.network, net, smallest, training=False, advice="Raise --start-size, or make it 0.")
        return net, card

    def _going_on(self, card: ModelCard, class_names: list[str]) -> ModelCard:
        """MXNet knew its classes by number alone, so the head stays under the data's names."""
        if len(class_names) != len(card.class_names):
            raise InputError(
                f"{self._model} has {len(card.class_names):,} classes, and the data {len(class_names):,}. "
                "Give --num-classes to go on with it, or fine-tune it with --pretrained."
            )
        return replace(card, class_names=class_names)

    def load_weights(self, net: nn.Module, card: ModelCard) -> None:
        """One rank does this, so only its host needs the weights. The Trainer sends them to the others."""
        if self._card:
            trained = self._for_tuning(card, with_weights=True)[0].state_dict()
            net.load_state_dict({k: v for k, v in trained.items() if k not in self.fresh}, strict=False)

    def _for_tuning(self, card: ModelCard, with_weights: bool) -> tuple[nn.Module, set[str]]:
        shape = card.preprocessing.image_shape
        return build_for_tuning(
            self._model, card.class_names, shape, with_weights, network=self._own_code, card=self._card
        )
