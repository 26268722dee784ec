"""`paceline launch`: run a command on several workers."""

import json
import re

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
from paceline.launch.scheduler import Scheduler
from paceline.models import hub


def check_processes(job: Job) -> None:
    options = job.options
    if (options.num_workers or len(job.hosts)) * options.ranks_per_worker > MAX_PROCESSES:
        raise InputError(f"-n times -g is over {MAX_PROCESSES} processes, which is the limit")
    if options.min_workers and not job.max_restarts:
        raise InputError("--min-workers would have no effect without --max-restarts")
    if (options.min_workers or 0) > (options.num_workers or len(job.hosts)):
        raise InputError("--min-workers is more than the job starts with")
    if options.env_server and options.num_servers == 0:
        raise InputError("--env-server is for server processes, and -s 0 leaves none. Leave it out.")
    if options.env_server and job.hosts and job.placement().folded:
        notice("no host is spare, so --env-server reaches only the servers that workers start for dist_async")


def fetch_weights(command: list[str]) -> None:
    """A login node often reaches the hub when its compute nodes don't, and shares their home folder."""
    if named := re.search(r"\bpaceline\s+train\b.*\s--pretrained[\s=]+([\w./-]+)(\s|$)", " ".join(command)):
        # The first worker says what is wrong, if its own host fails too.
        hub.is_available(named[1])


def run(argv: list[str]) -> int:
    flags, command = split_command_line(LaunchOptions, argv, "launch")
    options = LaunchOptions(**flags)
    if not command or not command[0].strip():
        raise InputError("name the command after the options, as in: paceline launch -n 2 paceline train ...")
    job = describe_job(options, command, *choose(options), argv)
    check_processes(job)
    launcher = LAUNCHERS[job.launcher]()
    if options.dry_run:
        plan = dryrun.plan(job, launcher)
        print(json.dumps(plan) if options.json else dryrun.as_text(plan))
        return 0
    fetch_weights(command)
    if not job.hosts:
        assert isinstance(launcher, BatchLauncher)
        return submit(job, launcher)
    if options.detach:
        return detach_over_ssh(job) if job.launcher == "ssh" else detach_here(job)
    return Scheduler(job).run()
