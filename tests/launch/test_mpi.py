import json
import shutil
import signal
from pathlib import Path

import pytest
from helpers import PACELINE, Job, summary
from launch.support import (
    LINGER,
    PRINT_ENVIRONMENT,
    PRINT_RANKS,
    TRAIN,
    assert_all_gone,
    await_lingering,
    column,
    environments,
    launch,
    on_path,
    start,
    write_program,
)


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request, tmp_path):
    """The variables that make `mpirun` one implementation's."""
    if not (program := shutil.which(f"mpirun.{request.param}")):
        pytest.skip(f"mpirun.{request.param} is not installed (.ci/services installs it)")
    # MPICH looks for its helpers beside the path that it was called by.
    write_program(tmp_path / "bin/mpirun", f'#!/bin/sh\nexec {program} "$@"\n')
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    return on_path(tmp_path / "bin") | as_root | {"OMPI_MCA_rmaps_base_oversubscribe": 1}


def mpirun(net, mpi, *words):
    return Job(net.head.command("mpirun", *words), mpi).finish(120).ok()


def test_agents_start_through_mpirun(net, mpi):
    env = mpi | {"CUDA_VISIBLE_DEVICES": "5"}
    Path("hosts").write_text("node1\nnode0\n")
    found = environments(
        launch("--launcher", "mpi", "-n", 3, "-H", "hosts", *PRINT_ENVIRONMENT, on=net.head, env=env)
    )
    assert column(found, "PACELINE_ADDRESS") == ["10.77.0.2", "10.77.0.1", "10.77.0.2"]
    assert column(found, "CUDA_VISIBLE_DEVICES") == column(found, "PACELINE_TICKET") == [None] * 3


def test_without_hosts_it_runs_here_with_this_hosts_gpus(net, mpi):
    env = mpi | {"CUDA_VISIBLE_DEVICES": "5,6"}
    found = environments(launch("--launcher", "mpi", "-n", 2, *PRINT_ENVIRONMENT, on=net.head, env=env))
    assert column(found, "CUDA_VISIBLE_DEVICES") == ["5", "6"] and found[0]["MASTER_ADDR"] == "127.0.0.1"


def test_a_killed_launcher_leaves_nothing(net, mpi):
    job = start("--launcher", "mpi", "-H", net.hostfile, LINGER, on=net.head, env=mpi)
    keys = await_lingering(2)
    job.process.send_signal(signal.SIGKILL)
    assert_all_gone(net)
    assert job.finish().status == -9 and not any(key.exists() for key in keys)


def test_ranks_directly_under_mpirun_agree_on_a_tested_address(new_net, mpi):
    net = new_net(2)
    for host in net.hosts:
        host.sh(
            "ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up"
        )
    for place, address in ((["-host", "node1,node0"], "10.77.0.2"), ([], "127.0.0.1")):
        found = [
            json.loads(line) for line in mpirun(net, mpi, *place, "-n", 2, *PRINT_RANKS).out.splitlines()
        ]
        assert sorted(column(found, "RANK")) == ["0", "1"] and len(set(column(found, "MASTER_PORT"))) == 1
        assert column(found, "MASTER_ADDR") == [address] * 2


def test_train_directly_under_mpirun(net, mpi):
    mpirun(net, mpi, "-host", "node0,node1", "-n", 3, *PACELINE, *TRAIN, "--out", "run")
    assert summary(Path("run"))["workers"] == 2
