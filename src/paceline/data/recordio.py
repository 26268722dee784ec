"""MXNet's RecordIO files.

A record is one or more parts: magic word, kind and length, data, padding to 4 bytes. The writer cuts a
record wherever the magic word would occur in it. An image record starts with a 24-byte header.
"""

import contextlib
import os
import struct
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import numpy as np

from paceline.data import indexes
from paceline.data.classlist import names_beside
from paceline.data.shards import Shard, class_numbers
from paceline.errors import InputError

MAGIC = struct.pack("<I", 0xCED7230A)
PART = struct.Struct("<4sI")
# The number of array labels that follow, the label if there are none, and two ids.
HEADER = struct.Struct("<IfQQ")
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
# An image's key is a checksum of its last bytes, which lie beside the next header and so cost no seek.
KEY_BYTES = 1024
# Large records take a seek each, and a network disk answers many seeks at once as quickly as one.
WALKERS, LARGE_RECORD = 16, 16384
_FOUND = np.dtype(
    [("record", "i8"), ("start", "i8"), ("size", "i4"), ("label", "f4"), ("key", "u4"), ("is_image", "?")]
)
_AGAIN = "Copy or pack it again."


def encode_record(key: int, label: float | Sequence[float], image: bytes) -> bytes:
    """An image record as it stands in a file."""
    if isinstance(label, Sequence):
        record = HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + image
    else:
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


def _image_in_parts(stored: bytes) -> bytes:
    record = join_parts(stored)
    return record[HEADER.size + 4 * int.from_bytes(record[:4], "little") :]


def _records(file: BinaryIO, path: str, start: int, end: int) -> Iterator[tuple[int, int, int, bytes, bool]]:
    """Each record's start and end, its length, its head, and whether it is in one part."""
    at = start
    while at < end:
        file.seek(at)
        head = file.read(PART.size + HEADER.size + 4)
        if not MAGIC.startswith(head[:4]):
            if at == 0:
                raise InputError(
                    f"{path} is not a RecordIO file. Give a .rec, .tar or .parquet file, or a folder with a "
                    "subfolder per class."
                )
            raise InputError(f"{path} is damaged: no record starts at byte {at:,}. {_AGAIN}")
        kind, length = divmod(int.from_bytes(head[4:8], "little"), 1 << LENGTH_BITS)
        if at + PART.size + length > end:
            break
        if kind > LAST or (kind in (WHOLE, FIRST)) != (at == start) or at - start > LENGTH_MASK:
            raise InputError(f"{path} is damaged: a part at byte {at:,} is out of turn. {_AGAIN}")
        at += PART.size + length + -length % 4
        if kind == WHOLE:
            yield start, at, length, head[PART.size :], True
        elif kind == LAST:
            file.seek(start)
            record = join_parts(file.read(at - start))
            yield start, at, len(record), record, False
        else:
            continue
        start = at
    if start < end:
        raise InputError(f"{path} is truncated: it ends within the record at byte {start:,}. {_AGAIN}")


def _walk(path: str, first: int, last: int) -> np.ndarray:
    """The records between two places in the file, as `_FOUND`."""

    def rows(file: BinaryIO) -> Iterator[tuple[int, int, int, float, int, bool]]:
        for record, end, length, head, is_whole in _records(file, path, first, last):
            extra = int.from_bytes(head[:4], "little")
            size = length - HEADER.size - 4 * extra
            if size < 0:
                raise InputError(f"{path} is not an image pack: the record at byte {record:,} has no label.")
            # Of an array of labels, the first is the class.
            [label] = struct.unpack_from("<f", head, HEADER.size if extra else 4)
            # InsightFace keeps its tables in records that have labels and nothing else.
            is_image, tail = size > 0 or not extra, min(size, KEY_BYTES)
            if is_whole:
                stop = record + PART.size + length
                file.seek(stop - tail)
                yield record, stop - size, size, label, zlib.crc32(file.read(tail), size), is_image
            else:
                yield record, record, record - end, label, zlib.crc32(head[length - tail :], size), is_image

    with open(path, "rb") as file:
        return np.fromiter(rows(file), _FOUND)


def _read_offsets(index_path: str, path: str) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file.
            table = np.loadtxt(index_path, "i8,i8", encoding="utf-8-sig", ndmin=1)
    except (ValueError, OverflowError):
        raise InputError(
            f"{index_path} is not an index of {path}: a line isn't 'key offset'. Give the .idx that was written "
            "with it, or remove the index: Paceline doesn't need one."
        ) from None
    return np.sort(table["f1"])


def _walk_with_index(path: str, size: int, index_path: str) -> np.ndarray:
    """An index is never needed to read a file, but it can show that records are missing."""
    offsets = _read_offsets(index_path, path)
    if len(offsets) > WALKERS and size > LARGE_RECORD * len(offsets) and 0 == offsets[0] < offsets[-1] < size:
        bounds = [*offsets[:: len(offsets) // WALKERS].tolist(), size]
        # If anything is wrong, the walk from the start finds out whether it is the file or the index.
        with contextlib.suppress(InputError), ThreadPoolExecutor(WALKERS) as pool:
            found = np.concatenate(list(pool.map(lambda a, b: _walk(path, a, b), bounds, bounds[1:])))
            if np.array_equal(found["record"], offsets):
                return found
    found = _walk(path, 0, size)
    starts = found["record"]
    if len(offsets) > len(starts) and np.array_equal(offsets[: len(starts)], starts):
        raise InputError(
            f"{path} is truncated: it has {len(starts):,} records, and {index_path} lists {len(offsets):,}. {_AGAIN}"
        )
    if not np.array_equal(offsets, starts):
        raise InputError(
            f"{index_path} is not the index of {path}: its {len(offsets):,} offsets are not those of the file's "
            f"{len(starts):,} records. Give the .idx that was written with it, or remove the index: Paceline "
            "doesn't need one."
        )
    return found


def record_shard(path: str, index_path: str = "") -> Shard:
    """The images of a .rec file, in file order."""
    if not index_path and os.path.exists(beside := f"{os.path.splitext(path)[0]}.idx"):
        index_path = beside

    def build() -> np.ndarray:
        size = os.path.getsize(path)
        found = _walk_with_index(path, size, index_path) if index_path and size else _walk(path, 0, size)
        found = found[found["is_image"]]
        class_numbers(found["label"], lambda n: f"{path}, image {n} (at byte {found['record'][n]:,})")
        return found[["start", "size", "label", "key"]].astype(indexes.ROW)

    rows = indexes.cached([path, index_path] if index_path else [path], build)
    return Shard(path, rows, names_beside(path), assemble=_image_in_parts)
