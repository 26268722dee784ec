"""Which images go into which files of a pack, and in what order."""

import os
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.config.pack import LISTING, PackConfig
from paceline.data.classes import unify_classes
from paceline.data.folder import IMAGE_EXTENSIONS, open_class_folders
from paceline.data.formats import open_source
from paceline.data.labelfile import LabelledFolder
from paceline.data.source import Source
from paceline.errors import InputError

# With im2rec.py's seed and shuffle, a folder gives the lists that it gave there.
SHUFFLE_SEED = 100


@dataclass(frozen=True)
class Part:
    """One .rec file and its companions."""

    stem: str
    source: Source
    indexes: Sequence[int]
    class_names: Sequence[str] | None
    # The label file that the images come from, if any.
    listed_in: str

    def entry(self, index: int) -> tuple[int, list[float]]:
        """An image's key and labels."""
        label = float(self.source.labels[index])
        if isinstance(self.source, LabelledFolder) and self.source.list_entries:
            key, labels = self.source.list_entries[index]
            return key, [label, *labels[1:]]
        return index, [label]


def earlier_files(prefix: str, ending: str) -> list[str]:
    """The files with this ending that a pack with this prefix can have."""
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"(_\d{1,4})?(_train|_val|_test)?" + re.escape(ending))
    names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    return [os.path.join(folder, found) for found in sorted(names) if pattern.fullmatch(found)]


def _open(config: PackConfig, labels: str) -> tuple[Source, Sequence[str] | None]:
    source: Source
    if os.path.isdir(config.source) and not labels:
        source = open_class_folders(
            config.source, config.recursive, frozenset(config.exts) or IMAGE_EXTENSIONS
        )
    else:
        config.refuse(["exts", "recursive"], "unless SOURCE is a folder")
        source = open_source(config.source, labels_path=labels)
    if not (isinstance(source, LabelledFolder) and source.list_entries):
        config.refuse(["pack_label"], "without a .lst file")
    elif len({key for key, _ in source.list_entries}) < len(source):
        raise InputError(
            f"{labels} gives two images the same key, the first number of a line. Number them anew."
        )
    return source, unify_classes([source], config.classes, None) if config.classes else source.class_names


def _divide(config: PackConfig, order: list[int]) -> Iterator[tuple[str, list[int]]]:
    size = -(-len(order) // config.chunks)
    for number in range(config.chunks):
        chunk, name = order[number * size : (number + 1) * size], f"_{number}" if config.chunks > 1 else ""
        if config.train_ratio == 1:
            yield name, chunk
            continue
        test = int(size * config.test_ratio)
        has_val = config.train_ratio + config.test_ratio < 1 - 1e-9
        val = test + int(size * config.train_ratio) if has_val else size
        if config.train_ratio:
            yield f"{name}_train", chunk[test:val]
        if has_val:
            yield f"{name}_val", chunk[val:]
        if config.test_ratio:
            yield f"{name}_test", chunk[:test]


def plan(config: PackConfig) -> list[Part]:
    prefix = config.prefix.removesuffix(".rec")
    if os.path.basename(prefix) in ("", ".", ".."):
        raise InputError(f"PREFIX must end in a name for the files, such as {Path(prefix, 'train')}.")
    takes_lists = os.path.isdir(config.source) and not (config.list or config.overwrite or config.labels)
    lists = earlier_files(prefix, ".lst") if takes_lists else []
    # A list that has its .rec belongs to an earlier pack, perhaps of other images.
    if lists := [path for path in lists if not os.path.exists(path.removesuffix(".lst") + ".rec")]:
        config.refuse(LISTING, f"since {lists[0]} says what to pack (--overwrite makes new lists)")
        opened = ((path, *_open(config, path)) for path in lists)
        return [Part(path.removesuffix(".lst"), s, range(len(s)), names, path) for path, s, names in opened]

    source, names = _open(config, config.labels)
    order = list(range(len(source)))
    if isinstance(source, LabelledFolder) and source.list_entries:
        config.refuse(["no_shuffle"], "on a .lst file, which is packed in its own order")
    elif not config.no_shuffle:
        random.Random(SHUFFLE_SEED).shuffle(order)
    parts = [
        Part(prefix + end, source, indexes, names, config.labels) for end, indexes in _divide(config, order)
    ]
    for part in parts:
        if not part.indexes:
            raise InputError(
                f"{part.stem} would get none of the {len(source):,} images. Change the ratios or --chunks."
            )
    return parts
