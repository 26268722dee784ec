"""MXNet's RecordIO files.

A record is one or more parts: magic word, kind and length, data, padding to 4 bytes. The writer cuts a
record wherever the magic word would occur in it. An image record starts with a 24-byte header.
"""

import os
import struct
import threading
from array import array
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from paceline.config.data import MAX_CLASSES
from paceline.data.classlist import read_class_list
from paceline.errors import InputError
from paceline.files import read_text

MAGIC = struct.pack("<I", 0xCED7230A)
PART = struct.Struct("<4sI")
# The number of array labels that follow, the label if there are none, and two ids.
HEADER = struct.Struct("<IfQQ")
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1


def encode_record(key: int, label: float, image: bytes) -> bytes:
    """An image record as it stands in a file."""
    record = HEADER.pack(0, label, key, 0) + image
    words = np.frombuffer(record, "<u4", len(record) // 4)
    cuts = (np.flatnonzero(words == int.from_bytes(MAGIC, "little")) * 4).tolist()
    kinds = [FIRST, *[MIDDLE] * (len(cuts) - 1), LAST] if cuts else [WHOLE]
    starts, ends = [0, *(cut + 4 for cut in cuts)], [*cuts, len(record)]
    return b"".join(
        PART.pack(MAGIC, kind << LENGTH_BITS | end - start) + record[start:end] + bytes(-(end - start) % 4)
        for kind, start, end in zip(kinds, starts, ends, strict=True)
    )


def join_parts(stored: bytes) -> bytes:
    """A record's content, from its bytes in the file."""
    parts, at = [], 0
    while at + PART.size <= len(stored):
        length = PART.unpack_from(stored, at)[1] & LENGTH_MASK
        at += PART.size
        parts.append(stored[at : at + length])
        at += length + -length % 4
    return MAGIC.join(parts)


def _walk(file: BinaryIO, path: str) -> Iterator[tuple[int, int, int, bytes]]:
    """Each record's start and end in the file, its length, and enough of its start to hold a label."""
    size = os.fstat(file.fileno()).st_size
    at = start = 0
    while at < size:
        file.seek(at)
        head = file.read(PART.size + HEADER.size + 4)
        if not MAGIC.startswith(head[:4]):
            if at == 0:
                raise InputError(
                    f"{path} is not a RecordIO file. Give a .rec file, or a folder with a subfolder per class."
                )
            raise InputError(f"{path} is damaged: no record starts at byte {at:,}. Copy or pack it again.")
        kind, length = divmod(int.from_bytes(head[4:8], "little"), 1 << LENGTH_BITS)
        if at + PART.size + length > size:
            break
        if kind > LAST or (kind in (WHOLE, FIRST)) != (at == start):
            raise InputError(
                f"{path} is damaged: a part at byte {at:,} is out of turn. Copy or pack it again."
            )
        at += PART.size + length + -length % 4
        if kind == WHOLE:
            yield start, at, length, head[PART.size :]
        elif kind == LAST:
            file.seek(start)
            record = join_parts(file.read(at - start))
            yield start, at, len(record), record
        else:
            continue
        start = at
    if start < size:
        raise InputError(
            f"{path} is truncated: it ends within the record at byte {start:,}. Copy or pack it again."
        )


def _check_index(index_path: str, path: str, starts: np.ndarray) -> None:
    """An index is never needed to read a file, but it can show that records are missing."""
    lines = [line.split() for line in read_text(index_path, "index").splitlines()]
    remedy = "Give the .idx that was written with it, or remove the index: Paceline doesn't need one."
    try:
        offsets = np.sort(np.array([int(offset) for _, offset in filter(None, lines)], np.int64))
    except (ValueError, OverflowError):
        raise InputError(
            f"{index_path} is not an index of {path}: a line isn't 'key offset'. {remedy}"
        ) from None
    if len(offsets) > len(starts) and np.array_equal(offsets[: len(starts)], starts):
        raise InputError(
            f"{path} is truncated: it has {len(starts):,} records, and {index_path} lists {len(offsets):,}. "
            "Copy or pack it again."
        )
    if not np.array_equal(offsets, starts):
        raise InputError(
            f"{index_path} is not the index of {path}: its {len(offsets):,} offsets are not those of the "
            f"file's {len(starts):,} records. {remedy}"
        )


class RecordFile:
    """The images of a .rec file, in file order. Class names come from NAME.classes.txt, if it is there."""

    def __init__(self, path: str, index_path: str = "") -> None:
        self.path = path
        stem = os.path.splitext(path)[0]
        starts, sizes, labels, has_image = array("q"), array("I"), array("f"), array("b")
        with open(path, "rb", buffering=0) as file:
            for start, end, length, head in _walk(file, path):
                extra = int.from_bytes(head[:4], "little")
                image_bytes = length - HEADER.size - 4 * extra
                if image_bytes < 0:
                    raise InputError(
                        f"{path} is not an image pack: the record at byte {start:,} has no label."
                    )
                starts.append(start)
                sizes.append(end - start)
                # Of an array of labels, the first is the class.
                labels.append(struct.unpack_from("<f", head, HEADER.size if extra else 4)[0])
                # InsightFace keeps its tables in records that have labels and nothing else.
                has_image.append(image_bytes > 0 or not extra)
        if not any(has_image):
            raise InputError(f"{path} holds no images. Pack it again from a folder that has some.")
        if index_path or os.path.exists(f"{stem}.idx"):
            _check_index(index_path or f"{stem}.idx", path, np.asarray(starts))

        keep = np.asarray(has_image, bool)
        self._starts, self._sizes = np.asarray(starts)[keep], np.asarray(sizes)[keep]
        self.labels = self._class_numbers(np.asarray(labels)[keep])
        names = f"{stem}.classes.txt"
        self.class_names: Sequence[str] | None = read_class_list(names) if os.path.exists(names) else None
        self._open = threading.local()

    def _class_numbers(self, labels: np.ndarray) -> np.ndarray:
        valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == np.floor(labels))
        if not valid.all():
            index = int(valid.argmin())
            raise InputError(
                f"{self.describe(index)} has the label {labels[index]:g}, which is out of range: a class is a "
                f"whole number from 0 to {MAX_CLASSES - 1:,}. Correct the list and pack it again."
            )
        return labels.astype(np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> bytes:
        # A file per thread keeps seeks apart. A memory map would hold the GIL while it waits for the disk.
        if not hasattr(self._open, "file"):
            self._open.file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        self._open.file.seek(self._starts[index])
        record = join_parts(self._open.file.read(self._sizes[index]))
        return record[HEADER.size + 4 * int.from_bytes(record[:4], "little") :]

    def describe(self, index: int) -> str:
        return f"{self.path}, image {index} (at byte {self._starts[index]:,})"

    def identity(self) -> bytes:
        return self._sizes.astype("<u4").tobytes()
