import pytest
import torch
from helpers import NETS, summary, train, weights

from paceline.errors import PacelineError
from paceline.train.precision import INITIAL_SCALE

FAULTY = ["--network", f"{NETS}:faulty", "--batch-size", 10, "--disp-batches", 5]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_learns_and_keeps_float32_weights(rec, train_here, dtype):
    flags = [
        "--data-train",
        rec,
        "--data-val",
        rec,
        "--network",
        f"{NETS}:plain",
        "--epochs",
        3,
        "--batch-size",
        10,
    ]
    low, full = train_here(*flags, "--dtype", dtype, out="low"), train_here(*flags, out="full")
    assert summary(low)["val_top1"] == 1
    assert not torch.equal(weights(low)["0.weight"], weights(full)["0.weight"])
    torch.testing.assert_close(weights(low), weights(full), rtol=0, atol=0.02)


def test_an_overflow_on_one_rank_is_skipped_by_all(rec, tmp_path):
    flags = ["--data-train", rec, "--data-val", rec, *FAULTY, "--dtype", "float16", "--epochs", 2, "-g", 2]
    result = train(*flags, "--out", tmp_path, env={"FAULT": "inf 1 7 8"}).ok()
    # The first steps may overflow by themselves, while the scale finds its level.
    scale = INITIAL_SCALE / 2 ** summary(tmp_path)["skipped_steps"]
    assert f"Epoch[1] Overflow: skipped 2 steps; loss scale dropped to {scale:.0f}" in result.out
    assert summary(tmp_path)["val_count"] == 50
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_skipped_step_changes_nothing(rec, train_here, monkeypatch):
    monkeypatch.setenv("FAULT", "inf 0 3 3")
    before, after = (
        weights(train_here("--data-train", rec, *FAULTY, "--max-steps", n, out=f"run{n}")) for n in (2, 3)
    )
    assert all(torch.equal(before[name], after[name]) for name in before if "num_batches" not in name)


@pytest.mark.parametrize(("dtype", "epochs"), [("float32", 100), ("float16", 100), ("float32", 1)])
def test_a_loss_that_stays_non_finite_stops_the_run(rec, train_here, monkeypatch, tmp_path, dtype, epochs):
    monkeypatch.setenv("FAULT", "inf 0 3 1000")
    with pytest.raises(PacelineError, match=r"stayed non-finite.*Lower --lr"):
        train_here("--data-train", rec, *FAULTY, "--dtype", dtype, "--epochs", epochs)
    assert summary(tmp_path / "run")["status"] == "failed" and summary(tmp_path / "run")["steps"] <= 35
    assert not (tmp_path / "run/model.safetensors").exists()
