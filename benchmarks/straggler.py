"""ResNet-20 on CIFAR-10, on two hosts at 1 Gbit/s of which one is three times slower."""

import json
import sys

from benchmarks.accuracy import RECIPE, cifar
from benchmarks.harness import table
from benchmarks.hosts import Network, finish, start, start_ours


def train(store):
    with Network(2, rate="1gbit") as net:
        processes, out = start_ours(net, "train", *cifar(), *RECIPE, "--batch-size", 64, "--kv-store", store)
        # Two busy loops take two thirds of the second host's core.
        loops = [start(net.hosts[1], 1, [sys.executable, "-c", "while True: pass"], {}) for _ in range(2)]
        try:
            finish(processes)
        finally:
            for loop in loops:
                loop.kill()
                loop.communicate()
    return json.loads((out / "summary.json").read_text())


def measure():
    results = {store: train(store) for store in ("dist_sync", "dist_async")}
    base = results["dist_sync"]
    rows = [
        [
            f"`{store}`",
            f"{own['samples_per_second']:.0f}",
            f"{own['samples_per_second'] / base['samples_per_second']:.2f}x",
            f"{100 * own['val_top1']:.1f}",
        ]
        for store, own in results.items()
    ]
    return table(["", "Images/s", "Ratio (target: 1.7x)", "Top-1, % (target: within 2)"], rows)
