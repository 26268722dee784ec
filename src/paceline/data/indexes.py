"""Tables of where a file's images lie. Each is built once, kept in the user's cache, and mapped from there."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from paceline.data.order import derive_seed
from paceline.data.room import cache_folder
from paceline.errors import InputError
from paceline.files import atomic

FORMAT_VERSION = 1
# A negative size marks a RecordIO record in several parts. For `key`, see `Source.keys`.
ROW = np.dtype([("start", "<i8"), ("size", "<i4"), ("label", "<i4"), ("key", "<u4")])
UNUSED_DAYS = 30
MAPPED_BYTES = 2**22
# A file changed twice within a tick of the file system's clock would keep its stamp.
SETTLED_S = 0.05


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


@functools.cache
def _remove_unused(root: Path) -> None:
    for file in root.glob("*/*"):
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > UNUSED_DAYS * 86400:
                file.unlink()


@contextlib.contextmanager
def entry(paths: Sequence[str]) -> Iterator[Path]:
    """The stem for what is derived from these files as they are now. One process at a time holds it."""
    _remove_unused(root := cache_folder("indexes"))
    # Hosts that share a home folder may each have their own file at this path. The inode tells them apart.
    place = f"{derive_seed(os.stat(paths[0]).st_ino, *map(os.path.realpath, paths)):016x}"
    (folder := root / place[:2]).mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if abs(time.time() - max(map(os.path.getctime, paths))) < SETTLED_S:
            time.sleep(SETTLED_S)
        stem = f"{place}-v{FORMAT_VERSION}-{derive_seed(*map(_stamp, paths)):016x}"
        for old in folder.iterdir():
            with contextlib.suppress(OSError):
                if old.stem == stem:
                    os.utime(old)
                # The lock covers this folder, so a partial file was left by a killed process.
                elif old.name.startswith((place, ".")):
                    old.unlink()
        yield folder / stem


def load(stem: Path) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError, EOFError):
        path = stem.with_suffix(".npy")
        rows = np.load(path, mmap_mode="r", allow_pickle=False)
        # A map keeps a file open, which thousands of small shards can't afford.
        if rows.nbytes < MAPPED_BYTES:
            rows = np.array(rows)
        if rows.dtype == ROW and rows.ndim == 1:
            return np.asarray(rows)
    return None


def save(stem: Path, rows: np.ndarray) -> None:
    """A full disk only means that the table is built again next time."""
    with (
        contextlib.suppress(OSError),
        atomic(stem.with_suffix(".npy")) as partial,
        open(partial, "wb") as file,
    ):
        np.save(file, rows, allow_pickle=False)


def cached(paths: Sequence[str], build: Callable[[], np.ndarray]) -> np.ndarray:
    with contextlib.ExitStack() as held:
        try:
            stem = held.enter_context(entry(paths))
        except (InputError, OSError, NotImplementedError):
            return build()  # Nothing can be written or locked, which costs only time.
        if (rows := load(stem)) is None:
            save(stem, rows := build())
        return rows
