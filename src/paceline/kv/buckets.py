"""Flat buffers of gradients. Parameter order alone fixes them, so they are the same on all ranks and runs."""

from collections.abc import Sequence

import torch

# Small enough that a slow link starts early, large enough to repay a collective's latency.
CAPACITY = {"cpu": 2**20, "cuda": 2**22}


class Bucket:
    def __init__(self, number: int, parameters: Sequence[torch.Tensor]) -> None:
        self.number = number
        self.parameters = parameters
        self.flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
        # Fused optimizers need a gradient to be laid out as its parameter is.
        pieces = self.flat.split([parameter.numel() for parameter in parameters])
        self.views = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for piece, parameter in zip(pieces, parameters, strict=True)
        ]


def make_buckets(parameters: Sequence[torch.Tensor], capacity: int) -> list[Bucket]:
    """In the order in which a backward pass fills them: the last parameters first."""
    runs: list[list[torch.Tensor]] = []
    filled = 0
    for parameter in reversed(parameters):
        if not runs or filled >= capacity or parameter.dtype != runs[-1][0].dtype:
            runs.append([])
            filled = 0
        runs[-1].append(parameter)
        filled += parameter.numel()
    return [Bucket(number, run) for number, run in enumerate(runs)]
