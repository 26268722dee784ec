"""The conversation between the scheduler and one agent: lines of JSON, with heartbeats both ways."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable
from typing import IO, Any

Message = dict[str, Any]
Filter = Callable[[bytes], bytes]

# What an agent prints first, to end whatever the login's start-up files have printed.
GREETING = b"PACELINE AGENT\n"
MAX_MESSAGE_BYTES = 32 << 20
BEATS_PER_TIMEOUT = 5


class Link:
    """`seal` and `unseal` authenticate lines on a socket. `hang_up` tells the other end that no more comes."""

    def __init__(
        self,
        reader: IO[bytes],
        writer: IO[bytes],
        timeout_s: float,
        seal: Filter = bytes,
        unseal: Filter = bytes,
        hang_up: Callable[[], object] | None = None,
    ) -> None:
        self._reader, self._writer, self._timeout_s = reader, writer, timeout_s
        self._seal, self._unseal, self._hang_up = seal, unseal, hang_up or writer.close
        self._waiting_since: float | None = None
        self._outbox: queue.SimpleQueue[tuple[Message | None, threading.Event]] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: Message | None) -> threading.Event:
        """Queue a message, or None to hang up. The event is set when it has left, or never will."""
        sent = threading.Event()
        self._outbox.put((message, sent))
        return sent

    def _write(self) -> None:
        while True:
            try:
                message, sent = self._outbox.get(timeout=self._timeout_s / BEATS_PER_TIMEOUT)
            except queue.Empty:
                message, sent = {"type": "beat"}, threading.Event()
            # A broken link is for the reading side to notice.
            with contextlib.suppress(OSError, ValueError):
                if message is None:
                    self._hang_up()
                else:
                    self._writer.write(self._seal(json.dumps(message).encode()) + b"\n")
                    self._writer.flush()
            sent.set()
            if message is None:
                return

    def receive(self) -> Message | None:
        """Wait for the next message. None means that the other end is gone."""
        while True:
            self._waiting_since = time.monotonic()
            try:
                message = json.loads(self._unseal(self._reader.readline(MAX_MESSAGE_BYTES).rstrip(b"\n")))
            except (OSError, ValueError):
                return None
            finally:
                self._waiting_since = None
            if message["type"] != "beat":
                return message

    def is_silent(self) -> bool:
        """Only time spent listening counts, so a slow reader of the output doesn't look like a cut link."""
        since = self._waiting_since
        return since is not None and time.monotonic() - since > self._timeout_s
