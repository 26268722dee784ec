"""Workers on this machine."""

import os

from paceline.launch.bootstrap import agent_script
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.base import Launcher, Start


def start_here(job: Job, host: Host) -> Start:
    if job.options.setup or job.options.python or job.folder != os.getcwd():
        return Start(["/bin/sh", "-c", agent_script(job)], [host], piped=True)
    # Without a shell, which Windows lacks.
    agent = [job.python, "-P", "-m", "paceline.launch.agent", f"{job.options.heartbeat_timeout:g}"]
    return Start(agent, [host], piped=True)


class Local(Launcher):
    def starts(self, job: Job) -> list[Start]:
        return [start_here(job, host) for host in job.busy_hosts()]
