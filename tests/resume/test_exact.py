"""A run that is stopped in any way, and started again with the same command, ends as an unbroken one does."""

import shutil

import pytest
import torch
from helpers import NETS, metrics, summary, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FLAGS = [
    "--network",
    f"{NETS}:faulty",
    "--epochs",
    3,
    "--batch-size",
    7,
    "--disp-batches",
    3,
    "--lr-schedule",
    "cosine",
]
INGREDIENTS = (
    "--label-smoothing 0.1 --mixup 0.4 --cutmix 1 --randaugment 5 --weight-average 0.9 --clip-grad 1 "
    "--start-size 8 --mirror-eval --alternate-mirror"
)
NO_FAULT = {"FAULT": "none 0 0 0"}


def assert_same(folder, reference):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=0)
    for key in ("status", "steps", "samples", "val_top1", "val_loss", "best", "skipped_steps"):
        assert summary(folder)[key] == summary(reference)[key]
    for kind in ("train", "epoch", "val"):
        ours, theirs = (
            [[r["step"], r["count"], r["top1"], r["loss"]] for r in metrics(f, kind)]
            for f in (folder, reference)
        )
        torch.testing.assert_close(ours, theirs)
    events = (
        EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False)
        .Reload()
        .Scalars("train/loss")
    )
    assert [event.step for event in events] == [record["step"] for record in metrics(reference, "train")]


@pytest.mark.parametrize(
    "more",
    [
        f"--gc-type 2bit --dtype float16 --optimizer muon --lr 0.01 {INGREDIENTS}",
        "--gc-type powersgd --macrobatch-size 14",
    ],
    ids=["2bit", "powersgd"],
)
def test_three_ranks_through_a_signal_a_kill_and_a_step_limit(rec, tmp_path, more):
    flags = ["--data-train", rec, "--data-val", rec, *FLAGS, "-g", 3, *more.split()]
    train(*flags, "--out", tmp_path / "unbroken", env=NO_FAULT).ok()
    flags += ["--out", tmp_path / "broken"]

    stopped = train(*flags, env={"FAULT": "SIGUSR1 1 4 4"})
    assert (stopped.status, stopped.err, summary(tmp_path / "broken")["status"]) == (75, "", "interrupted")
    assert "stopped for SIGUSR1. To go on: paceline train --data-train" in stopped.out
    killed = train(*flags, "--checkpoint-seconds", 0, env={"FAULT": "SIGKILL 2 7 7"})
    assert killed.status not in (0, 75) and "epoch 0, batch 4" in killed.out
    train(*flags, "--max-steps", 19 if "2bit" in more else 10, env=NO_FAULT).ok()
    train(*flags, env=NO_FAULT).ok()
    assert_same(tmp_path / "broken", tmp_path / "unbroken")
    assert summary(tmp_path / "broken")["restarts"] == 2


def test_a_signal_during_validation(rec, tmp_path):
    flags = ["--data-train", rec, "--data-val", rec, *FLAGS, "-g", 2]
    train(*flags, "--out", tmp_path / "unbroken", env=NO_FAULT).ok()
    assert train(*flags, "--out", tmp_path / "broken", env={"FAULT": "SIGTERM 0 2 2 validation"}).status == 75
    assert (len(metrics(tmp_path / "broken", "epoch")), metrics(tmp_path / "broken", "val")) == (1, [])
    train(*flags, "--out", tmp_path / "broken", env=NO_FAULT).ok()
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


def test_asynchronous_servers_get_their_state_back(rec, tmp_path):
    flags = [
        "--data-train",
        rec,
        "--data-val",
        rec,
        *FLAGS,
        "--kv-store",
        "dist_async",
        "--optimizer",
        "adam",
    ]
    train(*flags, "--out", tmp_path / "unbroken", env=NO_FAULT).ok()
    assert train(*flags, "--out", tmp_path / "broken", env={"FAULT": "SIGTERM 0 10 10"}).status == 75
    shutil.copytree(tmp_path / "broken", tmp_path / "wider")
    train(*flags, "--out", tmp_path / "broken", "-s", 2, env=NO_FAULT).ok()
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    train(*flags, "--out", tmp_path / "wider", "-g", 2, "--checkpoint-seconds", 0, env=NO_FAULT).ok()
    assert [record["count"] for record in metrics(tmp_path / "wider", "epoch")] == [50] * 3
