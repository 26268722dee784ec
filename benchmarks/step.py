"""The training step on the CPU: ResNet-50 at 224 px, batch 32, float32, on all cores."""

import os
import sys

from benchmarks.harness import (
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

WARM, STEPS = 3, 4


def ours(*flags, warm=WARM, steps=STEPS):
    out = scratch()
    # The rate only keeps one repeated batch from diverging.
    length = ["--max-steps", warm + steps, "--disp-batches", 1, "--lr", 0.001]
    run([*PACELINE, "train", "--benchmark", 1, *length, *flags, "--out", out])
    return steady_speed(out, warm)


def stock(network, side, batch, *flags, warm=WARM, steps=STEPS):
    sizes = ["--side", side, "--batch", batch, "--classes", 1000, "--warm", warm, "--steps", steps]
    return run_peer([sys.executable, PEERS / "torch_step.py", network, *sizes, *flags])["speed"]


def mxnet():
    command = [
        peer_python("mxnet"),
        PEERS / "mxnet_step.py",
        "resnet50_v2",
        224,
        32,
        1000,
        WARM,
        STEPS,
        "local",
    ]
    return run_peer(command, {"OMP_NUM_THREADS": len(os.sched_getaffinity(0))})["speed"]


def measure():
    speeds = take_turns(
        {
            "Stock PyTorch, torchvision's ResNet-50": lambda: stock("resnet50", 224, 32),
            "MXNet 1.9.1, pre-activation ResNet-50": mxnet,
            "Paceline, `--network resnet` (pre-activation)": lambda: ours("--gpus", "", "--batch-size", 32),
            "Paceline, `--network resnet50` (timm's)": lambda: ours(
                "--gpus", "", "--batch-size", 32, "--network", "resnet50"
            ),
        }
    )
    base, second, *_ = speeds.values()
    rows = [[name, spread(own, 1), ratio(own, base), ratio(own, second)] for name, own in speeds.items()]
    return table(["", "Images/s", "Against stock PyTorch (target: 1.7x)", "Against MXNet"], rows)
