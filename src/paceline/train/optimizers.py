"""PyTorch's and timm's update rules, under MXNet's names."""

from typing import Any

import torch
from torch import nn

from paceline.config.train import SGD_FAMILY, OptimizeOptions


def build_optimizer(
    net: nn.Module, options: OptimizeOptions, global_batch_size: int
) -> torch.optim.Optimizer:
    # As in MXNet's scripts, batch norm's scale decays and its shift doesn't.
    named = [(name, parameter) for name, parameter in net.named_parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in named if not name.endswith("bias")], "weight_decay": options.wd},
        {"params": [p for name, p in named if name.endswith("bias")], "weight_decay": 0.0},
    ]
    name, lr, momentum = options.optimizer, options.lr, options.mom
    fused = all(parameter.device.type in ("cpu", "cuda") for _, parameter in named)
    nesterov = name == "nag" and momentum > 0
    betas = (momentum, 0.999)

    if name in ("lars", "lamb") or options.warmup_strategy == "lars":
        from timm.optim import Lamb, Lars

        if name == "lamb":
            return Lamb(groups, lr, betas=betas)
        # MXNet's lbsgd takes its ratio against the sum over the batch, and its lars uses 0.001.
        trust = 1 / global_batch_size if name in SGD_FAMILY else 0.001
        groups[0]["always_adapt"] = True
        return Lars(groups, lr, momentum, nesterov=nesterov, trust_coeff=trust)
    match name:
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
