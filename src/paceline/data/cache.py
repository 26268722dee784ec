"""What the cache keeps of an image. Each kind gives the same pixels from an empty, a full or no store."""

import math
import statistics
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from paceline.data import jpeg
from paceline.data.decode import MAX_SHRINK, BasePicture, Decoded, halvings
from paceline.data.preprocess import Preprocessing
from paceline.data.source import Source
from paceline.data.store import Store

COPY_QUALITY = 90
# Photos take about a ninth of their raw size at that quality. This leaves a margin.
JPEG_SHARE = 0.14
LEVELS = MAX_SHRINK.bit_length()
Size = tuple[int, int]


class Kept(Protocol):
    slots: int
    # The bytes that all of it would take, judged from a sample.
    estimate: int
    store: Store | None

    def picture(self, index: int) -> BasePicture: ...


def shrunk_size(height: int, width: int, short_side: int) -> Size:
    scale = min(1, short_side / min(height, width))
    return round(height * scale), round(width * scale)


def raw_bytes(sizes: Iterable[Size], channels: int, count: int) -> int:
    return round(statistics.fmean(height * width for height, width in sizes) * channels * count)


class _Copy(BasePicture):
    def __init__(self, data: bytes, frame: jpeg.Frame) -> None:
        self._data, self._frame = data, frame
        _, self.height, self.width, _ = frame

    def decode(self, shrink: int, grey: bool, bottom: int) -> np.ndarray:
        return jpeg.decode(self._data, self._frame, 1, grey, bottom, rough=True)


class ShrunkCopies:
    """`--cache-size`: training sees each image through a copy with this short side, raw or as JPEG."""

    store: Store | None = None

    def __init__(
        self, source: Source, sizes: list[Size], channels: int, short_side: int, as_jpeg: bool
    ) -> None:
        self._source, self._channels, self._short_side, self._as_jpeg = source, channels, short_side, as_jpeg
        self.slots = len(source)
        raw = raw_bytes((shrunk_size(*size, short_side) for size in sizes), channels, len(source))
        self.estimate = round(raw * JPEG_SHARE + 700 * len(source)) if as_jpeg else raw

    def picture(self, index: int) -> BasePicture:
        if store := self.store:
            start, size, height, width, frame_at, _ = store.look_up(index)
            if start and frame_at:
                return _Copy(store.read(start, size), (frame_at, height, width, self._channels == 1))
            if start:
                return Decoded(store.array(start, (height, width, self._channels)))
        original = self._source.picture(index)
        height, width = shrunk_size(original.height, original.width, self._short_side)
        pixels = original.resized(height, width, self._channels)
        data = (
            jpeg.encode(pixels, COPY_QUALITY)
            if self._as_jpeg and max(height, width) <= jpeg.MAX_SIDE
            else b""
        )
        frame = jpeg.plain_frame(data)
        if store:
            store.put(index, data if frame else pixels, (height, width, frame[0] if frame else 0, 0))
        return _Copy(data, frame) if frame else Decoded(pixels)


class _Original(BasePicture):
    """Stands for the source's picture, which is opened only for a scale that the store lacks."""

    def __init__(self, source: Source, store: Store, index: int) -> None:
        self._source, self._store, self._index = source, store, index
        self._opened = None
        for slot in range(index * LEVELS, (index + 1) * LEVELS):
            start, _, self.height, self.width, scales, _ = store.look_up(slot)
            if start:
                self.scales = bool(scales)
                return
        self._opened = opened = source.picture(index)
        self.height, self.width, self.scales = opened.height, opened.width, opened.scales

    def decode(self, shrink: int, grey: bool, bottom: int) -> np.ndarray:
        slot = self._index * LEVELS + shrink.bit_length() - 1
        start, size, _, _, _, rows = self._store.look_up(slot)
        if start:
            return self._store.array(start, (rows, size // rows // (1 if grey else 3), 1 if grey else 3))
        opened = self._opened or self._source.picture(self._index)
        if self._store.is_full:
            return opened.decode(shrink, grey, bottom)
        pixels = opened.decode(shrink, grey, self.height)
        self._store.put(slot, pixels, (self.height, self.width, self.scales, len(pixels)))
        return pixels


class Originals:
    """Decoded images. A JPEG is kept at each scale that its crops call for, since the scales differ slightly."""

    store: Store | None = None

    def __init__(
        self, source: Source, sizes: list[Size], shape: tuple[int, int, int], least_area: float
    ) -> None:
        """`least_area` is the smallest share of a JPEG that is resized to the input, or 0 to assume no scaling."""
        self._source, self.slots = source, len(source) * LEVELS
        side, finest = math.sqrt(least_area), []
        for height, width in sizes:
            shrink = min(MAX_SHRINK, halvings(int(height * side), int(width * side), *shape[1:]))
            coarser = 4 / 3 if least_area and halvings(height, width, *shape[1:]) > shrink else 1
            finest.append((round(height * coarser / shrink), width // shrink))
        self.estimate = raw_bytes(finest, shape[0], len(source))

    def picture(self, index: int) -> BasePicture:
        return _Original(self._source, self.store, index) if self.store else self._source.picture(index)


class Views:
    """Validation images as the network sees them, which is the same in every epoch."""

    store: Store | None = None

    def __init__(self, source: Source, preprocessing: Preprocessing) -> None:
        self._source, self._preprocessing, self.slots = source, preprocessing, len(source)
        channels, height, width = preprocessing.image_shape
        self._shape = (height, width, channels)
        self.estimate = math.prod(self._shape) * len(source)

    def picture(self, index: int) -> BasePicture:
        if self.store and (start := self.store.look_up(index)[0]):
            return Decoded(self.store.array(start, self._shape))
        pixels = np.empty(self._shape, np.uint8)
        self._preprocessing.render(self._source.picture(index), pixels)
        if self.store:
            self.store.put(index, pixels, (0, 0, 0, 0))
        return Decoded(pixels)
