"""Everything that the user's shell decides about a job, in a form that can move to another host."""

import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import __version__
from paceline.config.launch import TRAIN_RESTARTS, LaunchOptions
from paceline.errors import InputError
from paceline.launch.hosts import Host
from paceline.launch.placement import Placement, place

# Sent to hosts that don't set them themselves. Nothing here is a secret or names a host's devices.
FORWARDED = re.compile(
    r"OMP_NUM_THREADS|KMP_AFFINITY|LD_LIBRARY_PATH|PYTHONPATH|(TORCH_)?NCCL_\w+|TORCH_LOGS"
)
RESERVED = re.compile(r"(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)")


@dataclass(frozen=True)
class Job:
    options: LaunchOptions
    launcher: str
    hosts: list[Host]
    """Empty until a queue has granted them."""
    commands: dict[str, list[str]]
    """By role. One word is shell code."""
    variables: dict[str, dict[str, str]] = dataclasses.field(repr=False)
    """By role. The values may be secrets."""
    defaults: dict[str, str]
    folder: str
    log_dir: str
    python: str
    name: str = ""
    """Stays the same through restarts and requeueing, and names a run folder that the user didn't."""
    typed: list[str] = dataclasses.field(default_factory=list)
    """The words after `paceline launch`, without the values of variables."""
    placed: Placement | None = None
    """Set by a restart."""
    version: str = __version__

    @property
    def saves(self) -> bool:
        """Whether the command is `paceline train`, which saves on a signal and goes on when run again."""
        return bool(re.search(r"\bpaceline\s+train\b", " ".join(self.commands["worker"])))

    @property
    def max_restarts(self) -> int:
        asked = self.options.max_restarts
        return TRAIN_RESTARTS * self.saves if asked is None else asked

    def placement(self) -> Placement:
        return self.placed or place(self.hosts, self.options.num_workers, self.options.num_servers)

    def roles(self) -> dict[str, list[Host]]:
        """The host of each worker, and of each server that is a process."""
        placement = self.placement()
        return {"worker": placement.workers, "server": [] if placement.folded else placement.servers}

    def busy_hosts(self) -> list[Host]:
        """The hosts that need an agent. Worker 0's comes first."""
        return list(dict.fromkeys(host for hosts in self.roles().values() for host in hosts))

    def log_path(self) -> Path:
        return Path(os.path.expanduser(self.log_dir)).absolute()

    def make_log_dir(self) -> Path:
        try:
            os.makedirs(self.log_path(), exist_ok=True)
            if not os.access(self.log_path(), os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise InputError(
                f"can't keep logs in {self.log_dir}: {error.strerror}. Give --log-dir."
            ) from None
        return self.log_path()

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> "Job":
        fields = json.loads(text)
        if fields["version"] != __version__:
            raise InputError(
                f"the job was launched with Paceline {fields['version']}, but this host has {__version__}:"
                " install the same version on both"
            )
        options: dict[str, Any] = {
            name: tuple(v) if isinstance(v, list) else v for name, v in fields["options"].items()
        }
        hosts = [Host(**host) for host in fields["hosts"]]
        return Job(**{**fields, "options": LaunchOptions(**options), "hosts": hosts})


def parse_variables(
    flag: str, items: Sequence[str], environ: Mapping[str, str], remote: bool
) -> dict[str, str]:
    """NAME takes its value from `environ`; NAME=VALUE and NAME:VALUE bring their own."""
    variables = {}
    for item in items:
        match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)(?:[:=](.*))?", item, re.DOTALL)
        if not match:
            # The item is not repeated, as it may be a secret.
            raise InputError(f"{flag} takes NAME, NAME=VALUE or NAME:VALUE, with a variable's name in front")
        name, value = match.groups()
        if RESERVED.fullmatch(name):
            raise InputError(
                f"{flag} {name}: the launcher sets this itself (see --interface and --port-range)"
            )
        if value is None and name == "CUDA_VISIBLE_DEVICES" and remote:
            raise InputError(
                f"{flag} {name}: this host's GPUs mean nothing on another. Write gpus=LIST after a host in"
                f" the hostfile, or {name}=LIST for the same GPUs on all."
            )
        if value is None and name not in environ:
            raise InputError(
                f"{flag} {name}: no such variable is set here. Export it, or write {name}=VALUE."
            )
        variables[name] = environ[name] if value is None else value
    return variables


def _without_secrets(word: str, options: LaunchOptions) -> str:
    for item in (*options.env, *options.env_worker, *options.env_server):
        if word == item or word.endswith(f"={item}"):
            return word.removesuffix(item) + re.sub(r"([:=]).*", r"\1...", item, flags=re.DOTALL)
    return word


def describe_job(
    options: LaunchOptions, command: Sequence[str], launcher: str, hosts: list[Host], argv: Sequence[str] = ()
) -> Job:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    remote = launcher != "local"
    common = parse_variables("--env", options.env, os.environ, remote)
    own = {"worker": options.env_worker, "server": options.env_server}
    return Job(
        options=options,
        launcher=launcher,
        hosts=hosts,
        commands={"worker": list(command), "server": ["paceline.kv.server"]},
        variables={
            role: common | parse_variables(f"--env-{role}", own[role], os.environ, remote) for role in own
        },
        defaults={name: value for name, value in os.environ.items() if FORWARDED.fullmatch(name)},
        folder=options.sync_dst_dir or os.getcwd(),
        log_dir=options.log_dir or f"runs/launch-{name}",
        name=name,
        typed=[_without_secrets(word, options) for word in argv],
        python=options.python or sys.executable,
    )


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, from its first byte on."""
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
