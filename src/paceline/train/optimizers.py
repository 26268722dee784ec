"""PyTorch's and timm's update rules, under MXNet's names, and Muon."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from paceline.config.train import SGD_FAMILY, OptimizeOptions
from paceline.train.muon import Muon

# A new head has all to learn, while the pretrained layers are nearly right.
FRESH_RATE = 10.0


def _hidden_matrices(net: nn.Module) -> set[int]:
    """The ids of the weights that Muon suits. A depthwise filter is no matrix, and the last layer is the head."""
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return {id(layer.weight) for layer in layers[:-1] if getattr(layer, "groups", 1) < len(layer.weight)}


def _groups(net: nn.Module, options: OptimizeOptions, fresh: Collection[str]) -> list[dict[str, Any]]:
    """The loop multiplies the schedule's rate by each group's `lr_scale`."""
    matrices = _hidden_matrices(net) if options.optimizer == "muon" else set()
    # By whether they are biases, matrices and fresh. Checkpoints number parameters in the order of the groups.
    kinds: dict[tuple[bool, ...], list[nn.Parameter]] = {(False, False, False): [], (True, False, False): []}
    for name, parameter in net.named_parameters():
        if parameter.requires_grad:
            kind = (name.endswith("bias"), id(parameter) in matrices, name in fresh)
            kinds.setdefault(kind, []).append(parameter)
    groups = []
    for (is_bias, is_matrix, is_fresh), parameters in kinds.items():
        # As in MXNet's scripts, batch norm's scale decays and its shift doesn't.
        group: dict[str, Any] = {"params": parameters, "weight_decay": 0.0 if is_bias else options.wd}
        group["lr_scale"] = FRESH_RATE if is_fresh else 1.0
        if is_matrix:
            group["orthogonal"] = True
        elif options.optimizer == "muon" and options.lr:
            group["lr_scale"] *= options.adam_lr / options.lr
        if options.optimizer == "lars" or options.warmup_strategy == "lars":
            group["always_adapt"] = not is_bias
        groups.append(group)
    return groups


def build_optimizer(
    net: nn.Module,
    options: OptimizeOptions,
    global_batch_size: int,
    fresh: Collection[str] = (),
    dtype: str = "float32",
) -> torch.optim.Optimizer:
    """`fresh` names the parameters that are new in a pretrained network."""
    groups = _groups(net, options, fresh)
    name, lr, momentum = options.optimizer, options.lr, options.mom
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in net.parameters())
    nesterov = name == "nag" and momentum > 0
    betas = (momentum, 0.999)

    if name in ("lars", "lamb") or options.warmup_strategy == "lars":
        from timm.optim import Lamb, Lars

        if name == "lamb":
            return Lamb(groups, lr, betas=betas)
        # MXNet's lbsgd takes its ratio against the sum over the batch, and its lars uses 0.001.
        trust = 1 / global_batch_size if name in SGD_FAMILY else 0.001
        return Lars(groups, lr, momentum, nesterov=nesterov, trust_coeff=trust)
    match name:
        case "muon":
            return Muon(groups, lr, momentum, fused, torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        case "adam":
            return torch.optim.Adam(groups, lr, betas, fused=fused)
        case "adamw":
            return torch.optim.AdamW(groups, lr, betas, fused=fused)
        case "adamax":
            return torch.optim.Adamax(groups, lr, betas)
        case "nadam":
            return torch.optim.NAdam(groups, lr, betas)
        case "adagrad":
            return torch.optim.Adagrad(groups, lr)
        case "adadelta":
            return torch.optim.Adadelta(groups, lr)
        case "rmsprop":
            return torch.optim.RMSprop(groups, lr, alpha=0.9, momentum=momentum)
    return torch.optim.SGD(groups, lr, momentum, nesterov=nesterov, fused=fused)
