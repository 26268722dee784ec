"""timm's pretrained networks, with the preprocessing and class names that their weights were made for."""

import math

from torch import nn

from paceline.data.preprocess import Preprocessing, pillow_rule
from paceline.errors import InputError
from paceline.models import hub
from paceline.models.saved import ModelCard
from paceline.models.timm_names import TimmNetwork


def timm_card(name: str) -> ModelCard:
    """Needs neither the weights nor the hub. Weights without a classifier have no class names."""
    network = hub.PREFIX + hub.tagged(name)
    config = TimmNetwork(network).config
    rules = Preprocessing(
        config.input_size,
        math.floor(min(config.input_size[1:]) / config.crop_pct),
        tuple(round(255 * value, 6) for value in config.mean),
        tuple(round(255 * value, 6) for value in config.std),
        pillow_rule(config.interpolation, config.crop_mode),
    )
    return ModelCard(network, None, _class_names(config.num_classes), rules)


def _class_names(count: int) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset({"num_classes": count})):
        return [str(label) for label in range(count)]
    info = ImageNetInfo(subset)
    # As in ImageNet's own lists, so that folders named by the first word match.
    return [f"{synset} {info.label_name_to_description(synset)}" for synset in info.label_names()]


def pretrained_timm(card: ModelCard) -> nn.Module:
    """timm fits the weights to the card's channels, image size and number of classes."""
    path = hub.weights_file(card.network)
    # With a file named, timm itself never turns to the network, or to a pickle.
    source = {"file": str(path), "custom_load": False}
    try:
        return TimmNetwork(card.network).create(card.spec, pretrained=True, pretrained_cfg_overlay=source)
    except InputError as error:
        raise InputError(f"{error} If not, {path} is damaged: delete it, and it is fetched again.") from None
