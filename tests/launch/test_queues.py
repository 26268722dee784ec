"""What Slurm, Grid Engine and PBS have in common, on the real first two and a stand-in for the third."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import netns
import pytest
from helpers import NETS, Job, Result, summary, wait_until
from launch import clusters, standins
from launch.support import (
    LINGER,
    PRINT_ENVIRONMENT,
    agent_on,
    assert_all_gone,
    await_lingering,
    column,
    environments,
    instruction,
    launch,
    make_network,
    on_path,
    start,
)

SECRET = "s3cret 'a\"b $(touch x)\n#SBATCH --nodes=9"


@dataclass
class Cluster:
    launcher: str
    net: netns.Network
    env: dict

    def launch(self, *arguments, run=launch):
        return run(
            "--launcher",
            self.launcher,
            "-n",
            2,
            *arguments,
            on=self.net.head,
            env=self.env | {"TOKEN": SECRET},
        )


@pytest.fixture(scope="module", params=["slurm", "sge", "pbs"])
def cluster(request):
    with make_network(2) as net:
        if request.param == "pbs":
            standins.install(net.folder / "pbs", ["qsub", "qstat", "qdel", "pbsdsh"], ["node0", "node1"])
            env = on_path(net.folder / "pbs")
        else:
            env = {"slurm": clusters.start_slurm, "sge": clusters.start_grid_engine}[request.param](net)
        yield Cluster(request.param, net, env)


def test_a_job_is_submitted_and_followed(cluster):
    folder = Path("logs 'of' $it, 100%j")
    flags = ("--walltime", "00:10:00", "--env", "TOKEN", "--setup", "export LOADED=yes", "--log-dir", folder)
    found = environments(cluster.launch(*flags, *PRINT_ENVIRONMENT, SECRET[7:]))
    assert sorted(column(found, "PACELINE_ADDRESS")) == ["10.77.0.1", "10.77.0.2"]
    assert column(found, "TOKEN") == [SECRET] * 2 and column(found, "LOADED") == ["yes"] * 2
    assert column(found, "cwd") == [str(Path.cwd())] * 2
    # The agents are the scheduler's own tasks, which it accounts for, and no logins.
    mark = {"slurm": "SLURM_STEP_ID", "sge": "JOB_ID", "pbs": "STARTED_BY"}[cluster.launcher]
    assert all(column(found, mark))
    assert "s3cret" not in (folder / "job.sh").read_text()
    assert_all_gone(cluster.net)
    assert {path.name for path in folder.iterdir()} - {"queue.log"} == {
        "job.id",
        "job.sh",
        "output.log",
        "status",
        "worker-0.log",
        "worker-1.log",
    }


def test_a_failure_comes_back_with_its_status(cluster):
    result = cluster.launch("[ $RANK = 0 ] && sleep 600; echo broken >&2; exit 9")
    assert result.status == 9 and "error: worker 1 (rank 1) on node" in result.out


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_launcher_cancels_the_job(cluster, signum):
    job = cluster.launch("--log-dir", "logs", LINGER, run=start)
    await_lingering(2)
    job.process.send_signal(signum)
    assert_all_gone(cluster.net)
    assert job.finish().status == (130 if signum == signal.SIGINT else -9)
    assert not Path("logs/job.json").exists()


def test_a_detached_job_runs_until_it_is_stopped(cluster):
    job = cluster.launch("--detach", "--log-dir", "logs", f"echo hello; {LINGER}", run=start)
    out, err = job.process.communicate(timeout=60)
    result = Result(job.process.returncode, out, err)
    await_lingering(2)
    assert Path("logs/job.json").stat().st_mode & 0o777 == 0o600
    wait_until(
        lambda: Path(instruction(result, "Follow").split()[-1]).read_text().count("] hello\n") == 2, 30
    )
    clusters.on_head(cluster.net, cluster.env, "sh", "-c", instruction(result, "Stop"))
    assert_all_gone(cluster.net)


def test_a_job_that_someone_else_kills_is_not_waited_for(cluster):
    job = cluster.launch(LINGER, run=start)
    await_lingering(2)
    for host in cluster.net.hosts:
        for pid, line in host.processes().items():
            if "-m paceline.launch.headless" in line:
                os.kill(pid, signal.SIGKILL)
    result = job.finish(60)
    assert result.status == 1 and "left the queue without a result" in result.err
    assert_all_gone(cluster.net)


def test_the_schedulers_refusal_is_passed_on(cluster):
    result = cluster.launch("--queue", "nowhere", "--log-dir", "logs", "true")
    assert result.status == 1 and " refused " in result.err and not Path("logs/job.json").exists()


def training(rec, fault, *more):
    flags = ("--data-train", rec, "--network", f"{NETS}:faulty", "--batch-size", 5, *more)
    return ("--env", f"FAULT={fault}", "--env", "OMP_NUM_THREADS=1", "paceline", "train", *flags)


def test_a_job_that_has_saved_queues_itself_again(cluster, rec):
    # Both workers are signalled in their sixth step of each job.
    result = cluster.launch(*training(rec, "SIGUSR1 all 6 6", "--epochs", 2)).ok()
    assert result.out.count("queued again at step 6") == 1
    [out] = Path("runs").glob("2*")
    assert [summary(out)[key] for key in ("status", "steps", "samples")] == ["finished", 10, 100]
    assert_all_gone(cluster.net)


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, rec):
    flags = training(rec, "none 0 0 0", "--epochs", 10**6, "--out", "run")
    job = cluster.launch("--detach", "--log-dir", "logs", *flags, run=start)
    cancel = instruction(Result(job.process.wait(60), *job.process.communicate()), "Stop")
    wait_until(lambda: "Speed" in Path("logs/output.log").read_text())
    Job(cluster.net.head.command("sh", "-c", cancel), cluster.env).finish().ok()
    assert_all_gone(cluster.net, 30)
    assert "queued again" not in Path("logs/output.log").read_text()
    # Grid Engine's qdel kills outright.
    assert cluster.launcher == "sge" or summary(Path("run"))["status"] == "interrupted"


@pytest.mark.parametrize("cluster", ["slurm"], indirect=True)
def test_two_jobs_without_progress_end_the_chain(cluster, rec):
    result = cluster.launch("--max-restarts", 0, *training(rec, "SIGKILL 1 1 1"))
    assert result.status == 137 and result.out.count("queued again") == 1
    assert "2 jobs in a row made no progress" in result.out


@pytest.mark.parametrize("cluster", ["slurm"], indirect=True)
def test_a_job_goes_on_in_its_allocation_without_a_lost_agent(cluster, rec):
    job = cluster.launch(
        *training(rec, "slow 0 2 5", "--epochs", 2, "--out", "run", "--disp-batches", 1), run=start
    )
    job.read_until("Speed")
    agent_on(cluster.net.hosts[1]).kill()
    assert "restart 1: 1 worker on node0" in job.finish().ok().out
    assert (summary(Path("run"))["samples"], summary(Path("run"))["workers"]) == (100, 1)
    assert_all_gone(cluster.net)


@pytest.mark.parametrize("cluster", ["pbs"], indirect=True)
def test_the_wall_time_ends_a_job_and_its_successor_goes_on(cluster, rec):
    # Slurm counts in whole minutes, which would be slow.
    result = cluster.launch(
        "--walltime", "00:00:14", *training(rec, "slow 0 1 25", "--epochs", 5, "--out", "run")
    ).ok()
    assert "stopped for the wall-time limit" in result.out and "queued again" in result.out
    assert summary(Path("run"))["samples"] == 250
