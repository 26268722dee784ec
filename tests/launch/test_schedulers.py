"""What is particular to Slurm, Grid Engine, PBS or YARN."""

import json
import shlex
import signal
import sys
from pathlib import Path

import pytest
from helpers import PACELINE, Job, summary, wait_until
from launch import clusters, standins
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
    left_on,
    make_network,
    on_path,
    start,
)

REQUEST = (
    "-n",
    3,
    "--queue",
    "gpu",
    "--walltime",
    "1-08:00:00",
    "--gpus-per-node",
    4,
    "--cores-per-node",
    16,
)


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on the head of a Slurm cluster where no host can look up another's name."""
    with make_network(2, resolve=False) as net:
        env = clusters.start_slurm(net)
        yield lambda *words, **more: Job(net.head.command(*words), env | more).finish(120).ok()


def plan(*arguments, env=None):
    return json.loads(launch("--dry-run", "--json", *arguments, "true", env=env).ok().out)


def directives(script, prefix):
    return [line.removeprefix(prefix) for line in script.splitlines() if line.startswith(prefix)]


@pytest.mark.parametrize(
    ("launcher", "flavour", "prefix", "wanted"),
    [
        (
            "slurm",
            None,
            "#SBATCH ",
            "--nodes=3|--partition=gpu|--time=32:00:00|--gres=gpu:4|--cpus-per-task=16",
        ),
        ("sge", None, "#$ ", "-pe mpi 48|-q gpu|-l h_rt=32:00:00|-l gpu=4"),
        ("pbs", "pro", "#PBS ", "-l select=3:ncpus=16:ngpus=4|-l place=scatter|-q gpu|-l walltime=32:00:00"),
        ("pbs", "torque", "#PBS ", "-l nodes=3:ppn=16:gpus=4|-q gpu|-l walltime=32:00:00"),
    ],
)
def test_the_script_is_in_the_schedulers_dialect(tmp_path, launcher, flavour, prefix, wanted):
    standins.install(tmp_path / "bin", ["qsub"] if flavour else [], [], flavour or "")
    found = plan(
        "--launcher",
        launcher,
        *REQUEST,
        "--scheduler-option",
        "-A my-project",
        env={"PATH": tmp_path / "bin"},
    )
    lines = directives(found["script"], prefix)
    assert set(wanted.split("|")) <= set(lines) and lines[-1] == "-A my-project"
    assert len(found["workers"]) == 3 and not Path("runs").exists()


def test_an_option_cannot_add_a_line_to_the_script():
    launch("-n", 1, "--launcher", "pbs", "--dry-run", "--scheduler-option", "-A x\ntouch y", "true").refused(
        "one line"
    )


@pytest.mark.parametrize(
    ("launcher", "variable", "text"),
    [
        ("slurm", "SLURM_JOB_NODELIST", "n[08-09]"),
        ("pbs", "PBS_NODEFILE", "n08\nn08\nn09\nn09\n"),
        ("sge", "PE_HOSTFILE", "n08 1 a.q@n08 UNDEFINED\nn08 1 b.q@n08 UNDEFINED\nn09 2 a.q@n09 UNDEFINED\n"),
    ],
)
def test_the_surrounding_allocation_gives_the_launcher_and_the_hosts(launcher, variable, text):
    Path("nodes").write_text(text)
    env = {variable: text if launcher == "slurm" else "nodes"}
    assert [plan(env=env)[key] for key in ("launcher", "workers")] == [launcher, ["n08", "n09"]]
    Path("hosts").write_text("n09.cluster\n")
    assert plan("-H", "hosts", env=env)["workers"] == ["n09"]
    launch("--queue", "gpu", "true", env=env).refused("already inside")
    Path("hosts").write_text("n10\n")
    launch("-H", "hosts", "true", env=env).refused("n10", "--launcher ssh")


def test_slurm_inside_an_allocation(slurm):
    inside = ("salloc", "--nodes=2", *PACELINE)
    found = environments(slurm(*inside, "launch", *PRINT_ENVIRONMENT, CUDA_VISIBLE_DEVICES="5"))
    assert column(found, "SLURMD_NODENAME") == column(found, "PACELINE_HOST") == ["node0", "node1"]
    assert column(found, "CUDA_VISIBLE_DEVICES") == [None, None]


def test_slurm_from_inside_a_step(slurm):
    """As from the shell of `srun --pty`, whose step holds the job's processors."""
    script = f"[ $SLURM_PROCID = 1 ] || {shlex.join([*PACELINE, 'launch', *PRINT_ENVIRONMENT])}"
    assert column(environments(slurm("srun", "--nodes=2", "sh", "-c", script)), "PACELINE_HOST") == [
        "node0",
        "node1",
    ]


def ranks(text):
    found = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return sorted(found, key=lambda variables: variables.get("RANK", ""))


