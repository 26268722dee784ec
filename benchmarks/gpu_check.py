"""`make gpu-check`: the CUDA tests, then speed and time to accuracy beside the peers. Downloads nothing.

Its argument is the benchmarks' data folder. Without one, the images are made up and accuracy is left out.
"""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import cv2
import numpy as np
import torch

from benchmarks import harness, loading, sooner, step
from benchmarks.harness import HERE, PACELINE, WORK, records, run, run_peer, scratch, table
from paceline.data.recordio import encode_record
from paceline.kv.codecs import BLOCK, Compression, Sender, padded


class Scale(NamedTuple):
    device: str
    network: str
    side: int
    batch: int
    # Before the clock starts, and after. The first fill the cache and the peers' queues.
    warm: int
    steps: int
    small_images: int
    gradient_values: int


FULL = Scale("cuda", "resnet50", 224, 256, 40, 80, 50_000, 25_557_032)


def make_up_data(folder, small_images):
    """Packs under the real ones' names. Blurred noise of this size costs about as much to decode as a photo."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    packs = {
        "imagenet-200": (20, 375, 500),
        "cifar10-train": (small_images, 32, 32),
        "cifar10-test": (20, 32, 32),
    }
    for name, (count, *size) in packs.items():
        with open(folder / f"{name}.rec", "wb") as file:
            for key in range(count):
                pixels = cv2.blur(random.integers(0, 256, (*size, 3), np.uint8), (3, 3))
                file.write(encode_record(key, key % 10, cv2.imencode(".jpg", pixels)[1].tobytes()))
    return folder


def train(scale, *flags):
    gpus = "0" if scale.device == "cuda" else ""
    run([*PACELINE, "train", "--gpus", gpus, *flags, "--out", out := scratch()])
    return out


def train_on_photos(scale, steps, *flags):
    sizes = [
        "--image-shape",
        f"3,{scale.side},{scale.side}",
        "--batch-size",
        scale.batch,
        "--num-classes",
        1000,
    ]
    length = [
        "--num-examples",
        steps * scale.batch,
        "--disp-batches",
        scale.warm,
        "--lr",
        0.01,
        "--epochs",
        1,
    ]
    # A run of real length compiles by itself.
    flags += ("--compile",) * (scale.device == "cuda")
    data = ["--data-train", loading.photos(".rec"), "--network", scale.network, "--dtype", "bfloat16"]
    return records(train(scale, *data, *sizes, *length, *flags), "train")


def speed(windows):
    return sum(window["count"] for window in windows) / sum(window["seconds"] for window in windows)


def photo_rows(scale):
    case = step.Case("", "", scale.network, "", scale.side, scale.batch, scale.steps, scale.warm)
    flags = ["--device", scale.device, "--amp", "--photos", loading.photos()]
    stock = step.script(case, *flags)["speed"]
    flags += ["--tuned", *["--compile"] * (scale.device == "cuda")]
    timm = step.script(case._replace(torch=f"timm:{scale.network}"), *flags)["speed"]
    windows = train_on_photos(scale, scale.warm + scale.steps, "--cache", "off")[1:]
    own, waited = speed(windows), sum(window["workers"][0]["data_s"] for window in windows)
    yield ["From JPEG, beside stock PyTorch", f"{own:,.0f}/s", f"{stock:,.0f}/s", f"{own / stock:.2f}x", "2x"]
    yield ["beside timm's, channels-last and compiled", "", f"{timm:,.0f}/s", f"{own / timm:.2f}x", "1.15x"]
    yield ["waiting for data", f"{waited / sum(w['seconds'] for w in windows):.1%}", "", "", "under 3%"]

    coding = coding_seconds(scale)
    yield [
        "`2bit` coding",
        f"{coding * 1000:.1f} ms",
        "",
        f"{coding * own / scale.batch:.1%} of a step",
        "under 5%",
    ]

    # What the fast recipe does on ImageNet. Each of the four sizes has a report to compile in, then a timed one.
    recipe = ["--start-size", scale.side // 2, "--cache-size", scale.side * 8 // 7, "--weight-average", 0.999]
    growing = speed(train_on_photos(scale, 8 * scale.warm, *recipe, "--label-smoothing", 0.1)[1::2])
    yield ["Over the fast recipe's image sizes", f"{growing:,.0f}/s", "", "", "14,000/s"]


def coding_seconds(scale):
    """One of two workers' share: its gradients up, and half of their sum down."""
    values = torch.randn(padded(scale.gradient_values, 2), device=scale.device)
    half, codec = values[: len(values) // 2], Compression("2bit").codecs(torch.float32)[0]
    up, down, times = Sender(codec, values), Sender(codec, half), []
    for _ in range(5):
        start = time.perf_counter()
        for number, rows in enumerate(up.encode(values).chunk(2)):
            codec.decode(rows, half.view(-1, BLOCK), add=number > 0)
        codec.decode(down.encode(half).repeat(2, 1), values.view(-1, BLOCK))
        values[0].item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def cifar_flags(scale):
    workers = min(8, len(os.sched_getaffinity(0)) - 1)
    return ["--device", scale.device, "--amp", "--workers", workers]


def small_image_row(scale):
    batch = 2 * scale.batch
    stock = run_peer(sooner.stock_command("resnet18", 2, 0.1, 4, batch, 0, *cifar_flags(scale)))["speed"]
    flags = ["--data-train", harness.data_file("cifar10-train.rec"), "--network", "resnet18", "--epochs", 2]
    flags += ["--batch-size", batch, "--dtype", "bfloat16", *["--compile"] * (scale.device == "cuda")]
    own = harness.steady_speed(train(scale, *flags), 1, "epoch")
    return [
        "ResNet-18 at 32 px, beside stock PyTorch",
        f"{own:,.0f}/s",
        f"{stock:,.0f}/s",
        f"{own / stock:.2f}x",
        "4x",
    ]


def accuracy_row(scale, target=90):
    """torchvision's stem loses too much of 32 px to reach 90%, so the peer has the usual one for small images."""

    def first_to_reach(lengths, train):
        for epochs in lengths:
            if (timed := train(epochs)).top1 >= target:
                break
        return timed

    own = first_to_reach((8, 16, 32), lambda n: sooner.ours("--gpus", 0, "--epochs", n))
    stock = first_to_reach(
        (15, 30), lambda n: sooner.stock("small:18", n, 0.2, 4, 256, 0, *cifar_flags(scale))
    )
    cells = [f"{timed.top1:.1f}% in {timed.seconds:.1f} s" for timed in (own, stock)]
    return [
        f"CIFAR-10 to {target}%, beside one-cycle ResNet-18",
        *cells,
        f"{stock.seconds / own.seconds:.1f}x",
        "10x",
    ]


def compare(scale, data=None):
    os.environ["PACELINE_BENCHMARK_DATA"] = str(data or make_up_data(WORK / "data", scale.small_images))
    rows = [*photo_rows(scale), small_image_row(scale), *([accuracy_row(scale)] if data else [])]
    title = f"{scale.network}, {scale.side} px, batch {scale.batch}, bfloat16, {'real' if data else 'made-up'} images"
    return table([title, "Paceline", "Peer", "Ratio", "Target on an H100"], rows)


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device, and this PyTorch sees none.")
    # The tests change folders, and Paceline may not be installed.
    paths = [str(HERE.parent / "src"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, paths)))
    folders = ["tests/gpu", "tests/data/test_cache.py", "tests/use/test_eval.py"]
    status = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *folders], cwd=HERE.parent
    ).returncode
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(compare(FULL, *map(os.path.abspath, sys.argv[1:2])))
    sys.exit(status)


if __name__ == "__main__":
    main()
