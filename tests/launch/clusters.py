"""Real Slurm and Grid Engine clusters on test hosts. Their daemons see only the test network."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import wait_until

SGE_SHARE = Path("/usr/share/gridengine")
SGE_LIB = Path("/usr/lib/gridengine")


def require(*programs):
    for name in programs:
        if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"{name} is not installed (.ci/services installs it)")


def on_head(net, env, *words, check=True):
    done = subprocess.run(net.head.command(*words), env=os.environ | env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def start_slurm(net):
    """Start slurmctld on the head and slurmd on each host. Returns the variables that clients need."""
    require("slurmctld", "slurmd", "srun", "munged")
    folder = net.folder / "slurm"
    folder.mkdir()
    nodes = "".join(f"NodeName={host.name} NodeAddr={host.address} CPUs=4\n" for host in net.hosts)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=head({net.head.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
MpiDefault=none
ReturnToService=2
{nodes}PartitionName=main Nodes=ALL Default=YES State=UP
""")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    quiet = {"env": os.environ | env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    net.head.daemon(
        "/usr/sbin/munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files, **quiet
    )
    wait_until((folder / "munge.socket").exists, 30)
    net.head.daemon("/usr/sbin/slurmctld", "-D", **quiet)
    for host in net.hosts:
        host.daemon("/usr/sbin/slurmd", "-D", "-N", host.name, **quiet)
    sinfo = ("sinfo", "--noheader", "--Node", "--format=%t")
    wait_until(lambda: on_head(net, env, *sinfo, check=False).split() == ["idle"] * len(net.hosts), 60)
    return env


def start_grid_engine(net):
    """Start a cell with the queue all.q and the parallel environments `mpi` (with qrsh) and `loose`."""
    require("sge_qmaster", "sge_execd", "qconf")
    root = net.folder / "sge"
    common = root / "default/common"
    for folder in (common, root / "qmaster/job_scripts", root / "execd", root / "db"):
        folder.mkdir(parents=True)
    for name in ("bin", "lib", "util", "utilbin"):
        (root / name).symlink_to(Path("/var/lib/gridengine", name))
    (common / "act_qmaster").write_text("head\n")
    bootstrap = {"admin_user": "none", "spooling_params": root / "db", "qmaster_spool_dir": root / "qmaster"}
    (common / "bootstrap").write_text(changed((SGE_SHARE / "default-bootstrap").read_text(), bootstrap))
    settings = {
        "execd_spool_dir": root / "execd",
        "min_uid": 0,
        "min_gid": 0,
        "login_shells": "none",
        "load_report_time": "00:00:02",
    }
    (root / "global").write_text(changed((SGE_SHARE / "default-configuration").read_text(), settings))
    env = {"SGE_ROOT": str(root), "SGE_CELL": "default"}
    on_head(net, env, SGE_LIB / "spoolinit", "berkeleydb", "libspoolb", root / "db", "init")
    resources = SGE_SHARE / "util/resources"
    for kind, source in {
        "configuration": root / "global",
        "complexes": resources / "centry",
        "usersets": resources / "usersets",
        "managers": "root",
    }.items():
        on_head(net, env, SGE_LIB / "spooldefaults", kind, source)
    quiet = {
        "env": os.environ | env | {"SGE_ND": "1"},
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    net.head.daemon("/usr/sbin/sge_qmaster", **quiet)
    wait_until(lambda: on_head(net, env, "qconf", "-sh", check=False), 60)

    def configure(option, text):
        (root / "object").write_text(text)
        on_head(net, env, "qconf", option, root / "object")

    names = [host.name for host in net.hosts]
    for option in ("-ah", "-as"):
        on_head(net, env, "qconf", option, ",".join(names if option == "-ah" else ["head", *names]))
    eager = {"schedule_interval": "0:0:1", "job_load_adjustments": "NONE"}
    configure("-Msconf", changed(on_head(net, env, "qconf", "-ssconf"), eager))
    for name, tight in (("mpi", "TRUE"), ("loose", "FALSE")):
        configure(
            "-Ap",
            f"""pe_name {name}
slots 99
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule $round_robin
control_slaves {tight}
job_is_first_task TRUE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
""",
        )
    queue = {
        "qname": "all.q",
        "hostlist": ",".join(names),
        "pe_list": "mpi loose",
        "slots": 4,
        "load_thresholds": "NONE",
    }
    configure("-Aq", changed(on_head(net, env, "qconf", "-sq"), queue))
    for host in net.hosts:
        host.daemon("/usr/sbin/sge_execd", **quiet)
    wait_until(lambda: len(on_head(net, env, "qselect", "-qs", "u", check=False)) == 0, 60)
    return env


def changed(text, settings):
    """Grid Engine's `name value` lines, with some values replaced."""
    lines = [line.split(None, 1) for line in text.replace("\\\n", " ").splitlines() if line.strip()]
    return "".join(f"{name} {settings.get(name, ''.join(rest))}\n" for name, *rest in lines)
