"""What `paceline train` tells its host's agent: that it can save, is saving, or has come so far.

Notes are datagrams on loopback, because a command may redirect its output and close its descriptors.
"""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

VARIABLE = "PACELINE_NOTES"
MAX_BYTES = 1 << 15


def tell_launcher(name: str, value: Any = True) -> None:
    if VARIABLE in os.environ:
        port, token = os.environ[VARIABLE].split()
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as post:
            post.sendto(json.dumps([token, name, value]).encode(), ("127.0.0.1", int(port)))


class Letterbox:
    """Calls `deliver(process, name, value)` for each note that bears a process's token."""

    def __init__(self, deliver: Callable[[int, str, Any], object]) -> None:
        self._deliver = deliver
        self._senders: dict[str, int] = {}
        self._reading = threading.Lock()
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)

    def admit(self, process: int) -> dict[str, str]:
        """The variable with which that process can write."""
        token = os.urandom(16).hex()
        self._senders[token] = process
        return {VARIABLE: f"{self._socket.getsockname()[1]} {token}"}

    def empty(self) -> None:
        with self._reading, contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                    token, name, value = json.loads(self._socket.recv(MAX_BYTES))
                    self._deliver(self._senders[token], name, value)
