"""Runs one command, and ends it and all its descendants when its owner says so or is gone.

No handler runs in a process that gets SIGKILL, so the cleaning up has to be done by another one:
this script. Its standard input is a pipe from the owner, who writes the command as a line of JSON.
Each further byte is a signal to pass on, or KILL. The end of the pipe means SIGTERM, unless a signal has
been sent, and SIGKILL after a grace. The script ends as the command did. It runs without site-packages,
and holds the calls that differ between systems.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

GRACE_S = 5.0
LEFTOVER_GRACE_S = 2.0
POLL_S = 0.01
KILL = 0
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

ordered = threading.Event()


def adopt_orphans() -> Callable[[], object] | None:
    """Keep even daemonised descendants below this process. Returns what ties a child's life to it."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def descendants() -> dict[int, int]:
    """The processes below this one, each with its process group. Known on Linux only."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
                parent, group = stat.read().rpartition(b")")[2].split()[1:3]
                children.setdefault(int(parent), []).append((int(name), int(group)))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found.extend(children.pop(pid, []))
    return dict(found)


def send(pid: int, signum: int) -> None:
    """Signal a process, or with a negative number a group, that may have ended already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def await_end(pass_on: Callable[[int], object], grace_s: float) -> None:
    """Pass on signals, and return when it is time to kill."""
    while order := sys.stdin.buffer.read(1):
        ordered.set()
        if order[0] == KILL:
            return
        pass_on(order[0])
    if not ordered.is_set():
        ordered.set()
        pass_on(signal.SIGTERM)
    time.sleep(grace_s)


def keep_posix(child: subprocess.Popen[bytes], grace_s: float) -> int:
    def obey() -> None:
        await_end(lambda signum: send(0, signum), grace_s)
        for pid in descendants() or [child.pid]:
            send(pid, signal.SIGKILL)

    threading.Thread(target=obey, daemon=True).start()
    while (ended := os.wait())[0] != child.pid:
        pass
    if has_children():
        for pid, group in descendants().items():
            # A second signal would cut short a process that is already cleaning up.
            if not (ordered.is_set() and group == os.getpid()):
                send(pid, signal.SIGTERM)
    deadline = time.monotonic() + (grace_s if ordered.is_set() else LEFTOVER_GRACE_S)
    while has_children():
        if time.monotonic() > deadline:
            for pid in descendants():
                send(pid, signal.SIGKILL)
        time.sleep(POLL_S)
    return os.waitstatus_to_exitcode(ended[1])


def keep_windows(child: subprocess.Popen[bytes]) -> int:
    def obey() -> None:
        # There is no gentler signal to pass on.
        sys.stdin.buffer.read(1)
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(child.pid)], capture_output=True)

    threading.Thread(target=obey, daemon=True).start()
    return child.wait()


def private_file(text: str) -> str:
    import tempfile

    descriptor, path = tempfile.mkstemp(prefix="paceline-")
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    return path


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def exit_as(returncode: int) -> None:
    if returncode < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    # The thread that waits for an order holds the lock of standard input.
    os._exit(returncode)


def main() -> None:
    # The command shares this process group, and signals to the group are meant for it alone.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return
    command, environment, secrets, grace_s = json.loads(line)
    with contextlib.ExitStack() as files:
        try:
            for variable, text in secrets.items():
                environment[variable] = private_file(text)
                files.callback(remove, environment[variable])
            child = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, preexec_fn=adopt_orphans()
            )
        except OSError as error:
            print(f"can't run '{command[0]}': {error.strerror}: {error.filename}", file=sys.stderr)
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        returncode = keep_windows(child) if sys.platform == "win32" else keep_posix(child, grace_s)
    if ordered.is_set() and sys.platform not in ("linux", "win32"):
        # Where descendants can't be listed, the group stands for them, and this process is in it.
        send(0, signal.SIGKILL)
    exit_as(returncode)


if __name__ == "__main__":
    main()
