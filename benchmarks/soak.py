"""100 seeded faults in runs on three ssh hosts that share no disk."""

import collections
import contextlib
import json
import os
import queue
import random
import re
import signal
import subprocess
import sys
import threading
import time

import cv2
import numpy as np

from benchmarks.counting_net import IMAGES
from benchmarks.harness import HERE, PACELINE, scratch, table
from benchmarks.hosts import Network
from paceline.data.recordio import encode_record
from paceline.models.saved import Damaged, read_tensors

FAULTS = int(os.environ.get("FAULTS", 100))
PER_RUN, EPOCHS, GLOBAL_BATCH = 25, 3, 24
KINDS = (
    "kill a worker",
    "kill during a save",
    "freeze a worker",
    "kill a host",
    "freeze a host",
    "cut a link",
)
WEIGHTS = (3, 3, 1, 1, 1, 1)


class Watched:
    """A command whose output is awaited line by line."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.seen, self._lines = [], queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def until(self, pattern):
        """The match in the next such line, or None if the command ends first."""
        while (line := self._lines.get(timeout=120)) is not None:
            self.seen.append(line)
            if match := re.search(pattern, line):
                return match
        self._lines.put(None)
        return None


def job_processes(host, pattern="paceline"):
    return [pid for pid, line in host.processes().items() if re.search(pattern, line)]


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def strike(kind, net, host, disk):
    """Returns what undoes the fault, once the job has got over it."""
    worker, everything = job_processes(host, r"-m paceline train"), job_processes(host)
    if kind == "kill during a save":
        deadline = time.monotonic() + 5
        while not any((disk / "run/checkpoints").glob(".*")) and time.monotonic() < deadline:
            time.sleep(0.001)
    if kind == "cut a link":
        net.cut(host)
        return lambda: net.mend(host)
    send(everything if "host" in kind else worker, signal.SIGSTOP if "freeze" in kind else signal.SIGKILL)
    return lambda: send(everything if kind == "freeze a host" else (), signal.SIGCONT)


def one_run(rng, faults, folder):
    counts = collections.Counter()
    with Network(3, sshd=True) as net:
        (folder / "home").mkdir()
        for host in net.hosts:
            (folder / host.name).mkdir()
            host.sh(f"mount --bind {folder / host.name} {folder / 'home'}")
        with open(folder / "data.rec", "wb") as file:
            for n in range(IMAGES):
                png = cv2.imencode(".png", np.full((2, 2, 3), (0, n % 256, n // 256), np.uint8))[1]
                file.write(encode_record(n, n % 2, png.tobytes()))
        launch = ["launch", "-H", net.hostfile, "--heartbeat-timeout", 3, "--max-restarts", 1000]
        train = f"""paceline train --data-train {folder}/data.rec --network {HERE}/counting_net.py:Counting --out run
            --random-crop 0 --random-mirror 0 --rgb-mean 0 --rgb-std 1 --lr 1 --mom 0 --wd 0 --epochs {EPOCHS}
            --batch-size {GLOBAL_BATCH // 3} --disp-batches 2 --checkpoint-seconds 0.2 --gpus="""
        job = Watched(net.head.command(*PACELINE, *launch, *train.split(), cwd=folder / "home"))
        hosts = net.hosts
        while counts.total() < faults and job.until("Speed"):
            time.sleep(rng.uniform(0, 0.6))
            # The last host's loss can't be survived.
            kind = rng.choices(KINDS[: 6 if len(hosts) > 1 else 3], WEIGHTS[: 6 if len(hosts) > 1 else 3])[0]
            host = rng.choice(hosts)
            undo = strike(kind, net, host, folder / host.name)
            match = job.until(r"restart \d+: .* on (.*)")
            undo()
            if match:
                counts[kind] += 1
                hosts = [host for host in net.hosts if host.name in match[1]]
                # A repaired host may join at the next restart.
                net.hostfile.touch()
                print(f"  {kind} on {host.name}; now {match[1]}", file=sys.stderr, flush=True)
        job.until("$^")
        status = job.process.wait()
        deadline = time.monotonic() + 10
        while (left := sum(len(job_processes(host)) for host in net.hosts)) and time.monotonic() < deadline:
            time.sleep(0.1)
    if status:
        print("".join(job.seen[-60:]), file=sys.stderr)
    return counts, check(folder, status) | {"Processes left": left}


def check(folder, status):
    unreadable = 0
    for path in folder.glob("node*/run/checkpoints/step-*"):
        try:
            read_tensors(path)
        except Damaged:
            unreadable += 1
    found = {"Runs that didn't finish": int(status != 0), "Unreadable checkpoints": unreadable}
    if not status:
        assert json.loads((folder / "home/run/summary.json").read_text())["samples"] == EPOCHS * IMAGES
        visits = (-GLOBAL_BATCH * read_tensors(folder / "home/run/model.safetensors")[0]["visits"]).round()
        found["Images lost or repeated"] = int((visits != EPOCHS).sum())
    return found


def measure():
    rng, faults, problems, runs = random.Random(0), collections.Counter(), collections.Counter(), 0
    while faults.total() < FAULTS and not problems["Runs that didn't finish"]:
        counts, found = one_run(rng, min(PER_RUN, FAULTS - faults.total()), scratch())
        faults.update(counts)
        problems.update(found)
        runs += 1
    kinds = ", ".join(f"{kind} ({faults[kind]})" for kind in KINDS)
    rows = [[name, count, 0] for name, count in problems.items()]
    return f"{faults.total()} faults in {runs} runs: {kinds}.\n\n{table(['', 'Found', 'Target'], rows)}"
