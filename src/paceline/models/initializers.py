"""The values of `--initializer`, with MXNet's constants."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.errors import InputError, suggest

Initializer = Callable[[Tensor], object]
"""Fills the weight of a convolution or a dense layer, in place."""

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def he_normal(weight: Tensor) -> None:
    """Variance 2 / fan_in: MXNet's default for most networks."""
    nn.init.kaiming_normal_(weight, nonlinearity="relu")


def _orthogonal(weight: Tensor) -> None:
    # torch's routine needs a contiguous float tensor, which a user's weight need not be.
    weight.copy_(nn.init.orthogonal_(torch.empty(weight.shape), gain=1.414))


INITIALIZERS: dict[str, Initializer] = {
    "xavier": nn.init.xavier_uniform_,
    "msra": partial(nn.init.xavier_normal_, gain=math.sqrt(2 / (1 + 0.25**2))),
    "orthogonal": _orthogonal,
    "normal": partial(nn.init.normal_, std=0.01),
    "uniform": partial(nn.init.uniform_, a=-0.07, b=0.07),
    "one": nn.init.ones_,
    "zero": nn.init.zeros_,
}


def find_initializer(name: str) -> Initializer | None:
    """None for `default`, whose meaning depends on the network."""
    known = ["default", *INITIALIZERS]
    if name not in known:
        raise InputError(
            f"Unknown --initializer {name!r}.{suggest(name, known)} Use one of {', '.join(known)}."
        )
    return INITIALIZERS.get(name)


@torch.no_grad()
def initialize(net: nn.Module, initializer: Initializer) -> None:
    """Fill weights by the rule, normalisation scales with 1 and biases with 0.

    Parameters that MXNet has no rule for, such as position embeddings, and frozen ones stay as they are.
    """
    for module in net.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            if name.endswith("bias"):
                parameter.zero_()
            elif name == "weight" and isinstance(module, _NORMS):
                parameter.fill_(1)
            elif name.endswith("weight") and parameter.ndim > 1:
                initializer(parameter)


class SkipRandomInit(TorchFunctionMode):
    """Layers built inside draw no random weights, so `initialize` must follow.

    Building on the meta device would do the same, but its kernels import the compiler, which takes
    longer than the draws that it saves.
    """

    _DRAWS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, Tensor.uniform_, Tensor.normal_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
