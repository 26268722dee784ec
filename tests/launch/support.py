"""Running `paceline launch`, and looking at what it started."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import netns
import psutil
import pytest
from helpers import FIXTURES, PACELINE, Job, wait_until

PRINT_ENVIRONMENT = [
    sys.executable,
    "-c",
    "import json, os; print(json.dumps({**os.environ, 'cwd': os.getcwd()}))",
]
PRINT_RANKS = [
    sys.executable,
    "-c",
    "import json, os; from paceline.launch.foreign import rank_environment as r;"
    " os.write(1, json.dumps(r(os.environ)).encode() + b'\\n')",
]
TRAIN = [
    "train",
    "--network",
    "mlp",
    "--image-shape",
    "3,16,16",
    "--lr",
    0.001,
    "--data-train",
    FIXTURES / "rec_basic/data.rec",
    "--num-epochs",
    1,
    "--batch-size",
    4,
]
# A worker with a plain child, and one that has left its session and its parent. `up.N` says that all run.
LINGER = "sleep 600 & (setsid sleep 600 &); echo $PACELINE_KEY_FILE > .up.$RANK; mv .up.$RANK up.$RANK; wait"


def make_network(count, **options):
    if reason := netns.unavailable(sshd=True):
        pytest.skip(reason)
    return netns.Network(count, sshd=True, **options)


def start(*arguments, on=None, env=None, command="launch"):
    words = [*PACELINE, command, *arguments]
    return Job(on.command(*words) if on else words, env)


def launch(*arguments, **options):
    return start(*arguments, **options).finish(90)


def shell_line(*arguments):
    return shlex.join(map(str, [*PACELINE, *arguments]))


def labelled(text):
    """The (label, line) pairs of merged output."""
    return re.findall(r"^\[(\S+:\w+)\] (.*)$", text, re.MULTILINE)


def environments(result):
    """What PRINT_ENVIRONMENT printed, by rank."""
    found = [json.loads(line) for _, line in labelled(result.ok().out)]
    return sorted(found, key=lambda environment: int(environment["RANK"]))


def column(rows, name):
    return [row.get(name) for row in rows]


def await_lingering(count):
    """Wait until LINGER runs on so many ranks. Returns their key files."""
    marks = [Path(f"up.{rank}") for rank in range(count)]
    wait_until(lambda: all(mark.exists() for mark in marks), 60)
    return [Path(mark.read_text().strip()) for mark in marks]


def left_on(net):
    """The processes on the test hosts, apart from the servers' own."""
    servers = ("sshd", "slurmstepd", "slurmctld", "slurmscriptd", "sge_")
    found = [line for host in (net.head, *net.hosts) for line in host.processes().values()]
    return [line for line in found if line and not os.path.basename(line.split()[0]).startswith(servers)]


def assert_all_gone(net, seconds=10):
    try:
        wait_until(lambda: not left_on(net), seconds)
    except AssertionError:
        pytest.fail(f"still running: {left_on(net)}")


def agent_on(host):
    (pid,) = [
        pid for pid, line in host.processes().items() if re.match(r"\S+ -P -m paceline.launch.agent", line)
    ]
    return psutil.Process(pid)


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def on_path(folder):
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def instruction(result, word):
    """The command that a detached launch printed after `Follow it:` or `Stop it:`."""
    return re.search(rf"^{word} it: +(.*)$", result.ok().out, re.MULTILINE)[1]
