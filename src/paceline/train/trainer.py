"""One optimizer step over all the processes of a job."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from paceline import kv
from paceline.data.order import derive_seed
from paceline.errors import InputError
from paceline.kv.buckets import Bucket
from paceline.kv.engines import AsyncEngine, SyncEngine
from paceline.kv.group import Group
from paceline.kv.reducer import Reducer
from paceline.kv.store import KVStore
from paceline.kv.tuner import Tuner
from paceline.memory import keep_freed_memory
from paceline.train.average import Average
from paceline.train.model import Model
from paceline.train.precision import OverflowGuard, running_statistics, statistics_among


class Trainer:
    """Updates `net` with the mean gradient over all samples of all processes, and keeps their copies equal.

    Every process creates it, and rank 0's initial weights win. Unless the store is `dist_async`, each calls
    `step` as often as the others. Between steps a process may run any number of backward passes, or none,
    each on the mean loss of a batch that went through `trainer.model`. `one_pass` promises just one forward
    and backward pass per step, which lets a compiled network use CUDA graphs. `average` is the decay of a
    moving average of the weights, which `averaged` gives.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: torch.optim.Optimizer,
        kvstore: KVStore | str = "dist",
        *,
        dtype: torch.dtype = torch.float32,
        compile: bool = False,
        one_pass: bool = False,
        average: float = 0.0,
        say: Callable[[str], None] | None = None,
    ) -> None:
        keep_freed_memory()
        self.net, self.optimizer = net, optimizer
        self.store = store = kv.create(kvstore) if isinstance(kvstore, str) else kvstore
        groups = [options["params"] for options in optimizer.param_groups]
        # The network's own order is the one that a backward pass reverses.
        place = {id(parameter): number for number, parameter in enumerate(net.parameters())}
        parameters = sorted(
            (p for g in groups for p in g if p.requires_grad), key=lambda p: place.get(id(p), 0)
        )
        if not parameters:
            raise InputError("the network has no parameters to train.")
        self.device = parameters[0].device
        if store.type == "nccl" and self.device.type != "cuda":
            raise InputError("the store 'nccl' sums on GPUs, and this run is on the CPU. Use 'device'.")
        if average and store.asynchronous:
            raise InputError(
                "with dist_async, no process sees every update, so none can average the weights."
            )
        self._make_equal(parameters)

        self.average = Average(net, average) if average else None
        self.guard = OverflowGuard(net, self.device, scaled=dtype == torch.float16)
        exchanges = bool(store.num_workers > 1 or store.servers)
        compiled = None
        if compile:
            from paceline.train.compiling import Compiled

            compiled = Compiled(net, exchanges, one_pass)
        self.model = Model(net, self.device, dtype, compiled, self._on_forward, self._on_backward)
        self.reducer = Reducer(
            # Servers take one set of optimizer settings per bucket.
            groups if store.asynchronous else [],
            parameters,
            Group.alone() if store.asynchronous else store.group,
            self._exchange if exchanges else None,
            self.guard.scale,
        )
        self.engine: SyncEngine | AsyncEngine | None = None
        self.tuner: Tuner | None = None
        if exchanges:
            self._start_engine(say or (lambda line: print(line, flush=True) if store.rank == 0 else None))
        self._gradients: list[torch.Tensor] | None = None
        self._in_step = self._scaling = False
        self.samples_since_average = 0
        # A fused optimizer can be told on the device to skip a step, so the host needn't wait to know.
        self._skips_on_device = self.device.type == "cuda" and all(
            o.get("fused") for o in optimizer.param_groups
        )
        if self._skips_on_device and isinstance(optimizer, torch.optim.SGD):
            # SGD would leave them uninitialised if its first step were skipped.
            for options in optimizer.param_groups:
                for parameter in options["params"] if options["momentum"] else ():
                    optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def _make_equal(self, parameters: list[torch.Tensor]) -> None:
        state: dict[str, torch.Tensor] = dict(self.net.named_parameters()) | dict(self.net.named_buffers())
        own = set(map(id, state.values()))
        state |= {f"trained tensor {n}": p for n, p in enumerate(parameters) if id(p) not in own}
        self.store.group.require_same(
            {f"the shape of {name}": list(tensor.shape) for name, tensor in state.items()}
            | {
                "the layout of the trained values": derive_seed(
                    str([(p.shape, p.stride()) for p in parameters])
                )
            },
            "Build the same network on every worker.",
        )
        for tensor in state.values():
            self.store.group.broadcast_(tensor)

    def _start_engine(self, say: Callable[[str], None]) -> None:
        store, buckets = self.store, self.reducer.buckets
        store.in_use = True
        if store.asynchronous:
            self.engine = AsyncEngine(store, buckets, self.optimizer)
        else:
            self.engine = SyncEngine(store, buckets, self.device)
        if store.compression.type == "auto":
            assert self.reducer.courier
            size = sum(bucket.flat.nbytes for bucket in buckets)
            self.tuner = Tuner(store, self.engine, self.reducer.courier, self.device, size, say)
        else:
            self.engine.compress(store.compression)

    def _exchange(self, bucket: Bucket) -> None:
        assert self.engine
        self.engine.exchange(bucket)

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
        self.samples_since_average += samples
        self.reducer.note_backward(samples)

    def backward(self, loss: torch.Tensor) -> None:
        """`loss.backward()`, with the loss scale that float16 needs."""
        self._scaling = True
        try:
            (loss if self.guard.scale is None else loss * self.guard.scale.to(loss.device)).backward()
        finally:
            self._scaling = False

    def reduce_gradients(self) -> None:
        """Put the job's mean gradient in each `grad`, to clip or inspect before `step`. Collective."""
        if self.store.asynchronous:
            raise InputError("with dist_async, gradients reach the servers during the backward pass.")
        if self._gradients is None:
            self._gradients = self.reducer.finish()

    def step(self) -> None:
        """Update the weights, unless a gradient isn't finite, and clear the gradients."""
        if gradients := self.reducer.finish() if self._gradients is None else self._gradients:
            self._on_forward()
            skip = self.guard.judge(gradients)
            if isinstance(self.engine, AsyncEngine):
                self.engine.take_weights()
            elif self._skips_on_device:
                self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
                self.optimizer.step()
            elif not skip:
                self.optimizer.step()
            if self.average:
                self.average.update()
            # Schedulers warn if the optimizer seems not to have run.
            self.optimizer._opt_called = True  # type: ignore[attr-defined]
        self.optimizer.zero_grad()
        self._gradients, self._in_step = None, False
        if self.tuner and self.is_tuning:
            self.tuner.note_step()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the network holds its averaged weights, if there are any."""
        return self.average.applied() if self.average else contextlib.nullcontext()

    def statistics(self) -> dict[str, torch.Tensor]:
        """The live batch-norm statistics, under their names in a checkpoint."""
        return (
            statistics_among(self.average.state().items()) if self.average else running_statistics(self.net)
        )

    @torch.no_grad()
    def synchronize(self) -> None:
        """Give all processes the same weights and batch-norm statistics, to validate or save. Collective."""
        group, statistics = self.store.group, self.statistics()
        for name, mean in self.mean_statistics().items():
            statistics[name].copy_(mean)
        self.samples_since_average = 0
        if isinstance(self.engine, AsyncEngine):
            self.engine.pull()
            group.barrier()
        elif group.size > 1:
            # Hosts with different processors can round an update differently.
            parameters: list[torch.Tensor] = list(self.net.parameters())
            if self.average:
                parameters = [
                    tensor for tensor in self.average.state().values() if tensor.is_floating_point()
                ]
            bits = [p.flatten()[::97].float().contiguous().view(torch.int32).sum() for p in parameters]
            if len(set(group.gather(int(sum(bits))))) > 1:
                for parameter in parameters:
                    group.broadcast_(parameter)

    def mean_statistics(self) -> dict[str, torch.Tensor]:
        """The job's batch-norm statistics, each process's weighted by its recent samples. Collective."""
        statistics = self.statistics()
        values = torch.cat([*(statistic.flatten().cpu() for statistic in statistics.values()), torch.ones(1)])
        sums = self.store.group.sum_(values.double() * self.samples_since_average)
        if not sums[-1] or not statistics:
            return statistics
        means = (sums[:-1] / sums[-1]).split([statistic.numel() for statistic in statistics.values()])
        return {
            name: mean.view_as(own).to(own)
            for (name, own), mean in zip(statistics.items(), means, strict=True)
        }

    @property
    def is_tuning(self) -> bool:
        return bool(self.tuner and not self.tuner.done)

    @property
    def network_seconds(self) -> float:
        """How long this process has waited for the others, in all."""
        return self.reducer.courier.waited_s if self.reducer.courier else 0.0
