"""One agent per host through the mpirun on PATH: Open MPI's, or MPICH's and its relatives'."""

import shutil

from paceline.launch.bootstrap import agent_script
from paceline.launch.callback import TICKET_VARIABLE
from paceline.launch.job import Job
from paceline.launch.launchers.base import Launcher, Start
from paceline.launch.launchers.ssh import NO_PROMPTS
from paceline.launch.tether import ask


class Mpi(Launcher):
    def starts(self, job: Job) -> list[Start]:
        hosts = job.busy_hosts()
        names = ",".join(host.name for host in hosts)
        version = ask(["mpirun", "--version"]).stdout if shutil.which("mpirun") else "Open MPI"
        # An agent must not be bound to one core, as its workers would inherit that.
        if "Open MPI" in version or "OpenRTE" in version:
            options = [
                "--host",
                names,
                "--map-by",
                "node",
                "--bind-to",
                "none",
                "-x",
                TICKET_VARIABLE,
                "--wdir",
                "/",
            ]
            rank = '"@$OMPI_COMM_WORLD_RANK"'
        else:
            options = ["-hosts", names, "-ppn", "1", "-bind-to", "none", "-genvall", "-wdir", "/"]
            rank = '"@$PMI_RANK"'
        command = ["mpirun", "-n", str(len(hosts)), *options, "/bin/sh", "-c", agent_script(job, rank)]
        return [Start(command, hosts, environment=NO_PROMPTS)]
