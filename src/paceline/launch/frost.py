"""Noticing a process that has been stopped, as by SIGSTOP, while its host and its agent live on."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import psutil

LOOK_EVERY_S = 1.0


class Frost:
    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._looked_at = time.monotonic()
        # Counting looks, not the clock, forgives a scheduler that suspends the whole job, agent and all.
        self._looks: dict[int, int] = {}

    def find(self, roots: Sequence[int]) -> Iterator[int]:
        """The positions of the process trees in which something has now been stopped for too long."""
        if time.monotonic() < self._looked_at + LOOK_EVERY_S:
            return
        self._looked_at = time.monotonic()
        for position, root in enumerate(roots):
            self._looks[root] = self._looks.get(root, 0) + 1 if _has_stopped_process(root) else 0
            if self._looks[root] == round(self._patience_s / LOOK_EVERY_S):
                yield position


def _has_stopped_process(root: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(p.status() == psutil.STATUS_STOPPED for p in psutil.Process(root).children(recursive=True))
    return False
