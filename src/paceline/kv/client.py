"""Connections to a job's servers. A server that dies or falls silent is an error, never a hang."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.errors import LostContact, PacelineError
from paceline.kv import wire
from paceline.kv.group import TIMEOUT
from paceline.kv.link import Traffic

START_TIMEOUT_S = 120
# ZeroMQ's own threads exchange these, so a server that is only busy still answers.
HEARTBEAT_S, SILENCE_S = 2, 25
REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)

Message = tuple[dict[str, Any], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Endpoint:
    index: int
    host: str
    url: str

    def __str__(self) -> str:
        return f"server {self.index} on {self.host} ({self.url})"


class Client:
    """For one thread at a time."""

    def __init__(self, endpoints: Sequence[Endpoint], secret: bytes) -> None:
        self.endpoints = endpoints
        self.traffic = Traffic()
        self._sockets: list[zmq.Socket] = []
        self._monitors: list[zmq.Socket] = []
        self._poller = zmq.Poller()
        self._unmet = set(range(len(endpoints)))
        self._meet_by = time.monotonic() + START_TIMEOUT_S
        self._failure: PacelineError | None = None
        for endpoint in endpoints:
            socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
            socket.curve_publickey, socket.curve_secretkey = wire.key_pair(secret, "client")
            socket.curve_serverkey = wire.key_pair(secret, "server")[0]
            socket.linger, socket.sndhwm, socket.rcvhwm, socket.reconnect_ivl = 0, 0, 0, 50
            socket.heartbeat_ivl, socket.heartbeat_timeout = HEARTBEAT_S * 1000, SILENCE_S * 1000
            monitor = socket.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | REFUSALS
            )
            socket.connect(endpoint.url)
            self._sockets.append(socket)
            self._monitors.append(monitor)
            self._poller.register(socket, zmq.POLLIN)
            self._poller.register(monitor, zmq.POLLIN)

    def give_up(self, server: int, what: str) -> None:
        """Make the current and all later requests fail. Any thread may call this."""
        self._failure = self._failure or LostContact(f"{self.endpoints[server]} {what}.")

    def ask(self, requests: Sequence[tuple[int, Message]]) -> list[Message]:
        """Send each message to its server, all at once, and return the replies in the same order."""
        self._raise_failure()
        for server, (header, tensors) in requests:
            self._sockets[server].send_multipart(wire.pack(header, tensors), copy=False)
            self.traffic.sent += sum(tensor.nbytes for tensor in tensors)
        keys = [(server, header.get("piece")) for server, (header, _) in requests]
        replies: dict[tuple[int, str | None], Message] = {}
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while len(replies) < len(keys):
            ready = dict(self._poller.poll(500))
            for server, (socket, monitor) in enumerate(zip(self._sockets, self._monitors, strict=True)):
                if socket in ready:
                    header, tensors = wire.unpack(socket.recv_multipart(copy=False))
                    replies[server, header["piece"]] = header, tensors
                    self.traffic.received += sum(tensor.nbytes for tensor in tensors)
                elif monitor in ready:
                    self._note(server, recv_monitor_message(monitor)["event"])
            if not ready and self._unmet and time.monotonic() > self._meet_by:
                self.give_up(min(self._unmet), f"didn't answer in {START_TIMEOUT_S} s; is its port blocked")
            if time.monotonic() > deadline:
                self.give_up(next(key[0] for key in keys if key not in replies), "stopped answering")
            self._raise_failure()
        for (server, _), (header, _) in replies.items():
            if "error" in header:
                raise PacelineError(f"{self.endpoints[server]} refused a request: {header['error']}")
        return [replies[key] for key in keys]

    def _note(self, server: int, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._unmet.discard(server)
        elif server in self._unmet:
            self.give_up(server, "refused this worker's key. Give every host the same PACELINE_KEY_FILE")
        else:
            self.give_up(server, "has died or can't be reached")

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
