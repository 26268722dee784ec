"""A moving average of a network's weights and batch-norm statistics."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

LATEST = "latest/"


class Average:
    def __init__(self, net: nn.Module, decay: float) -> None:
        self._latest = {name: t for name, t in net.state_dict().items() if t.is_floating_point()}
        self._means = {name: tensor.clone() for name, tensor in self._latest.items()}
        self._decay, self._updates = decay, torch.tensor(0)

    def update(self) -> None:
        # Early on it reaches back over a tenth of the steps, so that the random start is soon forgotten.
        count = int(self._updates.add_(1))
        weight = max(1 - self._decay, 9 / (8 + count))
        torch._foreach_lerp_(list(self._means.values()), list(self._latest.values()), weight)

    def state(self) -> dict[str, torch.Tensor]:
        """The live tensors. The means take the network's own names, so a checkpoint opens as the average."""
        latest = {LATEST + name: tensor for name, tensor in self._latest.items()}
        return self._means | latest | {"average/updates": self._updates}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """While this lasts, the network holds the means."""
        live = list(self._latest.values())
        kept = [tensor.clone() for tensor in live]
        torch._foreach_copy_(live, list(self._means.values()))
        try:
            yield
        finally:
            torch._foreach_copy_(live, kept)
