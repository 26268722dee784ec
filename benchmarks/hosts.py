"""Running jobs on test hosts: network namespaces, each pinned to one core."""

import json
import os
import secrets
import subprocess
import sys

from benchmarks.harness import HERE, PACELINE, scratch

sys.path.insert(0, str(HERE.parent / "tests"))
from netns import Network

__all__ = ["Network", "finish", "start", "start_ours"]


def start(host, number, command, env):
    cores = sorted(os.sched_getaffinity(0))
    variables = os.environ | {name: str(value) for name, value in ({"OMP_NUM_THREADS": 1} | env).items()}
    words = host.command("taskset", "-c", cores[number % len(cores)], *command)
    return subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(processes):
    """The first one's output."""
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise RuntimeError("\n".join(output[-3000:] for output in outputs))
    return outputs[0]


def start_ours(net, command, *flags):
    """One worker per host, started by hand. Returns the processes and their run folder."""
    folder = scratch()
    (folder / "key").write_text(secrets.token_hex(16))
    env = {"MASTER_ADDR": net.hosts[0].address, "PACELINE_KEY_FILE": folder / "key"}
    out = ["--out", folder / "run"] if command == "train" else []
    words = [*PACELINE, command, "--gpus", "", *flags, *out, "-n", len(net.hosts), "-nr"]
    return [start(host, n, [*words, n], env) for n, host in enumerate(net.hosts)], folder / "run"


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
