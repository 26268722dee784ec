"""Jobs across test hosts that know their own name only as 127.0.1.1, and have differently named interfaces."""

import re
import shutil
import sys

import pytest
from helpers import NETS, PACELINE, TESTS, Job, make_folders, summary
from launch.support import make_network


@pytest.fixture(scope="module")
def net():
    with make_network(2, resolve=False) as network:
        network.hosts[1].sh(f"echo {network.hosts[0].address} node0 >> /etc/hosts")
        yield network


def flags(rec, out):
    return [
        "--data-train",
        rec,
        "--network",
        f"{NETS}:faulty",
        "--batch-size",
        5,
        "--epochs",
        3,
        "--out",
        out,
    ]


def test_nodes_started_by_hand(net, rec, tmp_path):
    (tmp_path / "key").write_text("a key of more than sixteen characters")
    env = {"MASTER_ADDR": "node0", "FAULT": "slow all 2 3", "PACELINE_KEY_FILE": tmp_path / "key"}
    command = [
        *PACELINE,
        "train",
        *flags(rec, tmp_path),
        "--kv-store",
        "dist_async",
        "--disp-batches",
        1,
        "-n",
        2,
    ]
    jobs = [Job(host.command(*command, "-g", 2 - n, "-nr", n), env) for n, host in enumerate(net.hosts)]
    jobs[0].read_until("Speed")
    listening = set(re.findall(r"(\S+):\d+ +\S+ +users:\(\(\"(?!sshd)", net.hosts[0].sh("ss -ltnp")))
    results = [job.finish().ok() for job in jobs]
    assert listening == {net.hosts[0].address}
    assert results[1].out.startswith("[node1:1] ") and "cannot be retrieved" not in results[1].err
    assert (summary(tmp_path)["samples"], summary(tmp_path)["device_processes"]) == (150, 3)


def test_torchrun_on_two_nodes(net, rec, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", "node0"]
    jobs = [
        Job(
            host.command(*torchrun, "--node-rank", n, "-m", "paceline", "train", *flags(rec, tmp_path)),
            {"FAULT": "none 0 0 0"},
        )
        for n, host in enumerate(net.hosts)
    ]
    for job in jobs:
        job.finish().ok()
    assert (summary(tmp_path)["workers"], summary(tmp_path)["steps"]) == (2, 15)


def test_a_public_address_needs_a_flag(rec, tmp_path):
    # The namespace leads nowhere, so this address is only a label.
    with make_network(1) as net:
        net.hosts[0].sh("ip address add 93.184.216.34/32 dev lo")
        command = net.hosts[0].command(*PACELINE, "train", *flags(rec, tmp_path), "-n", 2)
        Job(command, {"MASTER_ADDR": "93.184.216.34", "FAULT": "none 0 0 0"}).finish().refused(
            "--allow-public-address"
        )


def test_the_example_on_two_ssh_hosts_with_two_devices_each(net, tmp_path):
    job = tmp_path / "job"
    make_folders(job / "images/train", 90, size=(8, 8))
    make_folders(job / "images/test", 10, size=(8, 8), seed=1)
    shutil.copy(TESTS.parent / "examples/cifar10_dist.py", job)
    script = "python cifar10_dist.py --folder images --devices cpu,cpu --epochs 40"
    options = ["-n", 2, "-s", 2, "-H", net.hostfile, "--sync-dst-dir", tmp_path / "copy", "--launcher", "ssh"]
    out = Job(net.head.command(*PACELINE, "launch", *options, script, cwd=job)).finish().ok().out
    scores = re.findall(r"\[node\d:\d\] Epoch 39: Test_acc (\S+)", out)
    assert len(scores) == 2 and scores[0] == scores[1] and float(scores[0]) > 0.9
