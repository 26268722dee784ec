"""`--monitor`: the size of everything that flows through the network."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def monitoring(net: nn.Module, show: Callable[[str, float], None]) -> Iterator[None]:
    """Show the RMS of each layer's output within the block, and then of each parameter and statistic."""

    def measure(name: str, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            show(name, tensor.detach().float().square().mean().sqrt().item())

    with contextlib.ExitStack() as hooks:
        for name, layer in net.named_modules():
            if not any(layer.children()):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, output, n=name: measure(f"{n}_output", output))
                )
        yield
    for name, tensor in net.state_dict().items():
        measure(name, tensor)
