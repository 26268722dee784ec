"""What the launcher costs, and what it leaves behind, on test hosts with real sshd. Needs root."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

from benchmarks.harness import HERE, PACELINE, REPEATS, run, scratch, spread, table, take_turns

sys.path.append(str(HERE.parent / "tests"))
from netns import Network

MANY_HOSTS = 64
SETTLE_S = 10
# Each worker has a child, as one with a data loader does.
WORKER = ["sh", "-c", "sleep 600 & touch up.$RANK; wait"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


def seconds(command):
    start = time.perf_counter()
    run(command)
    return time.perf_counter() - start


def start_times(count):
    """The seconds that `true` takes on all hosts: launched, and through plain parallel ssh."""
    with Network(count, sshd=True) as net:
        launched = net.head.command(*PACELINE, "launch", "-H", net.hostfile, "true", cwd=scratch())
        plain = net.head.command(
            "xargs", "-a", net.hostfile, "-P", count, "-I", "HOST", "ssh", "HOST", "true"
        )
        run(launched)
        return take_turns(
            {"launch": lambda: seconds(launched), "ssh": lambda: seconds(plain)}, max(REPEATS, 3)
        )


@contextlib.contextmanager
def running(host, words, workers):
    folder = scratch()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(host.command(*words, *WORKER, cwd=folder), **quiet) as process:
        try:
            deadline = time.monotonic() + 120
            while len(list(folder.glob("up.*"))) < workers:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{words} did not start its workers")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def agent_megabytes():
    """The resident memory of a host's agent, and of the keeper that it has for each process."""
    with Network(2, sshd=True) as net, running(net.head, [*PACELINE, "launch", "-H", net.hostfile], 2):
        lines = net.hosts[0].processes()
        return [
            sum(psutil.Process(pid).memory_info().rss for pid, line in lines.items() if mark in line) / 1e6
            for mark in ("-m paceline.launch.agent", "keeper.py")
        ]


def orphans(words):
    """How many processes are alive on a host, ten seconds after SIGKILL to the launcher of two workers."""
    with Network(1) as net, running(net.hosts[0], words, 2) as launcher:
        os.kill(launcher.pid, signal.SIGKILL)
        time.sleep(SETTLE_S)
        return len(net.hosts[0].processes())


def measure() -> str:
    two, many = start_times(2), start_times(MANY_HOSTS)
    added = [launched - plain for launched, plain in zip(two["launch"], two["ssh"], strict=True)]
    agent, keeper = agent_megabytes()
    ours = orphans([*PACELINE, "launch", "-n", 2])
    theirs = orphans([*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1"])
    return table(
        ["Case", "Paceline", "Beside it", "Target"],
        [
            [
                "Seconds added to a job on 2 ssh hosts",
                spread(added, 2),
                f"plain ssh takes {spread(two['ssh'], 2)}",
                "at most 1",
            ],
            [
                f"Seconds to run `true` on {MANY_HOSTS} ssh hosts",
                spread(many["launch"], 1),
                f"plain ssh takes {spread(many['ssh'], 1)}",
                "under 10",
            ],
            [
                "An agent's memory, MB",
                f"{agent:.0f}",
                f"{keeper:.0f} more for each process's keeper",
                "under 40",
            ],
            [
                f"Processes left {SETTLE_S} s after SIGKILL to the launcher",
                ours,
                f"torchrun leaves {theirs}",
                "0",
            ],
        ],
    )
