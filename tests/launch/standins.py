"""Stand-ins for PBS and Hadoop, which Debian doesn't package. They run tasks on the test hosts over ssh.

Usage: standins.py FOLDER COMMAND [ARGUMENT ...]. They accept only what the real commands' manuals
(qsub, qstat, pbsdsh) or source (DistributedShell's Client and ApplicationMaster) do, and keep their
traps: tasks get no input and none of the caller's variables, and YARN pastes its command unquoted.
"""

import getopt
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil

PBS_RESOURCES = {
    "pro": r"select=(\d+)(:(ncpus|ngpus|mem)=\w+)*|place=scatter|walltime=\d+:\d\d:\d\d",
    "torque": r"nodes=(\d+)(:(ppn|gpus)=\d+)*|walltime=\d+:\d\d:\d\d",
}
YARN_NUMBERS = {"-num_containers", "-container_memory", "-container_vcores", "-master_memory", "-timeout"}
YARN_WORDS = {
    "-jar",
    "-appname",
    "-queue",
    "-shell_command",
    "-container_resources",
    "-node_label_expression",
}
APPLICATION = "application_1700000000000_0001"


def install(folder, commands, hosts, flavour="pro"):
    """Make the commands in `folder`, which also holds their state."""
    folder.mkdir()
    (folder / "hosts").write_text(" ".join(hosts))
    (folder / "flavour").write_text(flavour)
    for command in commands:
        (folder / command).write_text(
            f'#!/bin/sh\nexec {sys.executable} -P {__file__} {folder} {command} "$@"\n'
        )
        (folder / command).chmod(0o755)


def on(host, variables, *words, **options):
    settings = [f"{name}={value}" for name, value in {"PATH": f"{HERE}:/usr/bin:/bin", **variables}.items()]
    return subprocess.Popen(
        ["ssh", "-n", host, "exec " + shlex.join(["env", *settings, *map(str, words)])], **options
    )


def qsub(*arguments):
    flavour = (HERE / "flavour").read_text()
    if arguments == ("--version",):
        print("pbs_version = 22.05.11" if flavour == "pro" else "Version: 6.1.3\nCommit: 0")
        return
    *words, script = arguments
    header = re.match(r"(#.*\n)*", Path(script).read_text())[0]
    options, rest = getopt.getopt(
        shlex.split(" ".join(re.findall(r"^#PBS (.*)", header, re.M))) + words, "A:N:S:j:l:o:q:"
    )
    requests = [re.fullmatch(PBS_RESOURCES[flavour], value) for name, value in options if name == "-l"]
    if rest or not all(requests) or dict(options).get("-q", "gpu") != "gpu":
        sys.exit("qsub: Unknown queue or resource")
    (count,) = [int(request[1]) for request in requests if request[1]]
    hosts = (HERE / "hosts").read_text().split()[:count]
    (HERE / "nodefile").write_text("".join(f"{host}\n" * 2 for host in hosts))
    job = f"{7 + len(list(HERE.glob('*.client')))}.head"
    variables = {"PBS_NODEFILE": HERE / "nodefile", "PBS_ENVIRONMENT": "PBS_BATCH", "PBS_JOBID": job}
    run = f"echo $$ > {HERE}/{job}.pid; exec {dict(options)['-S']} {shlex.quote(os.path.abspath(script))}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    (HERE / f"{job}.client").write_text(str(on(hosts[0], variables, "sh", "-c", run, **quiet).pid))
    print(job)


def qstat(option, job):
    assert option == "-f"
    if psutil.pid_exists(int((HERE / f"{job}.client").read_text())):
        print(f"Job Id: {job}\n    job_state = R")
    elif (HERE / "flavour").read_text() == "torque":
        print(f"Job Id: {job}\n    job_state = C")
    else:
        sys.exit(f"qstat: {job} Job has finished, use -x or -H to obtain historical job information")


def qdel(job):
    os.kill(int((HERE / f"{job}.pid").read_text()), signal.SIGTERM)


def pbsdsh(*arguments):
    options, program = getopt.getopt(arguments, "n:")
    assert "--" in arguments and os.path.isabs(program[0])
    host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(dict(options)["-n"])]
    # Its own status doesn't tell how the task ended.
    on(host, {"STARTED_BY": "pbsdsh"}, *program).wait()


def hadoop(tool, *arguments):
    assert tool == "fs"
    match arguments:
        case ("-D", setting, "-put", "-", name):
            os.umask(int(setting.removeprefix("fs.permissions.umask-mode="), 8))
            (HERE / name).write_text(sys.stdin.read())
        case ("-cat", name):
            print((HERE / name).read_text(), end="")
        case ("-rm", "-skipTrash", name):
            (HERE / name).unlink()
        case _:
            sys.exit(f"unknown: {arguments}")


def yarn(first, *arguments):
    if first == "application":
        assert arguments == ("-kill", APPLICATION)
        (HERE / "killed").touch()
        return
    assert first == "org.apache.hadoop.yarn.applications.distributedshell.Client"
    options = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert options.keys() <= YARN_NUMBERS | YARN_WORDS and os.path.exists(options["-jar"])
    assert all(0 < int(options[name]) < 2**31 for name in options.keys() & YARN_NUMBERS)
    (HERE / "submitted").write_text(shlex.join(arguments))
    if options.get("-queue", "gpu") != "gpu":
        sys.exit(f"Application submitted to unknown queue: {options['-queue']}")
    print(f"INFO impl.YarnClientImpl: Submitted application {APPLICATION}", file=sys.stderr, flush=True)
    hosts, containers = (HERE / "hosts").read_text().split(), []
    for number in range(int(options["-num_containers"])):
        line = f'exec /bin/bash -c "{options["-shell_command"]}  1>{HERE}/out{number} 2>{HERE}/err{number} "'
        containers.append(on(hosts[number % len(hosts)], {}, "bash", "-c", line))
    sys.exit(2 if sum(container.wait() != 0 for container in containers) else 0)


if __name__ == "__main__":
    HERE = Path(sys.argv[1])
    globals()[sys.argv[2]](*sys.argv[3:])
