import dataclasses
import json
import shutil

import pytest
import torch
from helpers import FIXTURES, make_folders, make_rec, paceline, summary
from torch import nn

from paceline import load_model
from paceline.config.eval import from_command_line
from paceline.errors import InputError
from paceline.kv.placement import read_placement
from paceline.models import build_network
from paceline.models.opening import open_model, read_card
from paceline.models.saved import save_model
from paceline.use.evaluate import evaluate

RUN = FIXTURES / "format_1"


@pytest.fixture
def score(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(model, data, *flags, as_json=True):
        capsys.readouterr()
        argv = [model, "--data-val", data, "--gpus", "", *flags, *["--json"] * as_json]
        evaluate(from_command_line(list(map(str, argv))), read_placement())
        out, run.notes = capsys.readouterr()
        return json.loads(out) if as_json else out

    return run


@pytest.fixture(scope="module")
def by_colour(tmp_path_factory):
    """A model that names an image's strongest channel."""
    card = dataclasses.replace(read_card(str(RUN)), network="mlp", num_layers=None)
    net = build_network("mlp", num_layers=None, num_classes=3, image_shape=(3, 16, 16)).requires_grad_(False)
    first, *others = [layer for layer in net.modules() if isinstance(layer, nn.Linear)]
    first.weight.zero_()[:3] = torch.eye(3).flip(0).repeat_interleave(256, 1) / 256
    for layer in others:
        nn.init.eye_(layer.weight)
    save_model(path := tmp_path_factory.mktemp("model") / "colour.safetensors", net, card)
    return path


@pytest.mark.parametrize("precision", [[], ["--dtype", "bfloat16"]])
def test_it_equals_the_runs_own_figure(train_here, folders, tmp_path, score, precision):
    val = make_rec(tmp_path / "val.rec", [n % 3 for n in range(37)], size=(15, 20))
    (tmp_path / "val.classes.txt").write_text("blue\nred\ngreen\n")
    flags = ["--num-layers", 8, "--image-shape", "3,16,16", "--batch-size", 8, "--max-steps", 6]
    run = train_here("--data-train", folders, "--data-val", val, *flags, *precision)
    own = summary(run)
    assert score(run, val, *precision) == {"top1": own["val_top1"], "top5": own["val_top5"], "count": 37}
    theirs = json.loads((run / "confusions.json").read_text())
    wrong = {(theirs["class_names"][a], theirs["class_names"][b], n) for a, b, n in theirs["pairs"] if a != b}
    assert (
        wrong
        and {tuple(pair.values()) for pair in score(run, val, "--details", *precision)["confused"]} == wrong
    )


def test_classes_are_matched_by_name_and_reported_worst_first(by_colour, tmp_path, score):
    data = make_folders(tmp_path / "val", 4, ["green", "red"])
    shutil.copy(data / "green/0.png", data / "red/green.png")
    (data / "red/cut.png").write_bytes(b"\x89PNG")
    assert score(by_colour, data, "--details") == {
        "top1": 8 / 9,
        "top5": 1,
        "count": 9,
        "classes": [{"name": "red", "top1": 0.8, "count": 5}, {"name": "green", "top1": 1, "count": 4}],
        "confused": [{"class": "red", "predicted": "green", "count": 1}],
    }
    assert "cut.png" in score.notes
    text = score(by_colour, data, as_json=False)
    assert "top-1 88.89%" in text and "80.0%       5  red" in text and "1  red -> green" in text


def test_classes_that_the_model_lacks_are_named(by_colour, tmp_path, score):
    with pytest.raises(InputError, match=r"'reed'.*Did you mean red"):
        score(by_colour, make_folders(tmp_path / "val", 1, ["reed"]))
    with pytest.raises(InputError, match="label 3"):
        score(by_colour, make_rec(tmp_path / "val.rec", [0, 3]))
    with pytest.raises(InputError, match="--classes FILE"):
        score(FIXTURES / "resnet20/resnet20-0001.params", tmp_path / "val")


def test_mirrored_scoring_agrees_with_the_plain_module(tmp_path, score):
    net, card = open_model(str(RUN))
    rules = dataclasses.replace(card.preprocessing, mirrored=True)
    save_model(tmp_path / "m", net, dataclasses.replace(card, preprocessing=rules))
    data, model = make_folders(tmp_path / "val", 10), load_model(tmp_path / "m")
    files = sorted(data.glob("*/*.png"))
    images = torch.stack([model.preprocess(file) for file in files])
    torch.testing.assert_close(model(images), (net(images) + net(images.flip(3))) / 2)
    right = sum(
        model.class_names[n] == f.parent.name for n, f in zip(model(images).argmax(1), files, strict=True)
    )
    assert score(tmp_path / "m", data)["top1"] == right / 30


def test_a_run_in_a_precision_that_is_slow_here_is_pointed_out(tmp_path, folders, score):
    shutil.copy(RUN / "model.safetensors", tmp_path)
    (tmp_path / "config.toml").write_text("dtype = 'float16'")
    assert score(tmp_path, folders) == score(RUN, folders)
    score(tmp_path, folders)
    assert "--dtype float16" in score.notes


def test_several_processes_count_each_image_once(by_colour, tmp_path, score):
    val = make_rec(tmp_path / "val.rec", [n % 3 for n in range(7)])
    result = paceline("eval", by_colour, "--data-val", val, "-g", 2, "--batch-size", 3, "--json", "--details")
    assert json.loads(result.ok().out) == score(by_colour, val, "--details")
    assert json.loads(result.out)["count"] == 7


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--data-val"),
        (["--data-val", "absent"], "doesn't exist"),
        (["--val", ".", "--data-dir", "."], "no effect"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    paceline("eval", RUN, *flags).refused(words)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gpu_gives_the_same_figures(by_colour, folders, score, dtype):
    on_gpu = score(by_colour, folders, "--details", "--gpus", 0, "--dtype", dtype)
    assert on_gpu == score(by_colour, folders, "--details") and on_gpu["top1"] == 1
