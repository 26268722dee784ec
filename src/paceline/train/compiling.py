"""`torch.compile`, arranged so that gradients still leave during the backward pass."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import nn

from paceline.data.room import cache_folder

# A network is cut into stages of at most this share of its parameters, where its containers allow.
STAGE_SHARE = 0.25
# With fewer input values in a batch, launching the kernels takes longer than running them.
LAUNCH_BOUND_VALUES = 2**22


def stages(module: nn.Module, limit: float) -> Iterator[nn.Module]:
    """The children that hold weights, with lists and large sequences taken apart."""
    for child in module.children():
        size = sum(parameter.numel() for parameter in child.parameters())
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list or (isinstance(child, nn.Sequential) and size > limit):
            yield from stages(child, limit)
        elif size and next(child.children(), None) is not None:
            yield child


class Compiled:
    """Calls a network. Validation and an epoch's short last batches stay eager: they wouldn't repay compiling.

    One graph hands over all its gradients at the end, so a job that `exchanges` them compiles stage by stage.
    CUDA graphs reuse their memory on each call, so they need `one_pass` per step.
    """

    def __init__(self, net: nn.Module, exchanges: bool, one_pass: bool) -> None:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("compiled")))
        limit = STAGE_SHARE * sum(parameter.numel() for parameter in net.parameters())
        self._net, self._one_pass = net, one_pass
        self._stages = (exchanges and list(stages(net, limit))) or [net]
        self._forwards: list[Any] = []
        self._full_batch = 0

    def __call__(self, batch: torch.Tensor, *inputs: Any, **named: Any) -> Any:
        if not (torch.is_grad_enabled() and self._net.training) or len(batch) < self._full_batch:
            return self._net(*inputs, **named)
        self._full_batch = len(batch)
        if not self._forwards:
            graphs = batch.is_cuda and self._one_pass and batch.numel() < LAUNCH_BOUND_VALUES
            mode = "reduce-overhead" if graphs else None
            self._forwards = [
                torch.compile(stage.forward, dynamic=False, mode=mode) for stage in self._stages
            ]
        if batch.is_cuda and self._one_pass:
            torch.compiler.cudagraph_mark_step_begin()
        # The stages share their classes' code, which is compiled once for each stage and image size.
        # Compiling is only for speed, so whatever fails to compile runs as it is, with a warning.
        limits = {"recompile_limit": 256, "accumulated_recompile_limit": 1024, "suppress_errors": True}
        with torch._dynamo.config.patch(limits), ExitStack() as stack:
            # Only for this call, so that the network can still be copied and saved.
            for stage, forward in zip(self._stages, self._forwards, strict=True):
                stack.enter_context(mock.patch.object(stage, "forward", forward))
            return self._net(*inputs, **named)
