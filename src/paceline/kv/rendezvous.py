"""The processes of a job meet at torch's store, and learn their ranks and each other's addresses."""

import dataclasses
import functools
import json
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from paceline import addresses
from paceline.errors import InputError
from paceline.kv import meeting
from paceline.kv.group import Group, Member, PeerLost
from paceline.kv.placement import Placement, read_placement
from paceline.launch.foreign import rank_environment


@functools.cache
def join() -> Group:
    """This process's one group. Every process of the job must call this."""
    os.environ.update(rank_environment(os.environ))
    place = read_placement()
    if place.alone:
        return Group(0, [Member(place.host, 0)])
    master = addresses.LOOPBACK if place.tasks == 1 else meeting.resolve(place.master)
    try:
        store = dist.PrefixStore(
            f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", _open_store(place, master)
        )
        cards = _exchange_cards(store, place, master)
    except dist.DistError as error:
        raise PeerLost(error) from None

    if place.local_tasks == place.tasks:
        address = addresses.LOOPBACK
    else:
        # On the master's host its name may lead to 127.0.1.1. The other hosts know better.
        if addresses.is_loopback(master):
            master = next((c["master"] for c in cards if not addresses.is_loopback(c["master"])), master)
        address = meeting.require_private(meeting.chosen_address() or addresses.address_towards(master))

    keys = [card["machine"] if card["worker"] is None else card["worker"] for card in cards]
    workers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    members = [Member(card["host"], workers[key]) for card, key in zip(cards, keys, strict=True)]
    rank = [(card["task"], card["device"]) for card in cards].index((place.task, place.device))
    return Group(rank, members, store, address)


def _open_store(place: Placement, master: str) -> dist.Store:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    timeout = timedelta(seconds=meeting.JOIN_TIMEOUT_S)
    if place.task == place.device == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # Left to itself, the store would listen on every interface.
        door = meeting.listen(master, place.port).detach()
        return dist.TCPStore(master, place.port, None, True, timeout, False, master_listen_fd=door)
    meeting.await_master(master, place.port)
    return dist.TCPStore(master, place.port, timeout=timeout)


def _exchange_cards(store: dist.Store, place: Placement, master: str) -> list[dict[str, Any]]:
    """Every process's placement and view of the master, in rank order."""
    wait = meeting.Wait()

    def fetch(key: str, what: str) -> Any:
        # The store's own wait can't be interrupted and doesn't say who is missing.
        while not store.check([key]):
            wait.pause(what)
        return json.loads(store.get(key))

    is_first = place.task == place.device == 0
    if is_first:
        store.set("tasks", str(place.tasks))
    if (tasks := fetch("tasks", "node 0")) != place.tasks:
        raise InputError(f"node 0 was started with -n {tasks}, and this one with -n {place.tasks}. Use one.")
    if store.add(f"taken/{place.task}/{place.device}", 1) > 1:
        raise InputError(f"two nodes were started as number {place.task}. Give each its own -nr.")
    card = dataclasses.asdict(place) | {"master": master, "machine": socket.gethostname()}
    store.set(f"card/{place.task}/{place.device}", json.dumps(card))
    if is_first:
        cards = []
        for task in range(place.tasks):
            first = fetch(f"card/{task}/0", f"node {task}")
            cards += [first, *(fetch(f"card/{task}/{i}", first["host"]) for i in range(1, first["devices"]))]
        store.set("cards", json.dumps(cards))
    return fetch("cards", "the other nodes")
