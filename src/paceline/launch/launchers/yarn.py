"""YARN: a container per worker, through the DistributedShell application that ships with Hadoop."""

import base64
import contextlib
import glob
import os
import re
import shlex
import shutil

from paceline.errors import InputError, PacelineError
from paceline.launch.bootstrap import agent_script
from paceline.launch.callback import TICKET_VARIABLE
from paceline.launch.job import Job
from paceline.launch.launchers.base import BatchLauncher, Launcher, Start
from paceline.launch.tether import Tether, ask

JAR = "share/hadoop/yarn/hadoop-yarn-applications-distributedshell*.jar"
CLIENT = "org.apache.hadoop.yarn.applications.distributedshell.Client"
# DistributedShell's own defaults are 10 MB and 10 minutes.
CONTAINER_MEMORY_MB = 8192
MASTER_MEMORY_MB = 512
# The time limit is a 32-bit count of milliseconds, and older releases have no value for 'none'.
MAX_WALLTIME_S = (2**31 - 1) // 1000


def find_jar(job: Job) -> str:
    homes = [os.environ.get(name) for name in ("HADOOP_YARN_HOME", "HADOOP_HOME")]
    if yarn := shutil.which("yarn"):
        homes.append(os.path.dirname(os.path.dirname(os.path.realpath(yarn))))
    for home in filter(None, homes):
        for pattern in (JAR, os.path.basename(JAR)):
            if found := sorted(glob.glob(os.path.join(glob.escape(home), pattern))):
                return found[0]
    if job.options.dry_run:
        return f"$HADOOP_HOME/{JAR}"
    raise InputError(f"can't find Hadoop's DistributedShell: set HADOOP_HOME to the folder that has {JAR}")


class Yarn(Launcher):
    queue_options = BatchLauncher.queue_options
    start_timeout_s = 3600
    quiet = False

    def __init__(self) -> None:
        # In the user's home on the cluster's file system. DistributedShell's own ways to pass text on
        # are the command line and files that everyone can read.
        self.ticket_file = f".paceline-ticket-{os.urandom(8).hex()}"
        self.application: str | None = None

    def starts(self, job: Job) -> list[Start]:
        options, hosts, jar = job.options, job.busy_hosts(), find_jar(job)
        if (options.walltime or 0) > MAX_WALLTIME_S:
            raise InputError("--walltime can be at most 24 days on YARN")
        hadoop = 'HADOOP_USER_NAME="$USER" "${HADOOP_COMMON_HOME:+$HADOOP_COMMON_HOME/bin/}hadoop"'
        fetch = f"{TICKET_VARIABLE}=$({hadoop} fs -cat {self.ticket_file}) || exit; export {TICKET_VARIABLE}"
        # YARN pastes the command into a line of its own script, unquoted, so it has to be plain letters.
        encoded = base64.b64encode(f"{fetch}\n{agent_script(job, '@any')}\n".encode(errors="surrogateescape"))
        settings = {
            "-appname": "paceline",
            "-master_memory": MASTER_MEMORY_MB,
            "-num_containers": len(hosts),
            "-container_memory": CONTAINER_MEMORY_MB,
            "-container_vcores": options.cores_per_node,
            "-container_resources": options.gpus_per_node and f"yarn.io/gpu={options.gpus_per_node}",
            "-queue": options.queue,
            "-timeout": 1000 * (options.walltime or MAX_WALLTIME_S),
            "-shell_command": f"echo {encoded.decode()} | base64 -d | /bin/sh",
        }
        try:
            own = [word for option in options.scheduler_option for word in shlex.split(option)]
        except ValueError as error:
            raise InputError(f"--scheduler-option: {error}") from None
        ours = [str(word) for pair in settings.items() if pair[1] and pair[0] not in own for word in pair]
        return [Start(["yarn", CLIENT, "-jar", jar, *ours, *own], hosts)]

    def deliver(self, job: Job, ticket: str, cleanup: contextlib.ExitStack) -> dict[str, str]:
        cleanup.callback(Tether(["hadoop", "fs", "-rm", "-skipTrash", self.ticket_file]).pull)
        put = ["hadoop", "fs", "-D", "fs.permissions.umask-mode=077", "-put", "-", self.ticket_file]
        if (answer := ask(put, text=ticket)).returncode:
            raise PacelineError(f"can't write to your home folder on the cluster: {answer.stderr.strip()}")
        return {}

    def overhear(self, line: str, cleanup: contextlib.ExitStack) -> None:
        if not self.application and (
            match := re.search(r"Submitted application (application_\d+_\d+)", line)
        ):
            self.application = match[1]
            cleanup.callback(Tether(["yarn", "application", "-kill", self.application]).pull)
