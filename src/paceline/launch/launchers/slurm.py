"""Slurm: srun inside an allocation, sbatch outside."""

from collections.abc import Mapping
from pathlib import Path

from paceline.config.launch import LaunchOptions
from paceline.launch.bootstrap import agent_script
from paceline.launch.hosts import Host, parse_lines
from paceline.launch.job import Job
from paceline.launch.launchers.base import BatchLauncher, Start, clock
from paceline.launch.tether import ask


class Slurm(BatchLauncher):
    directive = "#SBATCH"
    cancel_command = "scancel"

    def allocation(self, environ: Mapping[str, str]) -> list[Host] | None:
        names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
        return parse_lines([names], "SLURM_JOB_NODELIST") if names else None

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
            *("--mpi=none", "--export=ALL", "--input=none", "--kill-on-bad-exit=1", "--chdir=/"),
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
