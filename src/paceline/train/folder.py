"""The run folder. Hosts may share one or each have their own; each distinct one has one rank as its keeper.

Every keeper writes the whole run, so with no shared disk any host may be lost.
"""

import contextlib
import json
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.launch.notes import tell_launcher
from paceline.models.saved import MODEL_NAME

RESULTS = ("config.toml", "metrics.jsonl", "summary.json", MODEL_NAME, "tensorboard", "checkpoints")
# On a restart, a host that was cut off may hold the lock until it notices.
RESTART_LOCK_WAIT_S = 40


def default_name(settings: str) -> str:
    """The launcher names a job once, so that its restarts find the same folder. A job may hold several runs."""
    if job := os.environ.get("PACELINE_JOB_NAME"):
        return f"runs/{job}-{zlib.crc32(settings.encode(errors='replace')):08x}"
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    def __init__(self, out: str, group: Group, settings: str) -> None:
        """Collective. Touches nothing yet."""
        default = group.on_first(lambda: default_name(settings))
        self.path = Path(out or default)
        self.checkpoints = self.path / "checkpoints"
        self.is_keeper = False
        self._group, self._is_default = group, not out
        self._lock: filelock.BaseFileLock | None = None
        self._taken = False

    def announce(self, step: int) -> None:
        """Tell the launcher how far the run has come, and where its files are."""
        if self.is_keeper:
            where = {
                "folder": str(self.path.absolute()),
                "out": str(self.path),
                "is_default": self._is_default,
            }
            tell_launcher("progress", where | {"step": step})

    def exists_anywhere(self) -> bool:
        return any(self._group.gather(os.path.isdir(self.path)))

    def take(self) -> None:
        """Make the folder, choose its keeper and lock it. Collective."""
        if self._taken:
            return
        group = self._group
        # Exclusive creation is atomic on network file systems too, where listings and locks may not be.
        claim = self.path / f".keeper-{group.on_first(lambda: secrets.token_hex(8))}"
        try:
            group.on_first(lambda: self._try_keeping(claim))
            group.on_each(lambda: self._try_keeping(claim))
        finally:
            if self.is_keeper:
                claim.unlink(missing_ok=True)
        group.on_each(self._acquire_lock)
        self._taken = True

    def _try_keeping(self, claim: Path) -> None:
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                claim.touch(exist_ok=False)
                self.is_keeper = True

    def _acquire_lock(self) -> None:
        if not self.is_keeper:
            return
        # The system drops the lock when its process dies, however that happens.
        self._lock = filelock.FileLock(self.path / ".lock")
        wait_s = RESTART_LOCK_WAIT_S if os.environ.get("PACELINE_RESTARTS", "0") != "0" else 0
        with self._writing():
            try:
                self._lock.acquire(timeout=wait_s)
            except filelock.Timeout:
                raise InputError(
                    f"another job is running in {self.path}. Stop it, or choose another --out."
                ) from None

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"can't write {error.filename}: {error.strerror}. Choose another --out."
            ) from None

    def require_no_results(self) -> None:
        """For a folder without a checkpoint to go on from."""
        for name in RESULTS if self.is_keeper else ():
            found = self.path / name
            if found.is_file() or any(found.glob("[!.]*")):
                raise InputError(
                    f"{self.path} already holds a run's {name}, and no checkpoint to go on from. "
                    "Choose another --out, or remove that folder."
                )

    def finished_at(self) -> int | None:
        """The step at which the run here finished, if it did."""
        with contextlib.suppress(OSError, ValueError):
            summary = json.loads((self.path / "summary.json").read_text())
            if summary["status"] == "finished" and (self.path / MODEL_NAME).exists():
                return summary["steps"]
        return None
