"""A worker's lines: plain ones in its log, and on standard output too unless that is a terminal."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from paceline.errors import InputError


class Console:
    def __init__(self, log: Path, label: str) -> None:
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            self._log = open(log, "a", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"can't write {log}: {error.strerror}. Choose another --out.") from None
        self._label = f"[{label}] " if label else ""
        self._live = None
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            from paceline.report.live import LiveDisplay

            self._live = LiveDisplay()

    def say(self, line: str, on_terminal: str | None = None) -> None:
        """`on_terminal` replaces the line there; if it is empty, the live display already shows the same."""
        self._log.write(f"{self._label}{line}\n")
        if self._live:
            if on_terminal != "":
                # A terminal that has hung up must not keep the run from saving.
                with contextlib.suppress(OSError):
                    self._live.print(self._label + (on_terminal or line))
            return
        # The launcher labels each line itself.
        label = "" if "PACELINE_WORKER" in os.environ else self._label
        try:
            # One write, so that the lines of workers that share a pipe stay whole.
            sys.stdout.buffer.write(f"{label}{line}\n".encode(errors="backslashreplace"))
            sys.stdout.buffer.flush()
        except OSError:
            # A reader such as `head` has left, or the terminal has hung up. The run goes on, and so does its log.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def show(self, **fields: Any) -> None:
        if self._live:
            self._live.update(**fields)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.close()
        self._log.close()
