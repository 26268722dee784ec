import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import Job, summary
from launch.support import (
    LINGER,
    PRINT_ENVIRONMENT,
    TRAIN,
    await_lingering,
    column,
    environments,
    labelled,
    launch,
    on_path,
    shell_line,
    start,
    write_program,
)

from paceline.config.launch import LaunchOptions
from paceline.launch.hosts import Host
from paceline.launch.job import describe_job
from paceline.launch.machine import count_cores
from paceline.launch.scheduler import Scheduler

AWKWARD = "a b'c\"d $(touch x) `id` \\ ;*:=é\nsecond line"


def test_ranks_get_torchruns_variables():
    found = environments(launch("-n", 2, "-g", 2, "-s", 3, *PRINT_ENVIRONMENT))
    assert column(found, "RANK") == ["0", "1", "2", "3"]
    assert column(found, "LOCAL_RANK") == ["0", "1", "0", "1"]
    assert column(found, "GROUP_RANK") == column(found, "PACELINE_WORKER") == ["0", "0", "1", "1"]
    same = {
        "WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "2",
        "PACELINE_NUM_WORKERS": "2",
        "PACELINE_NUM_SERVERS": "3",
    }
    same |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": found[0]["MASTER_PORT"], "cwd": os.getcwd()}
    assert all(same.items() <= environment.items() for environment in found)


def test_the_key_file_is_private_new_for_each_job_and_removed():
    show = 'stat -c %a $PACELINE_KEY_FILE | tr "\\n" " "; echo $PACELINE_KEY_FILE $(cat $PACELINE_KEY_FILE)'
    jobs = [[line.split() for _, line in labelled(launch("-n", 2, show).ok().out)] for _ in range(2)]
    assert [len({key for _, _, key in job}) for job in jobs] == [1, 1] and jobs[0][0][2] != jobs[1][0][2]
    assert all(mode == "600" and not Path(path).exists() for job in jobs for mode, path, _ in job)


@pytest.mark.parametrize(
    ("visible", "n", "shares"),
    [
        ("4,GPU-ab,7", 2, ["4,GPU-ab", "7"]),
        ("3", 2, ["3", "3"]),
        ("", 2, ["", ""]),
        (None, 2, ["GPU-aa", "GPU-bb"]),
    ],
)
def test_gpus_and_cores_are_divided(tmp_path, visible, n, shares):
    write_program(
        tmp_path / "bin/nvidia-smi",
        "#!/bin/sh\necho 'GPU 0: X (UUID: GPU-aa)'; echo 'GPU 1: X (UUID: GPU-bb)'",
    )
    env = {"CUDA_VISIBLE_DEVICES": visible, "OMP_NUM_THREADS": None, **on_path(tmp_path / "bin")}
    found = environments(launch("-n", n, *PRINT_ENVIRONMENT, env=env))
    assert column(found, "CUDA_VISIBLE_DEVICES") == shares
    assert column(found, "OMP_NUM_THREADS") == column(found, "PACELINE_CORES")
    assert sum(map(int, column(found, "PACELINE_CORES"))) == max(n, count_cores())


def test_words_stay_words_and_one_string_is_shell_code():
    show = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    ((_, line),) = labelled(launch("-n", 1, *show, AWKWARD, "-n", "", "--help").ok().out)
    assert json.loads(line) == [AWKWARD, "-n", "", "--help"]
    assert launch("-n1", "echo $((6 * 7)) | cat").ok().out == "[localhost:0] 42\n"
    assert launch("-n", 1, "--", "A=b", "printenv", "A").ok().out == "[localhost:0] b\n"


def test_output_comes_in_whole_labelled_lines_and_is_kept():
    script = """
import os
rank = os.environ["RANK"].encode()
for _ in range(300):
    for piece in (rank * 3000, rank * 3000, b"\\n"):
        os.write(1, piece)
os.write(2, b"10%\\r20%\\r\\nlast " + rank)
"""
    result = launch("-n", 3, "--log-dir", "logs", sys.executable, "-c", script).ok()
    assert sorted(result.out.splitlines()) == [
        f"[localhost:{r}] {str(r) * 6000}" for r in range(3) for _ in range(300)
    ]
    assert [line for label, line in labelled(result.err) if label == "localhost:1"] == [
        "10%",
        "20%",
        "last 1",
    ]
    assert sorted(Path("logs/worker-2.log").read_text().splitlines()) == [
        "10%",
        "20%",
        *["2" * 6000] * 300,
        "last 2",
    ]


def test_bytes_that_are_not_text_pass_through():
    job = Job(["sh", "-c", shell_line("launch", "-n", 1, r"printf '\377\000x\n'") + " > out"])
    job.finish().ok()
    assert Path("out").read_bytes() == b"[localhost:0] \xff\0x\n"


def test_a_closed_pipe_stops_the_job():
    result = Job(["sh", "-c", shell_line("launch", "-n", 2, "yes") + " | head -1"]).finish(60)
    assert result.out.endswith("] y\n") and "Traceback" not in result.err


def test_a_slow_reader_is_not_a_cut_link():
    line = shell_line("launch", "-n", 1, "--heartbeat-timeout", 2, "seq 200000")
    result = Job(["bash", "-o", "pipefail", "-c", f"{line} | (sleep 4; tail -1)"]).finish(60)
    assert result.ok().out == "[localhost:0] 200000\n"