def test_ranks_directly_under_srun(slurm):
    found = ranks(slurm("srun", "--nodes=2", "--ntasks=3", *PRINT_RANKS).out)
    assert column(found, "GROUP_RANK") == ["0", "0", "1"] and column(found, "LOCAL_WORLD_SIZE") == [
        "2",
        "2",
        "1",
    ]
    assert column(found, "MASTER_ADDR") == ["10.77.0.1"] * 3 and len(set(column(found, "MASTER_PORT"))) == 1
    found = ranks(slurm("srun", "--nodes=1", "--ntasks=2", *PRINT_RANKS, MASTER_PORT="1234").out)
    assert column(found, "MASTER_ADDR") == ["127.0.0.1"] * 2 and column(found, "MASTER_PORT") == ["1234"] * 2


def test_a_batch_script_or_an_interactive_shell_is_no_task(slurm):
    show = shlex.join(PRINT_RANKS)
    slurm("sbatch", "--nodes=2", "--ntasks=2", "--output=out", "--wrap", show)
    assert wait_until(lambda: Path("out").exists() and Path("out").read_text(), 60) == "{}\n"
    Path("typed.sh").write_text(
        f"[ $SLURM_PROCID = 0 ] || exit 0; {show} > shell; srun --overlap {show} > tasks\n"
    )
    terminal = "import pty; pty.spawn(['srun', '--ntasks=2', '--pty', 'sh', 'typed.sh'])"
    slurm("sh", "-c", shlex.join([sys.executable, "-c", terminal]) + " < /dev/null")
    assert ranks(Path("shell").read_text()) == [{}]
    assert column(ranks(Path("tasks").read_text()), "RANK") == ["0", "1"]


def test_train_directly_under_srun(slurm):
    slurm("srun", "--nodes=2", *PACELINE, *TRAIN, "--out", "run")
    assert summary(Path("run"))["workers"] == 2


def test_grid_engine_falls_back_to_ssh_and_runs_serial_jobs(new_net):
    net = new_net(2)
    there = {"on": net.head, "env": clusters.start_grid_engine(net)}
    found = environments(
        launch("--launcher", "sge", "-n", 2, "--parallel-environment", "loose", *PRINT_ENVIRONMENT, **there)
    )
    assert ["SSH_CONNECTION" in environment for environment in found] == [False, True]
    (alone,) = environments(launch("--launcher", "sge", "-n", 1, *PRINT_ENVIRONMENT, **there))
    assert alone["JOB_ID"] == "2" and "PE" not in alone


def test_torque_without_pbsdsh_uses_ssh(net, tmp_path):
    standins.install(tmp_path / "bin", ["qsub", "qstat", "qdel"], ["node0", "node1"], "torque")
    flags = ("--launcher", "pbs", "-n", 2, "--queue", "gpu", "--gpus-per-node", 1)
    found = environments(launch(*flags, *PRINT_ENVIRONMENT, on=net.head, env=on_path(tmp_path / "bin")))
    assert column(found, "PACELINE_HOST") == ["node0", "node1"] and column(found, "PBS_JOBID") == [
        "7.head",
        None,
    ]


@pytest.fixture
def hadoop(tmp_path):
    standins.install(tmp_path / "bin", ["yarn", "hadoop"], ["node0", "node1"])
    (tmp_path / "share/hadoop/yarn").mkdir(parents=True)
    (tmp_path / "share/hadoop/yarn/hadoop-yarn-applications-distributedshell-3.4.1.jar").touch()
    return tmp_path / "bin"


def test_yarn_runs_a_container_per_worker(net, hadoop):
    flags = (
        "--launcher",
        "yarn",
        *REQUEST,
        "--scheduler-option",
        "-container_memory 99",
        "--setup",
        "export A='\"$b'",
    )
    found = environments(launch(*flags, *PRINT_ENVIRONMENT, on=net.head, env=on_path(hadoop)))
    assert (
        sorted(column(found, "PACELINE_HOST")) == ["node0", "node0", "node1"]
        and column(found, "A") == ['"$b'] * 3
    )
    submitted = (hadoop / "submitted").read_text()
    assert "-timeout 115200000" in submitted and "yarn.io/gpu=4" in submitted
    assert submitted.count("-container_memory") == 1 and not list(hadoop.glob(".paceline*"))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_yarn_application_is_killed_on_exit(net, hadoop, signum):
    job = start("--launcher", "yarn", "-n", 2, LINGER, on=net.head, env=on_path(hadoop))
    await_lingering(2)
    (ticket,) = hadoop.glob(".paceline*")
    assert ticket.stat().st_mode & 0o077 == 0 and json.loads(ticket.read_text())["key"] not in "".join(
        left_on(net)
    )
    job.process.send_signal(signum)
    assert_all_gone(net)
    job.finish()
    assert (hadoop / "killed").exists() and not ticket.exists()


def test_yarns_refusal_is_passed_on(net, hadoop):
    result = launch(
        "--launcher", "yarn", "-n", 2, "--queue", "nowhere", "true", on=net.head, env=on_path(hadoop)
    )
    assert result.status == 1 and "unknown queue: nowhere" in result.err
