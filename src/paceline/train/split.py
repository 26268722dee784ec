"""Dividing a data set among processes, and a batch among devices."""

from collections.abc import Iterator, Sequence

import torch

from paceline.data.order import epoch_order
from paceline.errors import InputError


class SplitSampler(torch.utils.data.Sampler[int]):
    """One of `num_parts` equal, disjoint parts of a shuffle that is new on each pass.

    Up to `num_parts - 1` samples sit a pass out, different ones each time, so all parts have one length.
    """

    def __init__(self, length: int, num_parts: int = 1, part_index: int = 0, seed: int = 0) -> None:
        if not 0 <= part_index < num_parts <= length:
            raise InputError(f"{length} samples have no part {part_index} of {num_parts}.")
        self._length, self._num_parts, self._part_index, self._seed = length, num_parts, part_index, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch's, as when resuming. Passes count themselves otherwise."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length // self._num_parts

    def __iter__(self) -> Iterator[int]:
        order = epoch_order(self._seed, self._epoch, self._length, len(self) * self._num_parts)
        self._epoch += 1
        yield from order[self._part_index :: self._num_parts].tolist()


def split_and_load(data: torch.Tensor, devices: Sequence[torch.device | str | int]) -> list[torch.Tensor]:
    """A batch in nearly equal parts, each on its device. A batch of fewer samples uses fewer devices."""
    parts = zip(torch.as_tensor(data).tensor_split(len(devices)), map(torch.device, devices), strict=True)
    return [part.to(device, non_blocking=device.type == "cuda") for part, device in parts if len(part)]
