"""The training step on the CPU, in float32 and on all cores, beside PyTorch and MXNet."""

import os
import statistics
import subprocess
import sys
from typing import NamedTuple

import psutil

from benchmarks.harness import (
    KEEP_MEMORY,
    PACELINE,
    PEERS,
    peer_python,
    ratio,
    run,
    run_peer,
    scratch,
    spread,
    steady_speed,
    table,
    take_turns,
)


class Case(NamedTuple):
    title: str
    # Its name for Paceline, for PyTorch and for MXNet.
    ours: str
    torch: str
    mxnet: str
    side: int = 224
    batch: int = 32
    steps: int = 3
    warm: int = 3
    validate: bool = False


MAIN = [
    Case("ResNet-50", "resnet50", "resnet50", "resnet50_v1", steps=2),
    Case("ResNet-18", "resnet18", "resnet18", "resnet18_v1", steps=4),
]
OTHERS = [
    Case("ResNet-20, 32 px, batch 128", "resnet", "small:20", "resnet20", 32, 128, steps=30, warm=5),
    Case("MobileNetV2", "mobilenetv2_100", "mobilenet_v2", "mobilenetv2_1.0"),
    Case("ViT-Ti/16", "vit_tiny_patch16_224", "timm:vit_tiny_patch16_224", ""),
    Case("ResNet-152, batch 16", "resnet152", "resnet152", "resnet152_v1", batch=16, steps=2),
    Case("ResNet-50, validation", "", "resnet50", "resnet50_v1", validate=True),
]


def command(case, out, *flags):
    sizes = [
        "--network",
        case.ours,
        "--image-shape",
        f"3,{case.side},{case.side}",
        "--batch-size",
        case.batch,
    ]
    # The rate only keeps one repeated batch from diverging.
    length = ["--max-steps", case.warm + case.steps, "--disp-batches", 1, "--lr", 0.001]
    return [*PACELINE, "train", "--benchmark", 1, "--gpus", "", *sizes, *length, *flags, "--out", out]


def ours(case):
    if case.validate:
        return script(case, "--tuned", "--trainer")["speed"]
    run(command(case, out := scratch()))
    return steady_speed(out, case.warm)


def script(case, *flags, env=None):
    sizes = [
        "--side",
        case.side,
        "--batch",
        case.batch,
        "--classes",
        1000,
        "--warm",
        case.warm,
        "--steps",
        case.steps,
    ]
    flags += ("--validate",) * case.validate
    return run_peer([sys.executable, PEERS / "torch_step.py", case.torch, *sizes, *flags], env)


def mxnet(case):
    sizes = [case.side, case.batch, 1000, case.warm, case.steps, "validate" if case.validate else "local"]
    words = [peer_python("mxnet"), PEERS / "mxnet_step.py", case.mxnet, *sizes]
    return run_peer(words, {"OMP_NUM_THREADS": len(os.sched_getaffinity(0))})["speed"]


def speeds(case, peaks, repeats):
    def stock():
        result = script(case)
        peaks[case] = result["peak_mb"]
        return result["speed"]

    peers = {"stock": stock, "tuned": lambda: script(case, "--tuned", env=KEEP_MEMORY)["speed"]}
    if case.mxnet:
        peers["mxnet"] = lambda: mxnet(case)
    found = take_turns(peers | {"ours": lambda: ours(case)}, *repeats)
    best = max((found[name] for name in peers), key=statistics.median)
    figures = [
        spread(found[name], 1) if name in found else "" for name in ("stock", "tuned", "mxnet", "ours")
    ]
    return [case.title, *figures, ratio(found["ours"], found["stock"]), ratio(found["ours"], best)]


def memory(case, stock_mb):
    """Freed memory is kept, so the size after a step is the peak so far."""
    words = command(case._replace(steps=12), scratch())
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True) as process:
        own = psutil.Process(process.pid)
        sizes = [own.memory_info().rss / 2**20 for line in process.stdout if "Speed:" in line][:-1]
    early, late = max(sizes[:6]), max(sizes)
    through_trainer = script(case, "--trainer")["speed"]
    return [
        case.title,
        f"{through_trainer:.1f}",
        *(f"{mb:,.0f}" for mb in (stock_mb, early, late)),
        f"{late / stock_mb:.2f}x",
    ]


def measure():
    peaks = {}
    rows = [speeds(case, peaks, ()) for case in MAIN] + [speeds(case, peaks, (1,)) for case in OTHERS]
    header = [
        "Images/s",
        "Stock PyTorch",
        "Tuned PyTorch",
        "MXNet",
        "Paceline",
        "Against stock",
        "Against the best",
    ]
    second = [
        "",
        "The stock script with `Trainer`, images/s",
        "Stock PyTorch's peak, MiB",
        "Paceline's by step 6",
    ]
    second += ["by step 13", "Ratio (target: 1.5x)"]
    return table(header, rows) + "\n\n" + table(second, [memory(case, peaks[case]) for case in MAIN])
