"""What the hosts must agree on before a job starts: their versions, and the network between them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from paceline.addresses import LOOPBACK, is_public
from paceline.config.launch import HostOptions
from paceline.errors import InputError, PacelineError
from paceline.launch.fleet import Agent, Fleet
from paceline.launch.network import outward_addresses

LINK_ADVICE = (
    "If a firewall is in the way, open it between the hosts (--port-range says which ports Paceline"
    " may use). If the hosts share another network, name it with --interface."
)
PUBLIC_ADVICE = (
    "PyTorch's connections have no authentication or encryption: put the hosts on a private network, or"
    " behind a firewall and give --allow-public-address."
)


def version_conflicts(agents: Sequence[Agent], version: str) -> dict[Agent, str]:
    """Paceline must be the launcher's. Python and torch need only match among the hosts."""
    conflicts = {}
    for agent in agents:
        wanted = {name: (v, agents[0].label) for name, v in agents[0].facts["versions"].items()}
        for name, (expected, owner) in (wanted | {"Paceline": (version, "the launching machine")}).items():
            if (found := agent.facts["versions"].get(name)) != expected:
                conflicts[agent] = (
                    f"it has {name} {found}, but {owner} has {expected}."
                    " Install the same version, or name another interpreter with --python."
                )
    return conflicts


@dataclass(frozen=True)
class Wiring:
    addresses: dict[Agent, str]
    """Each host's address for the job. The first is MASTER_ADDR."""
    master_port: int
    broken: dict[Agent, str]
    """The hosts that failed to reach a peer, each with a sentence that says which."""


def candidates(agent: Agent, options: HostOptions) -> list[str]:
    found = outward_addresses(agent.label, agent.facts["addresses"], options.interface)
    allowed = [address for address in found if options.allow_public_address or not is_public(address)]
    if not found:
        raise PacelineError(f"{agent.label} has no IPv4 address but loopback, so no other host can reach it")
    if not allowed:
        raise InputError(f"{agent.label} has only public addresses ({', '.join(found)}). {PUBLIC_ADVICE}")
    return allowed


def wire(fleet: Fleet, agents: Sequence[Agent], every_pair: bool = False) -> Wiring:
    """Find an address of the first host that all can reach, then test the addresses that this implies."""
    options, master, others = fleet.job.options, agents[0], agents[1:]
    if len({agent.facts["identity"] for agent in agents}) == 1 and options.interface is None:
        offered = {agent: [LOOPBACK] for agent in agents}
    else:
        offered = {agent: candidates(agent, options) for agent in agents}
    beacons = fleet.ask(
        {a: {"type": "listen", "addresses": offered[a], "ports": options.port_range} for a in agents}
    )

    def probe(calls: dict[Agent, list[tuple[Agent, str]]], patient: bool) -> dict[Agent, list[str | None]]:
        def request(targets: Iterable[tuple[Agent, str]]) -> dict[str, object]:
            listed = [(address, beacons[peer]["port"], beacons[peer]["token"]) for peer, address in targets]
            return {"type": "probe", "targets": listed, "patient": patient}

        replies = fleet.ask({agent: request(targets) for agent, targets in calls.items()})
        return {agent: reply["sources"] for agent, reply in replies.items()}

    for patient in (False, True):
        sources = probe({agent: [(master, a) for a in offered[master]] for agent in others}, patient)
        reach = [
            sum(bool(found[index]) for found in sources.values()) for index in range(len(offered[master]))
        ]
        # Only a host that cut its wait short can do better on a second try.
        if max(reach) == len(others) or not all(map(any, sources.values())):
            break
    best = reach.index(max(reach))
    addresses, broken = {master: offered[master][best]}, {}
    for agent in others:
        if source := sources[agent][best]:
            addresses[agent] = source if source in offered[agent] else offered[agent][0]
        else:
            tried = addresses[master] if any(sources[agent]) else ", ".join(offered[master])
            broken[agent] = f"it can't reach {master.label} at {tried}, port {beacons[master]['port']}"
            if not options.allow_public_address and any(map(is_public, master.facts["addresses"])):
                broken[agent] += " (its public addresses need --allow-public-address)"
    # A ring shows that each host accepts calls, at a cost that doesn't grow with the square of the job.
    ring = list(addresses)
    peers = {
        a: [p for p in (ring if every_pair else [ring[i - 1]]) if p is not a] for i, a in enumerate(ring)
    }
    results = probe(
        {agent: [(peer, addresses[peer]) for peer in peers[agent]] for agent in ring}, patient=True
    )
    for agent in ring:
        missed = [peer for peer, source in zip(peers[agent], results[agent], strict=True) if not source]
        if missed:
            listed = "; ".join(f"{p.label} at {addresses[p]}, port {beacons[p]['port']}" for p in missed)
            broken[agent] = f"it can't reach {listed}"
    return Wiring(addresses, beacons[master]["port"], broken)
