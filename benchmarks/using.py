"""Using a model on the CPU: `eval` against timm's own pipeline, `predict`'s delay, and the memory of both."""

import json
import os
import statistics
import sys
import time
from functools import partial

from benchmarks.harness import PACELINE, PEERS, data_file, ratio, run, scratch, spread, table, take_turns
from paceline.data.formats import open_source
from paceline.models import hub
from paceline.models.opening import read_card

MODEL = "timm/resnet18.a1_in1k"
# Copies of the 200 photos.
TIMED, FEW, MANY = 4, 13, 65


def write_photos(root, copies):
    """Class folders, in which the copies of a photo are links to one file."""
    source, names = open_source(str(data_file("imagenet-200.rec"))), read_card(MODEL).class_names
    for index, label in enumerate(source.labels):
        (folder := root / names[label].split()[0]).mkdir(parents=True, exist_ok=True)
        (first := folder / f"{index}-0.jpg").write_bytes(source.read(index))
        for copy in range(1, copies):
            os.link(first, folder / f"{index}-{copy}.jpg")
    return root


def timed(command):
    """The whole command's seconds, and its output."""
    start = time.perf_counter()
    out = run(command, {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1})
    return time.perf_counter() - start, out


def peak_mb(command):
    # A child's peak starts from its parent's, so a small process stands between.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    return float(timed([sys.executable, "-c", script, *command])[1])


def scoring(photos):
    results = take_turns(
        {
            "Stock PyTorch, with timm's transform": partial(
                timed, [sys.executable, PEERS / "torch_eval.py", MODEL.removeprefix("timm/"), photos]
            ),
            "`paceline eval`": partial(timed, [*PACELINE, "eval", MODEL, "--data-val", photos, "--json"]),
        }
    )
    rows, stock = [], None
    for name, runs in results.items():
        score = json.loads(runs[0][1])
        speeds = [score["count"] / seconds for seconds, _ in runs]
        stock = stock or speeds
        rows.append(
            [name, f"{score['top1']:.1%}", f"{score['top5']:.1%}", spread(speeds, 1), ratio(speeds, stock)]
        )
    title = f"`{MODEL}`, {score['count']:,} photos"
    return table([title, "Top-1", "Top-5", "Images/s, with start-up", "Against stock (target: 1.5x)"], rows)


def delay(photo, own_model):
    rows = []
    for name, model, libraries in (
        (f"`{MODEL}`", MODEL, "torch, timm"),
        ("A run's ResNet-50", own_model, "torch"),
    ):
        ours, imports = take_turns(
            {
                "predict": lambda model=model: timed([*PACELINE, "predict", model, photo])[0],
                "import": lambda libraries=libraries: timed([sys.executable, "-c", f"import {libraries}"])[0],
            }
        ).values()
        extra = statistics.median(ours) - statistics.median(imports)
        rows.append([name, spread(ours, 2), f"{spread(imports, 2)} for {libraries}", f"{extra:+.2f}"])
    return table(["`predict` on one photo", "Seconds", "Importing alone", "Difference (target: 0.5)"], rows)


def memory(few, many):
    # A small input makes many images quick. What might pile up for each image doesn't depend on it.
    small = [MODEL, "--image-shape", "3,32,32", "--json"]
    rows = [
        [
            f"`{words[0]}`",
            *(f"{peak_mb([*PACELINE, words[0], *small, *words[1:], folder]):,.0f}" for folder in (few, many)),
        ]
        for words in (["eval", "--data-val"], ["predict"])
    ]
    return table(["Peak memory at 32 px, MB", *(f"{200 * copies:,} images" for copies in (FEW, MANY))], rows)


def measure():
    hub.fetch(MODEL)
    root = scratch()
    photos, few, many = (write_photos(root / str(copies), copies) for copies in (TIMED, FEW, MANY))
    run(
        [
            *PACELINE,
            "train",
            "--benchmark",
            1,
            "--max-steps",
            1,
            "--batch-size",
            2,
            "--lr",
            0,
            "--out",
            root / "run",
        ]
    )
    return "\n\n".join([scoring(photos), delay(next(photos.glob("*/*")), root / "run"), memory(few, many)])
