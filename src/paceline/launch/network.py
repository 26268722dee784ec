"""One host's side of finding a network: its addresses, free ports, and trial connections to peers."""

import contextlib
import fnmatch
import ipaddress
import os
import queue
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from paceline.addresses import is_loopback, is_public, own_addresses
from paceline.errors import InputError, PacelineError

PROBE_TIMEOUT_S = 5.0
# How long to wait for more answers after the first, when one good address is all that is needed.
PROBE_LINGER_S = 0.2
TOKEN_BYTES = 16
ATTEMPTS_AT_ANY_PORT = 20


def ranked_addresses() -> dict[str, str]:
    """This host's addresses with their interfaces, best first: private before public, then by speed."""
    speeds = {name: stats.speed for name, stats in psutil.net_if_stats().items()}
    return dict(
        sorted(own_addresses().items(), key=lambda item: (is_public(item[0]), -speeds.get(item[1], 0)))
    )


def matches(address: str, interface: str, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(interface, wanted)


def outward_addresses(host: str, addresses: Mapping[str, str], interface: str | None) -> list[str]:
    """Those of a host's addresses that another host might reach, and that `--interface` allows."""
    if interface is None:
        return [address for address in addresses if not is_loopback(address)]
    wanted = [word.strip() for word in interface.split(",")]
    found = [a for a, name in addresses.items() if any(matches(a, name, word) for word in wanted)]
    if not found:
        present = ", ".join(f"{name} ({address})" for address, name in addresses.items())
        raise InputError(f"{host} has no interface that --interface {interface} matches. It has {present}.")
    return found


class Listening:
    """One port, open on several of this host's addresses."""

    def __init__(self, addresses: Sequence[str], port: int) -> None:
        with contextlib.ExitStack() as opened:
            # PyTorch's store binds the port on all addresses, so it has to be free on all.
            with socket.socket() as everywhere:
                everywhere.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform == "linux")
                everywhere.bind(("", port))
                self.port: int = everywhere.getsockname()[1]
            if sys.platform == "linux":
                # Rank 0 takes seconds to bind a port that was found for it. This name, which lasts as
                # long as this object, keeps other jobs' agents from choosing the port meanwhile.
                self._claim = opened.enter_context(socket.socket(socket.AF_UNIX))
                self._claim.bind(f"\0paceline-port-{self.port}")
            self._sockets = [
                opened.enter_context(socket.create_server((address, self.port), backlog=socket.SOMAXCONN))
                for address in addresses
            ]
            opened.pop_all()
        self._server: threading.Thread | None = None
        self._wake, self._woken = socket.socketpair()

    def serve(self, handle: Callable[[socket.socket], object]) -> None:
        """Call `handle` with each connection, in a thread of its own."""

        def accept() -> None:
            with selectors.DefaultSelector() as selector:
                for listener in (*self._sockets, self._woken):
                    listener.setblocking(False)
                    selector.register(listener, selectors.EVENT_READ)
                while (ready := selector.select()[0][0].fileobj) is not self._woken:
                    assert isinstance(ready, socket.socket)
                    with contextlib.suppress(OSError, RuntimeError):
                        threading.Thread(target=handle, args=(ready.accept()[0],), daemon=True).start()

        self._server = threading.Thread(target=accept, daemon=True)
        self._server.start()

    def close(self) -> None:
        self._wake.close()
        if self._server:
            self._server.join()
        for listener in (*self._sockets, self._woken):
            listener.close()


def listen(addresses: Sequence[str], ports: Sequence[int] | None) -> Listening:
    """Listen on a free port, from the range `ports` (lowest, highest) if there is one."""
    for port in range(ports[0], ports[1] + 1) if ports else [0] * ATTEMPTS_AT_ANY_PORT:
        try:
            return Listening(addresses, port)
        except OSError as error:
            reason = error.strerror
    where = f" in --port-range {ports[0]}-{ports[1]}, so widen it" if ports else ""
    raise PacelineError(f"found no free port{where} ({reason})")


class Beacon:
    """Tells each caller a random token, so that a peer knows it has reached this host and no other."""

    def __init__(self, addresses: Sequence[str], ports: Sequence[int] | None) -> None:
        self.token = os.urandom(TOKEN_BYTES).hex()
        self.listening = listen(addresses, ports)
        self.listening.serve(self._answer)

    def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(PROBE_TIMEOUT_S)
            connection.sendall(bytes.fromhex(self.token))
            # The side that closes first keeps its port busy for a minute, and this one is MASTER_PORT.
            connection.recv(1)


def probe(targets: Sequence[tuple[str, int, str]], patient: bool) -> list[str | None]:
    """Call beacons (address, port, token) at once. For each: the own address that reached it, or None."""
    answers: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()

    def call(index: int, address: str, port: int, token: str) -> None:
        source = None
        with contextlib.suppress(OSError), socket.create_connection((address, port), PROBE_TIMEOUT_S) as peer:
            if peer.recv(TOKEN_BYTES).hex() == token:
                source = peer.getsockname()[0]
        answers.put((index, source))

    for index, target in enumerate(targets):
        threading.Thread(target=call, args=(index, *target), daemon=True).start()
    sources: list[str | None] = [None] * len(targets)
    deadline = time.monotonic() + PROBE_TIMEOUT_S
    with contextlib.suppress(queue.Empty):
        for _ in targets:
            index, source = answers.get(timeout=max(0, deadline - time.monotonic()))
            sources[index] = source
            if source and not patient:
                deadline = min(deadline, time.monotonic() + PROBE_LINGER_S)
    return sources
