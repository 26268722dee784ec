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
    # The servers on spare hosts announce themselves in the store, so even one process needs it then.
    if place.alone and "PACELINE_SPARE_SERVERS" not in os.environ:
        return Group.alone(place.host)
    master = meeting.resolve(place.master)
    try:
        is_host = place.task == place.device == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = open_store(master, place.port, is_host)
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


def open_store(master: str, port: int, is_host: bool) -> dist.Store:
    timeout = timedelta(seconds=meeting.JOIN_TIMEOUT_S)
    # A script that has set up torch.distributed for itself already serves a store on that port.
    if is_host and not dist.is_initialized():
        # Left to itself, the store would listen on every interface.
        door = meeting.listen(master, port).detach()
        store = dist.TCPStore(master, port, None, True, timeout, False, master_listen_fd=door)
    else:
        meeting.await_master(master, port)
        store = dist.TCPStore(master, port, timeout=timeout)
    return dist.PrefixStore(f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def fetch(store: dist.Store, key: str, what: str) -> Any:
    """The JSON value that `what` will put there. The store's own wait can't be interrupted or say for whom."""
    wait = meeting.Wait()
    while not store.check([key]):
        wait.pause(what)
    return json.loads(store.get(key))


def _exchange_cards(store: dist.Store, place: Placement, master: str) -> list[dict[str, Any]]:
    """Every process's placement and view of the master, in rank order."""
    is_first = place.task == place.device == 0
    if is_first:
        store.set("tasks", str(place.tasks))
    if (tasks := fetch(store, "tasks", "node 0")) != place.tasks:
        raise InputError(f"node 0 was started with -n {tasks}, and this one with -n {place.tasks}. Use one.")
    if store.add(f"taken/{place.task}/{place.device}", 1) > 1:
        raise InputError(f"two nodes were started as number {place.task}. Give each its own -nr.")
    card = dataclasses.asdict(place) | {"master": master, "machine": socket.gethostname()}
    store.set(f"card/{place.task}/{place.device}", json.dumps(card))
    if is_first:
        cards = []
        for task in range(place.tasks):
            first = fetch(store, f"card/{task}/0", f"node {task}")
            cards += [
                first,
                *(fetch(store, f"card/{task}/{i}", first["host"]) for i in range(1, first["devices"])),
            ]
        store.set("cards", json.dumps(cards))
    return fetch(store, "cards", "the other nodes")
