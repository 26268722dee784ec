"""The cache's storage: numbered slots of bytes, shared by the processes of a job on one host.

Its files have no name, so the system takes them back when the last process ends, however it ends, and no
later run can be served from them. Each process appends to a region of its own, which needs no lock between them.
"""

import contextlib
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from paceline.data.room import spare_disk

# A slot's row in the table: where its bytes start (0 while it is empty), their number, and these many of the owner's.
FACTS = 4
SLOT_BYTES = 8 * (2 + FACTS)
ALIGNMENT = 64
MADV_POPULATE_READ = 22
DISK_CHECK_BYTES = 2**26
# The process, and for each file its descriptor, device and inode.
Address = tuple[int, list[tuple[int, int, int]]]


def _nameless(size: int, folder: Path | None) -> IO[bytes]:
    # Unlike a file in /dev/shm, which containers keep small, a memfd is limited only by memory.
    if folder is None and hasattr(os, "memfd_create"):
        file: IO[bytes] = open(os.memfd_create("paceline-cache"), "r+b", buffering=0)  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile(buffering=0, prefix="paceline-cache", dir=folder)  # noqa: SIM115
    file.truncate(size)
    return file


class Store:
    """In memory if `folder` is None. Constructing one raises OSError if the system refuses."""

    def __init__(self, files: Sequence[IO[bytes]], folder: Path | None, part: int, parts: int) -> None:
        self._files, self._folder = files, folder
        table, self._bytes = (mmap.mmap(file.fileno(), 0) for file in files)
        self._table = np.frombuffer(table, np.int64).reshape(-1, 2 + FACTS)
        region = (len(self._bytes) - ALIGNMENT) // parts // ALIGNMENT * ALIGNMENT
        self._next = self._checked_to = ALIGNMENT + part * region
        self._end = self._next + region
        self._lock = threading.Lock()

    @classmethod
    def create(cls, slots: int, capacity: int, folder: Path | None, parts: int = 1) -> "Store":
        return cls(
            [_nameless(slots * SLOT_BYTES, None), _nameless(ALIGNMENT + capacity, folder)], folder, 0, parts
        )

    def address(self) -> Address:
        statuses = {file.fileno(): os.fstat(file.fileno()) for file in self._files}
        return os.getpid(), [(number, status.st_dev, status.st_ino) for number, status in statuses.items()]

    @classmethod
    def attach(cls, address: Address, folder: Path | None, part: int, parts: int) -> "Store":
        files = []
        for descriptor, device, inode in address[1]:
            path = f"/proc/{address[0]}/fd/{descriptor}"
            # In another container, the same number is another process.
            if ((status := os.stat(path)).st_dev, status.st_ino) != (device, inode):
                raise FileNotFoundError(path)
            files.append(open(path, "r+b", buffering=0))  # noqa: SIM115
        return cls(files, folder, part, parts)

    @property
    def is_full(self) -> bool:
        return self._next >= self._end

    def look_up(self, slot: int) -> list[int]:
        return self._table[slot].tolist()

    def array(self, start: int, shape: tuple[int, int, int]) -> np.ndarray:
        """A view, so only the rows that a crop touches are read."""
        return np.ndarray(shape, np.uint8, self._bytes, start)

    def read(self, start: int, size: int) -> bytes:
        # Copying from the map would hold the GIL while it waits for the disk.
        if self._folder and hasattr(os, "pread"):
            return os.pread(self._files[1].fileno(), size, start)
        return self._bytes[start : start + size]

    def _claim(self, size: int) -> int | None:
        with self._lock:
            start = self._next
            self._next += size + -size % ALIGNMENT
            if self._folder and self._checked_to < self._next <= self._end:
                # Other programs fill the disk too.
                self._checked_to = self._next + DISK_CHECK_BYTES
                if spare_disk(self._folder) < size:
                    self._end = 0
            return start if self._next <= self._end else None

    def put(self, slot: int, content: bytes | np.ndarray, facts: tuple[int, int, int, int]) -> None:
        """Keep the content if there is room. Whoever else fills this slot must give the same."""
        data = memoryview(content if isinstance(content, bytes) else np.ascontiguousarray(content).data).cast(
            "B"
        )
        try:
            if (start := self._claim(len(data))) is None:
                return
            # Through the map, a full disk would be a fatal signal and not an error.
            if not hasattr(os, "pwrite"):
                self._bytes[start : start + len(data)] = data
            elif os.pwrite(self._files[1].fileno(), data, start) < len(data):
                raise OSError
        except OSError:
            self._end = 0
            return
        if not self._folder and sys.platform == "linux":
            # Mapping the pages in one call costs less than the faults of reading them later.
            with contextlib.suppress(OSError):
                self._bytes.madvise(MADV_POPULATE_READ, start - start % mmap.PAGESIZE, len(data))
        self._table[slot, 1:] = (len(data), *facts)
        # Last, and in one word: it is what tells the readers that the rest is there.
        self._table[slot, 0] = start
