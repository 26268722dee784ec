"""Finding the master, and the one address on which this host takes part in a job."""

import contextlib
import errno
import os
import select
import socket
import sys
import time

from paceline import addresses
from paceline.errors import InputError, PacelineError

JOIN_TIMEOUT_S = 1800
# After this long, a process says what it is waiting for.
PATIENCE_S = 10


def resolve(master: str) -> str:
    try:
        return socket.gethostbyname(master)
    except (OSError, UnicodeError):
        raise InputError(
            f"MASTER_ADDR is '{master}', which has no IPv4 address here. Set it to node 0's address."
        ) from None


def chosen_address() -> str | None:
    """The address that the user or the launcher chose for this host, by itself or by its interface."""
    choice = os.environ.get("PACELINE_ADDRESS") or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not choice:
        return None
    own = addresses.own_addresses()
    for address, interface in own.items():
        if choice in (address, interface):
            return address
    listed = ", ".join(f"{address} ({interface})" for address, interface in own.items())
    raise InputError(f"'{choice}' is not an address or interface of this host. It has {listed}.")


def _allowed(address: str) -> bool:
    return not addresses.is_public(address) or os.environ.get("PACELINE_ALLOW_PUBLIC_ADDRESS") == "1"


def require_private(address: str) -> str:
    if not _allowed(address):
        raise InputError(
            f"this host would listen on the public address {address}, and the exchange has no authentication. "
            "Choose a private one with --address or, behind a firewall, pass --allow-public-address."
        )
    return address


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((require_private(address), port), backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(
                f"this is node 0, but MASTER_ADDR leads to {address}, which is another host. "
                "Run -nr 0 on that host, or correct MASTER_ADDR."
            ) from None
        raise InputError(
            f"can't listen on {address}:{port}: {os.strerror(error.errno or 0)}. If another job or another "
            "node 0 runs here, set MASTER_PORT to a free port on every node."
        ) from None


class Wait:
    """A deadline that tells the user, once, what is taking so long."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._told = False

    def check(self, what: str) -> None:
        waited = time.monotonic() - self._start
        if waited > JOIN_TIMEOUT_S:
            raise PacelineError(f"gave up after {JOIN_TIMEOUT_S} s of waiting for {what}.")
        if waited > PATIENCE_S and not self._told:
            print(f"paceline: waiting for {what}", file=sys.stderr, flush=True)
            self._told = True

    def pause(self, what: str) -> None:
        self.check(what)
        time.sleep(min(0.5, 0.005 + (time.monotonic() - self._start) / 100))


def await_master(address: str, port: int) -> None:
    wait = Wait()
    while True:
        try:
            socket.create_connection((address, port), timeout=5).close()
            return
        except OSError as error:
            wait.pause(f"node 0 at {address}:{port} ({error.strerror or error})")


def address_seen_by_peers(master: str, port: int) -> str:
    """Node 0's address for the job. Call it on node 0, before its processes start.

    Debian maps a host's own name to 127.0.1.1, which says nothing of where the others will knock. So this
    listens on each private address until the first of them does.
    """
    address = resolve(master)
    if not addresses.is_loopback(address) or master in (address, "localhost"):
        return address
    with contextlib.ExitStack() as stack:
        candidates = filter(_allowed, {address, *addresses.own_addresses()})
        doors = [stack.enter_context(listen(candidate, port)) for candidate in candidates]
        wait = Wait()
        while not (knocked := select.select(doors, [], [], 1)[0]):
            wait.check(f"the other nodes, on port {port} of {', '.join(d.getsockname()[0] for d in doors)}")
        return knocked[0].getsockname()[0]
