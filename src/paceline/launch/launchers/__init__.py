"""The launchers by name, and the choice of one and of its hosts."""

import dataclasses
import os

from paceline.config.launch import LaunchOptions
from paceline.config.options import flag
from paceline.errors import InputError
from paceline.launch.hosts import Host, read_hostfile
from paceline.launch.launchers.base import BatchLauncher, Launcher
from paceline.launch.launchers.local import Local
from paceline.launch.launchers.mpi import Mpi
from paceline.launch.launchers.pbs import Pbs
from paceline.launch.launchers.sge import GridEngine
from paceline.launch.launchers.slurm import Slurm
from paceline.launch.launchers.ssh import Ssh
from paceline.launch.launchers.yarn import Yarn

# Slurm comes before PBS because its Torque wrappers set PBS's variables too.
LAUNCHERS: dict[str, type[Launcher]] = {
    "local": Local,
    "ssh": Ssh,
    "mpi": Mpi,
    "slurm": Slurm,
    "sge": GridEngine,
    "pbs": Pbs,
    "yarn": Yarn,
}


def surrounding_allocation() -> tuple[str, list[Host]] | None:
    for name, launcher in LAUNCHERS.items():
        if hosts := launcher().allocation(os.environ):
            return name, hosts
    return None


def choose(options: LaunchOptions) -> tuple[str, list[Host]]:
    """The launcher's name and the hosts, of which there are none yet if the job has to be queued."""
    listed = read_hostfile(options.hostfile) if options.hostfile is not None else []
    around = surrounding_allocation() if options.launcher in (None, "ssh", "mpi") else None
    name = options.launcher or (around[0] if around else "ssh" if listed else "local")
    launcher = LAUNCHERS[name]()
    granted = launcher.allocation(os.environ)
    check_options(options, name, inside=bool(granted))
    if granted:
        return name, [granted_as(host, granted) for host in listed] or granted
    if name in ("ssh", "mpi"):
        hosts = listed or (around[1] if around else [Host("localhost")] if name == "mpi" else [])
        if not hosts:
            raise InputError("--launcher ssh needs a hostfile: give -H FILE, with a host on each line")
        if name == "mpi" and (odd := [host for host in hosts if host.user or host.port]):
            raise InputError(
                f"mpirun takes plain host names, not {odd[0].login}:"
                f" write counts as slots=N, and put users and ports into ~/.ssh/config"
            )
        return name, hosts
    if listed:
        raise InputError(
            f"--launcher {name} doesn't take its hosts from a hostfile: leave out -H, or use --launcher ssh"
        )
    if options.num_workers is None:
        raise InputError("say how many workers to start, with -n")
    if name == "yarn":
        return name, [Host(f"container{index}") for index in range(options.num_workers)]
    return name, [] if isinstance(launcher, BatchLauncher) else [Host("localhost")]


def granted_as(host: Host, granted: list[Host]) -> Host:
    """A hostfile's entry under the name that the allocation has for it."""
    for other in granted:
        if other.is_named(host.name):
            return dataclasses.replace(host, name=other.name)
    raise InputError(
        f"{host.name} is in the hostfile but not in the surrounding allocation:"
        " leave out -H to use the allocation, or give --launcher ssh"
    )


def check_options(options: LaunchOptions, name: str, inside: bool) -> None:
    for field in options.given_queue_options():
        if inside:
            raise InputError(
                f"{flag(field)} is for submitting a job, but this is already inside a {name} job"
            )
        if field not in LAUNCHERS[name].queue_options:
            takers = [other for other, launcher in LAUNCHERS.items() if field in launcher.queue_options]
            raise InputError(f"{flag(field)} is for --launcher {' or '.join(takers)}, not {name}")
    if name == "yarn" and options.sync_dst_dir:
        raise InputError("--sync-dst-dir needs to know the hosts, but YARN picks them: use a shared folder")
    if options.ssh_config is not None:
        if name not in ("ssh", "pbs", "sge") and (name == "local" or not options.sync_dst_dir):
            raise InputError(
                f"--ssh-config has no use with --launcher {name}, for which Paceline runs no ssh"
            )
        if not os.path.isfile(options.ssh_config):
            raise InputError(f"--ssh-config: there is no file {options.ssh_config}")
