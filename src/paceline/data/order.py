"""Which samples each batch holds, and each sample's random numbers.

All of it is a function of the seed, the epoch and a position, so it is the same for any number of processes
or threads. The hash is our own because NumPy's generators may change between versions, and hosts may differ.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1 << 16


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _splitmix(key: int, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's outputs at these counters. Distinct counters give distinct outputs."""
    x = counters.astype(np.uint64) * _GOLDEN + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _permutation(key: int, count: int) -> np.ndarray:
    # With each index in the low bits of its hash, one sort in place does it: 8 bytes a sample, not argsort's 32.
    low = np.uint64((1 << count.bit_length()) - 1)
    ranked = np.empty(count, "<u8")
    for start in range(0, count, _BLOCK):
        indexes = np.arange(start, min(start + _BLOCK, count), dtype=np.uint64)
        ranked[start : start + _BLOCK] = _splitmix(key, indexes) & ~low | indexes
    ranked.sort()
    ranked &= low
    return ranked.view("<i8")


def epoch_order(seed: int, epoch: int, count: int, length: int) -> np.ndarray:
    """`length` indexes below `count`. None comes twice until all have come."""
    passes = [
        _permutation(derive_seed("order", seed, epoch, turn), count) for turn in range(-(-length // count))
    ]
    return (passes[0] if len(passes) == 1 else np.concatenate(passes))[:length]


def held_out(seed: int, keys: np.ndarray, share: float) -> np.ndarray:
    """Which images go to validation. Each one's lot depends on its own key alone."""
    return _splitmix(derive_seed("split", seed), keys) < np.uint64(share * 2**64)


def uniforms(seed: int, epoch: int, indexes: np.ndarray, draws: int) -> np.ndarray:
    """For each index, a row of numbers in [0, 1)."""
    counters = (indexes.astype(np.int64)[:, None] << 16) + np.arange(draws)
    return (_splitmix(derive_seed("augment", seed, epoch), counters) >> np.uint64(11)) * 2.0**-53


def cut(total: int, size: int) -> list[int]:
    """The bounds of ceil(total / size) pieces.

    A last piece of under half the size shares with the one before it: an update from a few images at the
    full learning rate would jolt the weights and the batch-norm statistics just before validation.
    """
    bounds = [*range(0, total, size), total]
    if len(bounds) > 2 and 2 * (total - bounds[-2]) < size:
        bounds[-2] = (bounds[-3] + total + 1) // 2
    return bounds


def share(count: int, weights: Sequence[int], rank: int) -> slice:
    """A rank's part of `count` items, in proportion to its weight. It may be empty."""
    bounds = [-(-count * weight // sum(weights)) for weight in (0, *accumulate(weights))]
    return slice(bounds[rank], bounds[rank + 1])


@dataclass(frozen=True)
class BatchPlan:
    """One rank's batches. Every rank has the same number of them, although some may be empty."""

    device_batch_sizes: tuple[int, ...]
    rank: int

    @property
    def global_batch_size(self) -> int:
        return sum(self.device_batch_sizes)

    def batches_in(self, length: int) -> int:
        return -(-length // self.global_batch_size)

    def training(self, length: int) -> Iterator[slice]:
        """This rank's span of each global batch, as positions in an epoch's order."""
        for start, end in pairwise(cut(length, self.global_batch_size)):
            own = share(end - start, self.device_batch_sizes, self.rank)
            yield slice(start + own.start, start + own.stop)

    def validation(self, count: int) -> Iterator[np.ndarray]:
        """Each image once over all ranks. These need no exchange, so their number may differ."""
        own, size = share(count, self.device_batch_sizes, self.rank), self.device_batch_sizes[self.rank]
        for start in range(own.start, own.stop, size):
            yield np.arange(start, min(start + size, own.stop))
