"""What each ingredient of the fast recipe is worth, and the recipe on work that it wasn't tuned on.

No test set is used to choose anything: CIFAR-10 is scored on the split that the recipe holds out.
"""

import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.harness import PACELINE, WORK, data_file, run, scratch, table
from paceline.data.formats import open_source

SEEDS = (1, 2)
CHANGES = {
    "nothing": "",
    "SGD for Muon": "--optimizer nag --lr 0.4",
    "no label smoothing": "--label-smoothing 0",
    "mirrors by lot": "--alternate-mirror 0",
    "shifts": "--pad-size 4",
    "mixup and CutMix": "--mixup 0.2 --cutmix 1",
    "RandAugment": "--randaugment 5",
    "weight averaging": "--weight-average 0.99",
    "a growing image": "--start-size 16",
    "mirrored evaluation": "--mirror-eval",
}
# Where Debian's dataset-fashion-mnist puts it.
FASHION = Path("/usr/share/datasets/fashion-mnist")
# ImageNet's classes below this number are animals.
FIRST_OBJECT = 398


def train(*flags, launch=()):
    """Top-1 in percent, the whole command's seconds, and the images that were scored."""
    out, start = scratch() / "run", time.perf_counter()
    launcher = [*PACELINE, "launch", *launch, "--log-dir", out.with_name("logs")] if launch else []
    run([*launcher, *PACELINE, "train", "--recipe", "fast", "--gpus", "", *flags, "--out", out])
    summary = json.loads((out / "summary.json").read_text())
    result = 100 * summary["val_top1"], time.perf_counter() - start, summary["val_count"]
    print(f"  {flags[2:]}: {result}", file=sys.stderr, flush=True)
    return result


def cifar():
    return ["--data-train", data_file("cifar10-train.rec")]


def ingredients():
    rows = []
    for name, flags in CHANGES.items():
        scores, seconds, _ = zip(
            *(train(*cifar(), "--epochs", 2, "--seed", s, *flags.split()) for s in SEEDS), strict=True
        )
        shown = [", ".join(f"{score:.1f}" for score in scores), f"{statistics.fmean(seconds):.0f}"]
        rows.append([name, flags and f"`{flags}`", *shown])
    return table(["Changed in 2 epochs of CIFAR-10", "Flags", "Top-1 by seed, %", "Seconds"], rows)


def photos():
    """The 200 photos as animals and objects."""
    root, source = WORK / "animals", open_source(str(data_file("imagenet-200.rec")))
    for index, label in enumerate(source.labels):
        (folder := root / ("animal" if label < FIRST_OBJECT else "object")).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.jpg").write_bytes(source.read(index))
    return ["--data-train", root]


def untuned():
    cases = {
        "CIFAR-10, no further flags": lambda: train(*cifar()),
        "CIFAR-10, 2 epochs on 4 workers that share the cores": lambda: train(
            *cifar(), "--epochs", 2, launch=["-n", 4]
        ),
        "Fashion-MNIST, no further flags": lambda: train("--dataset", "fashion-mnist", "--data-dir", FASHION),
        "200 photos of animals and objects, no further flags": lambda: train(*photos()),
        "the same from random weights: `--network resnet18 --epochs 14`": lambda: train(
            *photos(), "--network", "resnet18", "--epochs", 14
        ),
    }
    rows = [
        [name, *(f"{x:,.{d}f}" for x, d in zip(case(), (1, 0, 0), strict=True))]
        for name, case in cases.items()
    ]
    return table(["`--recipe fast` on", "Top-1, %", "Seconds", "Images scored"], rows)


def measure():
    return f"{ingredients()}\n\n{untuned()}"
