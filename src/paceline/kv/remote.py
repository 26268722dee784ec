"""A flat tensor that lives on the servers, in pieces, and this process's copy of it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from paceline.kv.client import Client, Message
from paceline.kv.codecs import BLOCK, Compression, Sender
from paceline.kv.group import Group
from paceline.kv.wire import MAX_PIECE

# Shorter tensors stay whole, on one server.
LARGE = 2**15
Rule = dict[str, Any] | None


@dataclass
class Staleness:
    """How many updates came between a worker's weights and the gradient that it made from them."""

    pushes: int = 0
    total: int = 0
    worst: int = 0
    dropped: int = 0


def cut_for_servers(name: str, length: int, servers: int) -> list[tuple[int, slice]]:
    """Each piece's server and place."""
    count = 1 if length < LARGE else servers * -(-length // (servers * (MAX_PIECE - BLOCK)))
    bounds = sorted({length // BLOCK * part // count * BLOCK for part in range(count + 1)})
    first = zlib.crc32(name.encode())
    return [((first + part) % servers, slice(*ends)) for part, ends in enumerate(pairwise(bounds))]


class RemoteTensor:
    """`value` is whole blocks long. Creating one is collective, and rank 0's value wins on the servers."""

    def __init__(
        self, client: Client, group: Group, name: str, value: torch.Tensor, asynchronous: bool
    ) -> None:
        self.value = value
        self.staleness = Staleness()
        self._client, self._group, self._name, self._asynchronous = client, group, name, asynchronous
        self._pieces = cut_for_servers(name, len(value), len(client.endpoints))
        self._versions = [0] * len(self._pieces)
        self.compress(Compression())
        if group.rank == 0:
            self._ask(
                {"op": "init", "dtype": str(value.dtype)}, [[value[place]] for _, place in self._pieces]
            )
        group.barrier()

    def compress(self, compression: Compression) -> None:
        self._compression = {"type": compression.type, "threshold": compression.threshold}
        up, self._down = compression.codecs(self.value.dtype)
        self._up = Sender(up, self.value)

    def _ask(self, header: dict[str, Any], tensors: Sequence[Sequence[torch.Tensor]] = ()) -> list[Message]:
        header = header | {"rank": self._group.rank, "compression": self._compression}
        return self._client.ask(
            [
                (
                    server,
                    (
                        header | {"piece": f"{self._name}/{part}", "version": self._versions[part]},
                        tensors[part] if tensors else (),
                    ),
                )
                for part, (server, _) in enumerate(self._pieces)
            ]
        )

    def _take(self, replies: Sequence[Message]) -> None:
        for part, ((_, place), (header, [payload])) in enumerate(zip(self._pieces, replies, strict=True)):
            self._versions[part], own, payload = (
                header["version"],
                self.value[place],
                payload.to(self.value.device),
            )
            if header["form"] == "exact":
                own.copy_(payload.view(own.dtype))
            else:
                rows = payload.view(-1, self._down.row_bytes)
                self._down.decode(rows, own.view(-1, BLOCK), add=header["form"] == "difference")

    def push(self, flat: torch.Tensor, rule: Rule = None, max_staleness: int | None = None) -> None:
        """Afterwards `value` has the result. Unless asynchronous, this waits for every rank's push."""
        rows = self._up.encode(flat)
        header = {"op": "push", "rule": rule, "max_staleness": max_staleness}
        header |= {"asynchronous": self._asynchronous, "ranks": self._group.size}
        replies = self._ask(header, [[rows[p.start // BLOCK : p.stop // BLOCK]] for _, p in self._pieces])
        self._take(replies)
        for reply, _ in replies:
            if reply["dropped"]:
                self.staleness.dropped += 1
            else:
                self.staleness.pushes += 1
                self.staleness.total += reply["staleness"]
                self.staleness.worst = max(self.staleness.worst, reply["staleness"])

    def pull(self) -> None:
        self._take(self._ask({"op": "pull"}))

    def save(self, rule: Rule) -> dict[str, torch.Tensor]:
        """The servers' state for this tensor: the optimizer's if there is a rule, else their residual."""
        replies = self._ask({"op": "save", "rule": rule})
        state = {name: torch.tensor(number) for name, number in replies[0][0]["numbers"].items()}
        for (_, place), (header, tensors) in zip(self._pieces, replies, strict=True):
            for name, payload in zip(header["names"], tensors, strict=True):
                if name not in state:
                    state[name] = torch.zeros_like(self.value)
                state[name][place] = payload.view(self.value.dtype)
        return state

    def load(self, state: dict[str, torch.Tensor], rule: Rule) -> None:
        """Put back what `save` gave, and the value too if `state` has one under "value"."""
        names = [name for name, tensor in state.items() if tensor.dim()]
        numbers = {name: tensor.item() for name, tensor in state.items() if not tensor.dim()}
        header = {"op": "load", "rule": rule, "names": names, "numbers": numbers}
        self._ask(header, [[state[name][place] for name in names] for _, place in self._pieces])

    # With these three it serves as a Summer, when `value` is the flat tensor itself.

    def sum_(self, flat: torch.Tensor) -> None:
        self.push(flat)

    def state(self) -> dict[str, torch.Tensor]:
        return self._up.state("up") | (self.save(None) if self._group.rank == 0 else {})

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        for name, live in self._up.state("up").items():
            live.copy_(state[name])
        if "down" in state:
            self.load({"down": state["down"]}, None)
