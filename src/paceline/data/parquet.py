"""Parquet files as Hugging Face writes them: a column of encoded images and a column of labels.

Parquet is read a compressed page at a time, so shuffled reading would decompress a hundred images for each
one it used. The images' bytes are therefore copied once to a plain file beside their index.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paceline.data import indexes
from paceline.data.classlist import class_name, number_by_name
from paceline.data.room import size_text, spare_disk
from paceline.data.shards import Shard, class_numbers
from paceline.errors import InputError
from paceline.files import atomic

IMAGE_COLUMNS = ("image", "img", "jpg", "png")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls")


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _column(path: str, schema: Any, kind: str, usual: tuple[str, ...]) -> str:
    declared = [name for name, feature in _features(schema).items() if feature.get("_type") == kind]
    found = declared if len(declared) == 1 else [n for u in usual for n in schema.names if n.lower() == u]
    if not found:
        raise InputError(
            f"{path} has the columns {', '.join(schema.names)}, but needs one named '{usual[0]}'."
        )
    return found[0]


def _labels(path: str, table: Any) -> tuple[np.ndarray, list[str] | None]:
    column = _column(path, table.schema_arrow, "ClassLabel", LABEL_COLUMNS)
    values = table.read([column]).column(0).to_pylist()
    if all(isinstance(value, str) and value.strip() for value in values):
        names, labels = number_by_name(list(map(class_name, values)))
        return np.array(labels, np.int32), names
    if not all(isinstance(value, int | float) for value in values):
        raise InputError(f"{path}: the column '{column}' must hold one class number or name in every row.")
    numbers = class_numbers(np.array(values, float), lambda row: f"{path}, image {row},")
    names = [class_name(str(name)) for name in _features(table.schema_arrow).get(column, {}).get("names", ())]
    # ImageNet has two classes called 'crane'.
    times = Counter(names)
    return numbers, [name if times[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)] or None


def _copy_images(
    path: str, table: Any, labels: np.ndarray, out: BinaryIO
) -> Iterator[tuple[int, int, int, int]]:
    column = _column(path, table.schema_arrow, "Image", IMAGE_COLUMNS)
    cells = (
        cell for batch in table.iter_batches(64, columns=[column]) for cell in batch.column(0).to_pylist()
    )
    for cell, label in zip(cells, labels.tolist(), strict=True):
        data = (cell.get("bytes") if isinstance(cell, dict) else cell) or b""
        if not isinstance(data, bytes) or (not data and isinstance(cell, dict) and cell.get("path")):
            raise InputError(
                f"{path}: the column '{column}' must hold the images' bytes, not paths or pixels."
            )
        yield out.tell(), len(data), label, zlib.crc32(data)
        out.write(data)


def _indexed(path: str, table: Any, labels: np.ndarray, stem: Path) -> np.ndarray:
    rows, copy = indexes.load(stem), stem.with_suffix(".bin")
    if rows is not None and copy.exists() and copy.stat().st_size == rows["size"].sum(dtype=np.int64):
        return rows
    needed = sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups))
    if needed > spare_disk(stem.parent):
        raise InputError(
            f"reading {path} in random order needs a copy of {size_text(needed)} in {stem.parent}, which lacks the "
            "room. Set XDG_CACHE_HOME to a folder on a larger disk."
        )
    with atomic(copy) as partial, open(partial, "wb") as out:
        rows = np.fromiter(_copy_images(path, table, labels, out), indexes.ROW)
    indexes.save(stem, rows)
    return rows


def parquet_shard(path: str) -> Shard:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet files need an extra: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as table, indexes.entry([path]) as stem:
            labels, names = _labels(path, table)
            return Shard(path, _indexed(path, table, labels, stem), names, str(stem.with_suffix(".bin")))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"can't read {path} as Parquet: {str(error).strip().rstrip('.')}.") from None
