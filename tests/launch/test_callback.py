import json
import queue
import socket

import pytest

from paceline.launch.callback import Port, call_back, signer


def test_a_changed_repeated_or_skipped_line_is_refused():
    seal = signer(b"key")[0]
    first, second = seal(b"stop"), seal(b"start")
    unseal = signer(b"key")[1]
    assert [unseal(first), unseal(second)] == [b"stop", b"start"]
    for lines in (
        [first.replace(b"stop", b"stap")],
        [first, first],
        [second],
        [signer(b"other")[0](b"stop")],
    ):
        unseal = signer(b"key")[1]
        with pytest.raises(ValueError, match="signature"):
            list(map(unseal, lines))


def test_idle_strangers_do_not_keep_an_agent_out():
    port, links = Port(["127.0.0.1"], None), queue.SimpleQueue()
    port.serve(30, links.put)
    number = json.loads(port.ticket)["port"]
    strangers = [socket.create_connection(("127.0.0.1", number)) for _ in range(50)]
    agent, _ = call_back(port.ticket, 30)
    agent.send({"type": "hello", "text": "\udcff\n"})
    agent.send(None)
    link = links.get(timeout=30)
    assert [link.receive(), link.receive()] == [{"type": "hello", "text": "\udcff\n"}, None]
    link.send(None)
    for stranger in strangers:
        stranger.close()
    port.close()
    assert links.empty()
