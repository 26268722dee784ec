"""A job's store: who takes part, how their tensors travel, and MXNet's calls on keys."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from paceline.config.train import ONE_HOST_STORES, STORES
from paceline.errors import InputError, suggest
from paceline.kv import hosting
from paceline.kv.client import Client
from paceline.kv.codecs import Compression
from paceline.kv.entry import Entry
from paceline.kv.group import Group
from paceline.kv.link import Link
from paceline.kv.remote import RemoteTensor
from paceline.kv.rendezvous import join
from paceline.kv.slot import describe_rule, find_rule

Key = int | str
Keys = Key | Sequence[Key]
# A tensor, or one per device; with a list of keys, one of those per key.
Tensors = Any
# Spare servers outlive a store, so names are counted per process.
_remote_names = itertools.count()
_connect = functools.cache(hosting.connect)


class KVStore:
    """In a synchronous store all processes make the same calls in the same order, except for `pull`.

    In `dist_async`, pushes and pulls are each process's own business.
    """

    def __init__(self, name: str, group: Group, num_servers: int | None = None) -> None:
        if name in ONE_HOST_STORES and group.num_workers > 1:
            raise InputError(
                f"the store '{name}' works within one worker, and this job has {group.num_workers}. Use dist_sync."
            )
        self.type, self.group, self.rank = name, group, group.rank
        # Processes, so that no two get the same samples.
        self.num_workers = group.size
        self.asynchronous = name == "dist_async"
        group.require_same({"the store": name}, "Create the same store on every worker.")
        uses_spares = name not in ONE_HOST_STORES and hosting.spare_servers()
        self.servers: Client | None = (
            _connect(group, num_servers) if self.asynchronous or uses_spares else None
        )
        self.compression = Compression()
        self.in_use = False
        self._links: dict[torch.device, Link] = {}
        self._entries: dict[Key, Entry] = {}
        self._optimizer: torch.optim.Optimizer | None = None
        self._rescale = 1.0

    def link(self, device: torch.device) -> Link:
        """Connections for large tensors on this device, shared by all users of the store. Collective."""
        if device not in self._links:
            self._links[device] = Link(self.group, device, on_cpu=self.type == "local")
        return self._links[device]

    def remote(self, value: torch.Tensor) -> RemoteTensor:
        """Put a flat tensor on the servers. Collective."""
        assert self.servers
        return RemoteTensor(
            self.servers, self.group, f"tensor{next(_remote_names)}", value, self.asynchronous
        )

    def set_gradient_compression(self, settings: dict[str, Any]) -> None:
        """As in `{"type": "2bit", "threshold": 0.5}`. Call it before `init`, or before making a Trainer."""
        if self.in_use:
            raise InputError("set the compression before the first init, and before making a Trainer.")
        compression = Compression.of(settings)
        if compression.type == "powersgd" and self.servers:
            raise InputError(
                "powersgd needs two sums among the workers, so it can't go through servers. "
                "Use 2bit, or a synchronous store and -s 0."
            )
        self.group.require_same({"the compression": repr(compression)}, "Set the same one on every worker.")
        self.compression = compression

    def set_optimizer(
        self, optimizer: torch.optim.Optimizer | str, rescale_grad: float = 1.0, **settings: Any
    ) -> torch.optim.Optimizer:
        """From now on a pushed sum, times `rescale_grad`, is a gradient for the stored value.

        Takes a `torch.optim` optimizer, or the name of one with its settings, and returns the optimizer. Only
        its first group's settings are used, and they are read at each push, so a scheduler on it works.
        """
        if isinstance(optimizer, str):
            optimizer = find_rule(optimizer)([torch.zeros(1)], **settings)
        elif settings:
            raise InputError("settings go with an optimizer's name; an optimizer already has its own.")
        rule = describe_rule(optimizer) | {"rescale": rescale_grad}
        if not self.asynchronous:
            self.group.require_same({"the optimizer": rule}, "Set the same one on every worker.")
        self._optimizer, self._rescale = optimizer, rescale_grad
        return optimizer

    def init(self, key: Keys, value: Tensors) -> None:
        """Give each key its first value, once. Rank 0's wins."""
        for one, tensors in _by_key(key, value):
            self.group.require_same(
                {
                    "the key": repr(one),
                    f"the shape of key {one!r}": [tensors[0].shape, str(tensors[0].dtype)],
                },
                "Initialise the same keys with the same shapes on every worker.",
            )
            if one in self._entries:
                raise InputError(f"key {one!r} is already initialised. Use push to change its value.")
            if self.compression.type == "auto":
                raise InputError(
                    "auto compression times training steps, so it needs a Trainer. Name a codec."
                )
            self.in_use = True
            self._entries[one] = Entry(self, tensors[0])

    def push(self, key: Keys, value: Tensors, priority: int = 0) -> None:
        """Add up the devices' and processes' values. The sum replaces the stored one, or feeds the optimizer.

        Each push is done when the call returns, so MXNet's `priority` has nothing to reorder.
        """
        if self.asynchronous and not self._optimizer:
            raise InputError("dist_async applies each push as an update, so call set_optimizer first.")
        rule = describe_rule(self._optimizer) | {"rescale": self._rescale} if self._optimizer else None
        pairs = list(_by_key(key, value))

        def check() -> list[str]:
            return [repr(one) for one, tensors in pairs if self._entry(one, tensors)]

        if self.asynchronous:
            check()
        else:
            pushed = self.group.on_each(check)
            if pushed.count(pushed[0]) < len(pushed):
                raise InputError(f"the workers pushed different keys at the same point: {pushed}, by rank.")
        for one, tensors in pairs:
            self._entries[one].push(tensors, rule)

    @torch.no_grad()
    def pull(self, key: Keys, out: Tensors, priority: int = 0) -> None:
        """Copy the stored value into each tensor of `out`."""
        for one, tensors in _by_key(key, out):
            self._entry(one, tensors).pull(tensors, refresh=self.asynchronous)

    def pushpull(self, key: Keys, value: Tensors, out: Tensors = None, priority: int = 0) -> None:
        """Push, then pull into `out`, or else into `value`."""
        self.push(key, value)
        for one, tensors in _by_key(key, value if out is None else out):
            self._entry(one, tensors).pull(tensors, refresh=False)

    def broadcast(self, key: Keys, value: Tensors, out: Tensors, priority: int = 0) -> None:
        """Initialise, then pull."""
        self.init(key, value)
        for one, tensors in _by_key(key, out):
            self._entry(one, tensors).pull(tensors, refresh=False)

    def barrier(self) -> None:
        self.group.barrier()

    def _entry(self, key: Key, tensors: Sequence[torch.Tensor]) -> Entry:
        if key not in self._entries:
            raise InputError(f"key {key!r} is unknown. Call init with it first.")
        entry = self._entries[key]
        for tensor in tensors:
            if tensor.shape != entry.shape:
                raise InputError(
                    f"key {key!r} has the shape {tuple(entry.shape)}, not {tuple(tensor.shape)}."
                )
        return entry


def _by_key(key: Keys, value: Tensors) -> Iterator[tuple[Key, list[torch.Tensor]]]:
    keys, values = ([key], [value]) if isinstance(key, int | str) else (key, value)
    if isinstance(values, torch.Tensor) or len(keys) != len(values):
        raise InputError(f"{len(keys)} keys need a list of {len(keys)} values.")
    for one, item in zip(keys, values, strict=True):
        tensors = list(item) if isinstance(item, list | tuple) else [item]
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise InputError(f"the value for key {one!r} must be a tensor, or a list of tensors.")
        yield one, tensors


def create_store(name: str, num_servers: int | None) -> KVStore:
    if name.lower() not in STORES:
        raise InputError(
            f"there is no store '{name}'; choose from {', '.join(STORES)}.{suggest(name, STORES)}"
        )
    return KVStore(name.lower(), join(), num_servers)
