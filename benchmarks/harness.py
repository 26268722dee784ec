"""What the benchmarks share: the data, the peers' environments, running commands and making tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE / "peers"
WORK = Path(os.environ.get("BENCHMARK_WORK", HERE / ".work"))
PACELINE = [sys.executable, "-m", "paceline"]
REPEATS = int(os.environ.get("REPEATS", 3))
# glibc keeps freed memory and asks for huge pages, as it does for Paceline.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_TRIM_THRESHOLD_": 2**40,
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
PEER_PACKAGES = {
    "mxnet": ["mxnet==1.9.1", "numpy==1.23.5", "opencv-python-headless<4.9"],
    "dali": ["nvidia-dali-cuda130", "numpy"],
}


def data_file(name):
    """A file of the --data folder, or of the CIFAR-10 archive in it."""
    folder = Path(os.environ["PACELINE_BENCHMARK_DATA"])
    if (folder / name).exists():
        return folder / name
    if not (WORK / "cifar10").exists():
        with tarfile.open(folder / "cifar10.tar.xz") as archive:
            archive.extractall(WORK / "cifar10", filter="data")
    return next((WORK / "cifar10").rglob(name))


def peer_python(name):
    """The interpreter of a peer that needs an environment of its own, made on first use."""
    home = WORK / f"venv-{name}"
    if not (home / "ready").exists():
        run([sys.executable, "-m", "venv", home])
        run([home / "bin/python", "-m", "pip", "install", "--quiet", *PEER_PACKAGES[name]])
        (home / "ready").touch()
    return home / "bin/python"


def has_fast_bfloat16():
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def pinned(cores, command):
    """The command, kept to the first so many of this process's cores."""
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *command]


def run(command, env=None):
    """The command's standard output."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def run_peer(command, env=None):
    """The JSON value that a peer's script prints last."""
    return json.loads(run(command, env).splitlines()[-1])


def scratch():
    """An empty folder, which the next call replaces."""
    shutil.rmtree(WORK / "scratch", ignore_errors=True)
    (WORK / "scratch").mkdir(parents=True)
    return Path(tempfile.mkdtemp(dir=WORK / "scratch"))


def records(folder, kind):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def steady_speed(folder, skip, kind="train"):
    """A run's images per second, without its first `skip` reports."""
    windows = records(folder, kind)[skip:]
    return sum(window["count"] for window in windows) / sum(window["seconds"] for window in windows)


def take_turns(cases, repeats=REPEATS):
    """Each case's results. They alternate, so that a drift in the machine's speed touches all alike."""
    results = {name: [] for name in cases}
    for _ in range(repeats):
        for name, case in cases.items():
            results[name].append(case())
            print(f"  {name}: {results[name][-1]}", file=sys.stderr, flush=True)
    return results


def spread(values, digits=0):
    """The median, and the range if there is one."""
    middle = f"{statistics.median(values):,.{digits}f}"
    return (
        middle if len(values) == 1 else f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
    )


def ratio(ours, theirs):
    return f"{statistics.median(ours) / statistics.median(theirs):.2f}x"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
