"""The OpenSSH client, with the user's configuration. Agents talk through it, so no port is opened."""

import os
import re
from collections.abc import Iterable

from paceline.config.launch import HostOptions
from paceline.launch.bootstrap import agent_script, for_standard_input
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.base import Launcher, Start
from paceline.launch.launchers.local import start_here

# BatchMode doesn't reach the ssh that ProxyJump starts, which would ask on the terminal.
NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": "false"}
CONNECT_TIMEOUT_S = 30
ADVICE = {
    "Permission denied|Too many authentication": "Paceline never types a password: add a key with ssh-copy-id,"
    " or load it with ssh-add.",
    "HOST IDENTIFICATION HAS CHANGED": "If the host was reinstalled, remove its old key with ssh-keygen -R.",
    "Host key verification failed": "Log in once with ssh to check and accept the host's key.",
    "Could not resolve hostname": "Check the name, or give the host's address.",
    "Connection refused": "Check that sshd runs there. In a hostfile, name:N is port N.",
    "timed out|No route to host|Network is unreachable": "Check that the host is up and can be reached.",
    "No module named '?paceline|Unknown option: -P": "Install Paceline there, with Python 3.11 or later,"
    " or name another interpreter with --python.",
    "Too many levels of symbolic links": "A folder is a link there: leave it out with --sync-exclude.",
    "rsync: (command )?not found": "Install rsync there.",
}


def explain(said: Iterable[str]) -> str:
    """The last lines of a command that failed to reach a host, and the fix if known, each after a break."""
    text = "".join(f"\n  {line}" for line in list(said)[-15:])
    return text + next((f"\n{fix}" for symptom, fix in ADVICE.items() if re.search(symptom, text)), "")


def was_too_busy(said: str) -> bool:
    """Whether an sshd, typically a jump host's, turned the login away because too many came at once."""
    other_cause = any(re.search(symptom, said) for symptom in (*ADVICE, "open failed"))
    return "_exchange_identification" in said and not other_cause


def user_options(options: HostOptions, host: Host) -> list[str]:
    words = ["-F", os.path.abspath(options.ssh_config)] if options.ssh_config else []
    return words + (["-l", host.user] if host.user else []) + (["-p", str(host.port)] if host.port else [])


def ssh_client(options: HostOptions, host: Host) -> list[str]:
    """The command up to the host's name."""
    settings = ("BatchMode=yes", f"ConnectTimeout={CONNECT_TIMEOUT_S}", "ServerAliveInterval=15")
    return ["ssh", "-T", "-x", *(word for s in settings for word in ("-o", s)), *user_options(options, host)]


def remote_shell(options: HostOptions, host: Host) -> list[str]:
    return [*ssh_client(options, host), "--", host.name, "exec /bin/sh"]


def start_over_ssh(job: Job, host: Host) -> Start:
    script = for_standard_input(agent_script(job))
    return Start(remote_shell(job.options, host), [host], piped=True, script=script, environment=NO_PROMPTS)


def start_in_allocation(job: Job, host: Host) -> Start:
    """For a scheduler that can't start the agents itself. This host's stays inside the job."""
    return start_here(job, host) if host.is_this_machine() else start_over_ssh(job, host)


class Ssh(Launcher):
    def starts(self, job: Job) -> list[Start]:
        return [start_over_ssh(job, host) for host in job.busy_hosts()]
