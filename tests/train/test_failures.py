"""Bad input gets one message and status 2. However a run ends, `Job.finish` checks that no process is left."""

import signal
import socket

import psutil
import pytest
from helpers import FIXTURES, NETS, PACELINE, Job, processes_marked, summary, train


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data-train missing.rec", "missing.rec doesn't exist"),
        ("--data-train empty", "has no images"),
        ("--data-train empty.rec", "holds no images"),
        ("--data-train cut.rec -g 2", "cut.rec is truncated"),
        (f"--data-train-idx {FIXTURES}/rec_basic/data.idx", "is not the index of"),
        ("--num-classes 2", "label 2, which is out of range"),
        ("--network resnet81 -g 2", "Did you mean"),
        ("--kv-store dist_sink", "Did you mean dist_sync"),
        ("--kv-store nccl", "on the CPU"),
        ("--kv-store device -n 2", "Use dist_sync"),
        ("--gpus 0,1", "PyTorch sees no GPU"),
        ("--batch-size 1 -g 2", "some would get no images"),
        ("-n 2", "needs MASTER_ADDR"),
        ("--address nosuch0", "not an address or interface"),
        ("--out cut.rec/run", "Choose another --out"),
    ],
)
def test_bad_input(rec, tmp_path, flags, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.rec").touch()
    (tmp_path / "cut.rec").write_bytes(rec.read_bytes()[:-50])
    result = train("--data-train", rec, "--network", "mlp", *flags.split(), cwd=tmp_path).refused(words)
    assert len(result.err.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_a_taken_port(rec):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        train("--data-train", rec, "--network", "mlp", "-n", 2, env=env).refused("set MASTER_PORT")


def test_a_crash_on_one_device_is_told_once(rec, tmp_path):
    flags = ["--data-train", rec, "--network", f"{NETS}:faulty", "-g", 3, "--out", tmp_path]
    result = train(*flags, env={"FAULT": "raise 1 3 3"})
    assert result.status == 1 and result.err.startswith("paceline: device 1 on")
    assert result.err.count("Traceback") == 1 and "lost contact" not in result.err
    assert summary(tmp_path)["status"] == "failed"


def endless(rec, out, *flags):
    job = Job(
        [
            *PACELINE,
            "train",
            "--data-train",
            rec,
            "--network",
            "mlp",
            "--lr",
            0,
            "--epochs",
            10**6,
            "--out",
            out,
            *flags,
        ]
    )
    job.read_until("Speed")
    return job


def test_devices_listen_on_loopback_and_end_with_a_killed_parent(rec, tmp_path):
    job = endless(rec, tmp_path, "-g", 2)
    sockets = [
        c for p in processes_marked(job.mark) for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    job.process.kill()
    job.finish(20)
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(("number", "devices"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
def test_a_stopped_run_says_so(rec, tmp_path, number, devices):
    job = endless(rec, tmp_path, "-g", devices)
    job.process.send_signal(number)
    result = job.finish(20)
    assert result.status == 75 and "Traceback" not in result.err
    assert summary(tmp_path)["status"] == "interrupted"
