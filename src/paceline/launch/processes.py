"""A job's processes, and the start request that each agent gets for its own."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.launch import machine, network
from paceline.launch.agreement import Wiring
from paceline.launch.fleet import Agent, Fleet
from paceline.launch.job import Job
from paceline.launch.link import Message


@dataclass(frozen=True)
class Process:
    id: int
    agent: Agent
    role: str
    index: int
    """Its worker's or server's number."""
    local_rank: int
    rank: int

    @property
    def label(self) -> str:
        return f"{self.agent.label}:{'' if self.role == 'worker' else self.role}{self.index}"

    def __str__(self) -> str:
        rank = f" (rank {self.rank})" if self.role == "worker" else ""
        return f"{self.role} {self.index}{rank} on {self.agent.label}"


def list_processes(fleet: Fleet) -> list[Process]:
    processes: list[Process] = []
    for role, hosts in fleet.job.roles().items():
        ranks = fleet.job.options.ranks_per_worker if role == "worker" else 1
        for index, host in enumerate(hosts):
            for local in range(ranks):
                processes.append(
                    Process(len(processes), fleet.agents[host], role, index, local, index * ranks + local)
                )
    return processes


def host_variables(agent: Agent) -> dict[str, str]:
    """The host's own GPUs: the hostfile's, else the launcher's if the agent is on the same machine."""
    gpus = agent.host.gpus
    if gpus is None and machine.GPU_VARIABLE in os.environ and not agent.facts["has_gpu_list"]:
        here = agent.facts["identity"] == machine.identity(network.ranked_addresses())
        gpus = os.environ[machine.GPU_VARIABLE] if here else None
    return {} if gpus is None else {machine.GPU_VARIABLE: gpus}


def job_variables(job: Job, wiring: Wiring) -> dict[str, str]:
    placement = job.placement()
    return {
        "MASTER_ADDR": next(iter(wiring.addresses.values())),
        "MASTER_PORT": str(wiring.master_port),
        "WORLD_SIZE": str(len(placement.workers) * job.options.ranks_per_worker),
        "PACELINE_NUM_WORKERS": str(len(placement.workers)),
        "PACELINE_NUM_SERVERS": str(len(placement.servers)),
        "PACELINE_JOB_NAME": job.name,
        **({"PACELINE_SPARE_SERVERS": str(len(placement.servers))} if job.roles()["server"] else {}),
        **({"PACELINE_ALLOW_PUBLIC_ADDRESS": "1"} if job.options.allow_public_address else {}),
    }


def own_variables(job: Job, process: Process, address: str) -> dict[str, str]:
    interface = process.agent.facts["addresses"][address]
    variables = {
        "PACELINE_HOST": process.agent.label,
        "PACELINE_ADDRESS": address,
        f"PACELINE_{process.role.upper()}": str(process.index),
        "GLOO_SOCKET_IFNAME": interface,
        # NCCL reads a bare name as a prefix, so that eth1 would allow eth10 too.
        "NCCL_SOCKET_IFNAME": interface if not ambiguous(interface, process.agent) else f"={interface}",
    }
    if process.role == "worker":
        variables |= {
            "RANK": str(process.rank),
            "GROUP_RANK": str(process.index),
            "LOCAL_RANK": str(process.local_rank),
            "LOCAL_WORLD_SIZE": str(job.options.ranks_per_worker),
        }
        if job.options.env_server and job.placement().folded:
            # For the servers that this worker may start itself.
            variables["PACELINE_SERVER_VARIABLES"] = json.dumps(job.variables["server"])
    return variables


def ambiguous(interface: str, agent: Agent) -> bool:
    return any(
        other != interface and other.startswith(interface) for other in agent.facts["addresses"].values()
    )


def start_request(
    job: Job, processes: Sequence[Process], environments: Sequence[dict[str, str]], key: str | None
) -> Message:
    """For one agent. A worker's ranks are one group, and share its GPUs. The user's variables win."""
    groups = list(dict.fromkeys((process.role, process.index) for process in processes))
    specs = [
        {
            "id": process.id,
            "role": process.role,
            "group": groups.index((process.role, process.index)),
            "command": job.commands[process.role],
            "environment": environment | host_variables(process.agent) | job.variables[process.role],
        }
        for process, environment in zip(processes, environments, strict=True)
    ]
    return {
        "type": "start",
        "defaults": job.defaults,
        "groups": len(groups),
        "processes": specs,
        "key": key,
        # Without restarts, a stopped process is the user's own business.
        "frozen_after_s": job.options.heartbeat_timeout if job.max_restarts else None,
    }
