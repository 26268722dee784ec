"""`--recipe fast` and `--pretrained`."""

import dataclasses
import shutil
import tomllib

import pytest
import standin_hub
import torch
from helpers import FIXTURES, make_folders, make_rec, metrics, summary, train, train_nodes, weights

from paceline.config import fast
from paceline.config.load import from_command_line
from paceline.errors import InputError
from paceline.models.opening import open_model

LAPTOP = fast.Facts(True, 32, gpu=False, gpu_gib=8, dtype="float32", ranks=1, workers=1)
PHOTOS = dataclasses.replace(LAPTOP, small_images=False, file_side=375)
CLUSTER = dataclasses.replace(PHOTOS, gpu=True, gpu_gib=80, dtype="bfloat16", ranks=16, workers=2)


def chosen(facts, count, flags=""):
    config = from_command_line(["--data-train", "x", "--recipe", "fast", *flags.split()])
    config = config.fill(num_examples=count, random_resized_crop=not facts.small_images)
    return fast.choose_training(fast.choose_model(config, facts), facts)


def settings(run):
    return tomllib.loads((run / "config.toml").read_text())


def test_choices_follow_the_data_and_the_hardware():
    small = chosen(LAPTOP, 50_000)
    assert (small.network, small.optimizer, small.gc_type, small.pretrained) == (
        "compact",
        "muon",
        "none",
        "",
    )
    assert chosen(PHOTOS, 300).pretrained == "timm/resnet18.a1_in1k"
    assert not chosen(PHOTOS, 300, "--network resnet").pretrained
    large = chosen(CLUSTER, 1_281_167)
    assert (large.network, large.optimizer, large.dtype, large.gc_type) == (
        "resnet50",
        "nag",
        "bfloat16",
        "auto",
    )
    assert (large.cache_size, large.start_size, large.device_batch_size, large.lr) == (256, 112, 256, 2)
    assert chosen(dataclasses.replace(CLUSTER, gpu_gib=11), 1_281_167).device_batch_size == 64
    assert chosen(LAPTOP, 50_000, "--kv-store dist_async").optimizer == "nag"


@pytest.mark.parametrize("facts", [LAPTOP, CLUSTER])
def test_any_flag_overrides_a_choice(facts):
    flags = (
        "--network resnet --epochs 3 --optimizer adam --lr 0.5 --batch-size 48 --dtype float16 --gc-type fp16"
    )
    flags += " --cache-size 0 --start-size 0 --weight-average 0 --warmup-epochs 1 --label-smoothing 0"
    given = from_command_line(["--data-train", "x", *flags.split()])
    config = chosen(facts, 1_000_000, flags)
    assert {name: getattr(config, name) for name in given.given} == {
        n: getattr(given, n) for n in given.given
    }
    assert config.device_batch_size is None


def test_it_holds_out_a_split_says_its_choices_and_its_settings_repeat_it(rec, train_here, capsys):
    run = train_here("--data-train", rec, "--recipe", "fast", "--epochs", 4)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Chosen"))
    assert 0 < summary(run)["val_count"] < 20 and summary(run)["val_top1"] == 1
    flags = line.partition(": ")[2].split()
    assert {"--val-split", "--network", "--optimizer", "--lr", "--dtype", "--label-smoothing"} <= set(flags)
    for again in (["--config", run / "config.toml"], ["--data-train", rec, "--epochs", 4, *flags]):
        repeated = train_here(*again, out=f"again{len(again)}")
        torch.testing.assert_close(weights(repeated), weights(run), rtol=0, atol=0)


def test_a_handful_of_images_is_not_split(folders, train_here):
    assert summary(train_here("--data-train", folders, "--recipe", "fast", "--epochs", 1))["val_count"] == 0


