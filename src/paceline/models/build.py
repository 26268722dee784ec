"""From `--network`, `--num-layers` and `--initializer` to a module that is ready to train."""

from typing import Protocol

from torch import nn

from paceline.models.custom import CustomNetwork
from paceline.models.initializers import Initializer, find_initializer
from paceline.models.mxnet_names import MXNET_NETWORKS
from paceline.models.spec import ImageShape, Spec
from paceline.models.timm_names import TimmNetwork


class Network(Protocol):
    """One value of `--network`. Both methods raise InputError for what the network can't do."""

    def depth(self, num_layers: int | None, image_shape: ImageShape) -> int | None: ...

    def build(self, spec: Spec, initializer: Initializer | None) -> nn.Module:
        """An initializer of None asks for the network's default."""


def build_network(
    name: str,
    *,
    num_layers: int | None,
    num_classes: int,
    image_shape: ImageShape,
    initializer: str = "default",
) -> nn.Module:
    """A module from normalised (N, C, H, W) batches to (N, classes) logits.

    Its weights are drawn from torch's global generator.
    """
    rule = find_initializer(initializer)
    network = _find_network(name)
    return network.build(Spec(num_classes, image_shape, network.depth(num_layers, image_shape)), rule)


def resolve_depth(name: str, num_layers: int | None, image_shape: ImageShape) -> int | None:
    """The depth that `build_network` uses; None for a network that is given none."""
    return _find_network(name).depth(num_layers, image_shape)


def _find_network(name: str) -> Network:
    if name in MXNET_NETWORKS:
        return MXNET_NETWORKS[name]
    if ":" in name:
        return CustomNetwork(name)
    return TimmNetwork(name)
