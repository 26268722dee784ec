import os
import shutil
import subprocess
import time

import pytest
import torch
from helpers import (
    FIXTURES,
    NETS,
    PACELINE,
    Job,
    make_folders,
    make_rec,
    metrics,
    summary,
    train,
    train_nodes,
    weights,
)

from paceline.errors import InputError
from paceline.models import build_network
from paceline.models.saved import ModelCard, read_tensors

SMALL = ["--network", f"{NETS}:normed", "--batch-size", 10]


def steps_kept(folder):
    return sorted(
        int(path.name[5:14]) for path in (folder / "checkpoints").glob("step-?????????.safetensors")
    )


def test_a_finished_run_says_so_or_goes_on(rec, train_here, capfd):
    flags = ["--data-train", rec, *SMALL]
    out = train_here(*flags, "--epochs", 2)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    train_here(*flags, "--epochs", 2)
    assert capfd.readouterr().out.endswith("has finished. To go on, give it more epochs or steps.\n")
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    train_here(*flags, "--epochs", 3)
    torch.testing.assert_close(
        weights(out), weights(train_here(*flags, "--epochs", 3, out="b")), rtol=0, atol=0
    )


def test_a_different_run_is_refused_with_the_difference(rec, train_here, tmp_path):
    flags = ["--data-train", rec, *SMALL, "--wd", 0.5]
    train_here(*flags, "--max-steps", 1)
    other = make_rec(tmp_path / "other.rec", sorted(n % 3 for n in range(50)), seed=1)
    for changed, words in [
        ([*flags, "--lr", 0.5], "--lr was 0.1, and is now 0.5"),
        (flags[:-2], "--wd was 0.5, and is now 0.0001"),
        ([*flags, "--data-train", other], "the training set was 50 images"),
        ([*flags, "--batch-size", 20], "--batch-size 10 for a global batch of 10"),
        ([*flags, "--epochs", 5], "--num-epochs was 100"),
    ]:
        with pytest.raises(InputError, match=words):
            train_here(*changed)
    moved = shutil.copy(rec, tmp_path / "moved.rec")
    assert summary(train_here(*flags, "--data-train", moved, "--max-steps", 2))["steps"] == 2


def test_automatic_choices_are_reused(folders, train_here, monkeypatch):
    flags = ["--data-train", folders, *SMALL, "--min-random-area", 0.5]
    train_here(*flags, "--max-steps", 1)
    monkeypatch.setattr("paceline.data.dataset.CENTRE_SHARE", 0.5)
    assert "val_resize = 14" in (train_here(*flags, "--max-steps", 2) / "config.toml").read_text()
    assert "val_resize = 24" in (train_here(*flags, "--max-steps", 1, out="new") / "config.toml").read_text()


def test_the_last_few_and_the_best_are_kept(folders, train_here, tmp_path):
    # No network can tell these apart, so the first score is never beaten.
    val = make_folders(tmp_path / "val", 1, ["blue"])
    for name in ("green", "red"):
        shutil.copytree(val / "blue", val / name)
    out = train_here("--data-train", folders, "--data-val", val, *SMALL, "--epochs", 6)
    assert (steps_kept(out), summary(out)["best"]["step"]) == ([3, 12, 15, 18], 3)


@pytest.mark.parametrize("damage", ["cut", "header", "payload"])
def test_a_damaged_checkpoint_is_passed_over(rec, train_here, capfd, damage):
    flags = ["--data-train", rec, *SMALL]
    out = train_here(*flags, "--epochs", 2)
    path = out / "checkpoints/step-000000010.safetensors"
    data = path.read_bytes()
    broken = {
        "cut": data[:-9],
        "header": data.replace(b'\\"epoch\\": 2', b'\\"epoch\\": 3'),
        "payload": data[:-1] + b"?",
    }
    assert broken[damage] != data
    path.write_bytes(broken[damage])
    (out / "checkpoints/.step-000000015.safetensors.1.partial").write_bytes(data[:100])
    train_here(*flags, "--epochs", 3)
    text = capfd.readouterr().out
    assert "Passed over run/checkpoints/step-000000010.safetensors" in text and "Resuming at step 5" in text
    assert len(os.listdir(out / "checkpoints")) == 3
    torch.testing.assert_close(
        weights(out), weights(train_here(*flags, "--epochs", 3, out="b")), rtol=0, atol=0
    )


