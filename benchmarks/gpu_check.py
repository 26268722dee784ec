"""`make gpu-check`: the CUDA tests, then the training step beside stock PyTorch. Downloads nothing."""

import os
import subprocess
import sys

import torch

from benchmarks import step
from benchmarks.harness import HERE, table


def compare(device, side, batch, warm, steps):
    """A table of ResNet-50's speeds, in float32 and in mixed precision."""
    length = {"warm": warm, "steps": steps}
    ours = ["--network", "resnet50", "--image-shape", f"3,{side},{side}", "--batch-size", batch]
    ours += ["--gpus", "0" if device == "cuda" else ""]
    cases = [
        ("float32", [], [[]]),
        ("bfloat16", ["--amp"], [[], ["--compile"]] if device == "cuda" else [[]]),
    ]
    rows = []
    for dtype, peer_flags, variants in cases:
        stock = step.stock("resnet50", side, batch, "--device", device, *peer_flags, **length)
        for flags in variants:
            speed = step.ours(*ours, "--dtype", dtype, *flags, **length)
            rows.append(
                [" ".join([dtype, *flags]), f"{stock:,.0f}", f"{speed:,.0f}", f"{speed / stock:.2f}x"]
            )
    return table(
        [f"ResNet-50, {side} px, batch {batch}", "Stock PyTorch, images/s", "Paceline", "Ratio"], rows
    )


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device, and this PyTorch sees none.")
    # The tests change folders, and Paceline may not be installed.
    paths = [str(HERE.parent / "src"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, paths)))
    folders = ["tests/gpu", "tests/data/test_cache.py"]
    status = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *folders], cwd=HERE.parent
    ).returncode
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{compare('cuda', 224, 128, 10, 40)}")
    sys.exit(status)


if __name__ == "__main__":
    main()
