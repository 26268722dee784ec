"""From the loader's uint8 batches to normalised tensors on the device."""

import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from paceline.data.loader import Batch
from paceline.data.preprocess import Preprocessing

Tensors = tuple[torch.Tensor, torch.Tensor]


class Feed:
    def __init__(
        self, preprocessing: Preprocessing, device: torch.device, layout: torch.memory_format
    ) -> None:
        self.waited_s = 0.0
        self.device, self._layout = device, layout
        self._shape = preprocessing.image_shape
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A whole row at a time: broadcasting over three channels wouldn't be vectorised.
        mean, std = (torch.tensor(v).repeat(self._shape[2]) for v in (preprocessing.mean, preprocessing.std))
        self._scale, self._shift = (1 / std).to(device), (-mean / std).to(device)

    def allocate(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._copies is not None)

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, adding the time spent waiting for them to `waited_s`."""
        start = time.perf_counter()
        for batch in batches:
            # While the GPU still has work queued, the host's wait costs nothing.
            if not self._copies or torch.cuda.current_stream(self.device).query():
                self.waited_s += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def __call__(self, batches: Iterable[Batch]) -> Iterator[Tensors]:
        return map(self.normalise, self.timed(batches))

    def normalise(self, batch: Batch) -> Tensors:
        pixels, labels = self.send(batch.images), self.send(batch.labels)
        rows = torch.addcmul(self._shift, pixels.flatten(2), self._scale)
        return rows.view(pixels.shape).permute(0, 3, 1, 2).contiguous(memory_format=self._layout), labels

    def send(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        """The same on the device, without waiting for the work that is queued there."""
        tensor = torch.as_tensor(values)
        if not self._copies or tensor.is_cuda:
            return tensor.to(self.device)
        # The host runs ahead of the GPU, so this copy overlaps the step before.
        with torch.cuda.stream(self._copies):
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copies)
        tensor.record_stream(compute)
        return tensor

    def synthetic(self, count: int, num_classes: int) -> Tensors:
        images = torch.empty(count, *self._shape, device=self.device, memory_format=self._layout)
        return images.uniform_(-1, 1), torch.randint(num_classes, (count,), device=self.device)
