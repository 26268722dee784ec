"""Codecs that shrink each value on its own. The collective engine and the servers share them.

Values come in blocks, as (blocks, BLOCK), and each block becomes one row of bytes, so a message can be cut
between any two rows. A block with a value that isn't finite decodes to values that aren't finite, which is
how every rank learns of an overflow.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paceline.config.train import CODECS
from paceline.errors import InputError, suggest

BLOCK = 512
QUARTER = BLOCK // 4
# On the CPU a codec's many passes work on this many blocks at a time, which stay in the core's own cache.
CACHED_BLOCKS = 128


@dataclass(frozen=True)
class Compression:
    type: str = "none"
    # For 2bit: MXNet's fixed threshold, on a process's gradient summed over its samples.
    threshold: float | None = None
    # For powersgd, also when auto picks it.
    rank: int = 4

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Compression":
        if unknown := settings.keys() - {"type", "threshold", "rank"}:
            raise InputError(f"compression has no setting '{unknown.pop()}', only type, threshold and rank.")
        chosen = cls(**settings)
        if chosen.type not in CODECS:
            raise InputError(
                f"there is no compression '{chosen.type}'; choose from {', '.join(CODECS)}."
                + suggest(str(chosen.type), CODECS)
            )
        if chosen.threshold is not None and not (chosen.type == "2bit" and 0 < chosen.threshold < math.inf):
            raise InputError("a threshold must be above 0, and goes only with the type 2bit.")
        if "rank" in settings and not (chosen.type in ("powersgd", "auto") and chosen.rank in range(1, 257)):
            raise InputError("a rank must be from 1 to 256, and goes only with the types powersgd and auto.")
        return chosen

    def codecs(self, dtype: torch.dtype) -> tuple["Codec", "Codec"]:
        """For the way up, from a worker, and for the way down."""
        codec: Codec = Cast(dtype, dtype)
        if dtype != torch.float32 or self.type == "none":
            return codec, codec
        if self.threshold is not None:
            return Threshold(self.threshold), codec
        wire = {"fp16": torch.float16, "bf16": torch.bfloat16}
        codec = FourLevels() if self.type == "2bit" else Cast(dtype, wire[self.type])
        return codec, codec


def padded(length: int, parts: int = 1) -> int:
    """The least length that holds `length` values in `parts` equal runs of whole blocks."""
    return -(-max(1, length) // (parts * BLOCK)) * parts * BLOCK


def clear_if(tensor: torch.Tensor, condition: torch.Tensor) -> None:
    if tensor.is_cuda:
        tensor.masked_fill_(condition, 0)
    elif condition:
        tensor.zero_()


class Codec(ABC):
    row_bytes: int
    # Whether `encode` leaves in its input what it couldn't send, to be added to the next.
    feeds_back = False
    is_exact = False

    @abstractmethod
    def encode(self, blocks: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def decode(self, rows: torch.Tensor, out: torch.Tensor, add: bool = False) -> None: ...


class Cast(Codec):
    def __init__(self, dtype: torch.dtype, wire: torch.dtype) -> None:
        self.is_exact = wire == dtype
        self._wire = wire
        self.row_bytes = BLOCK * wire.itemsize

    def encode(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks.to(self._wire).view(torch.uint8)

    def decode(self, rows: torch.Tensor, out: torch.Tensor, add: bool = False) -> None:
        (out.add_ if add else out.copy_)(rows.view(self._wire))


class TwoBit(Codec):
    """A row is two bits a value, then two bfloat16 numbers that say what the codes stand for."""

    row_bytes = QUARTER + 4
    feeds_back = True

    @abstractmethod
    def _quantise(self, blocks: torch.Tensor, codes: torch.Tensor, levels: torch.Tensor) -> None:
        """Fill in the codes and levels, and subtract from the blocks what they stand for."""

    @abstractmethod
    def _expand(self, codes: torch.Tensor, levels: torch.Tensor) -> torch.Tensor: ...

    @staticmethod
    def _pieces(values: torch.Tensor, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        step = len(rows) if rows.is_cuda else CACHED_BLOCKS
        codes, levels = rows[:, :QUARTER], rows[:, QUARTER:].view(torch.bfloat16)
        return zip(values.split(step), codes.split(step), levels.split(step), strict=True)

    def encode(self, blocks: torch.Tensor) -> torch.Tensor:
        rows = blocks.new_empty((len(blocks), self.row_bytes), dtype=torch.uint8)
        for piece in self._pieces(blocks, rows):
            self._quantise(*piece)
        # An overflow must not be fed back for ever.
        clear_if(blocks, ~rows[:, QUARTER:].view(torch.bfloat16).isfinite().all())
        return rows

    def decode(self, rows: torch.Tensor, out: torch.Tensor, add: bool = False) -> None:
        for values, codes, levels in self._pieces(out, rows):
            (values.add_ if add else values.copy_)(self._expand(codes, levels.float()))


class FourLevels(TwoBit):
    """A sign, and whether the size is above the block's RMS. Each of the two sizes is the mean of its group.

    Means make the error smaller than the input whatever the block holds, which error feedback needs.
    """

    def _quantise(self, blocks: torch.Tensor, codes: torch.Tensor, levels: torch.Tensor) -> None:
        # Comparisons into floats are vectorised on the CPU, and arithmetic on booleans isn't.
        size = blocks.abs()
        rms = torch.linalg.vector_norm(blocks, dim=1, keepdim=True) / math.sqrt(BLOCK)
        high = torch.gt(size, rms, out=torch.empty_like(size))
        total, count = size.sum(1), high.sum(1)
        high_total = size.mul_(high).sum(1)
        levels[:, 0] = (total - high_total) / (BLOCK - count).clamp_(min=1)
        levels[:, 1] = high_total / count.clamp_(min=1)
        negative = torch.lt(blocks, 0, out=size)
        a, b, c, d = torch.add(high, negative, alpha=2).split(QUARTER, dim=1)
        codes.copy_(torch.add(a, b, alpha=4).add_(c, alpha=16).add_(d, alpha=64).int())
        blocks.sub_(self._values(high, negative, levels.float()))

    def _expand(self, codes: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        shifts = torch.arange(0, 8, 2, dtype=torch.int32, device=codes.device)[:, None]
        bits = (codes.int()[:, None] >> shifts).flatten(1)
        return self._values((bits & 1).float(), (bits >> 1).bitwise_and_(1).float(), levels)

    @staticmethod
    def _values(high: torch.Tensor, negative: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        # Every product is exact, so all hardware gives the same bits.
        size = high.mul_(levels[:, 1:] - levels[:, :1]).add_(levels[:, :1])
        return size.addcmul_(size, negative, value=-2)


class Threshold(TwoBit):
    """MXNet's rule and bit order: 11 is +threshold, 10 is -threshold and 00 is nothing."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold

    def _quantise(self, blocks: torch.Tensor, codes: torch.Tensor, levels: torch.Tensor) -> None:
        up = torch.ge(blocks, self._threshold, out=torch.empty_like(blocks))
        down = torch.le(blocks, -self._threshold, out=torch.empty_like(blocks))
        # 1, or NaN where the block isn't finite.
        levels.copy_(blocks.sum(1, keepdim=True) * 0 + 1)
        blocks.sub_(up - down, alpha=self._threshold)
        a, b, c, d = up.mul_(3).add_(down, alpha=2).view(-1, QUARTER, 4).unbind(2)
        codes.copy_(torch.add(d, c, alpha=4).add_(b, alpha=16).add_(a, alpha=64).int())

    def _expand(self, codes: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        signs = _sign_table(codes.device).index_select(0, codes.int().flatten()).view(-1, BLOCK)
        return signs.mul_(levels[:, :1] * self._threshold)


@functools.cache
def _sign_table(device: torch.device) -> torch.Tensor:
    signs = [[(0.0, 0.0, -1.0, 1.0)[byte >> shift & 3] for shift in (6, 4, 2, 0)] for byte in range(256)]
    return torch.tensor(signs, device=device)


class Sender:
    """One stream of messages. What a codec leaves out of one is added to the next."""

    def __init__(self, codec: Codec, like: torch.Tensor) -> None:
        self.codec = codec
        self.residual = torch.zeros_like(like) if codec.feeds_back else None

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        total = values if self.residual is None else self.residual.add_(values)
        return self.codec.encode(total.view(-1, BLOCK))

    def state(self, name: str) -> dict[str, torch.Tensor]:
        return {} if self.residual is None else {name: self.residual}
