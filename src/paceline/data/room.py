"""Where Paceline may keep things, and how much memory and disk it may take for them."""

import contextlib
import getpass
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from paceline.errors import InputError

GIB = 2**30


def size_text(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def cache_folder(name: str) -> Path:
    """A writable folder in the user's cache, or else among the temporary files."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "paceline")
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    for root in (home, Path(tempfile.gettempdir(), f"paceline-{user}")):
        with contextlib.suppress(OSError):
            root.mkdir(0o700, parents=True, exist_ok=True)
            # In a shared folder, somebody else may have made it first.
            if root == home or isinstance(user, str) or root.lstat().st_uid == user:
                (root / name).mkdir(exist_ok=True)
                if os.access(root / name, os.W_OK):
                    return root / name
    raise InputError(f"can't write to {home}. Set XDG_CACHE_HOME to a folder that can be written.")


def memory_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit that a container or a batch system has put on this process's memory."""
    limits = []
    if os.environ.get("SLURM_MEM_PER_NODE", "0").lstrip("0").isdecimal():
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20)
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / mount / level / name).read_text()))
    return min(limits, default=None)


def spare_memory(processes: int) -> int:
    """Half of what is free to a job with so many processes like this one. Training needs the other half."""
    free = psutil.virtual_memory().available
    if (limit := memory_limit()) is not None:
        free = min(free, limit - processes * psutil.Process().memory_info().rss)
    return max(0, free // 2)


def spare_disk(folder: Path) -> int:
    """The free space beyond a reserve: a tenth of the disk, or 20 GiB if that is less."""
    usage = shutil.disk_usage(folder)
    return max(0, usage.free - min(usage.total // 10, 20 * GIB))


def is_in_memory(folder: Path) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")
