"""What happens to a full bucket: it is summed over the ranks, or pushed to servers that update the weights."""

import dataclasses
from collections.abc import Sequence

import torch

from paceline.errors import InputError
from paceline.kv.buckets import Bucket
from paceline.kv.codecs import Compression
from paceline.kv.link import Traffic
from paceline.kv.powersgd import LowRankSum
from paceline.kv.remote import Staleness
from paceline.kv.slot import describe_rule
from paceline.kv.store import KVStore
from paceline.kv.sums import ExactSum, Summer, elementwise_sum

STALENESS_PER_PROCESS = 16


def _for_bucket(compression: Compression, bucket: Bucket) -> Compression:
    # MXNet's own rule makes no exceptions.
    return Compression() if bucket.holds_small and compression.threshold is None else compression


class SyncEngine:
    """Servers, if the job has any, only add up. Each worker then updates its own copy, with any optimizer."""

    def __init__(self, store: KVStore, buckets: Sequence[Bucket], device: torch.device) -> None:
        self._buckets = buckets
        self._remotes = [store.remote(bucket.flat) for bucket in buckets] if store.servers else []
        self._link = None if store.servers else store.link(device)
        self.traffic: Traffic = (self._link or store.servers).traffic  # type: ignore[union-attr]
        self.compress(Compression())

    def compress(self, compression: Compression) -> None:
        self.compression = compression
        # The old residuals go before the new ones are made.
        self._summers: list[Summer] = []
        self._summers = [self._summer(bucket, _for_bucket(compression, bucket)) for bucket in self._buckets]

    def _summer(self, bucket: Bucket, compression: Compression) -> Summer:
        if not self._link:
            self._remotes[bucket.number].compress(compression)
            return self._remotes[bucket.number]
        if compression.type == "powersgd":
            return LowRankSum(self._link, bucket.flat, [p.shape for p in bucket.parameters], compression.rank)
        return elementwise_sum(self._link, bucket.flat, compression)

    def exchange(self, bucket: Bucket) -> None:
        bucket.flat[bucket.length :] = 0
        summer = self._summers[bucket.number]
        if self._link and isinstance(summer, ExactSum):
            self._link.start_sum_(bucket.flat)
        else:
            summer.sum_(bucket.flat)
        if self._link and bucket is self._buckets[-1]:
            self._link.finish()

    def state(self) -> dict[str, torch.Tensor]:
        """This rank's residuals."""
        return {
            f"{n}/{name}": t for n, summer in enumerate(self._summers) for name, t in summer.state().items()
        }

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        for n, summer in enumerate(self._summers):
            summer.load_state({k.partition("/")[2]: t for k, t in state.items() if k.startswith(f"{n}/")})


class AsyncEngine:
    """The servers own the weights and the optimizer's state. Each push is answered with new weights."""

    def __init__(self, store: KVStore, buckets: Sequence[Bucket], optimizer: torch.optim.Optimizer) -> None:
        assert store.servers
        self.traffic = store.servers.traffic
        self.max_staleness = STALENESS_PER_PROCESS * store.num_workers
        self._group, self._buckets, self._optimizer = store.group, buckets, optimizer
        describe_rule(optimizer)
        if any(bucket.flat.dtype not in (torch.float32, torch.float64) for bucket in buckets):
            raise InputError("servers hold float32 or float64 weights. Give the Trainer a dtype instead.")
        self._remotes = [store.remote(self._flatten(bucket, bucket.parameters)) for bucket in buckets]
        self._parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._fresh = [
            view for b, r in zip(buckets, self._remotes, strict=True) for view in b.lay_out(r.value)
        ]
        self.compression = Compression()

    @staticmethod
    @torch.no_grad()
    def _flatten(bucket: Bucket, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        flat = torch.zeros_like(bucket.flat)
        torch._foreach_copy_(bucket.lay_out(flat), list(tensors))
        return flat

    def compress(self, compression: Compression) -> None:
        self.compression = compression
        for bucket, remote in zip(self._buckets, self._remotes, strict=True):
            remote.compress(_for_bucket(compression, bucket))

    def exchange(self, bucket: Bucket) -> None:
        if bucket.samples:
            rule = describe_rule(self._optimizer, bucket.group) | {"rescale": 1 / bucket.samples}
            self._remotes[bucket.number].push(bucket.flat, rule, self.max_staleness)

    @torch.no_grad()
    def take_weights(self) -> None:
        """Move the servers' latest answers into the network, now that the backward pass is over."""
        torch._foreach_copy_(self._parameters, self._fresh)

    def pull(self) -> None:
        for remote in self._remotes:
            remote.pull()
        self.take_weights()

    def take_staleness(self) -> dict[str, int]:
        """The counts since the last call, per piece of the model."""
        parts = [remote.staleness for remote in self._remotes]
        for remote in self._remotes:
            remote.staleness = Staleness()
        sums = {name: sum(getattr(part, name) for part in parts) for name in dataclasses.asdict(parts[0])}
        return sums | {"worst": max(part.worst for part in parts)}

    def fetch_optimizer_state(self) -> None:
        """Copy the servers' optimizer state into this process's optimizer, from where it can be saved."""
        for bucket, remote in zip(self._buckets, self._remotes, strict=True):
            for name, tensor in remote.save(describe_rule(self._optimizer, bucket.group)).items():
                parts = bucket.lay_out(tensor) if tensor.dim() else [tensor] * len(bucket.parameters)
                for parameter, part in zip(bucket.parameters, parts, strict=True):
                    self._optimizer.state[parameter][name] = part

    def send_state(self) -> None:
        """Give the servers rank 0's weights and optimizer state. Collective."""
        for bucket, remote in zip(self._buckets, self._remotes, strict=True) if self._group.rank == 0 else ():
            states = [self._optimizer.state[parameter] for parameter in bucket.parameters]
            state = {
                name: self._flatten(bucket, [own[name] for own in states]) if tensor.dim() else tensor
                for name, tensor in states[0].items()
                if tensor is not None
            }
            state["value"] = self._flatten(bucket, bucket.parameters)
            remote.load(state, describe_rule(self._optimizer, bucket.group))
        self._optimizer.state.clear()
        self._group.barrier()
        self.pull()
