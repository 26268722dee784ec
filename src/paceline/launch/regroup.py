"""Which hosts a job goes on with, after some were lost or asked to leave."""

import dataclasses
import os
from collections.abc import Collection

from paceline.errors import PacelineError
from paceline.launch.fleet import Fleet
from paceline.launch.hosts import Host, read_hostfile
from paceline.launch.job import Job
from paceline.launch.output import notice
from paceline.launch.placement import Placement
from paceline.launch.sync import sync_folder


class Regrouping:
    def __init__(self, fleet: Fleet, can_add_hosts: bool) -> None:
        self._fleet = fleet
        # Only ssh can start an agent on a host that the job didn't begin with.
        self._can_add = can_add_hosts and fleet.job.launcher == "ssh"
        self._hostfile_time = self._hostfile_changed_at()
        self._given_up: set[Host] = set()

    def _hostfile_changed_at(self) -> int | None:
        path = self._fleet.job.options.hostfile
        return os.stat(path).st_mtime_ns if path and os.path.exists(path) else None

    def _listed(self) -> list[Host]:
        job = self._fleet.job
        if not self._can_add or job.options.hostfile is None:
            return job.hosts
        try:
            return read_hostfile(job.options.hostfile)
        except PacelineError as error:
            notice(f"{error}; keeping to the hosts that the job has")
            return job.hosts

    def regroup(self, leaving_workers: Collection[int]) -> None:
        """Give the fleet's job its new placement."""
        fleet, job, listed = self._fleet, self._fleet.job, self._listed()
        before = job.placement()
        # Trying a dead host costs a login's timeout, so that takes an edit of the hostfile since its loss.
        if (changed_at := self._hostfile_changed_at()) != self._hostfile_time:
            self._hostfile_time, self._given_up = changed_at, set()
        gone = {host for host in job.busy_hosts() if fleet.agents[host].problem or host not in listed}
        workers = [h for n, h in enumerate(before.workers) if h not in gone and n not in leaving_workers]
        self._given_up |= set(before.workers) - set(workers) | gone
        servers = [host for host in job.roles()["server"] if host not in gone]

        free = [host for host in listed if host not in {*workers, *servers, *self._given_up}]
        missing = job.options.num_workers - len(workers) if job.options.num_workers else len(free)
        if self._can_add and (joining := free[:missing]):
            workers += self._add(joining)
        count = len(workers) if job.options.num_servers is None else job.options.num_servers
        folded = [workers[n % len(workers)] for n in range(count if workers else 0)]
        fleet.job = dataclasses.replace(job, placed=Placement(workers, servers or folded, folded=not servers))

    def _add(self, hosts: list[Host]) -> list[Host]:
        joined = []
        for host in hosts if self._fleet.job.options.sync_dst_dir else ():
            try:
                sync_folder(_on(self._fleet.job, [host]))
            except PacelineError as error:
                notice(str(error))
                self._given_up.add(host)
        hosts = [host for host in hosts if host not in self._given_up]
        for host, agent in self._fleet.add(_on(self._fleet.job, hosts)).items():
            if agent.problem:
                notice(f"{agent.label} can't join: {agent.problem}")
                self._given_up.add(host)
            else:
                joined.append(host)
        return joined


def _on(job: Job, hosts: list[Host]) -> Job:
    return dataclasses.replace(job, placed=Placement(hosts, [], folded=True))
