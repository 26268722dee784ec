"""`paceline train` under the launcher: it saves when told to stop, and carries on when something dies."""

import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import NETS, PACELINE, Job, metrics, summary
from launch.support import agent_on, assert_all_gone, launch, start


def training(rec, fault, *more, epochs=3):
    flags = ("--data-train", rec, "--network", f"{NETS}:faulty", "--batch-size", 5, "--epochs", epochs, *more)
    return ("--env", f"FAULT={fault}", "--env", "OMP_NUM_THREADS=1", "paceline", "train", *flags)


def assert_whole(out, workers, restarts=1):
    assert [summary(out)[key] for key in ("status", "workers", "restarts")] == ["finished", workers, restarts]
    assert [record["count"] for record in metrics(out, "epoch")] == [50] * 3
    assert (out / "model.safetensors").exists()


def own_disks(net):
    """Each host sees its own empty folder where the test's is."""
    for host in net.hosts:
        host.sh(f"mount -t tmpfs none {Path.cwd()}")


@pytest.mark.parametrize(
    ("fault", "words", "workers"),
    [
        ("SIGKILL", "worker 1 (rank 1) on localhost was killed by SIGKILL", 2),
        ("SIGSTOP", "worker 1 (rank 1) on localhost has been frozen", 2),
        ("SIGTERM", "Saved step 7 and stopped for SIGTERM", 1),
    ],
)
def test_a_worker_is_struck(rec, fault, words, workers):
    result = launch("-n", 2, "--heartbeat-timeout", 5, *training(rec, f"{fault} 1 7 7")).ok()
    assert words in result.err + result.out and "restart 1:" in result.err
    [out] = Path("runs").glob("2*")
    assert_whole(out, workers)


def test_an_error_that_would_repeat_is_not_retried(rec):
    result = launch("-n", 2, *training(rec, "raise 1 2 2"))
    assert result.status == 1 and "ZeroDivisionError" in result.err and "restart" not in result.err


def test_other_commands_opt_in():
    script = 'test "$PACELINE_RESTARTS" = 2 || kill -9 $$'
    assert launch("-n", 2, script).status == 137
    assert launch("-n", 2, "--max-restarts", 1, script).status == 137
    assert "restart 2:" in launch("-n", 2, "--max-restarts", 2, script).ok().err
    result = launch("-n", 1, "--max-restarts", 9, "echo always the same >&2; exit 3")
    assert result.status == 3 and "restart 1:" in result.err and "restart 2:" not in result.err


def test_ctrl_c_saves_and_prints_the_command_that_goes_on(rec):
    job = start("-n", 1, *training(rec, "slow all 2 8", "-g", 2, "--disp-batches", 1))
    job.read_until("Speed")
    job.process.send_signal(signal.SIGINT)
    result = job.finish()
    assert result.status == 75 and "FAULT=..." in result.err
    words = shlex.split(result.err.rpartition("To go on: ")[2].replace("FAULT=...", "'FAULT=none 0 0 0'"))
    assert "Resuming at step" in Job([*PACELINE, *words[1:]]).finish().ok().out
    assert_whole(Path(words[-1]), 1)


def test_the_launcher_waits_for_a_save_that_makes_progress():
    script = """
import signal, sys, time
from paceline.launch.notes import tell_launcher
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready")
signal.sigwait([signal.SIGTERM])
for _ in range(7):
    tell_launcher("busy")
    time.sleep(1)
sys.exit(75)"""
    job = start("-n", 1, sys.executable, "-c", script)
    job.read_until("ready")
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish().status == 75


@pytest.mark.parametrize("how", ["cut", "signal"])
def test_the_first_host_is_lost_with_its_disk_and_a_replacement_joins(new_net, rec, how):
    net = new_net(3)
    own_disks(net)
    net.hostfile.write_text("node0\nnode1\n")
    flags = training(rec, "slow 0 8 15", "--out", "run", "--disp-batches", 1)
    job = start("-n", 2, "-H", net.hostfile, "--heartbeat-timeout", 5, *flags, on=net.head)
    job.read_until("Epoch[1] Batch [3]")
    net.hostfile.write_text("node0\nnode1\nnode2\n")
    net.cut(net.hosts[0]) if how == "cut" else agent_on(net.hosts[0]).terminate()
    result = job.finish().ok()
    assert "restart 1: 2 workers on node1, node2" in result.err and "Resuming at step" in result.out
    assert ("node0: silent for 5 s" if how == "cut" else "copied the results from node1 to run") in result.err
    assert_whole(Path("run"), 2)
    assert_all_gone(net)


def test_too_few_workers_remain(net, rec):
    job = start(
        "-H",
        net.hostfile,
        "--min-workers",
        2,
        *training(rec, "slow 0 2 15", "--disp-batches", 1),
        on=net.head,
    )
    job.read_until("Speed")
    agent_on(net.hosts[1]).kill()
    result = job.finish()
    assert result.status == 69 and "under --min-workers" in result.err
    assert_all_gone(net)


@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_a_server_on_a_spare_host_dies(new_net, rec, store):
    net = new_net(3)
    flags = training(
        rec, "slow all 3 8", "--out", "run", "--kv-store", store, "--gc-type", "2bit", "--disp-batches", 1
    )
    job = start("-n", 2, "-s", 1, "-H", net.hostfile, *flags, on=net.head)
    job.read_until("with 1 server")
    job.read_until("Speed")
    [server] = [pid for pid, line in net.hosts[2].processes().items() if line.endswith("paceline.kv.server")]
    psutil.Process(server).kill()
    assert "server 0 on node2 was killed" in job.finish().ok().err
    assert_whole(Path("run"), 2)
    assert_all_gone(net)
