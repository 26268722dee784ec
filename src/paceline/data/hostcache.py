"""Decides where a host keeps its cache, and joins the host's processes to it."""

import contextlib
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.config.data import DataOptions
from paceline.data import room
from paceline.data.cache import Kept
from paceline.data.store import SLOT_BYTES, Store
from paceline.errors import InputError

# A larger set streams, in memory that stays flat, unless a cache is asked for.
MAX_AUTO_IMAGES = 2_000_000


class HostCache:
    """`gather` returns every rank's value. Constructing one and `provide` are collective."""

    def __init__(self, options: DataOptions, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        self._options, self._gather = options, gather
        places = gather(own := [socket.gethostname(), options.cache, options.cache_dir])
        self._sharers = [other for other, place in enumerate(places) if place == own]
        self._part = self._sharers.index(rank)
        self.processes = sum(place[0] == own[0] for place in places)
        self.memory = room.spare_memory(self.processes) * len(self._sharers) // self.processes
        self._disk_taken = 0

    def take_own_memory(self, size: int) -> bool:
        """Set memory aside for something that each process holds itself, if there is room."""
        fits = size * len(self._sharers) <= self.memory
        self.memory -= size * len(self._sharers) * fits
        return fits

    def _folder(self) -> Path:
        if not self._options.cache_dir:
            return room.cache_folder("images")
        try:
            (folder := Path(self._options.cache_dir)).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"can't use --cache-dir {self._options.cache_dir}: {error.strerror}.") from None
        return folder

    def _choose(self, kept: Kept, shrunk: bool) -> tuple[Path | None, int]:
        """The folder, or None for memory, and the bytes to be had there."""
        mode, memory = self._options.cache, max(0, self.memory - kept.slots * SLOT_BYTES)
        if mode == "ram" or (mode == "auto" and kept.estimate <= memory):
            return None, memory
        # Decoded originals are several times their files' size, and would come off a disk more slowly.
        if mode == "auto" and not shrunk and not self._options.cache_dir:
            return None, 0
        folder = self._folder()
        disk = max(0, room.spare_disk(folder) - self._disk_taken)
        disk = min(disk, memory) if room.is_in_memory(folder) else disk
        return (None, memory) if mode == "auto" and memory >= disk else (folder, disk if memory else 0)

    def provide(self, kept: Kept | None, shrunk: bool = False) -> str:
        """Give `kept` a store, if there is room. Returns words that say where it is."""
        parts, offer = len(self._sharers), None
        if kept and not self._part:
            folder, spare = self._choose(kept, shrunk)
            # Unused room costs nothing, and the estimate is only that.
            capacity = min(spare, 2 * kept.estimate + parts * 2**24)
            with contextlib.suppress(OSError):
                if capacity:
                    kept.store = Store.create(kept.slots, capacity, folder, parts)
                    offer = [kept.store.address(), folder and str(folder), capacity]
        offer = self._gather(offer)[self._sharers[0]]
        if not kept:
            return ""
        if not offer:
            return f"not kept, for lack of room for about {room.size_text(kept.estimate)}"
        address, folder, capacity = offer[0], Path(offer[1]) if offer[1] else None, offer[2]
        if self._part:
            try:
                kept.store = Store.attach(address, folder, self._part, parts)
            except OSError:
                # Only Linux can open another process's files. Elsewhere each keeps its own share.
                with contextlib.suppress(OSError):
                    kept.store = Store.create(kept.slots, capacity // parts, folder)
        on_disk = folder is not None and not room.is_in_memory(folder)
        self._disk_taken += capacity * on_disk
        self.memory -= kept.slots * SLOT_BYTES + capacity * (not on_disk)
        amount = "about" if kept.estimate <= capacity else f"{room.size_text(capacity)} of about"
        return f"{amount} {room.size_text(kept.estimate)} " + (
            f"on disk in {folder}" if folder else "in memory"
        )
