"""Where this process stands in its job, as the environment tells it."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.errors import InputError

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Placement:
    """torchrun's variables count tasks. A task is one process, or a worker that started device processes."""

    task: int
    tasks: int
    # This process among those that its task started.
    device: int
    devices: int
    # The task among those of its worker.
    local_task: int
    local_tasks: int
    # None where the tasks of one host are one worker.
    worker: int | None
    host: str
    master: str
    port: int

    @property
    def alone(self) -> bool:
        return self.tasks * self.devices == 1

    @property
    def local_rank(self) -> int:
        return self.local_task * self.devices + self.device


def read_placement(environ: Mapping[str, str] = os.environ) -> Placement:
    def number(name: str, default: int, below: int = 2**20) -> int:
        text = environ.get(name, str(default))
        if not text.isdecimal() or int(text) >= below:
            raise InputError(f"the variable {name} is '{text}', but must be a number under {below}.")
        return int(text)

    tasks = number("WORLD_SIZE", 1)
    if tasks > 1 and not environ.get("MASTER_ADDR"):
        raise InputError("a job on several nodes needs MASTER_ADDR: set it to node 0's name or address.")
    if tasks > 1 and "RANK" not in environ:
        raise InputError(f"WORLD_SIZE is {tasks} but RANK is not set. Set both, or neither.")
    return Placement(
        task=number("RANK", 0, tasks),
        tasks=tasks,
        device=number("PACELINE_DEVICE", 0),
        devices=number("PACELINE_DEVICES", 1),
        local_task=number("LOCAL_RANK", 0),
        local_tasks=number("LOCAL_WORLD_SIZE", 1),
        worker=number("GROUP_RANK", 0) if "GROUP_RANK" in environ else None,
        host=environ.get("PACELINE_HOST") or socket.gethostname(),
        master=environ.get("MASTER_ADDR", "localhost"),
        port=number("MASTER_PORT", DEFAULT_PORT, 2**16),
    )