def test_the_cause_is_reported_though_its_victim_exits_first():
    script = """
import atexit, os, time
if os.environ["RANK"] == "0":
    open("victim", "w").close()
    raise RuntimeError("Connection closed by peer")
if os.environ["RANK"] == "1":
    while not os.path.exists("victim"):
        time.sleep(0.01)
    atexit.register(time.sleep, 0.5)
    raise ValueError("the real cause")
time.sleep(600)
"""
    result = launch("-n", 3, sys.executable, "-c", script)
    report = result.err.partition("paceline: error: ")[2]
    assert result.status == 1 and report.startswith(
        "worker 1 (rank 1) on localhost exited with status 1\n  Traceback"
    )
    assert "the real cause" in report and "closed by peer" not in report


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["exit 75"], 75, "status 75"),
        (["kill -9 $$"], 137, "SIGKILL"),
        (["no-such", "x"], 127, "can't run 'no-such'"),
    ],
)
def test_the_status_is_the_workers(command, status, said):
    result = launch("-n", 1, *command)
    assert result.status == status and said in result.err


def test_ctrl_c_reaches_the_worker_once():
    script = "import signal, time\nsignal.signal(2, lambda *_: print('interrupted'))\nopen('up.0', 'w')\n"
    job = start("-n", 1, sys.executable, "-c", script + "time.sleep(2)")
    await_lingering(1)
    job.process.send_signal(signal.SIGINT)
    result = job.finish(30)
    assert (result.status, result.out) == (130, "[localhost:0] interrupted\n")


def test_two_jobs_in_a_narrow_range_get_different_ports(net):
    options = ("-n", 1, "--port-range", "23000-23001")
    first = start(*options, f"echo $MASTER_PORT; {LINGER}", on=net.head)
    await_lingering(1)
    bind = (
        "import os, socket; socket.socket().bind(('', port := int(os.environ['MASTER_PORT']))); print(port)"
    )
    second = launch(*options, sys.executable, "-c", bind, on=net.head)
    third = launch("-n", 1, "--port-range", "23000-23000", "true", on=net.head)
    first.process.terminate()
    assert (first.finish().out, second.ok().out) == ("[localhost:0] 23000\n", "[localhost:0] 23001\n")
    assert third.status == 1 and "no free port in --port-range" in third.err


def test_a_detached_job_is_followed_and_stopped():
    job = start("-n", 2, "--detach", "--log-dir", "logs", f"echo hello; {LINGER}")
    out, _ = job.process.communicate(timeout=60)
    keys = await_lingering(2)
    assert f"-f {Path('logs/output.log').absolute()}" in out
    subprocess.run(out.partition("Stop it:")[2], shell=True, check=True)
    job.finish().ok()
    assert (
        Path("logs/status").read_text() == "143\n"
        and "[localhost:1] hello" in Path("logs/output.log").read_text()
    )
    assert not any(key.exists() for key in keys)


def test_servers_run_on_spare_hosts_until_the_workers_end(capfd):
    options = LaunchOptions(num_workers=1, num_servers=2, env_worker=("WHO:w",), env_server=("WHO:s",))
    job = describe_job(options, [""], "local", [Host("a"), Host("b")])
    commands = {
        "worker": ["until [ -e s0 -a -e s1 ]; do sleep 0.02; done; echo $WHO $WORLD_SIZE"],
        "server": ["echo $WHO ${RANK-none}; touch s$PACELINE_SERVER; sleep 600"],
    }
    assert Scheduler(dataclasses.replace(job, commands=commands)).run() == 0
    assert sorted(labelled(capfd.readouterr().out)) == [
        ("a:0", "w 1"),
        ("b:server0", "s none"),
        ("b:server1", "s none"),
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-n 2", "name the command"),
        ("true", "with -n"),
        ("-n 0 true", "from 1 to"),
        ("-n 4096 -g 2 true", "limit"),
        ("-n 2 -H nowhere true", "nowhere"),
        ("-n 2 --launcher ssh true", "needs a hostfile"),
        ("-n 2 --launcher slrum true", "slurm"),
        ("-n 2 --launcher local -H hosts true", "leave out -H"),
        ("-n 2 --launcher mpi -H hosts true", "plain host names"),
        ("-n 2 --queue gpu true", "--launcher slurm"),
        ("-n 2 --launcher slurm --walltime 8:00 true", "08:00:00"),
        ("-n 2 --launcher slurm --queue a;b true", "plain name"),
        ("-n 2 --launcher yarn --sync-dst-dir x true", "shared folder"),
        ("-n 2 --env NOT_SET_ANYWHERE true", "no such variable"),
        ("-n 2 --env RANK=1 true", "sets this itself"),
        ("-H hosts --env CUDA_VISIBLE_DEVICES true", "gpus="),
        ("-n 2 -s 0 --env-server A:1 true", "leaves none"),
        ("-n 2 --min-workers 2 true", "without --max-restarts"),
        ("-n 2 --json true", "--dry-run"),
        ("-n 2 --p3 true", "--p3"),
        ("-n 2 --hostfil3 x true", "--hostfile"),
        ("-n 2 --log-dir hosts/x true", "can't keep logs"),
        ("-n 2 --interface nothing0 true", "It has "),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    Path("hosts").write_text("127.0.0.1:1\n")
    launch(*arguments.split()).refused(cause)


def test_launching_imports_no_torch():
    result = launch("-n", 1, "true", "x", env={"PYTHONPROFILEIMPORTTIME": "1"}).ok()
    assert "paceline.launch.scheduler" in result.err and "torch" not in result.err


def test_train():
    result = launch("-n", 2, "paceline", *TRAIN, "--out", "run").ok()
    assert summary(Path("run"))["workers"] == 2 and "[localhost:0] Epoch[0]" in result.out
