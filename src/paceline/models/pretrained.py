"""A trained network with a new head: where fine-tuning starts."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from paceline.config.use import Overrides
from paceline.models import hub
from paceline.models.build import Unfilled, build_network
from paceline.models.opening import graph_network, load_weights, read_card, read_weights, with_trusted_network
from paceline.models.saved import ModelCard
from paceline.models.spec import ImageShape
from paceline.models.timm_weights import pretrained_timm


def build_for_tuning(
    name: str,
    class_names: Sequence[str],
    image_shape: ImageShape,
    with_weights: bool,
    *,
    network: str = "",
    card: ModelCard | None = None,
) -> tuple[nn.Module, set[str]]:
    """MODEL's network in training mode, and the names of the parameters that start afresh.

    The head is kept only if the class names are the same. `network` is the user's own `module:function`, for a
    model that needs one. Given MODEL's `card` and not `with_weights`, this host needs none of its files.
    """
    source = with_trusted_network(name, card or read_card(name), network)
    rules = replace(source.preprocessing, image_shape=image_shape)
    target = replace(source, class_names=list(class_names), preprocessing=rules)
    net = _fresh_network(target)
    head = set() if target.class_names == source.class_names else _head_of(net, target)
    if with_weights:
        is_file = hub.is_path(name)
        weights = (
            read_weights(name, Overrides(image_shape=image_shape))[0]
            if is_file
            else pretrained_timm(target).state_dict()
        )
        own = net.state_dict()
        load_weights(name, net, {**weights, **{key: own[key] for key in head}}, target)
    return net.train(), head & dict(net.named_parameters()).keys()


def _fresh_network(card: ModelCard) -> nn.Module:
    if card.graph:
        return graph_network(card)
    return build_network(
        card.network,
        num_layers=card.num_layers,
        num_classes=len(card.class_names),
        image_shape=card.preprocessing.image_shape,
    )


def _head_of(net: nn.Module, card: ModelCard) -> set[str]:
    """The tensors whose shape follows the number of classes. That finds the head of any network, or both heads."""
    with Unfilled():
        wider = _fresh_network(replace(card, class_names=[*card.class_names, ""])).state_dict()
    return {
        key
        for key, tensor in net.state_dict().items()
        if key not in wider or tensor.shape != wider[key].shape
    }
