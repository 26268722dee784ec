import re
import sys

import pytest
import torch
from helpers import TESTS, Job, paceline, run_ranks

from paceline import SplitSampler, Trainer, split_and_load
from paceline.addresses import free_port

SCRIPT = TESTS / "kv/on_ranks.py"


def check(ranks, *names, **options):
    for result in run_ranks(ranks, SCRIPT, *names, **options):
        assert result.ok().out.count("passed") == len(names)


def test_keys_with_folded_servers():
    check(2, "mxnet_fixtures", "bad_calls")


def test_trainer_on_three_ranks():
    check(3, "every_codec_learns_through_an_overflow", "any_passes_give_the_mean_gradient")


def test_with_servers_on_spare_hosts(tmp_path):
    (tmp_path / "key").write_text("a key of more than sixteen characters")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PACELINE_SPARE_SERVERS": 2}
    env["PACELINE_KEY_FILE"] = tmp_path / "key"
    servers = [
        Job([sys.executable, "-m", "paceline.kv.server"], env | {"PACELINE_SERVER": n}) for n in range(2)
    ]
    try:
        names = ["every_codec_learns_through_an_overflow", "any_passes_give_the_mean_gradient"]
        check(2, "mxnet_fixtures", "bad_calls", *names, env=env)
    finally:
        for server in servers:
            server.kill()
            server.finish()


def test_asynchronous():
    check(2, "asynchronous_keys", "asynchronous_trainer", "a_dead_server_is_named")


def test_the_network_must_be_called_through_the_trainer():
    net = torch.nn.Linear(2, 2)
    trainer = Trainer(net, torch.optim.SGD(net.parameters(), 0.1))
    net(torch.ones(1, 2)).sum().backward()
    with pytest.raises(RuntimeError, match=r"trainer\.model"):
        trainer.step()


def test_split_sampler():
    samplers = [SplitSampler(103, 4, part) for part in range(4)]
    epochs = [[list(sampler) for sampler in samplers] for _ in range(2)]
    for parts in epochs:
        assert {len(part) for part in parts} == {len(samplers[0])} == {25}
        assert len({index for part in parts for index in part}) == 100
    assert set(epochs[0][0]) != set(epochs[1][0])
    samplers[2].set_epoch(1)
    assert list(samplers[2]) == epochs[1][2]


def test_split_and_load():
    assert [len(part) for part in split_and_load(torch.arange(10), ["cpu"] * 4)] == [3, 3, 2, 2]
    assert [part.device.type for part in split_and_load(torch.arange(2), ["cpu", "meta", "cpu"])] == [
        "cpu",
        "meta",
    ]


@pytest.mark.parametrize(
    ("flags", "share", "errors"),
    [
        ("", 1, (0, 1e-6)),
        ("--gc-type fp16 -g 3 --optimizer sgd", 2 / 3, (1e-5, 1e-3)),
        ("--kv-store dist_async --gc-type 2bit", 0.066, (-1, -1)),
    ],
)
def test_bandwidth(flags, share, errors):
    out = (
        paceline(
            "bandwidth",
            "--network",
            "mlp",
            "--image-shape",
            "3,64,64",
            "--num-batches",
            4,
            "--disp-batches",
            2,
            *flags.split(),
        )
        .ok()
        .out
    )
    size = float(re.search(r"num of arrays = 6, total size = ([\d.]+) MB", out)[1]) * 1e6
    rows = re.findall(
        r"iter (\d), ([\d.]+) sec, ([\d.]+) GB/sec per gpu, error (\S+), sent (\d+) bytes, received (\d+)",
        out,
    )
    assert [row[0] for row in rows] == ["2", "4"]
    _, _, _, error, sent, received = map(float, rows[1])
    assert errors[0] <= error <= errors[1]
    assert (sent, received) == pytest.approx((share * size, share * size), rel=0.1)
