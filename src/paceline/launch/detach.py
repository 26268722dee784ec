"""--detach without a queue: the launcher runs again, headless, here or on the first ssh host.

Over ssh this machine starts the agents and they call the first host back. So the hosts need no keys for
each other, and once this command has returned, the job no longer depends on this machine.
"""

import json
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

from paceline.errors import PacelineError
from paceline.launch.batch import OUTPUT_FILE, STOP_FILE, announce
from paceline.launch.bootstrap import agent_script, for_standard_input, module_script
from paceline.launch.callback import TICKET_VARIABLE
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.ssh import NO_PROMPTS, Ssh, explain, remote_shell, ssh_client, user_options
from paceline.launch.sync import MAX_AT_ONCE, sync_folder
from paceline.launch.tether import Helpers, Tether

JOB_VARIABLE = "PACELINE_JOB"
RECEIPT = "PACELINE STARTED "


def announce_detached(log_dir: str, job: Job, host: Host | None = None) -> None:
    def there(*command: str) -> list[str]:
        return (
            ["ssh", *user_options(job.options, host), host.name, shlex.join(command)]
            if host
            else list(command)
        )

    follow = there("tail", "-n", "+1", "-f", os.path.join(log_dir, OUTPUT_FILE))
    announce(
        f"the job on {host.login}" if host else "the job",
        follow,
        there("touch", os.path.join(log_dir, STOP_FILE)),
    )


def detach_over_ssh(job: Job) -> int:
    if job.options.sync_dst_dir:
        sync_folder(job)
    hosts = job.busy_hosts()

    def run_on(host: Host, script: str, secrets: dict[str, str]) -> str:
        text = os.fsencode(for_standard_input(script, secrets))
        timeout_s = job.options.start_timeout or Ssh.start_timeout_s
        status, said = helpers.run(remote_shell(job.options, host), text, NO_PROMPTS, timeout_s)
        if status:
            raise PacelineError(f"{host.login}: could not start{explain(said.splitlines())}")
        return said

    with ThreadPoolExecutor(MAX_AT_ONCE) as pool, Helpers() as helpers:
        said = run_on(hosts[0], module_script(job, "headless"), {JOB_VARIABLE: job.to_json()})
        if not (match := re.search(f"{RECEIPT}(.*)", said)):
            raise PacelineError(f"{hosts[0].login}: could not start{explain(said.splitlines())}")
        log_dir, ticket = json.loads(match[1])
        # Until the user has been told how to stop the job, it ends with this process.
        stop = shlex.join(["touch", os.path.join(log_dir, STOP_FILE)])
        tether = Tether([*ssh_client(job.options, hosts[0]), "-n", "--", hosts[0].name, stop])
        scripts = [agent_script(job, f"@{slot} detach") for slot in range(len(hosts))]
        try:
            list(pool.map(run_on, hosts, scripts, [{TICKET_VARIABLE: ticket}] * len(hosts)))
            tether.release()
        finally:
            tether.pull()
    announce_detached(log_dir, job, hosts[0])
    return 0
