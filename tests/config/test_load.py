import random
import subprocess
import sys

import pytest
from helpers import TESTS, paceline

from paceline.config.load import OPTIONS, from_command_line, to_toml
from paceline.config.options import flag
from paceline.errors import InputError

# Every flag of MXNet 1.9.1's train_imagenet.py.
MXNET_FLAGS = """gpus network num-layers kv-store num-epochs batch-size lr lr-factor lr-step-epochs optimizer mom wd
initializer macrobatch-size warmup-epochs warmup-strategy model-prefix save-period load-epoch disp-batches top-k
monitor loss dtype test-io benchmark profile-worker-suffix use-imagenet-data-augmentation data-train data-val
data-train-idx data-val-idx image-shape num-classes num-examples rgb-mean rgb-std data-nthreads
max-random-rotate-angle max-random-shear-ratio min-random-scale max-random-scale min-random-aspect-ratio
max-random-aspect-ratio pad-size fill-value random-resized-crop min-random-area max-random-area min-crop-size
max-crop-size random-crop random-mirror brightness contrast saturation max-random-h max-random-s max-random-l
pca-noise gc-type gc-threshold profile-server-suffix"""


def parse(line, *more):
    return from_command_line(["--data-train", "a.rec", *line.split(), *map(str, more)])


def test_every_mxnet_flag_exists():
    assert {f"--{name}" for name in MXNET_FLAGS.split()} <= set(map(flag, OPTIONS))


def test_mxnet_syntax_and_defaults():
    config = parse(
        "--image-shape 3,28,28 --gpus 0,2 --random-mirror 0 --loss ce,nll_loss --num-epoch=3 -nr 1 -n 2"
    )
    assert (config.image_shape, config.gpus, config.random_mirror) == ((3, 28, 28), (0, 2), False)
    assert (config.loss, config.num_epochs, config.node_rank, config.nodes) == (("ce", "nll"), 3, 1, 2)
    assert (config.lr, config.mom, config.wd, config.batch_size) == (0.1, 0.9, 1e-4, 128)
    assert parse("--epochs 2 --gpus", "").gpus == ()
    assert parse("--compile").compile is True
    assert parse("").num_epochs == 100


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--kv-store dist_snyc", "Did you mean dist_sync"),
        ("--optimizer signum", "nearest one is adam"),
        ("--optimizer ftrl", "nearest one is adagrad"),
        ("--bach-size 3", "Did you mean --batch-size"),
        ("--batch-size 0", "whole number from 1"),
        ("--lr nan", "expected a number"),
        ("--lr inf", "expected a number"),
        ("--image-shape 224,224,3", "channels first"),
        ("--rgb-std 0,1,1", "--rgb-std"),
        ("--lr-step-epochs powder", "pow"),
        ("--lr-schedule cosine --lr-step-epochs 30,60", "--lr-step-epochs would have no effect"),
        ("--optimizer adagrad --mom 0.9", "--mom would have no effect"),
        ("--warmup-strategy sqrt", "without --warmup-epochs"),
        ("--load-epoch 1", "without --model-prefix"),
        ("--batch-size 8 --device-batch-size 4", "--batch-size would have no effect"),
        ("--random-resized-crop 1 --random-crop 1", "choose one way to crop"),
        ("--random-crop 1 --min-random-area 0.5", "without the random resized crop"),
        ("--min-random-scale 2", "must not exceed"),
        ("--gpus 0,1 -g 3", "names 2 GPUs"),
        ("-n 2 -nr 2", "counts from 0"),
        ("--model-prefix p --load-epoch 5 --epochs 5", "nothing to train"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(InputError, match=words):
        parse(line)


def test_flags_beat_the_file_and_drop_what_they_make_moot(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(
        b"\xef\xbb\xbfepochs = 7\r\nLR = 0.5\r\nlr-step-epochs = [2, 4]\r\nimage_shape = '3,8,8'\r\n"
    )
    config = parse("--lr 0.25 --config", path)
    assert (config.num_epochs, config.lr, config.lr_step_epochs, config.image_shape) == (
        7,
        0.25,
        (2, 4),
        (3, 8, 8),
    )
    assert parse("--lr-schedule cosine --config", path).lr_schedule == "cosine"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rate = 1", "not an option"),
        ("network = resnet", "not valid TOML"),
        ("[train]\nlr = 1", "section"),
        ("epochs = 1\nnum_epochs = 2", "twice"),
        ("batch_size = 1.5", "batch_size in"),
        ("format_version = 2", "newer"),
    ],
)
def test_bad_files(tmp_path, text, words):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        parse("--config", tmp_path / "run.toml")


def test_saved_settings_come_back(tmp_path):
    choices = [
        ["", "--optimizer adagrad", "--optimizer nag --mom 0.5"],
        ["", "--lr-schedule onecycle", "--lr-step-epochs pow3", "--lr-step-epochs 1 --lr-factor 0.5"],
        ["", "--device-batch-size 4", "--batch-size 7 --macrobatch-size 30 --warmup-strategy sqrt"],
        ["", "--random-crop 1 --pad-size 2", "--random-resized-crop 1 --min-random-area 0.5"],
        ["", "--gpus=", "-g 2", "--model-prefix /p --save-period 2", "--loss ce --top-k 3"],
    ]
    rng = random.Random(0)
    for _ in range(40):
        config = parse(" ".join(map(rng.choice, choices)), "--val-resize", 256, "--data-train", "/a b'\".rec")
        (tmp_path / "config.toml").write_text(to_toml(config))
        again = from_command_line(["--config", str(tmp_path / "config.toml")])
        assert [name for name in OPTIONS if getattr(again, name) != getattr(config, name)] == ["config"]


@pytest.mark.parametrize("command", ["", "train", "demo", "launch", "doctor", "pack", "check", "bandwidth"])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "paceline", *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage:" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "paceline.cli" in imported and not imported & {"torch", "numpy", "cv2"}


def test_unknown_command():
    paceline("trian").refused("Did you mean train")


def test_options_page_is_current():
    page = subprocess.run(
        [sys.executable, TESTS.parent / "tools/options_page.py"], capture_output=True, text=True
    )
    assert page.stdout == (TESTS.parent / "docs/options.md").read_text(), "run 'make docs'"
