"""--sync-dst-dir: copying the current folder to the hosts with rsync."""

import fnmatch
import os
import re
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from paceline.errors import InputError, PacelineError
from paceline.launch.bootstrap import remote_path
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.ssh import NO_PROMPTS, Ssh, explain, ssh_client, was_too_busy
from paceline.launch.output import counted, notice
from paceline.launch.tether import Helpers

LEFT_OUT = re.compile(
    r"\.git|\.env(\..+|rc)?|\.ssh|\.aws|\.gnupg|\.netrc|\.git-credentials|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|.+\.(pem|key|ppk|p12|pfx)"
)
CACHES = ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache")
# What marks a folder as an environment or a run, whatever its name.
MARKERS = (("pyvenv.cfg",), ("conda-meta",), ("metrics.jsonl", "config.toml"), ("worker-0.log",))
# In a file of its own, or in a service account's JSON; followed by the key, unlike a mention in code.
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[A-Za-z0-9+/:-]{8}")
MAX_KEY_BYTES = 16384
NEVER_KEYS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".py")
MAX_FILES = 5_000_000
MAX_AT_ONCE = 64
# rsync's statuses for a partial transfer, which is what racing another copy on a shared disk gives.
RACED = (11, 23, 24)


@dataclass
class Selection:
    paths: list[str] = field(default_factory=list)
    files: int = 0
    size: int = 0
    left_out: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        amount = f"{self.size / 1e6:,.1f} MB" if self.size >= 1e6 else f"{self.size / 1e3:.1f} kB"
        names = ", ".join(sorted(self.left_out)[:8]) + (", ..." if len(self.left_out) > 8 else "")
        skipped = f"; left out, unless --sync-include names them: {names}" if names else ""
        return f"{counted(self.files, 'file')}, {amount}{skipped}"


def matches(path: str, patterns: Sequence[str]) -> bool:
    return any(
        fnmatch.fnmatchcase(candidate, os.path.normpath(pattern))
        for pattern in patterns
        for candidate in (path, os.path.basename(path))
    )


def left_out_by_default(path: str, entry: os.DirEntry[str]) -> bool:
    if path == "runs" or LEFT_OUT.fullmatch(entry.name):
        return True
    if entry.is_dir(follow_symlinks=False):
        return any(all(os.path.exists(os.path.join(path, name)) for name in names) for names in MARKERS)
    if entry.name.lower().endswith(NEVER_KEYS) or not entry.is_file(follow_symlinks=False):
        return False
    if entry.stat().st_size > MAX_KEY_BYTES:
        return False
    with open(path, "rb") as file:
        return bool(PRIVATE_KEY.search(file.read()))


def select(job: Job) -> Selection:
    """What to copy from the current folder. Links are copied as links."""
    options, chosen = job.options, Selection()
    # The destination may be inside the folder, and would then be copied into itself on every launch.
    own = [os.path.relpath(os.path.realpath(path)) for path in (destination_here(job), job.log_path())]
    # Each with whether it was asked for (True), is left out but for what was asked for (False), or neither.
    folders: list[tuple[str, bool | None]] = [("", None)]
    for folder, verdict in folders:
        for entry in list(os.scandir(folder or ".")):
            path, is_folder = os.path.join(folder, entry.name), entry.is_dir(follow_symlinks=False)
            if path in own or entry.name in CACHES or matches(path, options.sync_exclude):
                continue
            asked = verdict or matches(path, options.sync_include)
            if not asked and (verdict is False or left_out_by_default(path, entry)):
                if is_folder and any(
                    os.path.normpath(p).startswith(path + "/") for p in options.sync_include
                ):
                    folders.append((path, False))
                else:
                    chosen.left_out.append(path)
                continue
            chosen.paths.append(path)
            if is_folder:
                folders.append((path, asked or None))
            else:
                chosen.files += 1
                chosen.size += entry.stat(follow_symlinks=False).st_size
        if chosen.files > MAX_FILES:
            raise InputError(f"--sync-dst-dir copies at most {MAX_FILES} files: use --sync-exclude")
    return chosen


def destination_here(job: Job) -> str:
    return os.path.join(os.path.expanduser("~"), os.path.expanduser(job.folder))


def rsync_command(job: Job, host: Host) -> list[str]:
    # Without --keep-dirlinks, a host's link to its own data would be replaced by a folder.
    command = ["rsync", "--links", "--perms", "--times", "--keep-dirlinks", "--from0", "--files-from=-"]
    if job.launcher == "local" or (job.launcher != "ssh" and host.is_this_machine()):
        return [*command, "./", destination_here(job) + "/"]
    # The remote shell enters the folder, so that rsync's own quoting, which varies by release, isn't needed.
    folder = remote_path(job.folder)
    client = f"--rsh={shlex.join(ssh_client(job.options, host))}"
    return [
        *command,
        "--compress",
        f"--timeout={round(job.options.start_timeout or Ssh.start_timeout_s)}",
        client,
        f"--rsync-path=mkdir -p {folder} && cd {folder} && rsync",
        "./",
        f"{host.name}:./",
    ]


def describe_sync(job: Job) -> Selection:
    try:
        return select(job)
    except OSError as error:
        raise InputError(
            f"can't copy {error.filename}: {error.strerror}. Leave it out with --sync-exclude."
        ) from None


def sync_folder(job: Job) -> None:
    chosen, hosts = describe_sync(job), job.busy_hosts()
    notice(f"copying this folder to {job.folder} on {counted(len(hosts), 'host')}: {chosen}")
    listing = b"".join(os.fsencode(f"./{path}\0") for path in chosen.paths)

    def copy(host: Host) -> tuple[int, str]:
        command = rsync_command(job, host)
        if os.path.isabs(command[-1]):
            try:
                os.makedirs(command[-1], exist_ok=True)
            except OSError as error:
                return 1, str(error)
        return helpers.run(command, listing, NO_PROMPTS)

    # The helpers end first, so that a Ctrl-C doesn't wait for the copies.
    with ThreadPoolExecutor(MAX_AT_ONCE) as pool, Helpers() as helpers:
        results = list(pool.map(copy, hosts))
        for host, (status, said) in zip(hosts, results, strict=True):
            if status in RACED or (status and was_too_busy(said)):
                status, said = copy(host)
            if status:
                raise PacelineError(f"{host.login}: could not copy the folder{explain(said.splitlines())}")
