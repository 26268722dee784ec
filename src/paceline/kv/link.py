"""Collectives on large tensors: NCCL between GPUs, Gloo for everything else."""

import os
from typing import Any

import torch
import torch.distributed as dist

from paceline import addresses
from paceline.kv.group import TIMEOUT, Group, reaching_peers


class Link:
    """For one thread at a time. With NCCL a call returns at once, and the current stream waits for it."""

    def __init__(self, group: Group, device: torch.device, on_cpu: bool) -> None:
        self.rank, self.size = group.rank, group.size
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

    def sum_(self, tensor: torch.Tensor) -> None:
        staged = tensor if self.uses_nccl else tensor.cpu()
        with reaching_peers():
            self._backend.allreduce([staged]).wait()
        if staged is not tensor:
            tensor.copy_(staged)
