import pytest
import torch
from helpers import NETS, summary, train, weights

from paceline.config.train import OPTIMIZERS
from paceline.errors import InputError

SMALL = ["--network", f"{NETS}:normed", "--batch-size", 25, "--epochs", 3, "--lr-step-epochs", "pow2"]


@pytest.mark.parametrize(
    "rule", [*OPTIMIZERS, "lbsgd --warmup-strategy lars", "sgd --dtype float16", "sgd --weight-average 0.9"]
)
def test_loading_an_epoch_goes_on_exactly(rec, train_here, tmp_path, rule):
    flags = ["--data-train", rec, *SMALL, "--optimizer", *rule.split(), "--model-prefix", "saved/net"]
    unbroken = train_here(*flags, "--save-period", 2, out="unbroken")
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["net-0002.safetensors"]
    resumed = train_here(*flags, "--load-epoch", 2, out="resumed")
    assert (summary(resumed)["steps"], summary(resumed)["samples"]) == (6, 150)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert not torch.equal(
        weights(resumed)["0.weight"], weights(train_here(*flags[:-2], "--lr", 0))["0.weight"]
    )


def test_loading_on_several_processes(rec, tmp_path):
    flags = ["--data-train", rec, *SMALL, "-g", 2, "--model-prefix", tmp_path / "net", "--save-period", 2]
    train(*flags, "--out", tmp_path / "a").ok()
    train(*flags, "--out", tmp_path / "b", "--load-epoch", 2).ok()
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


def test_refusals(rec, train_here, tmp_path):
    flags = ["--data-train", rec, *SMALL, "--model-prefix", "net"]
    train_here(*flags, "--max-steps", 3, out="first")
    for more, words in [
        ([], "would overwrite it. Go on with --load-epoch 1"),
        (["--load-epoch", 2], "no checkpoint net-0002.safetensors. The latest is epoch 1"),
        (["--load-epoch", 1, "--network", "mlp"], "was trained with network"),
        (["--load-epoch", 1, "--optimizer", "adam"], "was trained with optimizer sgd"),
    ]:
        with pytest.raises(InputError, match=words):
            train_here(*flags, *more)
    path = tmp_path / "net-0001.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        train_here(*flags, "--load-epoch", 1)
    assert not (tmp_path / "run").exists()
