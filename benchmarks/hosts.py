"""Running jobs on test hosts: network namespaces, each pinned to one core."""

import json
import os
import secrets
import subprocess
import sys

from benchmarks.harness import HERE, KEEP_MEMORY, PACELINE, scratch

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


def start_ddp(net, command):
    env = KEEP_MEMORY | {"MASTER_ADDR": net.hosts[0].address, "MASTER_PORT": 29400, "WORLD_SIZE": 2}
    return [
        start(h, n, command, env | {"RANK": n, "GLOO_SOCKET_IFNAME": h.interface})
        for n, h in enumerate(net.hosts)
    ]


def start_mxnet(net, command):
    """A worker and a server on each of two hosts, and the scheduler. Worker 0 comes first."""
    env = {
        "DMLC_PS_ROOT_URI": net.hosts[0].address,
        "DMLC_PS_ROOT_PORT": 9091,
        "DMLC_NUM_WORKER": 2,
        "DMLC_NUM_SERVER": 2,
    }
    roles = [("worker", 0), ("worker", 1), ("server", 0), ("server", 1), ("scheduler", 0)]
    return [
        start(net.hosts[n], n, command, env | {"DMLC_ROLE": role, "DMLC_NODE_HOST": net.hosts[n].address})
        for role, n in roles
    ]


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
