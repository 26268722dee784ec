"""--dry-run: what a launch would do, from the same functions that do it. Values of --env are left out."""

import dataclasses
import shlex
import textwrap
from typing import Any

from paceline.launch.batch import batch_script, submission
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.base import BatchLauncher, Launcher
from paceline.launch.sync import describe_sync, rsync_command


def plan(job: Job, launcher: Launcher) -> dict[str, Any]:
    if job.hosts:
        starts = launcher.starts(job)
        copies = [rsync_command(job, host) for host in job.busy_hosts() if job.options.sync_dst_dir]
        commands = [*copies, *(start.command for start in starts)]
        script = next((start.script for start in starts if start.script), None)
    else:
        assert isinstance(launcher, BatchLauncher) and job.options.num_workers
        commands = [submission(job, launcher)]
        script = batch_script(job, launcher)
        job = dataclasses.replace(job, hosts=[Host(f"<node {n}>") for n in range(job.options.num_workers)])
    placement = job.placement()
    return {
        "launcher": job.launcher,
        "workers": [host.name for host in placement.workers],
        "servers": [host.name for host in placement.servers],
        "servers_folded": placement.folded,
        "ranks_per_worker": job.options.ranks_per_worker,
        "command": job.commands["worker"],
        "folder": job.folder,
        "variables": {role: sorted(variables) for role, variables in job.variables.items()},
        "sync": str(describe_sync(job)) if job.options.sync_dst_dir else None,
        "commands": [shlex.join(command) for command in commands],
        "script": script,
    }


def as_text(plan: dict[str, Any]) -> str:
    folded = " (folded into a worker)" if plan["servers_folded"] else ""
    command = plan["command"][0] if len(plan["command"]) == 1 else shlex.join(plan["command"])
    lines = [
        f"Launcher: {plan['launcher']}",
        *(f"  worker {index}: {host}" for index, host in enumerate(plan["workers"])),
        *(f"  server {index}: {host}{folded}" for index, host in enumerate(plan["servers"])),
        f"Each worker runs {plan['ranks_per_worker']} of this, in {plan['folder']}:",
        f"  {command}",
        *(f"Variables for {role}s: {', '.join(names)}" for role, names in plan["variables"].items() if names),
        *([f"To copy: {plan['sync']}"] if plan["sync"] else []),
        "Commands:",
        *(textwrap.indent(command, "  ") for command in plan["commands"]),
        *(["Script:", plan["script"].rstrip()] if plan["script"] else []),
    ]
    return "\n".join(lines)
