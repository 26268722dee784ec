"""What a host has: its identity, versions, cores and GPUs, and each worker's share of them."""

import functools
import importlib.util
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping

from paceline import __version__

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"


def identity(addresses: Mapping[str, str]) -> str:
    """The same text for two agents on one machine, however the hostfile names it."""
    return " ".join([socket.gethostname(), *sorted(addresses)])


def versions() -> dict[str, str]:
    return {"Paceline": __version__, "Python": "{}.{}".format(*sys.version_info), "torch": torch_version()}


def torch_version() -> str:
    """Read from torch's files, since importing it takes seconds. The build's suffix is left off."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return "(none)"
    with open(os.path.join(os.path.dirname(spec.origin), "version.py"), encoding="utf-8") as file:
        match = re.search(r"__version__ = ['\"]([^'\"+]+)", file.read())
    return match[1] if match else "(unknown)"


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them: by index or by UUID."""
    if GPU_VARIABLE in environ:
        return [name.strip() for name in environ[GPU_VARIABLE].split(",") if name.strip()]
    return installed_gpus()


@functools.cache
def installed_gpus() -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=15).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^GPU \d+:.*\(UUID: (GPU-[\w-]+)\)", listing, re.MULTILINE)


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` things. With too few to go round, parts share one."""
    if total < parts:
        return range(index % total, index % total + 1)
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))
