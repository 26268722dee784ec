"""Ways to replace a flat tensor by its sum over the ranks, with the same bits on each."""

from typing import Protocol

import torch

from paceline.kv.codecs import BLOCK, Compression, Sender
from paceline.kv.link import Link


class Summer(Protocol):
    """Serves one tensor, call after call. Collective."""

    def sum_(self, flat: torch.Tensor) -> None: ...

    def state(self) -> dict[str, torch.Tensor]:
        """What this rank carries from one call to the next."""
        ...

    def load_state(self, state: dict[str, torch.Tensor]) -> None: ...


class LocalState:
    """For summers whose `state` gives their live tensors."""

    def state(self) -> dict[str, torch.Tensor]:
        return {}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        for name, live in self.state().items():
            live.copy_(state[name])


class ExactSum(LocalState):
    def __init__(self, link: Link) -> None:
        self.sum_ = link.sum_


class SlicedSum(LocalState):
    """The servers folded into the workers: each rank sums one slice, and returns it compressed.

    So a rank's traffic stays under twice its compressed gradient, however many ranks there are.
    """

    def __init__(self, link: Link, like: torch.Tensor, compression: Compression) -> None:
        self._link = link
        up, down = compression.codecs(like.dtype)
        self._up, self._down = Sender(up, like), Sender(down, like[: len(like) // link.size])

    def sum_(self, flat: torch.Tensor) -> None:
        blocks = flat.view(-1, BLOCK)
        received = self._link.trade(self._up.encode(flat)).chunk(self._link.size)
        own = blocks[: len(received[0])]
        for rank, rows in enumerate(received):
            self._up.codec.decode(rows, own, add=rank > 0)
        self._down.codec.decode(self._link.collect(self._down.encode(own.view(-1))), blocks)

    def state(self) -> dict[str, torch.Tensor]:
        return self._up.state("up") | self._down.state("down")


def elementwise_sum(link: Link, like: torch.Tensor, compression: Compression) -> Summer:
    is_exact = compression.codecs(like.dtype)[0].is_exact
    return ExactSum(link) if is_exact else SlicedSum(link, like, compression)
