"""Skipping steps whose gradients aren't finite, and float16's loss scale. All of it stays on the device."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

INITIAL_SCALE = 2.0**14
MAX_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


def statistics_among(tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {
        name: tensor
        for name, tensor in tensors
        if name.rpartition(".")[2].startswith("running_") and tensor.is_floating_point()
    }


def running_statistics(net: nn.Module) -> dict[str, torch.Tensor]:
    return statistics_among(net.named_buffers())


class OverflowGuard:
    """Decides from the exchanged gradients, which are the same on all ranks, so all skip together."""

    def __init__(self, net: nn.Module, device: torch.device, scaled: bool) -> None:
        self.scale = torch.tensor(INITIAL_SCALE, device=device) if scaled else None
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self._steps_at_scale = torch.zeros_like(self.skipped)
        self._statistics = list(running_statistics(net).values())
        self.remember_statistics()

    def state(self) -> dict[str, torch.Tensor]:
        """The live tensors, to save or to load into."""
        counts = {
            "skipped": self.skipped,
            "in_a_row": self.skipped_in_a_row,
            "at_scale": self._steps_at_scale,
        }
        return counts if self.scale is None else counts | {"scale": self.scale}

    def _flat_statistics(self) -> torch.Tensor:
        return torch.cat([statistic.flatten() for statistic in self._statistics] or [torch.empty(0)])

    def remember_statistics(self) -> None:
        """Call before a step's first forward pass."""
        self._remembered = self._flat_statistics()

    @torch.no_grad()
    def judge(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """Whether to skip this step. Also updates the scale, and undoes what an overflow did to batch norm."""
        if gradients[0].is_cuda:
            total = torch.nn.utils.get_total_norm(gradients)
        else:
            # On the CPU a sum runs at the speed of memory, and a norm doesn't.
            total = torch.stack([gradient.sum() for gradient in gradients]).sum()
        skip = ~total.isfinite()
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(skip)
        if self.scale is not None:
            self._steps_at_scale.add_(1).mul_(~skip)
            grow = self._steps_at_scale >= GROWTH_INTERVAL
            self._steps_at_scale.mul_(~grow)
            self.scale.mul_(torch.where(skip, 0.5, 1.0 + grow)).clamp_(1, MAX_SCALE)
        if self._statistics:
            current = self._flat_statistics()
            # A variance can overflow while the gradients stay finite.
            spoiled = skip | ~current.isfinite()
            if spoiled.is_cuda or spoiled.any():
                kept = torch.where(spoiled, self._remembered, current).split(
                    [s.numel() for s in self._statistics]
                )
                torch._foreach_copy_(
                    self._statistics,
                    [piece.view_as(s) for piece, s in zip(kept, self._statistics, strict=True)],
                )
        return skip
