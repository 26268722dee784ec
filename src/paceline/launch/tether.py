"""Cleaning up after the launcher, however it ends."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.errors import InputError
from paceline.launch.machine import GPU_VARIABLE

ASK_TIMEOUT_S = 120


class Tether:
    """A shell that runs commands on `pull()`, or `delay_s` after this process dies, unless it was released."""

    def __init__(self, *commands: Sequence[str], delay_s: int = 0) -> None:
        cleanup = "; ".join(map(shlex.join, commands))
        script = f'read order || sleep {delay_s}; [ "$order" = release ] || {{ {cleanup}; }}'
        self._shell = subprocess.Popen(
            ["sh", "-c", f"trap '' HUP INT TERM USR1 USR2 TTIN TTOU; {script}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.group = self._shell.pid

    def pull(self) -> None:
        self._end(b"pull\n")

    def release(self) -> None:
        self._end(b"release\n")

    def _end(self, order: bytes) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(order)


class Helpers:
    """The launcher's own children, such as ssh and rsync, which end with it and never see its Ctrl-C."""

    def __enter__(self) -> "Helpers":
        self._tether = None
        if sys.platform != "win32":
            # The delay lets agents clean up before srun or mpirun kills them outright.
            self._tether = Tether(["kill", "-TERM", "0"], ["kill", "-CONT", "0"], delay_s=1)
        return self

    def __exit__(self, *_: object) -> None:
        if self._tether:
            self._tether.pull()

    def start(
        self, command: Sequence[str], extra: Mapping[str, str] = {}, **pipes: Any
    ) -> subprocess.Popen[bytes]:
        group = self._tether.group if self._tether else None
        try:
            return subprocess.Popen(
                command, env=outgoing_environment() | dict(extra), process_group=group, **pipes
            )
        except OSError as error:
            raise cannot_run(command, error) from None

    def run(
        self,
        command: Sequence[str],
        text: bytes,
        extra: Mapping[str, str] = {},
        timeout_s: float | None = None,
    ) -> tuple[int, str]:
        """Feed `text` to the command. Returns its exit status and all that it printed."""
        process = self.start(
            command, extra, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        try:
            said = process.communicate(text, timeout_s)[0].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            process.terminate()
            return 1, f"no answer within {timeout_s:g} s"
        return process.returncode, said


def allow_open_files(count: int) -> None:
    """The usual limit of 1024 is used up by the pipes to a few hundred hosts."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def outgoing_environment() -> dict[str, str]:
    """For programs such as srun and mpirun, which copy their environment to other hosts."""
    return {name: value for name, value in os.environ.items() if name != GPU_VARIABLE}


def cannot_run(command: Sequence[str], error: OSError) -> InputError:
    return InputError(
        f"can't run {command[0]}: {error.strerror}. Is it installed on this machine, and on PATH?"
    )


def ask(command: Sequence[str], cwd: str | None = None, text: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of a scheduler's short commands. A Ctrl-C doesn't cut it off halfway."""
    try:
        return subprocess.run(
            command,
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=cwd,
            env=outgoing_environment(),
            start_new_session=True,
            timeout=ASK_TIMEOUT_S,
        )
    except OSError as error:
        raise cannot_run(command, error) from None
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer within {ASK_TIMEOUT_S} s")
