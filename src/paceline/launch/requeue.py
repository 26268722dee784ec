"""A submitted job that has saved and stopped queues itself again, until it is done."""

import json
import os
import signal
import time
from pathlib import Path

from paceline.errors import LostContact, PacelineError, Paused
from paceline.files import atomic
from paceline.launch.batch import STOP_FILE, TALLY_FILE, enqueue
from paceline.launch.launchers import LAUNCHERS
from paceline.launch.launchers.base import BatchLauncher
from paceline.launch.output import notice
from paceline.launch.scheduler import Scheduler

IDLE_JOBS = 2
# A SIGTERM this close to the wall time's end is the scheduler's, not the user's.
NEAR_END_S = 30


def requeue(scheduler: Scheduler, ending: PacelineError, log_dir: Path) -> bool:
    """Whether a successor is now in the queue."""
    job, stopped = scheduler.job, scheduler.stopped
    launcher = LAUNCHERS[job.launcher]()
    assert isinstance(launcher, BatchLauncher)
    can_go_on = (
        ending.exit_status in (Paused.exit_status, LostContact.exit_status) or ending.exit_status > 128
    )
    if not job.saves or not can_go_on or (log_dir / STOP_FILE).exists():
        return False
    is_out_of_time = scheduler.deadline is not None and time.time() > scheduler.deadline - NEAR_END_S
    terminated = stopped is not None and stopped.signum not in (signal.SIGUSR1, signal.SIGUSR2)
    if launcher.was_cancelled(os.environ, guess=terminated and not is_out_of_time):
        return False

    path = log_dir / TALLY_FILE
    before = json.loads(path.read_text()) if path.exists() else {"step": 0, "idle": 0}
    step = max([before["step"], *(note["step"] for note in scheduler.progress.values())])
    idle = 0 if step > before["step"] else before["idle"] + 1
    if idle >= IDLE_JOBS:
        notice(f"{IDLE_JOBS} jobs in a row made no progress, so this one doesn't queue itself again")
        return False
    with atomic(path) as partial:
        partial.write_text(json.dumps({"step": step, "idle": idle}))
    try:
        job_id = enqueue(job, launcher)
    except PacelineError as error:
        notice(f"can't queue the job again: {error}")
        return False
    notice(f"queued again at step {step} as job {job_id}; '{launcher.cancel_command} {job_id}' cancels it")
    launcher.retire(os.environ)
    return True
