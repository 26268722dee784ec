"""From `--network`, `--num-layers` and `--initializer` to a module that is ready to train."""

from typing import Any, Protocol

from torch import nn
from torch.overrides import TorchFunctionMode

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


class Unfilled(TorchFunctionMode):
    """Inside, only a copy writes to a parameter, so a network whose weights will be loaded is built at once.

    Buffers are filled as usual, since not all of them are saved.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        writes = name.endswith("_") and not name.startswith("_") and name not in ("copy_", "requires_grad_")
        return target if writes and isinstance(target, nn.Parameter) else func(*args, **kwargs)


def build_unfilled(name: str, spec: Spec) -> nn.Module:
    """The network that `build_network` gives, for weights that are loaded next."""
    if is_users_code(name):
        return CustomNetwork(name).build(spec, None)
    network = MXNET_NETWORKS.get(name) or TimmNetwork(name)
    with Unfilled():
        return network.create(
            Spec(spec.num_classes, spec.image_shape, network.depth(spec.depth, spec.image_shape))
        )


def is_users_code(name: str) -> bool:
    return ":" in name


def _find_network(name: str) -> Network:
    return CustomNetwork(name) if is_users_code(name) else MXNET_NETWORKS.get(name) or TimmNetwork(name)
