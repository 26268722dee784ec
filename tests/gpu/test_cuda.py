"""The GPU path, through the real command. `make gpu-check` runs these."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NETS, TESTS, run_ranks, summary, train, weights

import paceline
from paceline.data.loader import Batch
from paceline.data.preprocess import Preprocessing
from paceline.train.feed import Feed
from paceline.train.metrics import Meter

pytestmark = pytest.mark.gpu
VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}


@pytest.fixture
def flags(rec):
    return ["--data-train", rec, "--data-val", rec, "--batch-size", 10, "--epochs", 3]


@pytest.mark.parametrize(
    "more",
    [
        "0",
        "0 --dtype bfloat16",
        "0 --dtype float16 --compile",
        "0,0 --cache off",
        "0,0 --compile",
        "0,1",
        "0,1 --kv-store local",
    ],
)
def test_agrees_with_the_cpu(flags, train_here, tmp_path, more):
    if more.startswith("0,1") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    flags += ["--network", f"{NETS}:plain"]
    train(*flags, "--gpus", *more.split(), "--out", tmp_path / "gpu", env=VISIBLE).ok()
    torch.testing.assert_close(weights(tmp_path / "gpu"), weights(train_here(*flags)), rtol=0, atol=0.02)


def test_overflow_in_the_first_step_and_resuming(flags, tmp_path):
    flags += ["--network", f"{NETS}:faulty", "--dtype", "float16", "--gpus", "0,0", "--out", tmp_path]
    flags += [
        "--optimizer",
        "muon",
        "--weight-average",
        0.9,
        "--clip-grad",
        1,
        "--cutmix",
        1,
        "--start-size",
        8,
    ]
    assert "Overflow" in train(*flags, "--max-steps", 7, env=VISIBLE | {"FAULT": "inf 1 1 1"}).ok().out
    assert "Resuming at step 7" in train(*flags, env=VISIBLE | {"FAULT": "none 0 0 0"}).ok().out
    assert summary(tmp_path)["skipped_steps"] >= 1
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_the_fast_recipe_learns(rec, tmp_path):
    train("--data-train", rec, "--recipe", "fast", "--epochs", 10, "--out", tmp_path, env=VISIBLE).ok()
    assert summary(tmp_path)["val_top1"] == 1


def test_codecs_and_servers():
    names = ["every_codec_learns_through_an_overflow", "asynchronous_trainer"]
    for result in run_ranks(2, TESTS / "kv/on_ranks.py", *names, env=VISIBLE | {"TEST_DEVICE": "cuda"}):
        result.ok()


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_never_waits_for_the_gpu(optimizer, dtype):
    import nets

    device, net = torch.device("cuda", 0), nets.normed(3).cuda()
    trainer = paceline.Trainer(net, optimizer(net.parameters(), 0.01, fused=True), dtype=dtype)
    feed = Feed(Preprocessing((3, 8, 8), 8, (0, 0, 0), (1, 1, 1)), device, torch.channels_last)
    meter = Meter([], device)
    batches = [Batch(feed.allocate((4, 8, 8, 3)).random_(), np.arange(4) % 3, np.arange(4)) for _ in range(5)]
    try:
        for images, labels in feed(batches):
            logits = trainer.model(images)
            trainer.backward(F.cross_entropy(logits.float(), labels))
            meter.add(logits, labels)
            trainer.step()
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert meter.take().count == 20


def test_one_process_drives_two_devices():
    torch.manual_seed(0)
    net, x = torch.nn.Linear(5, 3).cuda(), torch.randn(7, 5)
    expected = net.weight - 0.1 * torch.autograd.grad(net(x.cuda()).square().mean(), net.weight)[0]
    trainer = paceline.Trainer(net, torch.optim.SGD(net.parameters(), 0.1))
    for part in paceline.split_and_load(x, ["cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else "cpu"]):
        trainer.model(part).square().mean().backward()
    trainer.step()
    torch.testing.assert_close(net.weight, expected, atol=1e-3, rtol=0)
