"""The options of `paceline launch` and `paceline doctor`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paceline.config.options import (
    PATH,
    SWITCH,
    Kind,
    choice,
    flag,
    integer,
    number,
    option,
    options_of,
    parse_flags,
)
from paceline.errors import InputError

MAX_PROCESSES = 4096
TRAIN_RESTARTS = 10
REFUSED = {"--p3": "Paceline has no such transport, and exchanges gradients during the backward pass anyway"}


def matching(metavar: str, pattern: str, expected: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"expected {expected}")
        return text

    return Kind(metavar, parse)


def repeatable(kind: Kind) -> Kind:
    return Kind(kind.metavar, lambda text: (kind.parse(text),))


def _port_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})[-:]([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError("expected the lowest and the highest port, such as 29500-29599")
    return int(match[1]), int(match[2])


def _seconds(text: str) -> int:
    # Two fields are minutes and seconds to the schedulers, and hours and minutes to most people.
    match = re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    if not (total := ((days * 24 + hours) * 60 + minutes) * 60 + seconds):
        raise ValueError("expected hours, minutes and seconds, such as 08:00:00")
    return total


# A leading ~ is left for each host to expand.
REMOTE_PATH = matching("PATH", ".+", "a path")
# These go into the lines of a batch script.
PLAIN_NAME = matching("NAME", r"[\w@*][\w.@,*-]*", "a plain name")
ONE_LINE_OPTION = matching("OPTION", r"-[^\x00-\x1f]+", "one line that starts with a dash")
# Checked later, by code that never repeats the value, which may be a secret.
VARIABLES = repeatable(Kind("NAME[=VALUE]", str))
PATTERNS = repeatable(Kind("PATTERN", str))
SECONDS = number(1, 7 * 86400)


@dataclass(frozen=True)
class HostOptions:
    """Hosts."""

    hostfile: str | None = option(
        None,
        PATH,
        "A file with a host per line: name, user@name, name:port or node[01-04], then slots=N or gpus=LIST.",
        aliases=("-H",),
    )
    launcher: str | None = option(
        None,
        choice("local", "ssh", "mpi", "slurm", "sge", "pbs", "yarn"),
        "What starts the hosts' agents.",
        auto="the surrounding allocation's, else ssh with a hostfile, else local",
    )
    python: str | None = option(
        None, REMOTE_PATH, "The hosts' interpreter, with Paceline installed.", auto="the path of this one"
    )
    setup: str | None = option(
        None, Kind("CODE", str), "Shell code that each host runs first, such as 'module load cuda'."
    )
    env: tuple[str, ...] = option(
        (), VARIABLES, "A variable for every process. NAME alone forwards its value from here. Repeatable."
    )
    ssh_config: str | None = option(None, PATH, "A file to use in place of ~/.ssh/config.")
    interface: str | None = option(
        None,
        Kind("LIST", str),
        "The network to use, as names or subnets with commas between: ib0, 'en*' or 10.1.0.0/16.",
        auto="the fastest that connects all hosts",
    )
    port_range: tuple[int, int] | None = option(
        None,
        Kind("LOW-HIGH", _port_range),
        "The ports that a firewall leaves open for the launcher and MASTER_PORT.",
        auto="any free ones",
    )
    allow_public_address: bool = option(
        False,
        SWITCH,
        "Let workers talk over public addresses, though PyTorch neither authenticates nor encrypts.",
        auto="off",
    )
    start_timeout: float | None = option(
        None,
        SECONDS,
        "The seconds that a host may take to log in and run --setup.",
        auto="45, or 3600 on YARN",
    )
    heartbeat_timeout: float = option(
        20,
        SECONDS,
        "After this many seconds of silence, the launcher gives up a host, and the host ends its processes.",
    )


@dataclass(frozen=True)
class QueueOptions:
    """Submitting, from outside an allocation."""

    queue: str | None = option(None, PLAIN_NAME, "The queue or partition to submit to.")
    walltime: int | None = option(None, Kind("HH:MM:SS", _seconds), "The time limit to ask for.")
    gpus_per_node: int | None = option(None, integer(0, 1024), "The GPUs to ask for on each node.")
    cores_per_node: int | None = option(None, integer(1, 65536), "The cores to ask for on each node.")
    parallel_environment: str | None = option(
        None, PLAIN_NAME, "Grid Engine's parallel environment.", auto="mpi"
    )
    scheduler_option: tuple[str, ...] = option(
        (),
        repeatable(ONE_LINE_OPTION),
        "An option in the scheduler's own words, such as --mem=64G or '-A project'. Repeatable.",
    )

    def given_queue_options(self) -> list[str]:
        return [name for name in options_of(QueueOptions) if getattr(self, name) not in (None, ())]


@dataclass(frozen=True)
class JobOptions:
    """The job."""

    num_workers: int | None = option(
        None,
        integer(1, MAX_PROCESSES),
        "How many workers to start.",
        aliases=("-n",),
        auto="one per host of the hostfile or allocation",
    )
    num_servers: int | None = option(
        None,
        integer(0, MAX_PROCESSES),
        "How many parameter servers. Without spare hosts they are folded into the workers.",
        aliases=("-s",),
        auto="one per worker",
    )
    ranks_per_worker: int = option(
        1,
        integer(1, MAX_PROCESSES),
        "How many copies of the command each worker starts, for a script written for torchrun.",
        aliases=("-g",),
    )
    max_restarts: int | None = option(
        None,
        integer(0, 10**6),
        "How often to start again, on the hosts that remain, after a process or host is lost.",
        auto=f"{TRAIN_RESTARTS} for paceline train, else 0",
    )
    min_workers: int | None = option(
        None, integer(1, MAX_PROCESSES), "The fewest workers to start again with.", auto="1"
    )
    env_worker: tuple[str, ...] = option((), VARIABLES, "Like --env, for workers only. NAME:VALUE works too.")
    env_server: tuple[str, ...] = option((), VARIABLES, "Like --env, for server processes only.")
    sync_dst_dir: str | None = option(
        None, REMOTE_PATH, "Copy the current folder to this one on every host, and run there."
    )
    sync_exclude: tuple[str, ...] = option(
        (), PATTERNS, "A name or path to leave out of the copy, such as '*.rec'. Repeatable."
    )
    sync_include: tuple[str, ...] = option(
        (), PATTERNS, "A name or path to copy though it is left out by default, such as .git. Repeatable."
    )
    log_dir: str | None = option(
        None, REMOTE_PATH, "Where to keep each worker's output.", auto="a new folder under runs/"
    )
    detach: bool = option(
        False, SWITCH, "Return at once, and print how to follow and stop the job.", auto="off"
    )
    dry_run: bool = option(
        False, SWITCH, "Print the placement, commands and batch script, and contact nobody.", auto="off"
    )
    json: bool = option(False, SWITCH, "Print the dry run as JSON.", auto="off")


@dataclass(frozen=True)
class LaunchOptions(JobOptions, HostOptions, QueueOptions):
    """Run a command on several workers. The command follows the options, as words or as one quoted string:
    paceline launch -n 2 -H hosts paceline train --data-train train.rec"""

    def __post_init__(self) -> None:
        needs = {"json": "dry_run", "sync_exclude": "sync_dst_dir", "sync_include": "sync_dst_dir"}
        for name, needed in needs.items():
            if getattr(self, name) and not getattr(self, needed):
                raise InputError(f"{flag(name)} would have no effect without {flag(needed)}")


@dataclass(frozen=True)
class DataChecks:
    """Data."""

    data: tuple[str, ...] = option(
        (),
        repeatable(REMOTE_PATH),
        "A file or folder that every host must be able to read. Repeatable.",
        aliases=("--data-train", "--data-val"),
    )


@dataclass(frozen=True)
class DoctorOptions(HostOptions, DataChecks):
    """Check each host's login, versions, devices, data paths and links. Without hosts, check this one."""


def split_command_line(
    config_class: type, argv: Sequence[str], command: str
) -> tuple[dict[str, Any], list[str]]:
    """The options that `argv` starts with, and the words that follow them."""
    switches = {flag(name) for name, spec in options_of(config_class).items() if spec.kind is SWITCH}
    values: dict[str, Any] = {}
    rest = list(argv)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word in REFUSED:
            raise InputError(f"{word}: {REFUSED[word]}. Leave it out.")
        attached = "=" in word or (not word.startswith("--") and len(word) > 2)
        if rest and not attached and word not in (*switches, "-h", "--help"):
            # Joined, a value may start with a dash, as a scheduler's option does.
            word = f"{word}={rest.pop(0)}"
        for name, value in parse_flags(config_class, [word], command).items():
            values[name] = values.get(name, ()) + value if getattr(config_class, name) == () else value
    return values, rest
