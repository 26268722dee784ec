"""Small data sets, and running the real command."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from paceline.addresses import free_port
from paceline.data.recordio import encode_record

TESTS = Path(__file__).parent
FIXTURES = TESTS / "fixtures"
NETS = TESTS / "nets.py"
PACELINE = [sys.executable, "-m", "paceline"]
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
NO_AUGMENTATION = ["--random-crop", "0", "--random-mirror", "0"]


def encode(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, format, **options)
    return buffer.getvalue()


def noisy(colour, seed, size=(12, 12)):
    noise = np.random.default_rng(seed).integers(-40, 40, (*size, 3))
    return (noise + colour).clip(0, 255).astype(np.uint8)


def make_folders(root, per_class=8, classes=COLOURS, size=(12, 12), seed=0):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            pixels = noisy(COLOURS.get(name, (128, 128, 128)), [seed, label, number], size)
            (root / name / f"{number}.png").write_bytes(encode(pixels))
    return root


def make_rec(path, labels, size=(12, 12), seed=0, index=False):
    """Image i has the colour of class labels[i] % 3."""
    colours, lines = list(COLOURS.values()), []
    with open(path, "wb") as file:
        for key, label in enumerate(labels):
            lines.append(f"{key}\t{file.tell()}\n")
            file.write(encode_record(key, label, encode(noisy(colours[int(label) % 3], [seed, key], size))))
    if index:
        path.with_suffix(".idx").write_text("".join(lines))
    return path


def processes_marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("PACELINE_TEST_MARK") == mark and process.status() != "zombie":
                found.append(process)
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        """One message that has these words, and exit status 2."""
        assert self.status == 2, self.out + self.err
        assert self.err.count("paceline: error:") == 1 and "Traceback" not in self.err, self.err
        for word in words:
            assert str(word) in self.err
        return self


class Job:
    """A running command, whose descendants can be found by a mark in their environment."""

    def __init__(self, command, env=None, cwd=None, stdin=None):
        self.mark = uuid.uuid4().hex
        # Tests share two cores, where idle OpenMP threads would spin against each other.
        ours = {"PACELINE_TEST_MARK": self.mark, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment = {k: str(v) for k, v in (os.environ | ours | (env or {})).items() if v is not None}
        self.process = subprocess.Popen(
            list(map(str, command)), env=environment, cwd=cwd, stdin=stdin, stdout=-1, stderr=-1, text=True
        )

    def read_until(self, words):
        while words not in (line := self.process.stdout.readline()):
            assert line, self.finish().err

    def finish(self, seconds=240):
        """Wait for the end, and check that no process is left."""
        try:
            out, err = self.process.communicate(timeout=seconds)
            wait_until(lambda: not processes_marked(self.mark), 10)
        finally:
            self.kill()
        return Result(self.process.returncode, out, err)

    def kill(self):
        for process in processes_marked(self.mark):
            with contextlib.suppress(psutil.Error):
                process.kill()


def paceline(*arguments, **options):
    return Job([*PACELINE, *arguments], **options).finish()


def train(*arguments, **options):
    return paceline("train", *arguments, **options)


def train_nodes(*per_node):
    """Start nodes by hand, each with its own flags."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    jobs = [
        Job([*PACELINE, "train", "-n", len(per_node), "-nr", number, *flags], env)
        for number, flags in enumerate(per_node)
    ]
    try:
        return [job.finish() for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def run_ranks(count, script, *arguments, env=None):
    """Run a script on several ranks with torchrun's variables, and return each one's result."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count} | (env or {})
    jobs = [
        Job([sys.executable, script, *arguments], env | {"RANK": rank, "GROUP_RANK": rank})
        for rank in range(count)
    ]
    try:
        return [job.finish() for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder, kind):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]


def weights(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")
