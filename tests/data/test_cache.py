import json
import os
import shutil

import cv2
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    PACELINE,
    Job,
    encode,
    make_folders,
    metrics,
    noisy,
    processes_marked,
    summary,
    train,
    wait_until,
)
from PIL import Image

from paceline.config.load import from_command_line
from paceline.data import room
from paceline.data.dataset import open_dataset
from paceline.data.order import BatchPlan
from paceline.data.store import Store
from paceline.errors import InputError
from paceline.train.feed import Feed
from paceline.train.inputs import Inputs
from paceline.train.resident import Resident


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Rough textures of many sizes and kinds, so that any difference in scaling shows."""
    root, rng, exif = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    kinds = [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"exif": exif}, None]
    for number, options in enumerate(kinds * 2):
        (folder := root / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = cv2.resize(rng.integers(0, 256, (90, 90, 3), np.uint8), rng.integers(40, 400, 2).tolist())
        (folder / f"{number}.jpg").write_bytes(
            encode(pixels) if options is None else encode(pixels, "JPEG", **options)
        )
    return root


def inputs_for(path, *flags, threads=2, device="cpu"):
    data, config = open_dataset(from_command_line(["--data-train", str(path), *map(str, flags)]))
    feed = Feed(data.preprocessing, torch.device(device), torch.channels_last)
    return Inputs(config, data, BatchPlan((5,), 0), feed, threads), config, data


def epochs(inputs, config, count=6):
    batches = [b for e in range(count) for b in inputs.training(e, inputs.plan.training(config.num_examples))]
    if "val" in inputs.loaders:
        batches += inputs.feed([*inputs.validation(), *inputs.validation()])
    return [(images.cpu().numpy().tobytes(), labels.tolist()) for images, labels in batches]


@pytest.mark.parametrize(
    "flags",
    [
        "--image-shape 3,24,24",
        "--image-shape 1,24,24 --max-random-rotate-angle 10",
        "--image-shape 3,24,24 --cache-size 64 --cache-format raw",
        "--image-shape 3,24,24 --cache-size 64 --cache-format jpeg",
        "--image-shape 1,24,24 --cache-size 64 --cache-format jpeg",
    ],
)
def test_pixels_are_the_same_with_any_cache(photos, flags, monkeypatch):
    flags = ["--data-val", photos, *flags.split()]
    expected = epochs(*inputs_for(photos, *flags, "--cache", "off", threads=1)[:2])
    for mode, where in (("auto", "in memory"), ("ram", "in memory"), ("disk", "on disk")):
        inputs, config, data = inputs_for(photos, *flags, "--cache", mode)
        assert where in data.notes[0] and epochs(inputs, config) == expected
        # The second time, the files aren't needed.
        data.train.read = data.val.read = None
        assert epochs(inputs, config) == expected
    monkeypatch.setattr(room, "spare_memory", lambda processes: 9000)
    inputs, config, data = inputs_for(photos, *flags, "--cache", "ram")
    assert " of about " in data.notes[0] and epochs(inputs, config) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--random-mirror 0 --pad-size 1 --fill-value 3",
        "--image-shape 1,12,16 --num-examples 200",
        "--image-shape 3,11,13",
        "--random-crop 0 --pad-size 3",
    ],
)
def test_the_device_gives_the_threads_pixels(tmp_path, flags, device):
    root = make_folders(tmp_path, 44, size=(12, 16))
    # These two are not among those that the survey samples.
    (root / "blue/1.png").write_bytes(encode(noisy((9, 9, 99), 0, (20, 9))))
    (root / "blue/11.png").write_bytes(b"damaged")
    resident, config, _ = inputs_for(root, *flags.split(), device=device)
    threaded = inputs_for(root, *flags.split(), "--cache", "off", device=device)[0]
    assert isinstance(resident.loaders["train"], Resident) and not isinstance(
        threaded.loaders["train"], Resident
    )
    assert epochs(resident, config, 3) == epochs(threaded, config, 3)
    assert resident.loaders["train"].damaged == threaded.loaders["train"].damaged != {}


def test_a_changed_file_is_never_served_stale(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    flags = ("--image-shape", "3,24,24", "--cache-size", 32)
    first, config, _ = inputs_for(root, *flags, "--cache", "disk")
    before = epochs(first, config, 1)
    (root / "a/0.jpg").write_bytes((root / "b/1.jpg").read_bytes())
    after = epochs(*inputs_for(root, *flags, "--cache", "disk")[:2], 1)
    assert before != after == epochs(*inputs_for(root, *flags, "--cache", "off")[:2], 1)


def test_the_format_follows_the_data_and_not_the_host(photos, monkeypatch):
    flags = ("--image-shape", "3,24,24", "--cache-size", 32)
    monkeypatch.setattr(room, "spare_memory", lambda processes: 5000)
    _, config, data = inputs_for(photos, *flags)
    assert config.cache_format == "raw" and "on disk" in data.notes[0]
    assert "not kept" in inputs_for(photos, *flags[:2])[2].notes[0]
    monkeypatch.setattr("paceline.data.dataset.MAX_RAW_COPIES", 1000)
    assert inputs_for(photos, *flags)[1].cache_format == "jpeg"
    with pytest.raises(InputError, match="at least the input's short side"):
        inputs_for(photos, "--cache-size", 100)


def test_the_jobs_memory_limit(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    files = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
    files |= {
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "70",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room.memory_limit(tmp_path) == 5000
    (tmp_path / "proc/self/cgroup").write_text("3:cpu:/job\n2:memory:/old\n")
    assert room.memory_limit(tmp_path) == 70
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert room.spare_memory(1) == 0


def test_writing_stops_at_the_disks_reserve(tmp_path, monkeypatch):
    store = Store.create(2, 2**30, tmp_path)
    store.put(0, b"kept", (0, 0, 0, 0))
    usage = shutil.disk_usage(tmp_path)._replace(total=100 * room.GIB, free=9 * room.GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    store.put(1, bytes(2**27), (0, 0, 0, 0))
    assert store.read(*store.look_up(0)[:2]) == b"kept" and not store.look_up(1)[0] and store.is_full


def test_a_hosts_processes_share_one_cache_and_a_kill_frees_it(photos, tmp_path):
    root, folder = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "cache"
    flags = (
        "--test-io 1 --epochs 100000 -g 2 --batch-size 4 --image-shape 3,24,24 --cache-size 32 --cache disk"
    )
    job = Job(
        [
            *PACELINE,
            "train",
            "--data-train",
            root,
            "--cache-dir",
            folder,
            "--out",
            tmp_path / "run",
            *flags.split(),
        ]
    )

    def epochs_done():
        assert job.process.poll() is None, job.process.communicate()
        log = tmp_path / "run/metrics.jsonl"
        return log.read_text().count("\n") if log.exists() else 0

    try:
        wait_until(epochs_done)
        shutil.rmtree(root)
        since = epochs_done()
        wait_until(lambda: epochs_done() > since + 3)
        held = [
            {os.stat(link).st_ino for link in os.scandir(f"/proc/{p.pid}/fd") if points_into(link, folder)}
            for p in processes_marked(job.mark)
        ]
    finally:
        killed = processes_marked(job.mark)
        job.kill()
        job.process.communicate()
        psutil.wait_procs(killed, 1)
    [first, second] = filter(None, held)
    assert first == second and not list(folder.iterdir())
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[:-1]
    assert {json.loads(line)["count"] for line in lines} == {12}


def points_into(link, folder):
    try:
        return os.readlink(link).startswith(str(folder))
    except OSError:
        return False


def test_reading_reports_each_epoch_and_lists_damage_once(tmp_path, train_here):
    root = make_folders(tmp_path / "data")
    (root / "red/3.png").write_bytes(b"")
    flags = ("--data-train", root, "--test-io", 1, "--batch-size", 5, "--disp-batches", 2)
    run = train_here(*flags, "--epochs", 3)
    assert [(record["epoch"], record["count"]) for record in metrics(run, "read")] == [
        (0, 23),
        (1, 23),
        (2, 23),
    ]
    assert (summary(run)["samples"], summary(run)["skipped_images"]) == (69, 1)
    assert (run / "logs/worker-0.log").read_text().count("3.png") == 1
    assert summary(train_here(*flags, out="once"))["samples"] == 23
    for number in range(5):
        (root / f"blue/{number}.png").write_bytes(b"junk")
    with pytest.raises(InputError, match="too many to skip"):
        train_here(*flags, out="bad")


def test_ranks_stay_in_step_past_damaged_images(tmp_path):
    root = make_folders(tmp_path / "data", 10)
    for name in ("red/3.png", "blue/0.png"):
        (root / name).write_bytes(b"junk")
    flags = "--network mlp -g 2 --batch-size 2 --epochs 2 --lr 0.001"
    result = train("--data-train", root, "--data-val", root, "--out", tmp_path / "run", *flags.split()).ok()
    assert (summary(tmp_path / "run")["samples"], summary(tmp_path / "run")["val_count"]) == (56, 28)
    # Once for training and once for validation.
    assert result.out.count("red/3.png") == 2
