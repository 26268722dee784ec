"""Reasons to save and stop: signals and the scheduler's wall time."""

import math
import os
import signal
import time

from paceline.launch.notes import tell_launcher
from paceline.launch.supervise import on_stop_signals

# Stop this long before the limit, or a fifth of the time that there is, plus twice a save's time.
MARGIN_S = 120


class Stopping:
    """Until `saves` is set, and at a second Ctrl-C, a signal raises KeyboardInterrupt instead."""

    def __init__(self) -> None:
        self.saves = False
        self.signal: signal.Signals | None = None
        self._reason = ""
        limits = [os.environ.get(name, "") for name in ("PACELINE_DEADLINE", "SLURM_JOB_END_TIME")]
        deadline = min(
            (float(limit) for limit in limits if limit.replace(".", "", 1).isdecimal()), default=math.inf
        )
        # A limit in the past is stale: Slurm doesn't update its variable when a job is given more time.
        left_s = deadline - time.time()
        self._stop_at = deadline - min(MARGIN_S, left_s / 5) if left_s > 0 else math.inf

    def listen(self) -> None:
        """For the rest of the process's life."""
        self._listening = on_stop_signals(self._on_signal)
        self._listening.__enter__()

    def begin_saving(self) -> None:
        self.saves = True
        tell_launcher("saves")

    def _on_signal(self, number: int) -> None:
        again, self.signal = self.signal == number == signal.SIGINT, signal.Signals(number)
        if again or not self.saves:
            raise KeyboardInterrupt
        if not self._reason:
            self._reason = self.signal.name
            tell_launcher("stopping", "signal")

    def reason(self, save_s: float = 0.0) -> str:
        """Why this process wants the job to stop; empty if it doesn't."""
        if not self._reason and time.time() + 2 * save_s > self._stop_at:
            self._reason = "the wall-time limit"
            tell_launcher("stopping", "deadline")
        return self._reason
