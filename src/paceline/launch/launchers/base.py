"""What a launcher has to say. Its one job is to start an agent on each host; the rest is shared."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from paceline.config.launch import LaunchOptions
from paceline.launch.callback import TICKET_VARIABLE
from paceline.launch.hosts import Host
from paceline.launch.job import Job


@dataclass(frozen=True)
class Start:
    """A command that starts the agents of `hosts`."""

    command: list[str]
    hosts: Sequence[Host]
    piped: bool = False
    """The one agent talks over the command's standard input and output. Otherwise agents call back."""
    script: str = ""
    """What to write to the command's standard input first."""
    environment: Mapping[str, str] = field(default_factory=dict)


class Launcher(ABC):
    queue_options: ClassVar[tuple[str, ...]] = ()
    """The fields of QueueOptions that it acts on, outside an allocation."""
    start_timeout_s: ClassVar[float] = 45
    quiet: ClassVar[bool] = True
    """Its commands print only what is worth showing."""

    def allocation(self, environ: Mapping[str, str]) -> list[Host] | None:
        """The hosts of the surrounding job, if this process runs inside one of this launcher's."""
        return None

    def seconds_left(self, environ: Mapping[str, str]) -> float | None:
        """What remains of the surrounding job's wall time, if that can be known."""
        return None

    @abstractmethod
    def starts(self, job: Job) -> list[Start]:
        """The commands for `job.busy_hosts()`. Runs none of them."""

    def deliver(self, job: Job, ticket: str, cleanup: contextlib.ExitStack) -> dict[str, str]:
        """Put the ticket where agents that call back will find it. Returns variables for the commands."""
        return {TICKET_VARIABLE: ticket}

    def overhear(self, line: str, cleanup: contextlib.ExitStack) -> None:
        """See a line that one of the commands has printed."""
        return None


class BatchLauncher(Launcher):
    """A launcher with a queue, to which a job goes from outside an allocation."""

    queue_options: ClassVar[tuple[str, ...]] = (
        "queue",
        "walltime",
        "gpus_per_node",
        "cores_per_node",
        "scheduler_option",
    )
    directive: ClassVar[str]
    cancel_command: ClassVar[str]

    @abstractmethod
    def requests(self, options: LaunchOptions, nodes: int) -> list[str]:
        """The batch script's options."""

    @abstractmethod
    def submit_command(self, log: Path) -> list[str]:
        """The words before the script's name. They run in the folder of `log`, the scheduler's own output."""

    @abstractmethod
    def has_ended(self, job_id: str) -> bool:
        """Whether the queue is sure that the job is over. A scheduler that doesn't answer is not."""

    def was_cancelled(self, environ: Mapping[str, str], guess: bool) -> bool:
        """Whether a user is ending the surrounding job. `guess` is what its signals suggest."""
        return guess

    def retire(self, environ: Mapping[str, str]) -> None:
        """The surrounding job has a successor, so the queue must not run it again."""


def parse_clock(text: str) -> int | None:
    """The seconds in [[days-]hours:]minutes:seconds."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())
    return (
        sum(int(n) * unit for n, unit in zip(match.groups("0"), (86400, 3600, 60, 1), strict=True))
        if match
        else None
    )


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
