"""Grid Engine: qrsh or else ssh inside a parallel job, qsub outside."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from paceline.config.launch import LaunchOptions
from paceline.errors import PacelineError
from paceline.launch.bootstrap import agent_script, for_standard_input
from paceline.launch.hosts import Host, parse_lines, read_hostfile
from paceline.launch.job import Job
from paceline.launch.launchers.base import BatchLauncher, Start, clock
from paceline.launch.launchers.ssh import start_in_allocation
from paceline.launch.tether import ask


def can_start_tasks(job: Job) -> bool:
    """Whether the job's parallel environment lets qrsh start processes on its other hosts."""
    if "PE" not in os.environ or not shutil.which("qrsh"):
        return False
    return job.options.dry_run or bool(
        re.search(r"control_slaves\s+TRUE", ask(["qconf", "-sp", os.environ["PE"]]).stdout)
    )


class GridEngine(BatchLauncher):
    queue_options = (*BatchLauncher.queue_options, "parallel_environment")
    directive = "#$"
    cancel_command = "qdel"

    def allocation(self, environ: Mapping[str, str]) -> list[Host] | None:
        if environ.get("PE_HOSTFILE"):
            return read_hostfile(environ["PE_HOSTFILE"])
        # A job without a parallel environment has one host.
        return (
            parse_lines([environ.get("HOSTNAME", "localhost")], "HOSTNAME")
            if "SGE_JOB_SPOOL_DIR" in environ
            else None
        )

    def starts(self, job: Job) -> list[Start]:
        script, qrsh = for_standard_input(agent_script(job)), can_start_tasks(job)
        # The job's own script may hold this host's only slot, so qrsh is for the others.
        return [
            Start(["qrsh", "-inherit", host.name, "/bin/sh"], [host], piped=True, script=script)
            if qrsh and not host.is_this_machine()
            else start_in_allocation(job, host)
            for host in job.busy_hosts()
        ]

    def requests(self, options: LaunchOptions, nodes: int) -> list[str]:
        slots = nodes * (options.cores_per_node or 1)
        lines = ["-N paceline", "-S /bin/sh", "-cwd", "-j y"]
        if slots > 1 or options.parallel_environment:
            lines.append(f"-pe {options.parallel_environment or 'mpi'} {slots}")
        if options.queue:
            lines.append(f"-q {options.queue}")
        if seconds := options.walltime:
            lines.append(f"-l h_rt={clock(seconds)}")
        if options.gpus_per_node:
            lines.append(f"-l gpu={options.gpus_per_node}")
        return lines

    def submit_command(self, log: Path) -> list[str]:
        return ["qsub", "-terse", "-o", log.name]

    def has_ended(self, job_id: str) -> bool:
        answer = ask(["qstat", "-j", job_id])
        if reason := re.search(r"^error reason.*?:\s*(.*)", answer.stdout, re.MULTILINE):
            raise PacelineError(f"Grid Engine can't start job {job_id}: {reason[1]}")
        return "do not exist" in answer.stdout + answer.stderr
