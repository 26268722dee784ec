"""From a MODEL (a run folder, a model file, a timm name or MXNet's .params) to a network and its card."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.config.options import as_text
from paceline.config.use import Overrides, read_overrides
from paceline.data.classlist import read_class_list
from paceline.data.preprocess import per_channel
from paceline.errors import InputError
from paceline.models import hub
from paceline.models.build import Unfilled, build_unfilled, is_users_code
from paceline.models.saved import MODEL_NAME, ModelCard, card_of, read_metadata, read_tensors
from paceline.models.spec import ImageShape
from paceline.models.timm_weights import pretrained_timm, timm_card

Weights = Mapping[str, torch.Tensor]


def read_card(name: str, image_shape: ImageShape | None = None) -> ModelCard:
    """Runs no code that the model names, and needs no weights from the hub. MXNet's may need an `image_shape`."""
    if not hub.is_path(name):
        return timm_card(name)
    path = _model_file(name)
    if path.suffix == ".params":
        return _read_mxnet(path, Overrides(image_shape=image_shape))[1]
    return card_of(path, read_metadata(path))


def open_model(name: str, **overrides: Any) -> tuple[nn.Module, ModelCard]:
    """The network, on the CPU and in evaluation mode. `overrides` are the fields of `config.use.Overrides`."""
    options = read_overrides(overrides)
    if not hub.is_path(name):
        card = _overridden(name, timm_card(name), options)
        if not card.class_names:
            raise InputError(f"{name} has no classifier. Give it one with paceline train --pretrained.")
        with Unfilled():
            return pretrained_timm(card).eval(), card
    weights, card = read_weights(name, options)
    card = _overridden(name, card, options)
    net = graph_network(card) if card.graph else build_unfilled(card.network, card.spec)
    load_weights(name, net, weights, card)
    return net.eval(), card


def read_weights(name: str, options: Overrides) -> tuple[Weights, ModelCard]:
    """For a MODEL that is a path."""
    path = _model_file(name)
    if path.suffix == ".params":
        net, card = _read_mxnet(path, options)
        return net.state_dict(), card
    tensors, metadata = read_tensors(path)
    # A checkpoint also holds the trainer's state, under names with a slash.
    return {key: tensor for key, tensor in tensors.items() if "/" not in key}, card_of(path, metadata)


def load_weights(name: str, net: nn.Module, weights: Weights, card: ModelCard) -> None:
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n", 2)[:2][-1].split())[:300]
        raise InputError(
            f"the weights of {name} don't fit {card.network} with an input of "
            f"{as_text(card.preprocessing.image_shape)} ({cause}). Use the --image-shape and the network "
            "that it was trained with."
        ) from None


def graph_network(card: ModelCard) -> nn.Module:
    from paceline.models.mxnet import build_from_graph

    assert card.graph is not None
    return build_from_graph(card.graph, card.preprocessing.image_shape, len(card.class_names))


def with_trusted_network(name: str, card: ModelCard, network: str) -> ModelCard:
    """A file may come from anyone, so the only code that is run is what the user named in `network`."""
    if is_users_code(card.network) and not is_users_code(network):
        raise InputError(
            f"{name} is built by the Python function {card.network!r}, and opening a model runs no code by "
            "itself. If you trust that code, name it with --network module:function (network= in Python)."
        )
    if is_users_code(card.network):
        return replace(card, network=network)
    if network not in ("", card.network):
        raise InputError(f"{name} brings its own network, {card.network}. Leave out --network {network}.")
    return card


def _model_file(name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        if not (path / MODEL_NAME).is_file():
            raise InputError(
                f"{name} has no {MODEL_NAME}. Give the folder of a run that has finished, or a file in its "
                "checkpoints folder."
            )
        return path / MODEL_NAME
    if not os.path.isfile(path):
        raise InputError(f"there is no file or folder {name}. Give {hub.MODELS}.")
    if path.suffix in (".pt", ".pth", ".pt2", ".pkl", ".bin", ".ckpt", ".onnx", ".json"):
        raise InputError(f"{name} is not a kind of model that Paceline opens. Give {hub.MODELS}.")
    return path


def _read_mxnet(path: Path, options: Overrides) -> tuple[nn.Module, ModelCard]:
    from paceline.models.mxnet import read_mxnet_model

    return read_mxnet_model(path, options.image_shape)


def _overridden(name: str, card: ModelCard, options: Overrides) -> ModelCard:
    card, rules = with_trusted_network(name, card, options.network), card.preprocessing
    if options.classes:
        names = read_class_list(options.classes)
        if len(names) != len(card.class_names):
            raise InputError(
                f"{options.classes} has {len(names):,} names, and {name} has {len(card.class_names):,} classes. "
                "Write one name per line, label 0 first."
            )
        card = replace(card, class_names=names)
    shape = options.image_shape or rules.image_shape
    side = min(shape[1:])
    if 0 < options.val_resize < side:
        raise InputError(
            f"--val-resize ({options.val_resize}) must be at least the input's short side, {side}."
        )
    rules = replace(
        rules,
        image_shape=shape,
        # The crop keeps its share of the picture.
        resize=options.val_resize or rules.resize * side // min(rules.image_shape[1:]),
        mean=per_channel(options.rgb_mean or rules.mean, shape[0]),
        std=per_channel(options.rgb_std or rules.std, shape[0]),
    )
    return replace(card, preprocessing=rules)
