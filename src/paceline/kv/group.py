"""The processes of a job, and the small agreements among them. Values travel as JSON, never as pickles."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline import addresses
from paceline.errors import InputError, LostContact

T = TypeVar("T")
# Long enough for a peer to compile a network or to validate on a slow disk.
TIMEOUT = timedelta(minutes=30)


class PeerLost(LostContact):
    def __init__(self, cause: BaseException) -> None:
        detail = re.sub(r"^\[.*?\] ", "", str(cause)).partition(". ")[0].partition("\n")[0]
        super().__init__(f"lost contact with another process of the job; its own output says why. ({detail})")


@contextlib.contextmanager
def reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(error) from None


@dataclass(frozen=True)
class Member:
    host: str
    worker: int

    def __str__(self) -> str:
        return f"{self.host}:{self.worker}"


class Group:
    """Every method but the properties is collective: all ranks call it, in the same order."""

    def __init__(
        self,
        rank: int,
        members: Sequence[Member],
        store: dist.Store | None = None,
        address: str = addresses.LOOPBACK,
        name: str = "",
    ) -> None:
        self.rank, self.size, self.members = rank, len(members), members
        self.me = members[rank]
        self.address = address
        self.store = store
        self._channels = (f"{name}/channel{number}" for number in itertools.count())
        self._control = self.open_gloo() if self.size > 1 else None

    @classmethod
    def alone(cls, host: str = "localhost") -> "Group":
        return cls(0, [Member(host, 0)])

    @property
    def num_workers(self) -> int:
        return max(member.worker for member in self.members) + 1

    @property
    def leads_worker(self) -> bool:
        return self.rank == self.ranks_of(self.me.worker)[0]

    def ranks_of(self, worker: int) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if member.worker == worker]

    def open_store(self) -> dist.Store:
        """A part of the job's torch store that nothing else uses."""
        assert self.store
        return dist.PrefixStore(next(self._channels), self.store)

    def open_gloo(self) -> Any:
        """Connections of their own, for a thread whose collectives must not interleave with another's."""
        # `init_process_group` can only be told an interface, and would take the user's default group.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = TIMEOUT
        with reaching_peers():
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=self.address)]
            return dist.ProcessGroupGloo(self.open_store(), self.rank, self.size, options)  # type: ignore

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace a contiguous CPU tensor by its sum over the ranks."""
        if self._control:
            with reaching_peers():
                self._control.allreduce([tensor]).wait()
        return tensor

    def barrier(self) -> None:
        self.sum_(torch.zeros(1))

    def broadcast_(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Replace a tensor, on any device, by the source rank's."""
        if self._control and tensor.numel():
            staged = tensor.detach().cpu().contiguous()
            with reaching_peers():
                self._control.broadcast(staged.view(-1).view(torch.uint8), source).wait()
            if self.rank != source:
                tensor.detach().copy_(staged)
        return tensor

    def broadcast_named(self, tensors: dict[str, torch.Tensor], source: int = 0) -> dict[str, torch.Tensor]:
        """The source rank's CPU tensors, whose names and shapes the others needn't know."""
        layout = {name: [str(t.dtype).removeprefix("torch."), t.shape] for name, t in tensors.items()}
        layout = self.gather(layout if self.rank == source else None)[source]
        if self.rank != source:
            tensors = {
                name: torch.empty(shape, dtype=getattr(torch, kind)) for name, (kind, shape) in layout.items()
            }
        return {name: self.broadcast_(tensor, source) for name, tensor in tensors.items()}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, as it comes back from JSON."""
        data = bytearray(json.dumps(value).encode())
        if not self._control:
            return [json.loads(data)]
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        own = torch.frombuffer(data.ljust(int(self.sum_(sizes).max())), dtype=torch.uint8)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        with reaching_peers():
            self._control.allgather([rows], [own]).wait()
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If the action meets bad input anywhere, all ranks raise that error."""
        try:
            outcome: dict[str, Any] = {"value": action()}
        except InputError as error:
            outcome = {"error": f"{error} (on {self.me})" if self.num_workers > 1 else str(error)}
        outcomes = self.gather(outcome)
        for other in outcomes:
            if "error" in other:
                raise InputError(other["error"])
        return [other["value"] for other in outcomes]

    def on_first(self, action: Callable[[], T]) -> T:
        """Like `on_each`, for an action that only rank 0 takes."""
        return self.on_each(action if self.rank == 0 else lambda: None)[0]  # type: ignore

    def require_same(self, facts: dict[str, Any], remedy: str) -> None:
        """Raise on all ranks, naming a host, unless all hold the same facts."""
        first, *others = self.gather(facts)
        for member, other in zip(self.members[1:], others, strict=True):
            if differences := [
                f"{name} is {other.get(name, 'absent')} there, not {first.get(name, 'absent')}"
                for name in first | other
                if other.get(name) != first.get(name)
            ]:
                raise InputError(
                    f"host {member.host} (worker {member.worker}) differs from {self.members[0].host} "
                    f"(worker 0): {'; '.join(differences[:5])}. {remedy}"
                )
