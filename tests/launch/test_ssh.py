import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import Job, summary, wait_until
from launch.support import (
    LINGER,
    PRINT_ENVIRONMENT,
    TRAIN,
    agent_on,
    assert_all_gone,
    await_lingering,
    column,
    environments,
    instruction,
    labelled,
    launch,
    left_on,
    start,
    write_program,
)

import paceline

SECRET = "s3cret b'c\"d $(touch x) `id` \\ ;*:=é\nsecond line"


def over(net, *arguments, run=launch, **options):
    return run("-H", net.hostfile, *arguments, on=net.head, **options)


def test_workers_run_on_their_hosts_with_their_variables(net):
    env = {"TOKEN": SECRET, "PRIVATE": "x", "CUDA_VISIBLE_DEVICES": "5", "NCCL_DEBUG": "INFO"}
    flags = ("-n", 3, "--env", "TOKEN", "--env", "EMPTY=", "--env-worker", "URL:http://a:1/?b=c")
    found = environments(over(net, *flags, *PRINT_ENVIRONMENT, env=env))
    assert column(found, "PACELINE_HOST") == ["node0", "node1", "node0"]
    assert column(found, "PACELINE_ADDRESS") == ["10.77.0.1", "10.77.0.2", "10.77.0.1"]
    assert (
        column(found, "GLOO_SOCKET_IFNAME") == column(found, "NCCL_SOCKET_IFNAME") == ["net0", "net1", "net0"]
    )
    same = {"TOKEN": SECRET, "EMPTY": "", "URL": "http://a:1/?b=c", "NCCL_DEBUG": "INFO", "cwd": os.getcwd()}
    same |= {"MASTER_ADDR": "10.77.0.1", "PRIVATE": None, "CUDA_VISIBLE_DEVICES": None}
    assert all(environment.get(name) == value for environment in found for name, value in same.items())


def test_secrets_are_on_no_command_line_and_in_no_log(net):
    job = over(net, "--env", "TOKEN", LINGER, run=start, env={"TOKEN": SECRET})
    key = await_lingering(2)[0].read_text()
    lines = "\n".join(left_on(net))
    job.process.terminate()
    result = job.finish()
    plan = over(net, "--dry-run", "--env", "TOKEN", "true", env={"TOKEN": SECRET}).ok().out
    seen = (
        lines + result.out + result.err + plan + "".join(path.read_text() for path in Path().rglob("*.log"))
    )
    assert "paceline.launch.agent" in lines and "TOKEN" in plan and "s3cret" not in seen and key not in seen


def test_aliases_ports_users_and_a_jump_host(new_net):
    net = new_net(3)
    jump, first, second = net.hosts
    net.start_sshd(second, "-p", "2222")
    # The launcher can reach only the jump host, which lets one login in at a time.
    net.start_sshd(jump, "-p", "2200", "-o", "MaxStartups=1")
    for host in (first, second):
        net.head.sh(f"ip route add unreachable {host.address}")
    Path("config").write_text(
        f"Host trainer\n HostName {first.address}\nHost trainer node2\n ProxyJump node0:2200\n"
        + net.ssh_config.read_text()
    )
    Path("hosts").write_text("trainer gpus=GPU-ab,GPU-cd\r\nroot@node2:2222\r\n")
    show = "echo $(hostname) ${SSH_CONNECTION##* } $CUDA_VISIBLE_DEVICES"
    result = launch("-H", "hosts", "--ssh-config", "config", show, on=net.head).ok()
    assert sorted(labelled(result.out)) == [
        ("node2:1", "node2 2222"),
        ("trainer:0", "node1 22 GPU-ab,GPU-cd"),
    ]


def test_setup_runs_first_despite_a_noisy_login(new_net):
    net = new_net(1)
    (net.folder / "home/.bashrc").write_text("printf 'Welcome {'\n")
    setup = "export LOADED='it'\\''s'; echo loading; read nothing; true"
    result = over(net, "--setup", setup, "echo $LOADED; command -v python").ok()
    assert result.out == f"[node0:0] it's\n[node0:0] {Path(sys.executable).parent}/python\n"
    failed = over(net, "--setup", "modul load x", "true")
    assert failed.status == 1 and "node0: " in failed.err and "modul: command not found" in failed.err


