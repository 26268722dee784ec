"""How soon training goes on after a fault, and what checkpoints cost."""

import signal
import sys
import threading
import time

import psutil

from benchmarks.harness import PACELINE, pinned, records, scratch, spread, table, take_turns
from benchmarks.hosts import Network, start
from benchmarks.soak import Watched, job_processes, send
from paceline.addresses import free_port
from paceline.cli.demo import DATA


def training():
    flags = ["--num-layers", "8", "--batch-size", "16", "--disp-batches", "1", "--gpus="]
    return ["train", "--data-train", str(DATA / "train.rec"), *flags, "--out", str(scratch())]


def time_to_next_step(command, strike, sign="Devices:"):
    job = Watched(command)
    job.until(r"Epoch\[1\] Batch \[20\]")
    struck_at = time.perf_counter()
    strike(job)
    is_back = job.until(sign) and (sign != "Devices:" or job.until("Speed"))
    seconds = time.perf_counter() - struck_at
    job.process.terminate()
    job.process.wait()
    assert is_back, "".join(job.seen[-30:])
    return seconds


def kill_last_worker(job):
    family = psutil.Process(job.process.pid).children(recursive=True)
    [worker] = [p for p in family if "train" in p.cmdline() and p.environ().get("RANK") == "1"]
    worker.kill()


def locally():
    command = [*PACELINE, "launch", "-n", "2", "--log-dir", str(scratch().parent), "paceline", *training()]
    return time_to_next_step(command, kill_last_worker)


def under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=3"]
    return time_to_next_step(
        [*torchrun, f"--master-port={free_port()}", "-m", "paceline", *training()], kill_last_worker
    )


def over_ssh(cut):
    with Network(2, sshd=True, pin=True) as net:
        command = net.head.command(
            *PACELINE, "launch", "-H", net.hostfile, "paceline", *training(), cwd=net.folder
        )
        if cut:
            return time_to_next_step(command, lambda _: net.cut(net.hosts[1]), "silent for")
        return time_to_next_step(
            command, lambda _: send(job_processes(net.hosts[1], "-m paceline train"), signal.SIGKILL)
        )


def under_torchrun_on_two_hosts():
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
    ]
    with Network(2) as net:
        command = [*torchrun, "--rdzv-endpoint=node0:29400", "-m", "paceline", *training()]
        other = start(net.hosts[1], 1, command, {})
        threading.Thread(target=other.communicate, daemon=True).start()
        return time_to_next_step(
            net.hosts[0].command(*pinned(1, command)),
            lambda _: send(job_processes(net.hosts[1], "-u -m paceline train"), signal.SIGKILL),
        )


def checkpoint_cost():
    """The seconds and the megabytes that one save of ResNet-152 takes from a run."""

    def one(seconds):
        flags = [
            "--num-layers",
            152,
            "--batch-size",
            4,
            "--max-steps",
            45,
            "--disp-batches",
            1,
            "--lr",
            0.001,
        ]
        command = [*PACELINE, "train", "--benchmark", 1, "--gpus=", *flags, "--checkpoint-seconds", seconds]
        job = Watched(list(map(str, [*command, "--out", out := scratch()])))
        job.until(r"Batch \[44\]")
        with open(f"/proc/{job.process.pid}/status") as status:
            peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        job.process.wait()
        steps = records(out, "train")[2:44]
        saves = int(steps[-1]["time"] // seconds)
        size = max(path.stat().st_size for path in (out / "checkpoints").iterdir())
        return steps[-1]["time"] - steps[0]["time"], saves, peak_kb / 1e3, size / 1e6

    (plain_s, _, plain_mb, state_mb), (saving_s, saves, saving_mb, _) = one(10**6), one(8)
    return (saving_s - plain_s) / saves, (saving_mb - plain_mb) / state_mb


def measure():
    times = take_turns(
        {
            "local": locally,
            "torchrun": under_torchrun,
            "ssh": lambda: over_ssh(cut=False),
            "torchrun2": under_torchrun_on_two_hosts,
        }
    )
    lost_s, copies = checkpoint_cost()
    rows = [
        [
            "Killed worker to next step: two workers on one host",
            f"{spread(times['local'], 1)} s",
            "under 10 s, and torchrun's",
        ],
        ["The same job under `torchrun --max-restarts`", f"{spread(times['torchrun'], 1)} s", ""],
        ["The same on two ssh hosts", f"{spread(times['ssh'], 1)} s", "under 10 s, and torchrun's"],
        ["That job under `torchrun --max-restarts`", f"{spread(times['torchrun2'], 1)} s", ""],
        ["Cut link to the host being named", f"{over_ssh(cut=True):.1f} s", "under 30 s"],
        [
            "Training time lost to a ResNet-152 checkpoint",
            f"{lost_s:.2f} s, or {lost_s / 300:.2%} of 300 s",
            "under 1%",
        ],
        ["Its extra peak memory, in copies of the state", f"{copies:.2f}", "at most 1"],
    ]
    return table(["", "Measured", "Target"], rows)
