"""Slurm: srun inside an allocation, sbatch outside."""

import re
from collections.abc import Mapping
from pathlib import Path

from paceline.config.launch import LaunchOptions
from paceline.launch.bootstrap import agent_script
from paceline.launch.hosts import Host, parse_lines
from paceline.launch.job import Job
from paceline.launch.launchers.base import BatchLauncher, Start, clock, parse_clock
from paceline.launch.tether import ask


class Slurm(BatchLauncher):
    directive = "#SBATCH"
    cancel_command = "scancel"

    def allocation(self, environ: Mapping[str, str]) -> list[Host] | None:
        names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
        return parse_lines([names], "SLURM_JOB_NODELIST") if names else None

    def seconds_left(self, environ: Mapping[str, str]) -> float | None:
        job_id = environ.get("SLURM_JOB_ID")
        return (
            parse_clock(ask(["squeue", "--noheader", "--format=%L", f"--jobs={job_id}"]).stdout)
            if job_id
            else None
        )

    def _state(self, environ: Mapping[str, str]) -> dict[str, str]:
        return dict(
            re.findall(r"(\w+)=(\S+)", ask(["scontrol", "show", "job", environ["SLURM_JOB_ID"]]).stdout)
        )

    def was_cancelled(self, environ: Mapping[str, str], guess: bool) -> bool:
        # Slurm sends the same SIGTERM for scancel, for the time limit and for pre-emption.
        if not (state := self._state(environ)):
            return guess
        is_forced = state.get("PreemptTime", "None") != "None" or state.get("Reason") == "TimeLimit"
        return state["JobState"] != "RUNNING" and not is_forced

    def retire(self, environ: Mapping[str, str]) -> None:
        if self._state(environ).get("PreemptTime", "None") != "None":
            ask(["scancel", environ["SLURM_JOB_ID"]])

    def starts(self, job: Job) -> list[Start]:
        hosts = job.busy_hosts()
        command = [
            "srun",
            "--quiet",
            f"--nodes={len(hosts)}",
            f"--ntasks={len(hosts)}",
            "--ntasks-per-node=1",
            f"--nodelist={','.join(host.name for host in hosts)}",
            # Each agent gets all that the job has on its node, even beside an interactive shell's step.
            *("--whole", "--overlap", "--cpu-bind=none"),
            *("--mpi=none", "--export=ALL", "--input=none", "--chdir=/"),
            # With restarts, the other agents must outlive one that is lost, or whose node is.
            *(
                ("--kill-on-bad-exit=0", "--no-kill", "--wait=0")
                if job.max_restarts
                else ("--kill-on-bad-exit=1",)
            ),
            *("/bin/sh", "-c", agent_script(job, '"$SLURMD_NODENAME"')),
        ]
        return [Start(command, hosts)]

    def requests(self, options: LaunchOptions, nodes: int) -> list[str]:
        lines = ["--job-name=paceline", f"--nodes={nodes}", "--ntasks-per-node=1"]
        if options.queue:
            lines.append(f"--partition={options.queue}")
        if seconds := options.walltime:
            lines.append(f"--time={clock(seconds)}")
        if options.gpus_per_node:
            lines.append(f"--gres=gpu:{options.gpus_per_node}")
        if options.cores_per_node:
            lines.append(f"--cpus-per-task={options.cores_per_node}")
        return lines

    def submit_command(self, log: Path) -> list[str]:
        return ["sbatch", "--parsable", f"--output={str(log).replace('%', '%%')}"]

    def has_ended(self, job_id: str) -> bool:
        answer = ask(["squeue", "--noheader", "--format=%T", f"--jobs={job_id}"])
        return "Invalid job id" in answer.stderr if answer.returncode else not answer.stdout.strip()
