"""Small sets, held on the device and padded, cropped and mirrored there a batch at a time."""

from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
import torch

from paceline.config.train import TrainConfig
from paceline.data.augment import LEFT, Augmentation
from paceline.data.cache import Size
from paceline.data.decode import BasePicture
from paceline.data.loader import Batch, Loader
from paceline.data.preprocess import Preprocessing
from paceline.data.source import Source
from paceline.train.feed import Feed


def stock_shape(config: TrainConfig, count: int, size: Size) -> tuple[int, int, int, int, int]:
    """Each image is held padded, and mirrored as well if need be, so that a batch is a single gather."""
    height, width = (side + 2 * config.pad_size for side in size)
    return count, 1 + config.random_mirror, height, width, config.image_shape[0]


class Resident:
    """Gives a `Loader`'s batches, pixel for pixel, where `Augmentation.only_shifts` holds for `size`.

    An image is decoded when it is first asked for. The odd one of another size takes the usual path each time.
    """

    def __init__(
        self, config: TrainConfig, source: Source, rules: Preprocessing, size: Size, feed: Feed, threads: int
    ) -> None:
        self.source, self._config, self._size, self._feed = source, config, size, feed
        self._augmentation = Augmentation(config, rules)
        self._decoder = Loader(source, rules.unchanged(*size), threads, pictures=self._noting_size)
        self.damaged = self._decoder.damaged
        self._stock = torch.empty(
            stock_shape(config, len(source), size), dtype=torch.uint8, device=feed.device
        )
        # Images are stored as they arrive, so memory is touched only as it is needed.
        self._places, self._stored = np.full(len(source), -1), 0
        self._odd: set[int] = set()

        channels, height, width = config.image_shape
        self._shape, self._strides = (height, width, channels), self._stock.stride()
        extent = (height - 1) * self._strides[2] + width * channels
        # Every window of the input's size, by the offset of its first byte.
        self._windows = self._stock.as_strided(
            (self._stock.numel() - extent + 1, height, width * channels), (1, self._strides[2], 1)
        )

    def _noting_size(self, index: int) -> BasePicture:
        picture = self.source.picture(index)
        if (picture.height, picture.width) != self._size:
            self._odd.add(index)
        return picture

    def load(self, batches: Iterable[np.ndarray], epoch: int = 0) -> Iterator[Batch]:
        if self._stored == len(self.source):
            yield from (self._cut(indexes, epoch) for indexes in batches)
            return
        asked: deque[np.ndarray] = deque()

        def lacking() -> Iterator[np.ndarray]:
            for indexes in batches:
                asked.append(indexes)
                yield np.unique(indexes[self._places[indexes] < 0])

        for decoded in self._decoder.load(lacking()):
            self._keep(decoded)
            indexes = asked.popleft()
            yield self._cut(indexes[self._places[indexes] >= 0], epoch)

    def _keep(self, decoded: Batch) -> None:
        new = self._places[decoded.indexes] < 0
        if not (count := int(new.sum())):
            return
        pad, (height, width) = self._config.pad_size, self._size
        block = np.full((count, *self._stock.shape[1:]), self._config.fill_value, np.uint8)
        images = decoded.images[new]
        inner = block[:, :, pad : pad + height, pad : pad + width]
        inner[:, 0] = images
        if self._config.random_mirror:
            inner[:, 1] = cv2.flip(images.reshape(count * height, width, -1), 1).reshape(images.shape)
        self._stock[self._stored : self._stored + count] = self._feed.send(block)
        self._places[decoded.indexes[new]] = np.arange(self._stored, self._stored + count)
        self._stored += count

    def _cut(self, indexes: np.ndarray, epoch: int) -> Batch:
        seed, (image, side, row, column, _) = self._config.seed, self._strides
        first_draws = self._augmentation.draws(seed, epoch, indexes, LEFT + 1)
        top, left, mirrored = self._augmentation.shifts(*self._size, first_draws)
        left = np.where(mirrored, self._stock.shape[3] - self._shape[1] - left, left)
        starts = self._places[indexes] * image + mirrored * side + top * row + left * column
        images = self._windows[self._feed.send(starts)].view(len(indexes), *self._shape)
        for at in (
            [at for at, index in enumerate(indexes.tolist()) if index in self._odd] if self._odd else ()
        ):
            pixels = np.empty(self._shape, np.uint8)
            draws = self._augmentation.draws(seed, epoch, indexes[at : at + 1])[0].tolist()
            self._augmentation.render(self.source.picture(int(indexes[at])), pixels, draws)
            images[at] = self._feed.send(pixels)
        return Batch(images, self.source.labels[indexes].astype(np.int64), indexes)
