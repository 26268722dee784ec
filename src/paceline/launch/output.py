"""The job's merged output, and each process's own log."""

import collections
import os
import threading
from collections.abc import Callable
from pathlib import Path

TAIL_LINES = 60
# One lock for both streams, which are often the same pipe.
_terminal = threading.Lock()


def emit(stream: int, data: bytes) -> bool:
    """Write whole lines to descriptor 1 or 2. False means that the reader has gone, as after `| head`."""
    with _terminal:
        try:
            while data:
                data = data[os.write(stream, data) :]
        except BrokenPipeError:
            return False
        except OSError:
            # A terminal that has hung up, or a full disk, must not keep the job from being looked after.
            pass
    return True


def notice(text: str) -> None:
    emit(2, os.fsencode(f"paceline: {text}\n"))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class Transcript:
    """What one process prints: shown with its label, kept in a file, and its last errors remembered."""

    def __init__(self, label: str, path: Path, on_reader_gone: Callable[[], object]) -> None:
        self.path, self._label, self._on_reader_gone = path, f"[{label}] ".encode(), on_reader_gone
        self._errors: collections.deque[bytes] = collections.deque(maxlen=TAIL_LINES)
        self._warned = False
        self._keep(b"")

    def add(self, stream: int, data: bytes) -> None:
        lines = data.splitlines()
        if stream == 2:
            self._errors.extend(lines)
        self._keep(data if data.endswith((b"\n", b"\r")) else data + b"\n")
        if not emit(stream, b"".join(self._label + line + b"\n" for line in lines)):
            self._on_reader_gone()

    def _keep(self, data: bytes) -> None:
        try:
            with self.path.open("ab") as log:
                log.write(data)
        except OSError as error:
            if not self._warned:
                notice(f"can't write to {self.path}: {error.strerror}")
            self._warned = True

    def last_words(self) -> str:
        """The end of its standard error, from the first traceback in it if there is one."""
        lines = [line[:1000].decode(errors="replace") for line in list(self._errors)]
        starts = [index for index, line in enumerate(lines) if "Traceback (most recent call last)" in line]
        return "\n".join(lines[starts[0] :] if starts else lines[-20:])
