"""One key of a store: on the servers if there are any, else as an equal copy in every process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from paceline.kv.codecs import padded
from paceline.kv.powersgd import LowRankSum
from paceline.kv.remote import Rule
from paceline.kv.slot import Slot
from paceline.kv.sums import Summer, elementwise_sum

if TYPE_CHECKING:
    from paceline.kv.store import KVStore


class Entry:
    def __init__(self, store: "KVStore", first: torch.Tensor) -> None:
        """Collective."""
        self.shape = first.shape
        dtype = torch.promote_types(first.dtype, torch.float32 if first.is_floating_point() else torch.int64)
        self._value = first.new_zeros(padded(first.numel(), store.num_workers), dtype=dtype)
        store.group.broadcast_(self._shaped(self._value).copy_(first.detach()))
        self._remote = store.remote(self._value) if store.servers else None
        self._slot = Slot(self._value)
        self._summer: Summer | None = None
        compression = store.compression
        if self._remote:
            self._remote.compress(compression)
        elif store.num_workers > 1 and compression.type == "powersgd" and dtype.is_floating_point:
            self._summer = LowRankSum(store.link(first.device), self._value, [self.shape], compression.rank)
        elif store.num_workers > 1:
            self._summer = elementwise_sum(store.link(first.device), self._value, compression)

    def _shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat[: self.shape.numel()].view(self.shape)

    @torch.no_grad()
    def push(self, tensors: Sequence[torch.Tensor], rule: Rule) -> None:
        total = torch.zeros_like(self._value)
        for tensor in tensors:
            self._shaped(total).add_(tensor.to(total.device))
        if self._remote:
            return self._remote.push(total, rule)
        if self._summer:
            self._summer.sum_(total)
        self._slot.update(total, rule)

    @torch.no_grad()
    def pull(self, tensors: Sequence[torch.Tensor], refresh: bool) -> None:
        if refresh and self._remote:
            self._remote.pull()
        for tensor in tensors:
            tensor.copy_(self._shaped(self._value))
