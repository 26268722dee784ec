"""What every kind of data set provides."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np

from paceline.data.decode import BasePicture, Picture


class Source(ABC):
    """Random access to images. `read` and `picture` are called from several threads at once."""

    path: str
    # One int32 class number per image.
    labels: np.ndarray
    # What the numbers stand for, if the source knows.
    class_names: Sequence[str] | None = None
    # The files that were passed over, by kind.
    ignored: Counter[str] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The encoded image. Raises OSError."""

    def picture(self, index: int) -> BasePicture:
        return Picture(self.read(index))

    @abstractmethod
    def describe(self, index: int) -> str:
        """Words by which a user can find the image."""

    def name(self, index: int) -> str:
        """What a .lst file calls the image."""
        return str(index)

    @abstractmethod
    def keys(self) -> np.ndarray:
        """A uint32 per image, from its name or content: the same in any copy, and when others are added."""


class Subset(Source):
    def __init__(self, whole: Source, indexes: np.ndarray) -> None:
        self._whole, self._indexes = whole, indexes.astype(np.int32)
        self.path, self.class_names, self.labels = whole.path, whole.class_names, whole.labels[indexes]

    def read(self, index: int) -> bytes:
        return self._whole.read(self._indexes.item(index))

    def picture(self, index: int) -> BasePicture:
        return self._whole.picture(self._indexes.item(index))

    def describe(self, index: int) -> str:
        return self._whole.describe(self._indexes.item(index))

    def keys(self) -> np.ndarray:
        return self._whole.keys()[self._indexes]


def counts_text(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())


def tolerated(count: int) -> int:
    """How many damaged images may be skipped: 1%, but up to ten of a small set if that is at most a fifth."""
    return max(count // 100, min(10, count // 5))


def spread(count: int, at_most: int) -> list[int]:
    """Indexes spread evenly over a source."""
    return np.linspace(0, count - 1, min(count, at_most)).astype(int).tolist()


def fingerprint(source: Source) -> str:
    """Covers every label, every key, and the bytes of up to 256 images."""
    digest = hashlib.sha256(np.ascontiguousarray(source.keys(), "<u4").data)
    digest.update(np.ascontiguousarray(source.labels, "<i4").data)
    for index in spread(len(source), 256):
        try:
            digest.update(source.read(index)[: 1 << 16])
        except OSError:
            digest.update(b"unreadable")
    return f"{len(source)} images with checksum {digest.hexdigest()[:12]}"
