"""Collectives on large tensors: NCCL between GPUs, Gloo for everything else."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from paceline import addresses
from paceline.kv.group import TIMEOUT, Group, reaching_peers


@dataclass
class Traffic:
    """Bytes of payload so far, without the network's own headers."""

    sent: int = 0
    received: int = 0

    def add_both_ways(self, count: int) -> None:
        self.sent += count
        self.received += count


class Link:
    """For one thread at a time. With NCCL a call returns at once, and the current stream waits for it."""

    def __init__(self, group: Group, device: torch.device, on_cpu: bool) -> None:
        self.rank, self.size = group.rank, group.size
        self.traffic = Traffic()
        self._under_way: list[tuple[Any, torch.Tensor, torch.Tensor]] = []
        usable = device.type == "cuda" and dist.is_nccl_available() and not on_cpu
        cards = group.gather(str(torch.cuda.get_device_properties(device).uuid) if usable else None)
        # NCCL refuses two ranks on one card.
        self.uses_nccl = None not in cards and len(set(cards)) == len(cards)
        if self.uses_nccl:
            interface = addresses.own_addresses().get(group.address, "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._backend: Any = dist.ProcessGroupNCCL(group.open_store(), self.rank, self.size, options)
        else:
            self._backend = group.open_gloo()

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.uses_nccl else tensor.cpu()

    def start_sum_(self, tensor: torch.Tensor) -> None:
        """The sum is there after `finish`. With several under way, the link never idles between two."""
        staged = self._staged(tensor)
        with reaching_peers():
            self._under_way.append((self._backend.allreduce([staged]), staged, tensor))
        self.traffic.add_both_ways(2 * tensor.nbytes * (self.size - 1) // self.size)

    def finish(self) -> None:
        while self._under_way:
            work, staged, tensor = self._under_way.pop(0)
            with reaching_peers():
                work.wait()
            if staged is not tensor:
                tensor.copy_(staged)

    def sum_(self, tensor: torch.Tensor) -> None:
        self.start_sum_(tensor)
        self.finish()

    def trade(self, parts: torch.Tensor) -> torch.Tensor:
        """Send the n-th equal part to rank n. Returns what each rank sent here, in rank order."""
        staged = self._staged(parts)
        received = torch.empty_like(staged)
        with reaching_peers():
            self._backend.alltoall_base(received, staged, [], []).wait()
        self.traffic.add_both_ways(parts.nbytes * (self.size - 1) // self.size)
        return received.to(parts.device)

    def collect(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's part, joined in rank order."""
        return self.trade(torch.cat([part] * self.size))
