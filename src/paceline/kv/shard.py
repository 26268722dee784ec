"""What a server does with each request. It holds pieces of tensors, each under a name."""

from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.kv.codecs import BLOCK, Codec, Compression, Sender
from paceline.kv.slot import Slot
from paceline.kv.wire import DTYPES
from paceline.profiling import Profiler

Header = dict[str, Any]
# To whom, what, and which tensors.
Reply = tuple[bytes, Header, list[torch.Tensor]]
# Stands for all ranks at once, whose copies are equal in synchronous use.
EVERYONE = -1


@dataclass
class Piece:
    slot: Slot
    # The number of updates so far.
    version: int = 0
    # A synchronous round's pushes, by rank.
    waiting: dict[int, tuple[bytes, torch.Tensor]] = field(default_factory=dict)
    # What each client believes the value to be. Compressed replies carry the difference.
    shadows: dict[int, torch.Tensor] = field(default_factory=dict)
    down: Sender | None = None


class Shard:
    def __init__(self) -> None:
        self._pieces: dict[str, Piece] = {}
        self._profiler: Profiler | None = None

    def handle(self, client: bytes, header: Header, tensors: list[torch.Tensor]) -> list[Reply]:
        """Raises on a request that makes no sense, before anything has changed."""
        operation = header["op"]
        if operation == "profile":
            return [(client, self._profile(header), [])]
        name = header["piece"]
        if operation == "init":
            if name in self._pieces:
                raise ValueError(f"{name} is already initialised")
            self._pieces[name] = Piece(
                Slot(tensors[0].view(DTYPES[header["dtype"]]).view(-1, BLOCK).flatten())
            )
            return [(client, {}, [])]
        if name not in self._pieces:
            raise ValueError(f"{name} is not initialised")
        piece = self._pieces[name]
        if operation == "push":
            if self._profiler and name == next(iter(self._pieces)):
                self._profiler.note_batch()
            return self._push(piece, client, header, tensors[0])
        return [(client, *{"pull": _pull, "save": _save, "load": _load}[operation](piece, header, tensors))]

    def _profile(self, header: Header) -> Header:
        if self._profiler:
            self._profiler.stop()
        self._profiler = Profiler(header["path"], header["index"], 2) if header["path"] else None
        if self._profiler:
            self._profiler.start()
        return {}

    def _push(self, piece: Piece, client: bytes, header: Header, payload: torch.Tensor) -> list[Reply]:
        value, rank, rule = piece.slot.value, int(header["rank"]), header["rule"]
        up, down = Compression.of(header["compression"]).codecs(value.dtype)
        rows = payload.view(len(value) // BLOCK, up.row_bytes)
        if header["asynchronous"]:
            pushes, holder = {rank: (client, rows)}, rank
        else:
            piece.waiting[rank] = (client, rows)
            if len(piece.waiting) < header["ranks"]:
                return []
            pushes, holder, piece.waiting = piece.waiting, EVERYONE, {}

        # In rank order, so that the sum doesn't depend on who was first.
        total = torch.empty_like(value)
        for count, pusher in enumerate(sorted(pushes)):
            up.decode(pushes[pusher][1], total.view(-1, BLOCK), add=count > 0)
        staleness = piece.version - header["version"]
        too_stale = header["max_staleness"] is not None and staleness > header["max_staleness"]
        if not too_stale and (rule is None or total.sum().isfinite()):
            piece.slot.update(total, rule)
            piece.version += 1
        reply = {"version": piece.version, "staleness": staleness, "dropped": too_stale}
        form, encoded = _encode_value(piece, down, holder if rule else None)
        return [(to, reply | {"form": form}, [encoded]) for to, _ in pushes.values()]


def _encode_value(piece: Piece, down: Codec, holder: int | None) -> tuple[str, torch.Tensor]:
    value = piece.slot.value
    if holder is None:
        if piece.down is None or type(piece.down.codec) is not type(down):
            piece.down = Sender(down, value)
        piece.down.codec = down
        return "whole", piece.down.encode(value)
    if down.is_exact:
        piece.shadows.pop(holder, None)
        return "exact", value
    if holder not in piece.shadows:
        piece.shadows[holder] = value.clone()
        return "exact", value
    # Whatever this leaves out is still in the next difference, so it needs no residual.
    rows = down.encode((value - piece.shadows[holder]).view(-1, BLOCK))
    down.decode(rows, piece.shadows[holder].view(-1, BLOCK), add=True)
    return "difference", rows


def _pull(piece: Piece, header: Header, _: list[torch.Tensor]) -> tuple[Header, list[torch.Tensor]]:
    if header["rank"] in piece.shadows:
        piece.shadows[header["rank"]].copy_(piece.slot.value)
    return {"version": piece.version, "form": "exact"}, [piece.slot.value]


def _save(piece: Piece, header: Header, _: list[torch.Tensor]) -> tuple[Header, list[torch.Tensor]]:
    """The optimizer's state if there is a rule, else the residual. Step counts go in the header."""
    if header["rule"]:
        state = piece.slot.optimizer(header["rule"]).state[piece.slot.value]
    else:
        state = piece.down.state("down") if piece.down else {}
    tensors = {name: item for name, item in state.items() if item is not None and item.dim()}
    numbers = {name: item.item() for name, item in state.items() if item is not None and not item.dim()}
    return {"names": list(tensors), "numbers": numbers}, list(tensors.values())


def _load(piece: Piece, header: Header, tensors: list[torch.Tensor]) -> tuple[Header, list[torch.Tensor]]:
    value = piece.slot.value
    state = {
        name: t.view(value.dtype).view_as(value) for name, t in zip(header["names"], tensors, strict=True)
    }
    value.copy_(state.pop("value", value))
    if header["rule"]:
        state |= {name: torch.tensor(number) for name, number in header["numbers"].items()}
        piece.slot.optimizer(header["rule"]).state[value].update(state)
    elif "down" in state:
        piece.down = Sender(Compression.of(header["compression"]).codecs(value.dtype)[1], value)
        piece.down.residual = state["down"]
    return {}, []
