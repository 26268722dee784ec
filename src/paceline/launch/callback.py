"""The launcher's port, for agents that can't be given a pipe and so call back.

An agent gets a ticket: the launcher's addresses and port, and the job's key. Both ends prove that they
have the key without sending it, before either parses anything, and every later line is signed.
"""

import contextlib
import hmac
import itertools
import json
import os
import queue
import socket
import threading
from collections.abc import Callable

from paceline.errors import PacelineError
from paceline.launch.link import Filter, Link
from paceline.launch.network import listen

TICKET_VARIABLE = "PACELINE_TICKET"
HANDSHAKE_TIMEOUT_S = 15.0
DIGEST_BYTES = 32


def new_key() -> str:
    return os.urandom(DIGEST_BYTES).hex()


def sign(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def servers_key(key: str) -> str:
    """What PACELINE_KEY_FILE holds. Each agent with a ticket derives it, so it never crosses a socket."""
    return sign(key.encode(), b"servers").hex()


def signer(key: bytes) -> tuple[Filter, Filter]:
    """Seal and unseal for one direction. Lines are counted, so none can be dropped or replayed."""
    numbers = itertools.count()

    def seal(line: bytes) -> bytes:
        return sign(key, b"%d " % next(numbers) + line).hex().encode() + line

    def unseal(sealed: bytes) -> bytes:
        line = sealed[2 * DIGEST_BYTES :]
        if not hmac.compare_digest(sealed, seal(line)):
            raise ValueError("wrong signature")
        return line

    return seal, unseal


def shake_hands(connection: socket.socket, key: str, me: bytes, peer: bytes, timeout_s: float) -> Link:
    connection.settimeout(HANDSHAKE_TIMEOUT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        reader = on_failure.enter_context(connection.makefile("rb"))
        mine = os.urandom(DIGEST_BYTES)
        connection.sendall(mine)
        theirs = reader.read(DIGEST_BYTES)
        outward, inward = sign(key.encode(), me + mine + theirs), sign(key.encode(), peer + theirs + mine)
        connection.sendall(sign(outward, b"proof"))
        if not hmac.compare_digest(reader.read(DIGEST_BYTES), sign(inward, b"proof")):
            raise PermissionError("the other end lacks the job's key")
        on_failure.pop_all()
    connection.settimeout(None)
    writer, seal, unseal = connection.makefile("wb"), signer(outward)[0], signer(inward)[1]
    return Link(reader, writer, timeout_s, seal, unseal, lambda: connection.shutdown(socket.SHUT_WR))


class Port:
    """Listens from the start, but runs no thread before `serve()`, so that a fork may come between."""

    def __init__(self, addresses: list[str], ports: tuple[int, int] | None) -> None:
        self.key = new_key()
        self._listening = listen(addresses, ports)
        self.ticket = json.dumps({"addresses": addresses, "port": self._listening.port, "key": self.key})

    def serve(self, timeout_s: float, on_link: Callable[[Link], object]) -> None:
        def admit(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                on_link(shake_hands(connection, self.key, b"scheduler", b"agent", timeout_s))

        self._listening.serve(admit)

    def close(self) -> None:
        self._listening.close()


def call_back(ticket: str, timeout_s: float) -> tuple[Link, str]:
    """Try all of the launcher's addresses at once. Returns the first link that works, and the job's key."""
    details = json.loads(ticket)
    results: queue.SimpleQueue[Link | str] = queue.SimpleQueue()
    winner = threading.Lock()

    def attempt(address: str) -> None:
        try:
            connection = socket.create_connection((address, details["port"]), HANDSHAKE_TIMEOUT_S)
            link = shake_hands(connection, details["key"], b"agent", b"scheduler", timeout_s)
            results.put(link) if winner.acquire(blocking=False) else link.send(None)
        except OSError as error:
            results.put(f"{address} ({error.strerror or error})")

    for address in details["addresses"]:
        threading.Thread(target=attempt, args=(address,), daemon=True).start()
    failures = []
    for _ in details["addresses"]:
        result = results.get()
        if isinstance(result, Link):
            return result, details["key"]
        failures.append(result)
    raise PacelineError(
        f"can't reach the launcher on port {details['port']} of {', '.join(failures)}."
        " If a firewall is in the way, open some ports and give them as --port-range."
    )
