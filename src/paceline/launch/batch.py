"""Submitting a job to a queue, and following it. In the allocation the launcher runs again, headless."""

import contextlib
import json
import os
import queue
import re
import shlex
import signal
import time
from pathlib import Path

from paceline.errors import PacelineError
from paceline.files import atomic
from paceline.launch.bootstrap import module_script
from paceline.launch.fleet import Stopped
from paceline.launch.job import Job, write_private
from paceline.launch.launchers.base import BatchLauncher
from paceline.launch.output import emit, notice
from paceline.launch.supervise import on_stop_signals
from paceline.launch.tether import Tether, ask

# In the log folder. The job's description stays out of the script because it holds --env values.
JOB_FILE, SCRIPT_FILE, OUTPUT_FILE, STATUS_FILE, STOP_FILE = (
    "job.json",
    "job.sh",
    "output.log",
    "status",
    "stop",
)
# The queue's number for the job or its latest successor, and the progress that they have made.
ID_FILE, TALLY_FILE = "job.id", "progress.json"
QUEUE_LOG = "queue.log"
POLL_S = 0.1
ASK_QUEUE_EVERY_S = 5.0


def batch_script(job: Job, launcher: BatchLauncher) -> str:
    assert job.options.num_workers
    log_dir = job.log_path()
    requests = [
        *launcher.requests(job.options, job.options.num_workers),
        *job.options.scheduler_option,
    ]
    lines = [
        "#!/bin/sh",
        *(f"{launcher.directive} {request}" for request in requests),
        f"# Each worker runs: {json.dumps(shlex.join(job.commands['worker']))[1:-1]}",
        "# PBS keeps a job's own output on the node until the end, so write where it can be followed.",
        f"exec >>{shlex.quote(str(log_dir / OUTPUT_FILE))} 2>&1",
        module_script(job, "headless", shlex.quote(str(log_dir)), folder=os.getcwd()),
    ]
    return "\n".join(lines) + "\n"


def submission(job: Job, launcher: BatchLauncher) -> list[str]:
    """To be run in the log folder."""
    return [*launcher.submit_command(job.log_path() / QUEUE_LOG), SCRIPT_FILE]


def claim_log_dir(job: Job) -> Path:
    """The log folder, without what an earlier job with the same --log-dir left to say that it had ended."""
    log_dir = job.make_log_dir()
    for name in (STATUS_FILE, STOP_FILE, TALLY_FILE):
        (log_dir / name).unlink(missing_ok=True)
    (log_dir / OUTPUT_FILE).touch()
    return log_dir


def enqueue(job: Job, launcher: BatchLauncher) -> str:
    command, log_dir = submission(job, launcher), job.log_path()
    answer = ask(command, cwd=str(log_dir))
    match = re.search(r"^\d[\w.\[\]@-]*", answer.stdout, re.MULTILINE)
    if answer.returncode or not match:
        raise PacelineError(
            f"{command[0]} refused {log_dir / SCRIPT_FILE}: {(answer.stderr + answer.stdout).strip()}"
        )
    with atomic(log_dir / ID_FILE) as partial:
        partial.write_text(match[0])
    return match[0]


def submit(job: Job, launcher: BatchLauncher) -> int:
    script, log_dir = batch_script(job, launcher), claim_log_dir(job)
    (log_dir / SCRIPT_FILE).write_bytes(os.fsencode(script))
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    with on_stop_signals(signals.put), contextlib.ExitStack() as cleanup:
        write_private(log_dir / JOB_FILE, job.to_json())
        forget = Tether(["rm", "-f", str(log_dir / JOB_FILE)])
        cleanup.callback(forget.pull)
        already = (log_dir / OUTPUT_FILE).stat().st_size
        job_id = enqueue(job, launcher)
        cancel = [launcher.cancel_command, job_id]
        if job.options.detach:
            forget.release()
            announce(
                f"{job.launcher} job {job_id}", ["tail", "-n", "+1", "-f", str(log_dir / OUTPUT_FILE)], cancel
            )
            return 0
        tether = Tether(["sh", "-c", '"$0" "$(cat "$1")"', launcher.cancel_command, str(log_dir / ID_FILE)])
        cleanup.callback(tether.pull)
        notice(f"submitted {job.launcher} job {job_id}, with its logs in {job.log_dir}; Ctrl-C cancels it")
        status = follow(launcher, log_dir, already, signals)
        tether.release()
        return status


def follow(launcher: BatchLauncher, log_dir: Path, offset: int, signals: queue.SimpleQueue[int]) -> int:
    next_question = time.monotonic() + ASK_QUEUE_EVERY_S
    ended: str | bool = False
    while True:
        # Listing the folder and opening the file anew make NFS show what another host has written.
        finished = STATUS_FILE in os.listdir(log_dir)
        with (log_dir / OUTPUT_FILE).open("rb") as output:
            output.seek(offset)
            while chunk := output.read(1 << 20):
                if not emit(1, chunk):
                    raise Stopped(signal.SIGPIPE)
            offset = output.tell()
        if finished:
            return int((log_dir / STATUS_FILE).read_text())
        # A job that queues itself again leaves its successor's number here.
        if ended == (job_id := (log_dir / ID_FILE).read_text()):
            raise PacelineError(
                f"job {job_id} left the queue without a result: it was cancelled, ran out of time, or"
                f" can't see {log_dir} from its node. The scheduler's own messages go to {QUEUE_LOG} there."
            )
        if time.monotonic() > next_question:
            next_question, ended = time.monotonic() + ASK_QUEUE_EVERY_S, launcher.has_ended(job_id) and job_id
        with contextlib.suppress(queue.Empty):
            raise Stopped(signals.get(timeout=POLL_S))


def announce(what: str, follow_command: list[str], stop_command: list[str]) -> None:
    print(f"Started {what}.\nFollow it: {shlex.join(follow_command)}\nStop it:   {shlex.join(stop_command)}")
