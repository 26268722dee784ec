"""What every kind of data set provides, and opening one by its path."""

import hashlib
import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from paceline.data.folder import ClassFolders
from paceline.data.paths import require_path
from paceline.data.recordio import RecordFile
from paceline.errors import InputError


class Source(Protocol):
    """Random access to encoded images. `read` is called from several threads at once."""

    path: str
    # One class number per image.
    labels: np.ndarray
    # What the numbers stand for, if the source knows.
    class_names: Sequence[str] | None

    def __len__(self) -> int: ...

    def read(self, index: int) -> bytes: ...

    def describe(self, index: int) -> str:
        """Words by which a user can find the image."""
        ...

    def identity(self) -> bytes:
        """Bytes that differ for other images or another order, but not for a copy in another place."""
        ...


def open_source(path: str, index_path: str = "") -> Source:
    require_path(path)
    if os.path.isdir(path) and index_path:
        raise InputError(f"an index belongs to a .rec file, and {path} is a folder. Leave out {index_path}.")
    try:
        return ClassFolders(path) if os.path.isdir(path) else RecordFile(path, index_path)
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}.") from None


def spread(count: int, at_most: int) -> list[int]:
    """Indexes spread evenly over a source."""
    return np.linspace(0, count - 1, min(count, at_most)).astype(int).tolist()


def fingerprint(source: Source) -> str:
    """Covers every label, every name or size, and the bytes of up to 256 images."""
    digest = hashlib.sha256(source.identity())
    digest.update(source.labels.astype("<i4").tobytes())
    for index in spread(len(source), 256):
        try:
            digest.update(source.read(index)[: 1 << 16])
        except OSError:
            digest.update(b"unreadable")
    return f"{len(source)} images with checksum {digest.hexdigest()[:12]}"
