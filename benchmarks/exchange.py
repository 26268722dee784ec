"""Two hosts with one core each on a slow link, batch 64 per host, beside DistributedDataParallel and MXNet."""

import json
import math
import sys

import psutil

from benchmarks.harness import PACELINE, PEERS, peer_python, records, scratch, table
from benchmarks.hosts import Network, finish, last_json, start, start_ddp, start_mxnet, start_ours

NETWORKS = {"resnet18": 32, "resnet50": 64}


def flags_for(network, warm, steps):
    """The last report covers `steps` steps, after at least `warm`."""
    total = steps * (1 + math.ceil(warm / steps))
    shape = f"3,{NETWORKS[network]},{NETWORKS[network]}"
    sizes = ["--image-shape", shape, "--num-classes", 10, "--batch-size", 64, "--lr", 0.001]
    return ["--benchmark", 1, "--network", network, *sizes, "--max-steps", total, "--disp-batches", steps]


def last_report(out):
    return records(out, "train")[-1]["samples_per_second"]


def limit(net, network, steps):
    """Both hosts train at once, each on its own."""
    folder = scratch()
    commands = [
        [*PACELINE, "train", "--gpus", "", *flags_for(network, 3, steps), "--out", folder / str(n)]
        for n in (0, 1)
    ]
    finish([start(host, n, commands[n], {}) for n, host in enumerate(net.hosts)])
    return sum(last_report(folder / str(n)) for n in (0, 1))


def ours(net, network, codec, warm, steps):
    processes, out = start_ours(net, "train", *flags_for(network, warm, steps), "--gc-type", codec)
    output = finish(processes)
    if codec == "auto" and "Compression: chose" not in output:
        raise RuntimeError("auto had not settled")
    return last_report(out), json.loads((out / "summary.json").read_text())["compression"]


def ddp(net, network, hook, warm, steps):
    sizes = ["--side", NETWORKS[network], "--batch", 64, "--classes", 10, "--warm", warm, "--steps", steps]
    command = [sys.executable, PEERS / "torch_step.py", network, *sizes, "--tuned", "--ddp", hook]
    return last_json(finish(start_ddp(net, command)))["speed"]


def mxnet(net, network, warm, steps):
    sizes = [NETWORKS[network], 64, 10, warm, steps]
    command = [peer_python("mxnet"), PEERS / "mxnet_step.py", f"{network}_v1", *sizes, "dist_sync"]
    return last_json(finish(start_mxnet(net, command)))["speed"]


def speeds(network, rate):
    steps = 28 if network == "resnet18" else 7
    # Uncompressed steps at 100 Mbit/s take seconds each, and vary little.
    slow = (2, 4) if rate == "1gbit" else (1, 1)
    with Network(2, rate=rate) as net:
        found = {"limit": limit(net, network, steps)}
        found["MXNet"] = mxnet(net, network, *slow)
        found["DDP"] = ddp(net, network, "plain", *slow)
        found["DDP, fp16"] = ddp(net, network, "fp16", *slow)
        found["DDP, PowerSGD"] = ddp(net, network, "powersgd", 3, steps)
        found["exact"], _ = ours(net, network, "none", *slow)
        found["auto"], chosen = ours(net, network, "auto", 28 if rate == "1gbit" else 14, steps)
    print(f"  {network} {rate}: {found} {chosen}", file=sys.stderr, flush=True)
    return found, chosen


def speed_table():
    results = {
        (network, rate): speeds(network, rate) for rate in ("1gbit", "100mbit") for network in NETWORKS
    }
    lines = {
        "The limit: Paceline with no exchange": lambda s, _: f"{s['limit']:.0f}",
        "MXNet `dist_sync`": lambda s, _: f"{s['MXNet']:.0f}",
        "DistributedDataParallel": lambda s, _: f"{s['DDP']:.0f}",
        "with its fp16 hook": lambda s, _: f"{s['DDP, fp16']:.0f}",
        "with its PowerSGD hook, rank 4": lambda s, _: f"{s['DDP, PowerSGD']:.0f}",
        "**Paceline, exact**": lambda s, _: f"{s['exact']:.0f}",
        "against the better exact peer (target at 1 Gbit/s: 1.2x)": lambda s, _: (
            f"{s['exact'] / max(s['DDP'], s['MXNet']):.2f}x"
        ),
        "**Paceline, `--gc-type auto`**": lambda s, chosen: f"{s['auto']:.0f} ({chosen})",
        "of the limit (target: 90% at 1 Gbit/s, 80% at 100 Mbit/s)": lambda s, _: (
            f"{s['auto'] / s['limit']:.1%}"
        ),
        "against the PowerSGD hook": lambda s, _: f"{s['auto'] / s['DDP, PowerSGD']:.2f}x",
    }
    header = ["Images/s, whole job", *(f"{n}, {NETWORKS[n]} px, {rate}" for n, rate in results)]
    return table(
        header, [[name, *(cell(*result) for result in results.values())] for name, cell in lines.items()]
    )


def bytes_per_step(workers, codec):
    """Sent by a worker's interface. The difference between two runs leaves out the start-up broadcast."""

    def sent(rounds):
        with Network(workers) as net:
            flags = ["--network", "resnet18", "--num-classes", 10, "--test-results", 0, "--gc-type", codec]
            finish(start_ours(net, "bandwidth", *flags, "--num-batches", rounds, "--disp-batches", rounds)[0])
            host = net.hosts[-1]
            return json.loads(host.sh(f"ip -j -s link show {host.interface}"))[0]["stats64"]["tx"]["bytes"]

    return (sent(6) - sent(1)) / 5


def bytes_table():
    exact, two, eight = bytes_per_step(2, "none"), bytes_per_step(2, "2bit"), bytes_per_step(8, "2bit")
    rows = [
        ["exact, 2 workers", f"{exact / 1e6:.2f}", "", ""],
        ["`2bit`, 2 workers", f"{two / 1e6:.2f}", f"{exact / two:.1f}x fewer", "14x fewer"],
        ["`2bit`, 8 workers", f"{eight / 1e6:.2f}", f"{eight / two:.2f}x that of 2 workers", "under 2x"],
    ]
    return table(["ResNet-18", "MB sent per worker and step", "Ratio", "Target"], rows)


def resident_mb(codec):
    """A worker's memory halfway through a run and at its end."""
    with Network(2) as net:
        processes, _ = start_ours(net, "train", *flags_for("resnet18", 91, 1), "--gc-type", codec)
        sizes = [
            psutil.Process(processes[0].pid).memory_info().rss / 1e6
            for line in processes[0].stdout
            if "Batch [45]" in line or "Batch [90]" in line
        ]
        finish(processes)
    return sizes


def memory_table():
    sizes = {codec: resident_mb(codec) for codec in ("none", "fp16", "2bit", "powersgd")}
    rows = [
        [f"`{codec}`", f"{early:.0f}", f"{late:.0f}", f"{(late - sizes['none'][1]) / 44.7:+.1f}"]
        for codec, (early, late) in sizes.items()
    ]
    return table(
        ["ResNet-18 (44.7 MB)", "MB at step 45", "at step 90", "Copies more than exact (target: 3)"], rows
    )


def measure():
    return "\n\n".join([speed_table(), bytes_table(), memory_table()])
