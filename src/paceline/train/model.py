"""`trainer.model`: the user's network, as the trainer needs it to be called."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from paceline import cpu


def _in_standard_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A caller who gave a standard batch expects one back, although the CPU's paths are channels-last."""
    return tensor.contiguous() if tensor.dim() == 4 else tensor


class Model(nn.Module):
    """Runs at the trainer's precision, on the input's device, and notes how many samples a gradient covers."""

    def __init__(
        self,
        net: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        compiled: Callable[..., Any] | None,
        on_forward: Callable[[], None],
        on_backward: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.net = net
        self._compiled, self._paths = compiled, cpu.fast_paths(device)
        self._device, self._dtype = device, dtype
        self._on_forward, self._on_backward = on_forward, on_backward

    def forward(self, *inputs: Any, samples: int | None = None, **named: Any) -> Any:
        """`samples` is how many the loss will be a mean over, if that isn't the first input's length."""
        batch = next(leaf for leaf in tree_leaves((inputs, named)) if isinstance(leaf, torch.Tensor))
        if torch.is_grad_enabled():
            self._on_forward()
        is_mixed = self._dtype != torch.float32
        with torch.autocast(batch.device.type, self._dtype) if is_mixed else contextlib.nullcontext():
            if batch.device == self._device and self._compiled:
                output = self._compiled(batch, *inputs, **named)
            elif batch.device == self._device:
                with self._paths:
                    output = self.net(*inputs, **named)
                if batch.is_cpu and batch.is_contiguous():
                    output = tree_map_only(torch.Tensor, _in_standard_layout, output)
            else:
                # Gradients flow back through these copies. Batch-norm statistics come from the home device.
                state = dict(self.net.named_parameters()) | dict(self.net.named_buffers())
                copies = {
                    name: tensor.to(batch.device, non_blocking=batch.is_cuda)
                    for name, tensor in state.items()
                }
                output = torch.func.functional_call(self.net, copies, inputs, named)
        if results := [leaf for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False)]:
            count = len(batch) if samples is None else samples
            torch.autograd.graph.register_multi_grad_hook(
                results, lambda _: self._on_backward(count), mode="any"
            )
        return output
