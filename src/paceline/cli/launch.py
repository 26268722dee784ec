"""`paceline launch`: run a command on several workers."""

import json

from paceline.config.launch import MAX_PROCESSES, LaunchOptions, split_command_line
from paceline.errors import InputError
from paceline.launch import dryrun
from paceline.launch.batch import submit
from paceline.launch.detach import detach_over_ssh
from paceline.launch.headless import detach_here
from paceline.launch.job import Job, describe_job
from paceline.launch.launchers import LAUNCHERS, choose
from paceline.launch.launchers.base import BatchLauncher
from paceline.launch.output import notice
from paceline.launch.scheduler import run_job


def check_processes(job: Job) -> None:
    options = job.options
    if (options.num_workers or len(job.hosts)) * options.ranks_per_worker > MAX_PROCESSES:
        raise InputError(f"-n times -g is over {MAX_PROCESSES} processes, which is the limit")
    placement = job.placement() if job.hosts else None
    separate = placement is not None and not placement.folded and bool(placement.servers)
    if options.env_server and not separate:
        raise InputError(
            "--env-server is for server processes, and this job has none: without spare hosts, servers are"
            " folded into the workers. Leave it out, or use --env-worker."
        )
    if separate and "server" not in job.commands and not options.dry_run:
        if options.env_server:
            raise InputError(
                "--env-server is for server processes, and this command needs none. Leave it out."
            )
        notice("this command needs no server process, so the spare hosts stay idle")


def run(argv: list[str]) -> int:
    flags, command = split_command_line(LaunchOptions, argv, "launch")
    options = LaunchOptions(**flags)
    if not command or not command[0].strip():
        raise InputError("name the command after the options, as in: paceline launch -n 2 paceline train ...")
    job = describe_job(options, command, *choose(options))
    check_processes(job)
    launcher = LAUNCHERS[job.launcher]()
    if options.dry_run:
        plan = dryrun.plan(job, launcher)
        print(json.dumps(plan) if options.json else dryrun.as_text(plan))
        return 0
    if not job.hosts:
        assert isinstance(launcher, BatchLauncher)
        return submit(job, launcher)
    if options.detach:
        return detach_over_ssh(job) if job.launcher == "ssh" else detach_here(job)
    return run_job(job)
