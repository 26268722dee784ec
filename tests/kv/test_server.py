"""One real server, and clients that misbehave."""

import json
import random
import sys

import pytest
import torch
import zmq
from helpers import Job

from paceline.addresses import free_port
from paceline.errors import LostContact, PacelineError
from paceline.kv import wire
from paceline.kv.client import Client, Endpoint
from paceline.kv.group import Group
from paceline.kv.remote import RemoteTensor

SECRET = b"the job's own secret"


@pytest.fixture(scope="module")
def endpoint():
    port = free_port()
    job = Job(
        [sys.executable, "-m", "paceline.kv.server"],
        {"PACELINE_KEY": SECRET.hex(), "PACELINE_SERVER_PORT": port},
    )
    yield Endpoint(0, "here", f"tcp://127.0.0.1:{port}")
    job.kill()
    job.finish()


def stored(endpoint, name):
    return RemoteTensor(Client([endpoint], SECRET), Group.alone(), name, torch.arange(512.0), True)


def assert_intact(tensor):
    tensor.value.zero_()
    tensor.pull()
    assert torch.equal(tensor.value, torch.arange(512.0))


def test_the_key_is_needed(endpoint):
    tensor = stored(endpoint, "guarded")
    with pytest.raises(LostContact, match=r"server 0 on here .* refused this worker's key"):
        Client([endpoint], b"another job's secret").ask(
            [(0, ({"op": "pull", "piece": "guarded/0", "rank": 0}, []))]
        )

    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = wire.key_pair(SECRET, "server")[0]
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            socket.connect(endpoint.url)
            assert refusals.poll(30_000)
    assert_intact(tensor)


def test_malformed_messages_get_an_error(endpoint):
    tensor, rng = stored(endpoint, "kept"), random.Random(0)
    socket = Client([endpoint], SECRET)._sockets[0]
    push = {"op": "push", "piece": "kept/0", "rank": 0, "rule": None, "compression": {}, "asynchronous": True}
    push |= {"version": 0, "max_staleness": None}
    messages = [[rng.randbytes(rng.randrange(40)) for _ in range(rng.randint(1, 3))] for _ in range(50)]
    messages += [[b"[]"], [b"{}"], [b"[" * 100_000], [json.dumps(push).encode(), b"short"]]
    messages += [
        [json.dumps(push | change).encode(), bytes(2048)]
        for change in ({"op": "init"}, {"piece": "none"}, {"rule": {"name": "os.system"}})
    ]
    for message in messages:
        socket.send_multipart(message)
        assert socket.poll(30_000) and "error" in json.loads(socket.recv_multipart()[0])
    assert_intact(tensor)


def test_an_oversized_message_costs_only_its_own_connection(endpoint):
    tensor = stored(endpoint, "outlives")
    huge = torch.zeros(wire.MAX_FRAME_BYTES + 4096, dtype=torch.uint8)
    with pytest.raises(PacelineError, match="server 0"):
        Client([endpoint], SECRET).ask(
            [(0, ({"op": "init", "piece": "huge", "dtype": "torch.float32"}, [huge]))]
        )
    assert_intact(tensor)
