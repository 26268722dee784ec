"""A Chrome trace of a process's first batches."""

from pathlib import Path

import torch

from paceline.errors import InputError
from paceline.files import atomic

# A trace grows by megabytes a batch.
PROFILED_BATCHES = 10


class Profiler:
    def __init__(self, suffix: str, rank: int, size: int) -> None:
        path = Path(suffix)
        self.path = path.with_name(f"rank{rank}_{path.name}") if size > 1 else path
        if self.path.exists():
            raise InputError(f"{self.path} exists, and a profile would overwrite it. Choose another name.")
        self._profile = torch.profiler.profile(record_shapes=True)
        self._left = 0

    def start(self) -> None:
        self._profile.start()
        self._left = PROFILED_BATCHES

    def note_batch(self) -> None:
        if self._left == 1:
            self.stop()
        self._left = max(0, self._left - 1)

    def stop(self) -> None:
        if self._left:
            self._left = 0
            self._profile.stop()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(self.path) as partial:
                self._profile.export_chrome_trace(str(partial))
