"""Processes that can't outlive their owner. The agent and `paceline train -g N` both use them."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from paceline.launch import keeper


class Supervised:
    """A command that ends, with all its descendants, on `stop()` or when this process ends in any way.

    Its output goes to the pipes `stdout` and `stderr` with `capture`, else where this process's goes.
    Each of `secrets` becomes a variable that names a private file with the text, for as long as it runs.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        capture: bool = False,
        secrets: Mapping[str, str] | None = None,
        grace_s: float = keeper.GRACE_S,
    ) -> None:
        output = subprocess.PIPE if capture else None
        # In a session of its own, the keeper survives a SIGKILL to the owner's whole process group,
        # and the command gets a Ctrl-C once, from its owner.
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self._waiting = threading.Lock()
        self.stdout, self.stderr = self._keeper.stdout, self._keeper.stderr
        self._tell(
            json.dumps([list(command), dict(environment), dict(secrets or {}), grace_s]).encode() + b"\n"
        )

    def _tell(self, message: bytes, last: bool = False) -> None:
        lifeline = self._keeper.stdin
        assert lifeline
        if not lifeline.closed:
            with contextlib.suppress(OSError):
                lifeline.write(message)
                lifeline.close() if last else lifeline.flush()

    def send_signal(self, signum: int) -> None:
        self._tell(bytes([signum]))

    def stop(self) -> None:
        """Send SIGTERM unless there has been a signal, and SIGKILL after the grace. Doesn't wait."""
        self._tell(b"", last=True)

    def kill(self) -> None:
        self._tell(bytes([keeper.KILL]), last=True)

    @property
    def pid(self) -> int:
        """The keeper's. The command is its child."""
        return self._keeper.pid

    def wait(self) -> int:
        """Wait until the command and its descendants are gone. Returns its status, or -N for signal N."""
        with self._waiting:
            if self._keeper.returncode is None:
                self._keeper.wait()
                if sys.platform != "win32":
                    # For a keeper that was killed itself, and for systems where it can't adopt orphans.
                    # Only now: later, the number may be another program's.
                    keeper.send(-self._keeper.pid, signal.SIGKILL)
            return self._keeper.returncode


def exit_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {int(known): known.name for known in signal.Signals}
    name = names.get(-returncode, f"signal {-returncode}")
    hint = " (out of memory?)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


@contextlib.contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with the number of each signal that asks to stop. For the main thread only."""
    signums = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32":
        signums += [signal.SIGUSR1, signal.SIGUSR2]
    # Under nohup the user has asked for a hang-up to change nothing.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signums.append(signal.SIGHUP)
    before = {signum: signal.signal(signum, lambda number, _: handle(number)) for signum in signums}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


@contextlib.contextmanager
def go_to_background(log: str = os.devnull) -> Iterator[None]:
    """Run the block and all that follows in a new session. This process ends when the block has.

    What the block prints still reaches the caller, and so does its failure. Later output goes to `log`.
    """
    failed, succeeded = os.pipe()
    if os.fork():
        os.close(succeeded)
        os._exit(0 if os.read(failed, 1) else 1)
    os.setsid()
    yield
    sys.stdout.flush()
    with open(os.devnull, "rb") as nothing, open(log, "ab") as output:
        for file, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(file.fileno(), descriptor)
    os.write(succeeded, b".")


def run_together(
    command: Sequence[str], environments: Sequence[Mapping[str, str]], saves: bool = False
) -> int:
    """Run the command once per environment until all have ended. Call it from the main thread.

    The first failure ends the rest and gives the exit status. So does a stop signal, which is passed on.
    A command that `saves` is instead given all the time it needs after one, until a second Ctrl-C.
    """
    # (index, return code) of a process, or (None, signal). SimpleQueue.put is safe in a signal handler.
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    status, sent, kill_time = 0, 0, 0.0
    interrupted = False
    with on_stop_signals(lambda signum: events.put((None, signum))):
        processes = [Supervised(command, environment) for environment in environments]
        for number in range(len(processes)):
            threading.Thread(
                target=lambda n: events.put((n, processes[n].wait())), args=(number,), daemon=True
            ).start()
        running = len(processes)
        while running:
            try:
                # On Windows only a wait with a time limit lets Ctrl-C through.
                index, code = events.get(timeout=1)
            except queue.Empty:
                continue
            running -= index is not None
            if index is None and saves and not (interrupted and code == signal.SIGINT):
                interrupted, sent = interrupted or code == signal.SIGINT, code
                for process in processes:
                    process.send_signal(code)
                continue
            # A killed process may be reported after a peer that missed it, and still has to be named.
            by_us = code == -sent or (status and time.monotonic() > kill_time)
            if index is not None and code < 0 and not by_us:
                os.write(2, f"paceline: local process {index} {describe_exit(code)}\n".encode())
            if code and not status:
                status = exit_status(-code if index is None else code)
                sent, kill_time = code if index is None else signal.SIGTERM, time.monotonic() + keeper.GRACE_S
                for process in processes:
                    process.send_signal(sent)
                    process.stop()
    return status
