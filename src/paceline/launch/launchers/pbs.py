"""PBS Pro, OpenPBS and Torque: pbsdsh or else ssh inside a job, qsub outside."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from paceline.config.launch import LaunchOptions
from paceline.errors import InputError
from paceline.launch.bootstrap import agent_script
from paceline.launch.callback import TICKET_VARIABLE
from paceline.launch.hosts import Host, read_hostfile, read_lines
from paceline.launch.job import Job, write_private
from paceline.launch.launchers.base import BatchLauncher, Start, clock, parse_clock
from paceline.launch.launchers.ssh import start_in_allocation
from paceline.launch.tether import Tether, ask


def ticket_path(job: Job) -> Path:
    return job.log_path() / f"ticket-{os.getpid()}"


def is_torque() -> bool:
    """PBS Pro's commands print `pbs_version = ...`, and Torque's print `Version: ...`."""
    if not shutil.which("qsub"):
        return False
    answer = ask(["qsub", "--version"])
    return bool(re.search(r"^version:", answer.stdout + answer.stderr, re.IGNORECASE | re.MULTILINE))


class Pbs(BatchLauncher):
    directive = "#PBS"
    cancel_command = "qdel"

    def allocation(self, environ: Mapping[str, str]) -> list[Host] | None:
        return read_hostfile(environ["PBS_NODEFILE"]) if environ.get("PBS_NODEFILE") else None

    def seconds_left(self, environ: Mapping[str, str]) -> float | None:
        if "PBS_JOBID" not in environ or not shutil.which("qstat"):
            return None
        facts = dict(
            re.findall(r"(\S+\.walltime) = (\S+)", ask(["qstat", "-f", environ["PBS_JOBID"]]).stdout)
        )
        limit = parse_clock(facts.get("Resource_List.walltime", ""))
        return limit and limit - (parse_clock(facts.get("resources_used.walltime", "")) or 0)

    def starts(self, job: Job) -> list[Start]:
        # pbsdsh passes on neither input nor variables, so the ticket has to go through a shared folder.
        # Someone who copies the folder to the hosts has none, but has ssh.
        if not shutil.which("pbsdsh") or job.options.sync_dst_dir:
            return [start_in_allocation(job, host) for host in job.busy_hosts()]
        # Its -n counts the lines of the node file, which has one per core or per MPI rank.
        names = [line.strip() for line in read_lines(os.environ["PBS_NODEFILE"]) if line.strip()]
        fetch = (
            f"{TICKET_VARIABLE}=$(cat {shlex.quote(str(ticket_path(job)))}) || exit; export {TICKET_VARIABLE}"
        )
        return [
            Start(
                [
                    "pbsdsh",
                    "-n",
                    str(names.index(host.name)),
                    "--",
                    "/bin/sh",
                    "-c",
                    f"{fetch}\n{agent_script(job, f'@{slot}')}",
                ],
                [host],
            )
            for slot, host in enumerate(job.busy_hosts())
        ]

    def deliver(self, job: Job, ticket: str, cleanup: contextlib.ExitStack) -> dict[str, str]:
        job.make_log_dir()
        cleanup.callback(Tether(["rm", "-f", str(ticket_path(job))]).pull)
        write_private(ticket_path(job), ticket)
        return {}

    def requests(self, options: LaunchOptions, nodes: int) -> list[str]:
        cores, gpus = options.cores_per_node or 1, options.gpus_per_node
        lines = ["-N paceline", "-S /bin/sh", "-j oe"]
        # A site's own resources, such as memory, go into the same statement, so the user's replaces ours.
        if not any(re.search(r"\b(select|nodes)=", option) for option in options.scheduler_option):
            if is_torque():
                lines.append(f"-l nodes={nodes}:ppn={cores}" + (f":gpus={gpus}" if gpus else ""))
            else:
                lines += [
                    f"-l select={nodes}:ncpus={cores}" + (f":ngpus={gpus}" if gpus else ""),
                    "-l place=scatter",
                ]
        elif options.cores_per_node or gpus:
            raise InputError(
                "put the cores and GPUs into your own select= or nodes=, as it replaces Paceline's"
            )
        if options.queue:
            lines.append(f"-q {options.queue}")
        if seconds := options.walltime:
            lines.append(f"-l walltime={clock(seconds)}")
        return lines

    def submit_command(self, log: Path) -> list[str]:
        return ["qsub", "-o", log.name]

    def has_ended(self, job_id: str) -> bool:
        answer = ask(["qstat", "-f", job_id])
        return bool(
            re.search(r"job_state = [CF]\b|Unknown Job Id|Job has finished", answer.stdout + answer.stderr)
        )
