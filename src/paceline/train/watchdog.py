"""Ends a process that has stopped making progress, and shows where it was."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from paceline.errors import LostContact
from paceline.launch.notes import tell_launcher

# A process that waits for a peer hasn't stalled. The peer has its own watchdog, and the wait its own limit.
WAITING = (os.path.join("paceline", "kv", ""),)
COMPILING = (os.path.join("_dynamo", "convert_frame.py"), os.path.join("_inductor", "compile_fx.py"))
# Compilation may take this many deadlines.
COMPILE_DEADLINES = 20


def _is_in(stack: traceback.StackSummary, places: tuple[str, ...]) -> bool:
    return any(place in frame.filename for frame in stack for place in places)


def _is_saving() -> bool:
    return any(thread.name == "checkpoint" for thread in threading.enumerate())


class Watchdog:
    def __init__(self, deadline_s: float, name: str, is_stopping: Callable[[], object]) -> None:
        self._deadline_s, self._name, self._is_stopping = deadline_s, name, is_stopping
        self._ticks = 0
        self._closed = threading.Event()
        self._main = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def tick(self) -> None:
        self._ticks += 1

    def _watch(self) -> None:
        seen, cpu_s, stalled_s = self._ticks, time.process_time(), 0.0
        # Counting wake-ups, not the clock, forgives a laptop's sleep and a suspended job.
        while not self._closed.wait(1):
            # This one needs no interpreter lock, so it fires even if a library holds that for ever.
            faulthandler.dump_traceback_later(self._deadline_s + 3600, exit=True, file=2)
            is_working, cpu_s = time.process_time() > cpu_s + 0.02, time.process_time()
            # A disk that is slow but live costs no processor time, so a save under way counts too.
            if self._is_stopping() and (is_working or seen != self._ticks or _is_saving()):
                tell_launcher("busy")
            if seen != self._ticks:
                seen, stalled_s = self._ticks, 0.0
                continue
            stack = traceback.extract_stack(sys._current_frames()[self._main])
            if not _is_in(stack, WAITING):
                stalled_s += 1 / COMPILE_DEADLINES if _is_in(stack, COMPILING) else 1
            if stalled_s >= self._deadline_s:
                self._fail(stack)

    def _fail(self, stack: traceback.StackSummary) -> None:
        os.write(
            2,
            f"paceline: error: {self._name} made no progress for {self._deadline_s:g} s (--stall-seconds). "
            f"It was here:\n{''.join(stack.format())}".encode(),
        )
        os._exit(LostContact.exit_status)
