import json
import re

import pytest
import torch
from helpers import NETS, metrics, summary, train, weights

from paceline.cli.demo import DATA

DEMO = ["--data-train", DATA / "train.rec", "--data-val", DATA / "val.rec", "--kv-store", "dist_async"]


@pytest.mark.parametrize("devices", [2, 4])
def test_learns_on_its_defaults(tmp_path, devices):
    flags = ["--num-layers", 8, "--epochs", 3, "--lr-step-epochs", 2, "-g", devices]
    result = train(*DEMO, *flags, "--out", tmp_path).ok()
    assert summary(tmp_path)["val_top1"] > 0.55
    assert [record["count"] for record in metrics(tmp_path, "epoch")] == [4000] * 3
    assert (
        sum(record["count"] for record in metrics(tmp_path, "train")) == summary(tmp_path)["samples"] == 12000
    )
    assert summary(tmp_path)["steps"] == 3 * -(-4000 * devices // 128)
    mean, worst, limit = map(
        float, re.search(r"Staleness: mean (\S+), worst (\d+);.* limit of (\d+)", result.out).groups()
    )
    assert 0 < mean <= worst <= limit


def test_alone_it_equals_synchronous_training(folders, train_here, tmp_path):
    flags = ["--data-train", folders, "--network", f"{NETS}:normed", "--batch-size", 8, "--epochs", 2]
    flags += ["--optimizer", "adam", "--lr", 0.01, "--lr-schedule", "cosine", "--wd", 0.1]
    profile = ["--profile-server-suffix", tmp_path / "trace.json"]
    train(*flags, "--kv-store", "dist_async", "-s", 2, *profile, "--out", tmp_path / "async").ok()
    torch.testing.assert_close(weights(tmp_path / "async"), weights(train_here(*flags)), atol=2e-4, rtol=1e-3)
    traces = [json.loads((tmp_path / f"rank{n}_trace.json").read_text())["traceEvents"] for n in range(2)]
    assert any("adam" in event.get("name", "") for trace in traces for event in trace)


def test_a_slow_device_takes_fewer_batches(rec, tmp_path):
    flags = [
        "--data-train",
        rec,
        "--network",
        f"{NETS}:faulty",
        "--batch-size",
        2,
        "--num-examples",
        400,
        "--epochs",
        1,
    ]
    # At the default rate, batches of one image make this network diverge.
    flags += ["--lr", 0.001]
    result = train(
        *flags, "--kv-store", "dist_async", "-g", 2, "--out", tmp_path, env={"FAULT": "slow 1 1 1000"}
    ).ok()
    assert summary(tmp_path)["samples"] == 400
    assert 0 < result.err.count("slow pass") < 50
