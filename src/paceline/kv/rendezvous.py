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
        name, cards = _exchange_cards(store, place, master)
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
    return Group(rank, members, store, address, name)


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
    return dist.PrefixStore("paceline", store)


def fetch(store: dist.Store, key: str, what: str) -> Any:
    """The JSON value that `what` will put there. The store's own wait can't be interrupted or say for whom."""
    wait = meeting.Wait()
    while not store.check([key]):
        wait.pause(what)
    return json.loads(store.get(key))


def _exchange_cards(store: dist.Store, place: Placement, master: str) -> tuple[str, list[dict[str, Any]]]:
    """This meeting's name, and every process's placement and view of the master, in rank order.

    torchrun keeps its store through restarts, so each meeting has a new name, and an old one may still show.
    """
    own = dataclasses.asdict(place) | {
        "master": master,
        "machine": socket.gethostname(),
        "id": os.urandom(8).hex(),
    }
    is_first, wait, joined = place.task == place.device == 0, meeting.Wait(), None
    if is_first:
        store.set("meeting", json.dumps([own["id"], place.tasks]))
    while True:
        name, tasks = fetch(store, "meeting", "node 0")
        if name != joined:
            joined, key = name, f"{name}/card/{place.task}/{place.device}"
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                _require_own_place(store, key, place, tasks)
            store.set(key, json.dumps(own))
        if is_first:
            cards = []
            for task in range(place.tasks):
                first = fetch(store, f"{name}/card/{task}/0", f"node {task}")
                others = (
                    fetch(store, f"{name}/card/{task}/{i}", first["host"]) for i in range(1, first["devices"])
                )
                cards += [first, *others]
            store.set(f"{name}/cards", json.dumps(cards))
        if store.check([f"{name}/cards"]) and own in (cards := json.loads(store.get(f"{name}/cards"))):
            return name, cards
        wait.pause("the other nodes")


def _require_own_place(store: dist.Store, key: str, place: Placement, tasks: int) -> None:
    if tasks != place.tasks:
        raise InputError(f"node 0 was started with -n {tasks}, and this one with -n {place.tasks}. Use one.")
    if store.add(f"{key}/taken", 1) > 1:
        raise InputError(f"two nodes were started as number {place.task}. Give each its own -nr.")
