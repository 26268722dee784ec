"""Layers that several of MXNet's networks share."""

import torch
from torch import Tensor, nn


class GlobalMean(nn.Module):
    """(N, C, H, W) to (N, C)."""

    def forward(self, x: Tensor) -> Tensor:
        # With channels as the last axis, the gradient comes back channels-last like the activations.
        return x.permute(0, 2, 3, 1).mean((1, 2))


def fix_gamma(norm: nn.BatchNorm2d) -> nn.BatchNorm2d:
    """Hold the scale at 1: it is neither trained nor saved."""
    # A buffer rather than None, because cuDNN's kernels need a scale whenever there is a shift.
    del norm.weight
    norm.register_buffer("weight", torch.ones(norm.num_features), persistent=False)
    return norm
