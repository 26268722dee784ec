"""The result must not depend on how the work is divided."""

import json
import sys

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    NETS,
    NO_AUGMENTATION,
    Job,
    make_folders,
    make_rec,
    metrics,
    summary,
    train,
    train_nodes,
    weights,
)
from PIL import Image
from safetensors import safe_open

from paceline.addresses import free_port
from paceline.data.order import epoch_order

PLAIN = ["--network", f"{NETS}:plain", "--epochs", 2, "--lr-step-epochs", 1, "--wd", 0.01]


@pytest.fixture(scope="module")
def flags(rec):
    return ["--data-train", rec, "--data-val", rec, *PLAIN]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    train(*flags, "--batch-size", 7, "--out", out).ok()
    return out


def assert_same_run(folder, reference):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=1e-4, atol=1e-5)
    for key in ("steps", "samples", "val_count", "val_top1", "val_loss"):
        assert summary(folder)[key] == pytest.approx(summary(reference)[key], rel=1e-4)
    for ours, theirs in zip(metrics(folder, "epoch"), metrics(reference, "epoch"), strict=True):
        assert (ours["count"], ours["loss"]) == pytest.approx((50, theirs["loss"]), rel=1e-4)


def test_equal_to_a_plain_pytorch_loop(folders, train_here):
    out = train_here("--data-train", folders, *PLAIN, *NO_AUGMENTATION, "--batch-size", 9, "--seed", 5)

    files = sorted(folders.glob("*/*.png"))
    pixels = torch.tensor(np.stack([Image.open(file) for file in files])).float()
    mean, std = torch.tensor([123.68, 116.779, 103.939]), torch.tensor([58.393, 57.12, 57.375])
    images, labels = ((pixels - mean) / std).permute(0, 3, 1, 2), torch.arange(24) // 8
    torch.manual_seed(5)
    net = nets.plain(3)
    decayed, biases = [net[0].weight, net[-1].weight], [net[0].bias, net[-1].bias]
    optimizer = torch.optim.SGD([{"params": decayed, "weight_decay": 0.01}, {"params": biases}], 0.1, 0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    for epoch in range(2):
        for batch in torch.tensor(epoch_order(5, epoch, 24, 24)).split(9):
            optimizer.zero_grad()
            F.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    torch.testing.assert_close(weights(out), dict(net.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("devices", "store"), [(2, "local"), (3, "dist")])
def test_device_processes(flags, alone, tmp_path, devices, store):
    train(*flags, "--batch-size", 7, "-g", devices, "--kv-store", store, "--out", tmp_path).ok()
    assert summary(tmp_path)["device_processes"] == devices
    assert_same_run(tmp_path, alone)


def test_unequal_nodes_started_by_hand(flags, alone, tmp_path):
    common = [*flags, "--out", tmp_path]
    first, second = train_nodes([*common, "--batch-size", 1], [*common, "-g", 2, "--device-batch-size", 3])
    assert all(":0] " in line for line in first.ok().out.splitlines())
    assert all(":1] " in line for line in second.ok().out.splitlines())
    assert summary(tmp_path)["workers"] == 2
    assert (tmp_path / "logs/worker-1.log").read_text() == second.out
    assert_same_run(tmp_path, alone)


def test_torchrun(flags, alone, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-port",
        free_port(),
    ]
    Job([*torchrun, "-m", "paceline", "train", *flags, "--batch-size", 7, "--out", tmp_path]).finish().ok()
    assert (summary(tmp_path)["workers"], summary(tmp_path)["device_processes"]) == (1, 2)
    assert_same_run(tmp_path, alone)


def test_a_macrobatch_is_a_large_batch_at_k_times_the_rate(folders, train_here):
    common = ["--data-train", folders, *PLAIN]
    accumulated = train_here(
        *common, "--batch-size", 4, "--macrobatch-size", 10, "--warmup-epochs", 0, out="a"
    )
    large = train_here(*common, "--batch-size", 12, "--lr", 0.3, out="b")
    assert summary(accumulated)["steps"] == 4
    torch.testing.assert_close(weights(accumulated), weights(large), rtol=1e-4, atol=1e-5)


def test_fewer_images_than_ranks(tmp_path):
    data = make_rec(tmp_path / "two.rec", [0, 1])
    flags = ["--network", f"{NETS}:normed", "--epochs", 3, "-g", 3, "--out", tmp_path / "run"]
    train("--data-train", data, "--data-val", data, *flags).ok()
    result = summary(tmp_path / "run")
    assert (result["steps"], result["samples"], result["val_count"]) == (3, 6, 2)


def test_validation_uses_the_training_class_map(folders, tmp_path, train_here):
    val = make_folders(tmp_path / "val", 5, ["red"], seed=1)
    out = train_here("--data-train", folders, "--data-val", val, *PLAIN[:2], "--epochs", 5, "--batch-size", 8)
    assert (summary(out)["val_top1"], summary(out)["val_count"]) == (1, 5)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["class_names"]) == ["blue", "green", "red"]
        assert json.loads(file.metadata()["preprocessing"])["image_shape"] == [3, 12, 12]


def test_constant_outputs_score_no_better_than_a_guess(rec, train_here):
    flags = ["--network", "mlp", "--initializer", "zero", "--lr", 0, "--epochs", 1]
    assert summary(train_here("--data-train", rec, "--data-val", rec, *flags))["val_top1"] == 17 / 50


@pytest.mark.parametrize("difference", ["data", "settings"])
def test_a_mismatch_names_the_host(flags, tmp_path, difference):
    other = make_rec(tmp_path / "other.rec", sorted(n % 3 for n in range(50)), seed=1)
    change, word = {
        "data": (["--data-train", other], "training set"),
        "settings": (["--lr", 1], "--lr is 1.0"),
    }[difference]
    common = [*flags, "--out", tmp_path / "run"]
    for result in train_nodes(common, [*common, *change]):
        result.refused("(worker 1) differs", word)
    assert not (tmp_path / "run").exists()