def test_a_host_without_the_folder_or_the_interpreter(new_net):
    net = new_net(2)
    net.hosts[1].sh(f"mount -t tmpfs none {Path.cwd().parent}")
    result = over(net, "pwd").ok()
    assert sorted(labelled(result.out)) == [("node0:0", os.getcwd()), ("node1:1", f"{net.folder}/home")]
    python = write_program(Path("python").absolute(), f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    result = over(net, "--python", python, "true")
    assert (
        result.status == 1
        and "node1: " in result.err
        and "--python" in result.err
        and "node0" not in result.err
    )


def test_another_version_is_refused(new_net):
    net = new_net(2)
    Path("other.py").write_text(Path(paceline.__file__).read_text() + "\n__version__ = '0.0.0.1'\n")
    net.hosts[1].sh(f"mount --bind {Path('other.py').absolute()} {paceline.__file__}")
    over(net, "touch ran").refused("node1: it has Paceline 0.0.0.1", paceline.__version__)
    assert not Path("ran").exists()


def test_hosts_that_cannot_be_entered_are_named_and_nothing_runs(new_net):
    net = new_net(3)
    net.start_sshd(net.hosts[1], "-p", "2222", "-o", "PubkeyAuthentication=no")
    Path("hosts").write_text("node0\nnode1:2222\n")
    result = launch("-H", "hosts", "touch ran", on=net.head)
    assert result.status == 1 and "node1: " in result.err and "ssh-copy-id" in result.err
    net.cut(net.hosts[2])
    net.head.sh(f"ip neighbour replace {net.hosts[2].address} lladdr 02:00:00:00:00:99 dev uplink")
    result = over(net, "--start-timeout", 4, "touch ran")
    assert result.status == 1 and "node2: no answer within 4 s" in result.err
    (net.folder / "known_hosts").write_text("")
    assert "Host key verification failed" in launch("-H", "hosts", "touch ran", on=net.head).err
    assert not Path("ran").exists()
    assert_all_gone(net)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launcher_leaves_nothing(net, signum):
    bystander = net.hosts[0].daemon("sleep", "600")
    # A shell's background jobs ignore SIGINT, and would only be killed after the time of grace.
    job = over(net, f"trap 'kill 0' INT; {LINGER}", run=start)
    keys = await_lingering(2)
    assert sum(line == "sleep 600" for line in left_on(net)) == 4
    job.process.send_signal(signum)
    assert_all_gone(net)
    assert job.finish().status == (-9 if signum == signal.SIGKILL else 128 + signum)
    assert bystander.poll() is None and not any(key.exists() for key in keys)
    bystander.kill()


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_agent_ends_the_job(net, signum):
    job = over(net, LINGER, run=start)
    keys = await_lingering(2)
    agent_on(net.hosts[1]).send_signal(signum)
    assert_all_gone(net)
    result = job.finish()
    assert result.status == 69 and "error: lost worker 1 (rank 1) on node1" in result.err
    assert not any(key.exists() for key in keys)


def test_a_cut_link_ends_the_job_on_both_sides(new_net):
    net = new_net(2)
    job = over(net, "--heartbeat-timeout", 3, f"(while sleep 0.1; do seq 9999; done) & {LINGER}", run=start)
    await_lingering(2)
    net.cut(net.hosts[1])
    result = job.finish(30)
    assert_all_gone(net)
    assert result.status == 69 and "on node1: silent for 3 s" in result.err


def test_a_detached_job_outlives_the_launching_machine(new_net):
    net = new_net(2)
    # The hosts have no keys for each other.
    for host in net.hosts:
        host.sh("umount /etc/ssh/ssh_config")
    result = over(net, "--detach", "--log-dir", "logs", "--env", "A=b", f"echo $A; {LINGER}")
    await_lingering(2)
    assert not net.head.processes()
    follow = Job(net.head.command("sh", "-c", f"exec {instruction(result, 'Follow')}"))
    assert {follow.process.stdout.readline() for _ in range(3)} > {"[node0:0] b\n", "[node1:1] b\n"}
    follow.kill()
    net.head.sh(instruction(result, "Stop"))
    wait_until(lambda: all(line.startswith("tail") for line in left_on(net)), 10)
    assert Path("logs/status").read_text() == "143\n"


def test_a_detached_launch_reports_a_host_that_it_cannot_enter(net):
    Path("hosts").write_text("node0\nnode1:2223\n")
    result = launch("-H", "hosts", "--detach", "touch ran", on=net.head)
    assert result.status == 1 and "node1:2223: could not start" in result.err
    assert_all_gone(net)
    assert not Path("ran").exists()


def test_strangers_at_the_launchers_port_change_nothing(net):
    """They come while the port still waits for an agent, and again while the job runs."""
    stranger = """
import json, os, socket, sys
from paceline.errors import PacelineError
from paceline.launch.callback import call_back
for data in (b"", b"GET / HTTP/1.0\\r\\n\\r\\n", os.urandom(5000), b'{"type": "hello", "slot": "@1"}\\n' * 9):
    with socket.create_connection(("10.77.0.1", 24000)) as connection:
        connection.sendall(data)
try:
    call_back(json.dumps({"addresses": ["10.77.0.1"], "port": 24000, "key": "00"}), 5)
except PacelineError as error:
    print(error)
"""
    setup = "[ $(hostname) = node0 ] || { touch waiting; until [ -e go ]; do sleep 0.05; done; }"
    flags = ("--detach", "--log-dir", "logs", "--port-range", "24000-24003", "--setup", setup)
    job = over(net, *flags, "touch up.$RANK; until [ -e end ]; do sleep 0.05; done", run=start)
    for before, after in (("waiting", "go"), ("up.1", "end")):
        wait_until(Path(before).exists, 60)
        assert "lacks the job's key" in subprocess.check_output(
            net.head.command(sys.executable, "-c", stranger), text=True
        )
        Path(after).touch()
    job.finish().ok()
    assert_all_gone(net)
    assert Path("logs/status").read_text() == "0\n"
    assert Path("logs/output.log").read_text().splitlines()[1:] == ["paceline: the job has finished"]


def test_a_dry_run_contacts_nobody(net):
    Path("hosts").write_text("a\nme@b:2222\nc\n")
    flags = ("-n", 2, "-s", 2, "-H", "hosts", "--sync-dst-dir", "/job", "--dry-run")
    # With no PATH, neither ssh nor rsync can have run.
    plan = json.loads(launch(*flags, "--json", "python x.py", env={"PATH": ""}).ok().out)
    assert (plan["launcher"], plan["workers"], plan["servers"]) == ("ssh", ["a", "b"], ["c", "c"])
    assert [command.split()[0] for command in plan["commands"]] == ["rsync"] * 3 + ["ssh"] * 3
    assert "-l me -p 2222 -- b" in plan["commands"][4] and not Path("runs").exists()
    assert "server 1: c\n" in launch(*flags, "python x.py").ok().out


def test_train_with_two_devices_on_each_host(net):
    result = over(
        net, "-n", 2, "-s", 2, "paceline", *TRAIN, "-g", 2, "--kv-store", "dist_sync", "--out", "run"
    ).ok()
    assert summary(Path("run"))["workers"] == 2 and "[node1:1] Epoch[0]" in result.out
    assert_all_gone(net)


def test_a_plain_torch_script_and_its_first_failure(net):
    Path("script.py").write_text("""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(total.item())
dist.barrier()
if dist.get_rank() == 1:
    raise ValueError("the real cause")
dist.all_reduce(total)
""")
    result = over(net, "python script.py")
    assert sorted(labelled(result.out)) == [("node0:0", "3"), ("node1:1", "3")]
    report = result.err.partition("paceline: error: ")[2]
    assert result.status and report.startswith("worker 1 (rank 1) on node1") and "the real cause" in report
    assert_all_gone(net)


def test_a_killed_device_process_is_the_first_cause(net):
    job = over(net, "--max-restarts", 0, "paceline", *TRAIN, "--num-epochs", 100_000, "-g", 2, run=start)
    next(line for line in job.process.stdout if "Epoch[1]" in line)
    workers = [pid for pid, line in net.hosts[1].processes().items() if "-m paceline train" in line]
    os.kill(max(workers, key=lambda pid: len(psutil.Process(pid).parents())), signal.SIGKILL)
    result = job.finish()
    report = result.err.rpartition("\npaceline: error: ")[2]
    assert result.status and report.startswith("worker 1 (rank 1) on node1") and "SIGKILL" in report
    assert_all_gone(net)
