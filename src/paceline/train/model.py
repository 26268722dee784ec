"""`trainer.model`: the user's network, as the trainer needs it to be called."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class Model(nn.Module):
    """Runs at the trainer's precision, on the input's device, and notes how many samples a gradient covers."""

    def __init__(
        self,
        net: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool,
        on_forward: Callable[[], None],
        on_backward: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.net = net
        # The bound method keeps the compiled wrapper from being registered as a second copy of the network.
        runner: Any = torch.compile(net, dynamic=False) if compiled else net
        self._call = runner.__call__
        self._device, self._dtype = device, dtype
        self._on_forward, self._on_backward = on_forward, on_backward

    def forward(self, *inputs: Any, samples: int | None = None, **named: Any) -> Any:
        """`samples` is how many the loss will be a mean over, if that isn't the first input's length."""
        batch = next(leaf for leaf in tree_leaves((inputs, named)) if isinstance(leaf, torch.Tensor))
        if torch.is_grad_enabled():
            self._on_forward()
        is_mixed = self._dtype != torch.float32
        with torch.autocast(batch.device.type, self._dtype) if is_mixed else contextlib.nullcontext():
            if batch.device == self._device:
                output = self._call(*inputs, **named)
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
