"""Threads that decode ahead of the training loop, straight into uint8 batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.data.augment import Augmentation
from paceline.data.decode import BasePicture, DamagedImage, reason_for
from paceline.data.preprocess import Preprocessing
from paceline.data.source import Source

BATCHES_AHEAD = 2
# A task is a run of a batch's images: short enough to spread over the threads, long enough to repay itself.
MIN_TASK = 8


@dataclass(frozen=True)
class Batch:
    # uint8 (count, height, width, channels), as made by the loader's `allocate`.
    images: Any
    labels: np.ndarray
    indexes: np.ndarray


class Loader:
    """Leaves damaged images out of their batches, and notes them in `damaged` as {index: reason}.

    `pictures` stands in for `source.picture`, which is how a cache comes between the two.
    """

    def __init__(
        self,
        source: Source,
        preprocessing: Preprocessing,
        threads: int,
        allocate: Callable[[tuple[int, ...]], Any] = lambda shape: np.empty(shape, np.uint8),
        augmentation: Augmentation | None = None,
        seed: int = 0,
        pictures: Callable[[int], BasePicture] | None = None,
    ) -> None:
        self.source = source
        self.damaged: dict[int, str] = {}
        self._preprocessing = preprocessing
        self._threads = threads
        self._allocate = allocate
        self._augmentation = augmentation
        self._seed = seed
        self._picture = pictures or source.picture

    def load(self, batches: Iterable[np.ndarray], epoch: int = 0) -> Iterator[Batch]:
        channels, height, width = self._preprocessing.image_shape
        pending: deque[tuple[np.ndarray, Any, list[Future[dict[int, str]]]]] = deque()
        pool = ThreadPoolExecutor(self._threads, "decode")
        try:
            for indexes in batches:
                images = self._allocate((len(indexes), height, width, channels))
                pixels, step = np.asarray(images), max(MIN_TASK, -(-len(indexes) // (2 * self._threads - 1)))
                tasks = [
                    pool.submit(self._decode, indexes[at : at + step], pixels[at : at + step], epoch)
                    for at in range(0, len(indexes), step)
                ]
                pending.append((indexes, images, tasks))
                if len(pending) > BATCHES_AHEAD:
                    yield self._collect(*pending.popleft())
            while pending:
                yield self._collect(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _decode(self, indexes: np.ndarray, pixels: np.ndarray, epoch: int) -> dict[int, str]:
        damaged = {}
        draws = self._augmentation.draws(self._seed, epoch, indexes).tolist() if self._augmentation else []
        for row, index in enumerate(indexes.tolist()):
            try:
                picture = self._picture(index)
                if self._augmentation:
                    self._augmentation.render(picture, pixels[row], draws[row])
                else:
                    self._preprocessing.render(picture, pixels[row])
            except (DamagedImage, OSError) as error:
                damaged[index] = reason_for(error)
        return damaged

    def _collect(self, indexes: np.ndarray, images: Any, tasks: list[Future[dict[int, str]]]) -> Batch:
        damaged = {index: reason for task in tasks for index, reason in task.result().items()}
        if damaged:
            self.damaged |= damaged
            keep = np.flatnonzero(~np.isin(indexes, list(damaged)))
            indexes, images = indexes[keep], images[keep]
        return Batch(images, self.source.labels[indexes].astype(np.int64), indexes)
