"""Which host runs which worker and server."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline.launch.hosts import Host


@dataclass(frozen=True)
class Placement:
    workers: list[Host]
    servers: list[Host]
    folded: bool
    """The servers share the workers' hosts, so the workers do their work and no server process runs."""


def deal(hosts: Sequence[Host]) -> Iterator[Host]:
    """Hosts in turn, passing over those whose slots are full; when all are, from the start again."""
    while True:
        for filled in range(max(host.slots for host in hosts)):
            yield from (host for host in hosts if host.slots > filled)


def place(hosts: Sequence[Host], num_workers: int | None, num_servers: int | None) -> Placement:
    workers = list(itertools.islice(deal(hosts), num_workers or len(hosts)))
    spare = hosts[len(workers) :]
    count = len(workers) if num_servers is None else num_servers
    servers = list(itertools.islice(deal(spare) if spare else itertools.cycle(workers), count))
    return Placement(workers, servers, folded=not spare)
