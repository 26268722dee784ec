"""One optimizer step over all the processes of a job."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from paceline import kv
from paceline.errors import InputError
from paceline.kv.link import Link
from paceline.kv.reducer import Reducer
from paceline.kv.store import KVStore
from paceline.train.precision import OverflowGuard, running_statistics


class Model(nn.Module):
    """The network at the trainer's precision. It tells the trainer how many samples each gradient covers."""

    def __init__(
        self,
        net: nn.Module,
        dtype: torch.dtype,
        compiled: bool,
        on_forward: Callable[[], None],
        on_backward: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.net = net
        # The bound method keeps the compiled wrapper from being registered as a second copy of the network.
        self._call = (torch.compile(net, dynamic=False) if compiled else net).__call__
        self._dtype = dtype
        self._on_forward, self._on_backward = on_forward, on_backward

    def forward(self, *inputs: Any, samples: int | None = None, **named: Any) -> Any:
        """`samples` is how many the loss will be a mean over, if that isn't the first input's length."""
        batch = next(leaf for leaf in tree_leaves((inputs, named)) if isinstance(leaf, torch.Tensor))
        if torch.is_grad_enabled():
            self._on_forward()
        if self._dtype == torch.float32:
            output = self._call(*inputs, **named)
        else:
            with torch.autocast(batch.device.type, self._dtype):
                output = self._call(*inputs, **named)
        if results := [leaf for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False)]:
            count = len(batch) if samples is None else samples
            torch.autograd.graph.register_multi_grad_hook(
                results, lambda _: self._on_backward(count), mode="any"
            )
        return output


class Trainer:
    """Updates `net` with the mean gradient over all samples of all processes, and keeps their copies equal.

    Every process creates it, and calls `step` as often as the others. Rank 0's initial weights win. Between
    steps a process may run any number of backward passes, or none, each on the mean loss of a batch that went
    through `trainer.model`.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: torch.optim.Optimizer,
        kvstore: KVStore | str = "dist",
        *,
        dtype: torch.dtype = torch.float32,
        compile: bool = False,
    ) -> None:
        self.net, self.optimizer = net, optimizer
        self.store = kv.create(kvstore) if isinstance(kvstore, str) else kvstore
        group = self.store.group
        parameters = [p for options in optimizer.param_groups for p in options["params"] if p.requires_grad]
        if not parameters:
            raise InputError("the network has no parameters to train.")
        self.device = parameters[0].device
        if self.store.type == "nccl" and self.device.type != "cuda":
            raise InputError("the store 'nccl' sums on GPUs, and this run is on the CPU. Use 'device'.")

        state = dict(net.named_parameters()) | dict(net.named_buffers())
        group.require_same(
            {f"the shape of {name}": list(tensor.shape) for name, tensor in state.items()}
            | {"the number of trained values": sum(parameter.numel() for parameter in parameters)},
            "Build the same network on every worker.",
        )
        for tensor in state.values():
            group.broadcast_(tensor)

        self.guard = OverflowGuard(net, self.device, scaled=dtype == torch.float16)
        link = Link(group, self.device, on_cpu=self.store.type == "local") if group.size > 1 else None
        exchange = (lambda bucket: link.sum_(bucket.flat)) if link else None
        self.reducer = Reducer(parameters, group, exchange, self.guard.scale)
        self.model = Model(net, dtype, compile, self._on_forward, self._on_backward)
        self._gradients: list[torch.Tensor] | None = None
        self._in_step = self._scaling = False
        self._samples_since_average = 0
        # A fused optimizer can be told on the device to skip a step, so the host needn't wait to know.
        self._skips_on_device = self.device.type == "cuda" and all(
            options.get("fused") for options in optimizer.param_groups
        )
        if self._skips_on_device and isinstance(optimizer, torch.optim.SGD):
            # SGD would leave them uninitialised if its first step were skipped.
            for options in optimizer.param_groups:
                for parameter in options["params"] if options["momentum"] else ():
                    optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def _on_forward(self) -> None:
        if not self._in_step:
            self._in_step = True
            self.guard.remember_statistics()

    def _on_backward(self, samples: int) -> None:
        if self._gradients is not None:
            raise RuntimeError("call trainer.step() after trainer.reduce_gradients(), before another pass.")
        if self.guard.scale is not None and not self._scaling:
            raise RuntimeError(
                "float16 needs a scaled loss: call trainer.backward(loss), not loss.backward()."
            )
        self._samples_since_average += samples
        self.reducer.note_backward(samples)

    def backward(self, loss: torch.Tensor) -> None:
        """`loss.backward()`, with the loss scale that float16 needs."""
        self._scaling = True
        try:
            (loss if self.guard.scale is None else loss * self.guard.scale).backward()
        finally:
            self._scaling = False

    def reduce_gradients(self) -> None:
        """Put the job's mean gradient in each `grad`, to clip or inspect before `step`. Collective."""
        if self._gradients is None:
            self._gradients = self.reducer.finish()

    def step(self) -> None:
        """Update the weights, unless a gradient isn't finite, and clear the gradients. Collective."""
        self.reduce_gradients()
        if self._gradients:
            self._on_forward()
            skip = self.guard.judge(self._gradients)
            if self._skips_on_device:
                self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            if self._skips_on_device or not skip:
                self.optimizer.step()
        self.optimizer.zero_grad()
        self._gradients, self._in_step = None, False

    @torch.no_grad()
    def average_statistics(self) -> None:
        """Give all processes the same batch-norm statistics, before validating or saving. Collective."""
        statistics, group = running_statistics(self.net), self.store.group
        weight, self._samples_since_average = self._samples_since_average, 0
        if statistics and group.size > 1:
            values = torch.cat([statistic.flatten() for statistic in statistics]).cpu().double()
            sums = group.sum_(torch.cat([values, torch.ones(1)]) * weight)
            if sums[-1]:
                means = (sums[:-1] / sums[-1]).split([statistic.numel() for statistic in statistics])
                for statistic, mean in zip(statistics, means, strict=True):
                    statistic.copy_(mean.view_as(statistic))

    @property
    def network_seconds(self) -> float:
        """How long this process has waited for the others, in all."""
        return self.reducer.courier.waited_s if self.reducer.courier else 0.0
