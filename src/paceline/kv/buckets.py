"""Flat buffers of gradients. Parameter order alone fixes them, so they are the same on all ranks and runs."""

from collections.abc import Sequence

import torch

from paceline.kv.codecs import padded

# Small enough that a slow link starts early, large enough to repay a collective's latency.
CAPACITY, GPU_CAPACITY, LEAST_CAPACITY = 2**20, 2**22, 2**16
# Biases, batch norm and the like are a sliver of the traffic and suffer most from compression.
SMALL = 1024


def is_small(parameter: torch.Tensor) -> bool:
    return parameter.dim() < 2 or parameter.numel() < SMALL


class Bucket:
    def __init__(self, number: int, parameters: Sequence[torch.Tensor], group: int, ranks: int) -> None:
        self.number, self.parameters, self.group = number, parameters, group
        self.holds_small = is_small(parameters[0])
        # How many of this process's samples the gradients are a sum over.
        self.samples = 0
        self.length = sum(parameter.numel() for parameter in parameters)
        self.flat = parameters[0].new_zeros(padded(self.length, ranks))
        self.views = self.lay_out(self.flat)

    def split(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        return flat[: self.length].split([parameter.numel() for parameter in self.parameters])

    def lay_out(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """A view for each parameter, in that parameter's own memory layout, as fused optimizers need."""
        return [
            piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for piece, parameter in zip(self.split(flat), self.parameters, strict=True)
        ]


def make_buckets(
    parameters: Sequence[torch.Tensor], groups: Sequence[Sequence[torch.Tensor]], ranks: int
) -> list[Bucket]:
    """In the order in which a backward pass completes them. Parameters of different groups stay apart."""
    group_of = {id(parameter): number for number, group in enumerate(groups) for parameter in group}
    total = sum(parameter.numel() for parameter in parameters)
    capacity = min(GPU_CAPACITY if parameters[0].is_cuda else CAPACITY, max(LEAST_CAPACITY, total // 4))
    runs: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index, parameter in reversed(list(enumerate(parameters))):
        kind = (group_of.get(id(parameter)), parameter.dtype, is_small(parameter))
        run, filled = filling.get(kind, ([], capacity))
        if filled >= capacity:
            runs.append(run := [])
            filled = 0
        run.append(index)
        filling[kind] = run, filled + parameter.numel()
    runs.sort(key=lambda run: -run[-1])
    return [
        Bucket(number, [parameters[index] for index in run], group_of.get(id(parameters[run[0]]), 0), ranks)
        for number, run in enumerate(runs)
    ]
