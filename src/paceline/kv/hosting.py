"""Where a job's servers run: on spare hosts, where the launcher has started them, or beside the workers."""

import atexit
import contextlib
import json
import os
import secrets
import sys
import threading
from typing import Any

from paceline import addresses
from paceline.errors import InputError, LostContact
from paceline.kv import wire
from paceline.kv.client import Client, Endpoint
from paceline.kv.group import Group
from paceline.kv.rendezvous import fetch
from paceline.launch.supervise import Supervised, describe_exit


def spare_servers() -> int:
    return int(os.environ.get("PACELINE_SPARE_SERVERS", 0))


def connect(group: Group, count: int | None) -> Client:
    """Start the servers if need be, and connect to them. Collective."""
    secret = _agree_on_secret(group)
    if spare_servers():
        if count not in (None, spare_servers()):
            raise InputError(
                f"the launcher has started {spare_servers()} servers, not {count}. Set -s only there."
            )
        assert group.store
        cards = [fetch(group.store, f"server/{index}", f"server {index}") for index in range(spare_servers())]
        return Client([Endpoint(index, *card) for index, card in enumerate(cards)], secret)

    count = count or int(os.environ.get("PACELINE_NUM_SERVERS", group.num_workers))
    if not count:
        raise InputError("dist_async needs at least one server. Raise -s.")
    own = [index for index in range(count) if group.ranks_of(index % group.num_workers)[0] == group.rank]
    ports = {index: addresses.free_port(group.address) for index in own}
    environment = json.loads(os.environ.get("PACELINE_SERVER_VARIABLES", "{}"))
    environment |= {"PACELINE_KEY": secret.hex(), "PACELINE_ADDRESS": group.address}
    processes = {
        index: Supervised(
            [sys.executable, "-P", "-m", "paceline.kv.server"],
            os.environ | environment | {"PACELINE_SERVER_PORT": str(port)},
            grace_s=0,
        )
        for index, port in ports.items()
    }
    announced: list[Any] = [[i, group.me.host, f"tcp://{group.address}:{port}"] for i, port in ports.items()]
    client = Client([Endpoint(*card) for card in sorted(sum(group.gather(announced), []))], secret)  # noqa: RUF017

    def watch(index: int) -> None:
        client.give_up(index, describe_exit(processes[index].wait()))

    for index in processes:
        threading.Thread(target=watch, args=(index,), daemon=True).start()
    atexit.register(_outlast_the_others, group)
    return client


def _outlast_the_others(group: Group) -> None:
    """A worker's servers end with it, so one that is done waits for those that still use them."""
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(LostContact):
            group.barrier()


def _agree_on_secret(group: Group) -> bytes:
    def require_key() -> None:
        if not wire.read_secret():
            raise InputError(
                "servers need a key that all hosts share. Put 32 random characters in a file, copy it to each "
                "host and name it in PACELINE_KEY_FILE; or use 'paceline launch', which does this."
            )

    if addresses.is_loopback(group.address) and not spare_servers():
        return bytes.fromhex(group.on_first(lambda: secrets.token_hex(32)))
    group.on_each(require_key)
    secret = wire.read_secret() or b""
    public = wire.key_pair(secret, "check")[0].hex()[:16]
    group.require_same({"the key's fingerprint": public}, "Give every host the same PACELINE_KEY_FILE.")
    return secret
