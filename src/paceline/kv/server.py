"""A server process: `python -m paceline.kv.server`. A worker or the launcher starts it, and ends it."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from typing import NoReturn

import torch
import zmq
from zmq.auth.thread import ThreadAuthenticator

from paceline import addresses
from paceline.errors import InputError, PacelineError
from paceline.kv import meeting, wire
from paceline.kv.placement import read_placement
from paceline.kv.rendezvous import open_store
from paceline.kv.shard import Shard
from paceline.memory import keep_freed_memory


class OnlyKey:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


def open_door(secret: bytes, address: str, port: str) -> zmq.Socket:
    context: zmq.Context = zmq.Context.instance()
    # CURVE alone admits any client that knows the server's public key.
    gate = ThreadAuthenticator(context)
    gate.start()
    gate.configure_curve_callback("*", OnlyKey(wire.key_pair(secret, "client")[0]))
    door = context.socket(zmq.ROUTER)
    door.curve_publickey, door.curve_secretkey = wire.key_pair(secret, "server")
    door.curve_server = True
    door.maxmsgsize = wire.MAX_FRAME_BYTES + 1024
    # A router drops replies past its limit. Clients wait for theirs, so the queue is bounded anyway.
    door.sndhwm = 0
    door.bind(f"tcp://{meeting.require_private(address)}:{port}")
    return door


def serve(door: zmq.Socket) -> NoReturn:
    shard = Shard()
    while True:
        client, *frames = door.recv_multipart(copy=False)
        piece = None
        try:
            header, tensors = wire.unpack(frames)
            piece = header.get("piece")
            replies = shard.handle(client.bytes, header, tensors)
        except Exception as error:  # One bad request must not cost the job its weights.
            replies = [(client.bytes, {"error": f"{type(error).__name__}: {error}"[:500]}, [])]
        for to, header, tensors in replies:
            door.send_multipart([to, *wire.pack(header | {"piece": piece}, tensors)])


def main() -> NoReturn:
    # A signal to the whole host asks the workers to save, and they need the servers for that. Its owner kills it.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    keep_freed_memory()
    if not (secret := wire.read_secret()):
        raise InputError("a server needs the job's key: set PACELINE_KEY_FILE.")
    address = meeting.chosen_address() or addresses.LOOPBACK
    if port := os.environ.get("PACELINE_SERVER_PORT"):
        # It shares a worker's cores.
        torch.set_num_threads(1)
        serve(open_door(secret, address, port))
    door = open_door(secret, address, "*")
    place = read_placement({name: value for name, value in os.environ.items() if name != "WORLD_SIZE"})
    # Not every command opens a store, so this waits without complaint.
    while True:
        with contextlib.suppress(OSError), socket.create_connection((place.master, place.port), 5):
            break
        time.sleep(0.1)
    card = [place.host, door.getsockopt_string(zmq.LAST_ENDPOINT)]
    open_store(meeting.resolve(place.master), place.port, is_host=False).set(
        f"server/{os.environ['PACELINE_SERVER']}", json.dumps(card)
    )
    serve(door)


if __name__ == "__main__":
    try:
        main()
    except (PacelineError, zmq.ZMQError) as error:
        print(f"paceline: server error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
