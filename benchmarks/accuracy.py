"""What compression costs in accuracy: ResNet-20 on CIFAR-10, with the same seeds for each codec."""

import json
import statistics
import sys

from benchmarks.harness import PACELINE, data_file, run, scratch, table

RECIPE = ["--num-layers", 20, "--epochs", 2, "--optimizer", "nag", "--lr-schedule", "onecycle", "--lr", 0.2]
SEEDS = (1, 2, 3)


def cifar():
    return ["--data-train", data_file("cifar10-train.rec"), "--data-val", data_file("cifar10-test.rec")]


def top1(*flags):
    out = scratch()
    run([*PACELINE, "train", *cifar(), *RECIPE, "--gpus", "", "-g", 2, *flags, "--out", out])
    result = 100 * json.loads((out / "summary.json").read_text())["val_top1"]
    print(f"  {flags}: {result:.2f}", file=sys.stderr, flush=True)
    return result


def measure():
    scores = {
        name: [top1("--gc-type", name, "--seed", seed) for seed in SEEDS]
        for name in ("none", "2bit", "powersgd")
    }
    exact = statistics.fmean(scores["none"])
    rows = [
        [
            f"`{name}`",
            ", ".join(f"{x:.1f}" for x in own),
            f"{statistics.fmean(own):.1f}",
            f"{statistics.fmean(own) - exact:+.1f}",
        ]
        for name, own in scores.items()
    ]
    return table(["`--gc-type`", "Top-1 by seed, %", "Mean", "Against exact (target: within 1)"], rows)