def test_non_finite_weights_displace_nothing(rec, tmp_path):
    flags = [
        "--data-train",
        rec,
        "--network",
        f"{NETS}:faulty",
        "--batch-size",
        10,
        "--checkpoint-seconds",
        0,
    ]
    result = train(*flags, "--out", tmp_path, env={"FAULT": "poison 0 8 8"})
    assert result.status == 1 and "is not finite. Earlier checkpoints are kept" in result.out
    assert steps_kept(tmp_path) == [5, 6, 7]


def test_a_full_disk(rec, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    (tmp_path / "disk").mkdir()
    # A checkpoint of this network takes 0.5 MB, so the disk has room for two.
    script = """mount -t tmpfs -o size=1400k none disk && "$@" --out disk/run && cp -r disk/run ."""
    flags = ["--data-train", rec, "--network", "mlp", "--batch-size", 10, "--lr", 0.01]
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *PACELINE, "train", *flags, "--epochs", 3]
    assert "The checkpoint of step 15 was not saved" in Job(command, cwd=tmp_path).finish().ok().out
    assert "Resuming at step 10" in train(*flags, "--epochs", 4, "--out", tmp_path / "run").ok().out


def test_two_live_jobs_cannot_share_a_folder(rec, tmp_path):
    flags = [
        "--data-train",
        rec,
        "--network",
        f"{NETS}:faulty",
        "--batch-size",
        10,
        "--epochs",
        2,
        "--out",
        tmp_path,
    ]
    job = Job([*PACELINE, "train", *flags], {"FAULT": "hang 0 7 7"})
    job.read_until("Time cost")
    train(*flags, env={"FAULT": "none 0 0 0"}).refused("another job is running")
    job.process.kill()
    job.finish()
    train(*flags, env={"FAULT": "none 0 0 0"}).ok()


def test_the_wall_time_limit(rec, tmp_path):
    flags = ["--data-train", rec, *SMALL, "--epochs", 10**6, "--out", tmp_path]
    result = train(*flags, env={"SLURM_JOB_END_TIME": int(time.time()) + 8})
    assert result.status == 75 and "stopped for the wall-time limit" in result.out
    assert summary(tmp_path)["steps"] == steps_kept(tmp_path)[-1] > 0


def test_a_rank_that_hangs_shows_its_stack_and_the_one_that_waits_does_not(rec, tmp_path):
    flags = [
        "--data-train",
        rec,
        "--network",
        f"{NETS}:faulty",
        "-g",
        2,
        "--stall-seconds",
        3,
        "--out",
        tmp_path,
    ]
    result = train(*flags, env={"FAULT": "hang 1 3 3"})
    assert result.status == 69 and "time.sleep" in result.err
    assert "rank 1 on" in result.err and result.err.count("made no progress for 3 s") == 1


def test_other_sizes_and_no_shared_disk(rec, tmp_path, train_here):
    flags = ["--data-train", rec, "--data-val", rec, "--network", f"{NETS}:plain", "--epochs", 3]
    unbroken = train_here(*flags, "--batch-size", 8)

    def on_hosts(names, *more):
        for result in train_nodes(
            *([*flags, "--batch-size", 4, "--out", tmp_path / n, *more] for n in names)
        ):
            result.ok()

    on_hosts("ab", "--max-steps", 4)
    shutil.rmtree(tmp_path / "a")
    on_hosts("cdb", "--max-steps", 9)
    on_hosts("d")
    assert [record["count"] for record in metrics(tmp_path / "d", "epoch")] == [50] * 3
    assert summary(tmp_path / "d")["steps"] == summary(unbroken)["steps"]
    torch.testing.assert_close(weights(tmp_path / "d"), weights(unbroken), rtol=1e-4, atol=1e-5)


def test_files_of_format_version_1(train_here, tmp_path):
    stored = FIXTURES / "format_1"
    tensors, metadata = read_tensors(stored / "model.safetensors")
    card = ModelCard.from_metadata(metadata)
    assert card.class_names == ["blue", "green", "red"]
    shape = card.preprocessing.image_shape
    build_network(card.network, num_layers=card.num_layers, num_classes=3, image_shape=shape).load_state_dict(
        tensors
    )

    shutil.copytree(stored / "checkpoints", tmp_path / "run/checkpoints")
    flags = (stored / "flags.txt").read_text().split()
    out = train_here("--data-train", FIXTURES / "rec_basic/images", *flags)
    assert (summary(out)["steps"], summary(out)["restarts"]) == (6, 1)
    torch.testing.assert_close(weights(out), tensors, rtol=1e-3, atol=1e-3)
