"""Images that are files in a folder, and the layout with one subfolder per class."""

import errno
import os
import stat
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paceline.data.classlist import class_name
from paceline.data.decode import heic_formats
from paceline.data.source import Source, counts_text
from paceline.errors import InputError

IMAGE_EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic .heif".split()  # noqa: SIM905
)
# Left by operating systems, archivers and network drives, beside everything that starts with a dot.
CLUTTER = frozenset(
    ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found")
) | {"thumbs.db", "desktop.ini"}
SPLIT_NAMES = frozenset(("train", "training", "val", "valid", "validation", "test", "testing"))
MAX_FILE_BYTES = 2**29 - 2**16
# A network disk lists many folders at once as quickly as one.
LISTERS = 16
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_clutter(entry.name)]
    return sorted(visible, key=lambda entry: class_name(entry.name))


def _files(entry: os.DirEntry[str], prefix: str, above: frozenset[str]) -> Iterator[str]:
    """The files at any depth, following links except those that lead back up."""
    if not entry.is_dir():
        yield prefix + entry.name
    elif (real := os.path.realpath(entry.path)) not in above:
        above |= {real}
        for inner in _entries(entry.path):
            yield from _files(inner, f"{prefix}{entry.name}/", above)


def list_files(path: str) -> tuple[list[str], list[str]]:
    """The folder's subfolders, and its files at any depth as relative paths with forward slashes."""
    entries, above = _entries(path), frozenset([os.path.realpath(path)])
    folders = [entry for entry in entries if entry.is_dir()]
    files = [entry.name for entry in entries if not entry.is_dir()]
    with ThreadPoolExecutor(LISTERS) as pool:
        for found in pool.map(lambda folder: list(_files(folder, "", above)), folders):
            files += found
    return [folder.name for folder in folders], files


def kind_of(file: str) -> str:
    """How a file that is no image is counted."""
    return extension(file) or "without an extension"


class Files(Source):
    def __init__(
        self,
        path: str,
        files: list[str],
        labels: Sequence[int] | np.ndarray,
        class_names: Sequence[str] | None,
        ignored: Counter[str],
    ) -> None:
        self.path, self.class_names, self.ignored = path, class_names, ignored
        self.labels = np.asarray(labels, np.int32)
        self._root, self._files = os.path.join(path, ""), files
        # A missing extra is better told now than at some step of the first epoch.
        if any(file[-5:].lower() in (".heic", ".heif") for file in files):
            heic_formats()

    def read(self, index: int) -> bytes:
        # Each system call hands the GIL over, and `open().read()` makes twice as many.
        descriptor = os.open(self._root + self._files[index], _READING)
        try:
            status = os.fstat(descriptor)
            if status.st_size > MAX_FILE_BYTES or not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EFBIG, "it is not a file of under 512 MiB")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)

    def describe(self, index: int) -> str:
        return self._root + self._files[index]

    def name(self, index: int) -> str:
        return self._files[index]

    def keys(self) -> np.ndarray:
        names = (class_name(file).encode(errors="replace") for file in self._files)
        return np.fromiter(map(zlib.crc32, names), np.uint32, len(self))


def open_class_folders(
    path: str, every_folder: bool = False, extensions: frozenset[str] = IMAGE_EXTENSIONS
) -> Files:
    """Classes are numbered in the sorted order of their names, empty folders included.

    With `every_folder`, each folder that holds images is a class, at any depth, as for `im2rec.py --recursive`.
    """
    folders, found = list_files(path)
    files, ignored = [], Counter[str]()
    for file in found:
        if extension(file) not in extensions:
            ignored[kind_of(file)] += 1
        elif "/" in file:
            files.append(file)
        else:
            ignored["outside a class folder"] += 1
    if not files:
        raise InputError(_why_empty(path, ignored))
    owners = [file.rpartition("/")[0] if every_folder else file.partition("/")[0] for file in files]
    if every_folder:
        folders = sorted(set(owners), key=lambda folder: folder.split("/"))
    elif len(splits := [name for name in set(owners) if name.lower() in SPLIT_NAMES]) > 1:
        raise InputError(
            f"{path} holds the folders {' and '.join(sorted(splits))}, which are parts of a data set and not "
            f"classes. Give one of them, such as {os.path.join(path, max(splits, key=owners.count))}."
        )
    names = [class_name(folder) for folder in folders]
    [(name, times)] = Counter(names).most_common(1)
    if times > 1:
        raise InputError(
            f"{path} has {times} folders named '{name}' but for spaces or accents. Merge or rename them."
        )
    number = {folder: label for label, folder in enumerate(folders)}
    return Files(path, files, [number[owner] for owner in owners], names, ignored)


def _why_empty(path: str, ignored: Counter[str]) -> str:
    others = f" (ignored files: {counts_text(ignored)})" if ignored else ""
    remedy = (
        f"Put each class in a subfolder, as in {os.path.join(path, 'cat', '1.jpg')}, or give a label file."
    )
    for kind in ignored.keys() & {".rec", ".tar", ".parquet"}:
        # Taking them all would mix the training and test files that such folders hold.
        remedy = (
            f"To read its {kind} files, name them or give a pattern: '{os.path.join(path, 'train*' + kind)}'."
        )
    return f"{path} has no images in class folders{others}. {remedy}"
