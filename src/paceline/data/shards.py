"""Images that lie as byte ranges in one or more large files."""

import bisect
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from paceline.config.data import MAX_CLASSES, MAX_EXAMPLES
from paceline.data.source import Source
from paceline.errors import InputError

# Further files are opened for each read, to stay within the usual limits on open files.
KEPT_OPEN = 64


@dataclass(frozen=True)
class Shard:
    path: str
    # Of `indexes.ROW`.
    rows: np.ndarray
    class_names: Sequence[str] | None = None
    # Where the bytes are, if not in `path`.
    copy: str = ""
    # Turns the bytes of a row with a negative size into the image.
    assemble: Callable[[bytes], bytes] = bytes


def class_numbers(labels: np.ndarray, describe: Callable[[int], str]) -> np.ndarray:
    valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == np.floor(labels))
    if not valid.all():
        index = int(valid.argmin())
        raise InputError(
            f"{describe(index)} has the label {labels[index]:g}, which is out of range: a class is a "
            f"whole number from 0 to {MAX_CLASSES - 1:,}. Correct the labels."
        )
    return labels.astype(np.int32)


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)


class Shards(Source):
    def __init__(self, path: str, shards: Sequence[Shard]) -> None:
        self.path, self._shards = path, shards
        self._firsts = [0, *accumulate(len(shard.rows) for shard in shards)]
        if not self._firsts[-1]:
            raise InputError(f"{path} holds no images. Pack it again from a folder that has some.")
        if self._firsts[-1] > MAX_EXAMPLES:
            raise InputError(f"{path} holds over {MAX_EXAMPLES:,} images, which is the limit.")
        self.labels = _joined(self._labels_by_name())
        # A memory map would hold the GIL while it waits for the disk.
        kept = shards[:KEPT_OPEN] if hasattr(os, "pread") else []
        self._descriptors = [os.open(shard.copy or shard.path, os.O_RDONLY) for shard in kept]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)

    def _labels_by_name(self) -> list[np.ndarray]:
        """Each shard's labels, renumbered if the shards have different lists of names."""
        shards = self._shards
        lists = [shard.class_names for shard in shards]
        for shard, names in zip(shards, lists, strict=True):
            if (names is None) != (lists[0] is None):
                raise InputError(
                    f"only one of {shards[0].path} and {shard.path} has class names. Give them to all files or none."
                )
            if names and len(shard.rows) and (label := shard.rows["label"].max()) >= len(names):
                raise InputError(
                    f"{shard.path} has the label {label}, which is out of range: its class list has {len(names)} "
                    "names. Correct the list."
                )
        self.class_names = lists[0]
        if all(names == lists[0] for names in lists):
            return [shard.rows["label"] for shard in shards]
        self.class_names = sorted({name for names in lists for name in names or ()})
        number = {name: label for label, name in enumerate(self.class_names)}
        return [np.array([number[n] for n in s.class_names or ()], np.int32)[s.rows["label"]] for s in shards]

    def read(self, index: int) -> bytes:
        number = bisect.bisect(self._firsts, index) - 1
        shard = self._shards[number]
        start, size, _, _ = shard.rows.item(index - self._firsts[number])
        if number < len(self._descriptors):
            data = os.pread(self._descriptors[number], abs(size), start)
        else:
            with open(shard.copy or shard.path, "rb", buffering=0) as file:
                file.seek(start)
                data = file.read(abs(size))
        return data if size >= 0 else shard.assemble(data)

    def describe(self, index: int) -> str:
        number = bisect.bisect(self._firsts, index) - 1
        shard, row = self._shards[number], index - self._firsts[number]
        return f"{shard.path}, image {row}" + (
            "" if shard.copy else f" (at byte {shard.rows['start'][row]:,})"
        )

    def keys(self) -> np.ndarray:
        return _joined([shard.rows["key"] for shard in self._shards])
