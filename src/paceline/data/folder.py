"""A folder with one subfolder of images per class."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.data.classlist import class_name
from paceline.errors import InputError

IMAGE_EXTENSIONS = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
)
# Left by operating systems, archivers and network drives, beside everything that starts with a dot.
CLUTTER = frozenset(
    ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini")
)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in CLUTTER]
    return sorted(visible, key=lambda entry: class_name(entry.name))


def _files(folder: str, above: frozenset[str]) -> Iterator[str]:
    """The files at any depth, following links except those that lead back up."""
    real = os.path.realpath(folder)
    if real not in above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from _files(entry.path, above | {real})
            else:
                yield entry.path


class ClassFolders:
    """Classes are numbered in the sorted order of their names, empty folders included."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._root = os.path.join(path, "")
        entries = _entries(self._root)
        folders = [entry for entry in entries if entry.is_dir()]
        self.class_names: Sequence[str] | None = [class_name(folder.name) for folder in folders]
        self.ignored = Counter("outside a class folder" for entry in entries if not entry.is_dir())
        self._files: list[str] = []
        labels: list[int] = []
        for label, folder in enumerate(folders):
            for file in _files(folder.path, frozenset([os.path.realpath(path)])):
                extension = os.path.splitext(file)[1].lower()
                if extension in IMAGE_EXTENSIONS:
                    self._files.append(file.removeprefix(self._root))
                    labels.append(label)
                else:
                    self.ignored[extension or "without an extension"] += 1
        if not labels:
            others = f" (ignored files: {self.ignored_text()})" if self.ignored else ""
            raise InputError(
                f"{path} has no images in class folders{others}. "
                f"Put each class in a subfolder, as in {os.path.join(path, 'cat', '1.jpg')}."
            )
        self.labels = np.array(labels, np.int32)

    def ignored_text(self) -> str:
        return ", ".join(f"{count:,} {kind}" for kind, count in self.ignored.most_common())

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> bytes:
        with open(self.describe(index), "rb", buffering=0) as file:
            return file.read()

    def describe(self, index: int) -> str:
        return self._root + self._files[index]

    def identity(self) -> bytes:
        return class_name("\n".join(self._files)).replace(os.sep, "/").encode(errors="replace")
