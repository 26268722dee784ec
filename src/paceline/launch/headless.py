"""The launcher without its user: in a batch job, or detached. Its output and status go to the log folder.

Usage: python -m paceline.launch.headless [LOG_FOLDER]

A batch job is described by a file in its log folder. Without a folder, this is the first host of a
detached ssh job, which is described by a variable.
"""

import dataclasses
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from paceline.errors import PacelineError
from paceline.files import atomic, read_text
from paceline.launch.batch import JOB_FILE, OUTPUT_FILE, STATUS_FILE, STOP_FILE, claim_log_dir
from paceline.launch.detach import JOB_VARIABLE, RECEIPT, announce_detached
from paceline.launch.fleet import open_port
from paceline.launch.job import Job
from paceline.launch.launchers import LAUNCHERS
from paceline.launch.output import notice
from paceline.launch.requeue import requeue
from paceline.launch.scheduler import Scheduler
from paceline.launch.supervise import go_to_background, on_stop_signals

POLL_S = 0.25


class Requeued(Exception):
    """The job isn't over: its successor needs the description, and will leave the status."""


def record(log_dir: Path, run: Callable[[], int]) -> int:
    """Run until the end, or until a file named `stop` appears, and leave the exit status in the folder."""

    def watch_for_stop() -> None:
        while not (log_dir / STOP_FILE).exists():
            time.sleep(POLL_S)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch_for_stop, daemon=True).start()
    try:
        status = run()
        notice("the job has finished")
    except Requeued:
        return 0
    except PacelineError as error:
        notice(error.with_kind())
        status = error.exit_status
    (log_dir / JOB_FILE).unlink(missing_ok=True)
    with atomic(log_dir / STATUS_FILE) as partial:
        partial.write_text(f"{status}\n")
    return status


def run_in_allocation(log_dir: Path) -> int:
    job = Job.from_json(read_text(str(log_dir / JOB_FILE), "job description"))
    hosts = LAUNCHERS[job.launcher]().allocation(os.environ)
    if not hosts:
        raise PacelineError(f"this script has to run as a {job.launcher} job")
    deadline = job.options.walltime and time.time() + job.options.walltime
    scheduler = Scheduler(dataclasses.replace(job, hosts=hosts, log_dir=str(log_dir)), deadline=deadline)
    try:
        return scheduler.run()
    except PacelineError as error:
        # A scheduler may repeat its signal, and the successor must still be queued.
        with on_stop_signals(lambda _: None):
            if requeue(scheduler, error, log_dir):
                raise Requeued from None
        raise


def detach_here(job: Job) -> int:
    log_dir = claim_log_dir(job)
    with go_to_background(str(log_dir / OUTPUT_FILE)):
        announce_detached(str(log_dir), job)
    return record(log_dir, Scheduler(job).run)


def detach_as_first_host(job: Job) -> int:
    log_dir = claim_log_dir(job)
    port = open_port(job, one_host=len(job.busy_hosts()) == 1)
    with go_to_background(str(log_dir / OUTPUT_FILE)):
        print(RECEIPT + json.dumps([str(log_dir), port.ticket]))
    return record(log_dir, Scheduler(job, port).run)


def main(folder: str | None = None) -> int:
    if folder is None:
        return detach_as_first_host(Job.from_json(os.environ.pop(JOB_VARIABLE)))
    return record(Path(folder), lambda: run_in_allocation(Path(folder)))


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except PacelineError as error:
        sys.exit(str(error))