def test_a_run_keeps_its_choices_with_fewer_workers(tmp_path, train_here):
    data = make_rec(tmp_path / "train.rec", [n % 3 for n in range(200)])
    flags = ["--data-train", data, "--recipe", "fast", "--epochs", 4, "--out", tmp_path / "run"]
    for result in train_nodes(*[[*flags, "--max-steps", 6]] * 2):
        result.ok()
    before = settings(tmp_path / "run")
    train(*flags).ok()
    after = settings(tmp_path / "run")
    assert (after["lr"], after["gc_type"]) == (before["lr"], "auto")
    per_epoch = -(-before["num_examples"] // (2 * before["device_batch_size"]))
    assert summary(tmp_path / "run")["steps"] == 4 * per_epoch


def test_fine_tuning_keeps_the_body_and_replaces_the_head(rec, train_here, tmp_path):
    base = train_here(
        "--data-train", rec, "--network", "compact", "--rgb-mean", 90, "--epochs", 2, out="base"
    )
    two = make_folders(tmp_path / "two", classes=["green", "red"], size=(40, 30))
    still = train_here("--data-train", two, "--pretrained", base, "--lr", 0, "--epochs", 1, out="still")
    assert torch.equal(weights(still)["0.0.weight"], weights(base)["0.0.weight"])
    assert weights(still)["4.weight"].shape == (2, 128)

    flags = [
        "--data-train",
        two,
        "--data-val",
        two,
        "--pretrained",
        base,
        "-g",
        2,
        "--out",
        tmp_path / "tuned",
    ]
    assert f"Fine-tuning {base}" in train(*flags, "--max-steps", 3).ok().out
    train(*flags).ok()
    _, card = open_model(str(tmp_path / "tuned"))
    assert (card.network, card.class_names) == ("compact", ["green", "red"])
    assert (card.preprocessing.image_shape, card.preprocessing.mean) == ((3, 12, 12), (90, 90, 90))
    assert summary(tmp_path / "tuned")["val_top1"] == 1


def test_weights_from_the_hub_are_fetched_once(folders, tmp_path, monkeypatch):
    flags = [
        "--data-train",
        folders,
        "--pretrained",
        standin_hub.RESNET,
        "--image-shape",
        "3,32,32",
        "--lr",
        0,
    ]
    with standin_hub.serving(tmp_path / "hub", monkeypatch) as hub:
        train(*flags, "-g", 2, "--epochs", 1, "--out", tmp_path / "run").ok()
    assert hub.requests.count(f"GET /{standin_hub.RESNET}/resolve/main/model.safetensors") == 1, hub.requests
    stem = standin_hub.timm_network(standin_hub.RESNET).conv1[0].weight
    assert torch.equal(weights(tmp_path / "run")["conv1.0.weight"], stem)


def test_going_on_from_an_mxnet_checkpoint(tmp_path, train_here):
    shutil.copytree(FIXTURES / "resnet20", tmp_path / "old")
    before, card = open_model(str(tmp_path / "old/resnet20-0001.params"))
    data = make_folders(tmp_path / "named", 1, classes=[f"kind {n}" for n in range(len(card.class_names))])
    flags = ["--data-train", data, "--model-prefix", tmp_path / "old/resnet20", "--epochs", 3]
    run = train_here(*flags, "--load-epoch", 1, "--lr", 0, "--max-steps", 1)
    after, card = open_model(str(run))
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()))
    assert card.class_names[0] == "kind 0" and [record["epoch"] for record in metrics(run, "epoch")] == [1]
    assert [r["epoch"] for r in metrics(train_here(*flags, "--load-epoch", 2, out="next"), "epoch")] == [2]
    with pytest.raises(InputError, match="fine-tune it with --pretrained"):
        train_here(*flags, "--load-epoch", 1, "--num-classes", 50, out="other")


def test_an_offline_miss_fails_with_the_remedy(tmp_path):
    photos = make_folders(tmp_path / "photos", 2, size=(160, 140))
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "hub"}
    for flags in (["--recipe", "fast"], ["--pretrained", "timm/resnet18.a1_in1k", "-g", 2]):
        train("--data-train", photos, *flags, "--out", tmp_path / "run", env=offline).refused("hf download")
    assert not (tmp_path / "run").exists()
