"""Runs one job on a fleet of agents: checks the hosts, starts the processes, and ends them together."""

import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import InputError, PacelineError
from paceline.launch import keeper
from paceline.launch.agreement import LINK_ADVICE, Wiring, version_conflicts, wire
from paceline.launch.callback import Port
from paceline.launch.fleet import Agent, Fleet, Stopped
from paceline.launch.job import Job
from paceline.launch.launchers import LAUNCHERS
from paceline.launch.launchers.ssh import explain
from paceline.launch.link import Message
from paceline.launch.output import Transcript, counted, notice
from paceline.launch.processes import Process, job_variables, list_processes, own_variables, start_request
from paceline.launch.supervise import describe_exit, exit_status, on_stop_signals
from paceline.launch.sync import sync_folder

# How a process fails when the real trouble is at a peer.
LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|DistNetworkError|ncclRemoteError|remote process exited"
    r"|Connection was likely closed|Broken pipe|lost contact with another process"
)
# A process that has raised closes its sockets well before it exits, so its peers may exit first.
WAIT_FOR_CAUSE_S = 3.0
STOP_TIMEOUT_S = keeper.GRACE_S + 2


@dataclass(frozen=True)
class Failure:
    headline: str
    details: str
    status: int

    def is_consequence(self) -> bool:
        # A worker whose own device process was killed has lost a peer too, but is the cause.
        return bool(LOST_A_PEER.search(self.details[-2000:])) and " was killed by " not in self.details


class Attempt:
    """One life of the job's processes. The agents outlast it."""

    def __init__(self, fleet: Fleet, log_dir: Path) -> None:
        self.fleet, self.processes = fleet, list_processes(fleet)
        self.running: set[Process] = set()
        self.transcripts = [
            Transcript(p.label, log_dir / f"{p.role}-{p.index}.log", self.reader_gone) for p in self.processes
        ]
        fleet.on_output = lambda m: self.transcripts[m["id"]].add(m["stream"], m["text"].encode("latin-1"))

    def reader_gone(self) -> None:
        self.fleet.interrupt(signal.SIGPIPE)

    def start(self, wiring: Wiring) -> None:
        job, shared = self.fleet.job, job_variables(self.fleet.job, wiring)
        for agent, address in wiring.addresses.items():
            own = [process for process in self.processes if process.agent is agent]
            environments = [shared | own_variables(job, process, address) for process in own]
            agent.send(start_request(job, own, environments, self.fleet.key_to_send))
        self.running = set(self.processes)

    def note(self, agent: Agent, message: Message) -> Failure | None:
        if message["type"] == "lost":
            lost = [
                process for process in self.processes if process.agent is agent and process in self.running
            ]
            self.running -= set(lost)
            if lost:
                return Failure(f"lost {', '.join(map(str, lost))}: {agent.problem}", explain(agent.said), 1)
        elif message["type"] == "exit":
            process, returncode = self.processes[message["id"]], message["returncode"]
            self.running.discard(process)
            if returncode:
                transcript = self.transcripts[process.id]
                details = "".join(f"\n  {line}" for line in transcript.last_words().splitlines())
                headline = f"{process} {describe_exit(returncode)}"
                return Failure(
                    headline, f"{details}\nIts whole output is in {transcript.path}", exit_status(returncode)
                )
        return None

    def watch(self) -> Failure | None:
        """Wait until the workers have finished, or for the first cause of a failure."""
        consequence, deadline = None, None
        while any(p.role == "worker" for p in self.running) and (event := self.fleet.next_event(deadline)):
            failure = self.note(*event)
            if failure and not failure.is_consequence():
                return failure
            if failure and not consequence:
                consequence, deadline = failure, time.monotonic() + WAIT_FOR_CAUSE_S
        return consequence

    def stop(self, signum: int, why: str | None = None) -> None:
        """End what still runs, and wait for its last output. A further signal ends the wait."""
        for agent in {process.agent for process in self.running}:
            agent.send({"type": "stop", "signum": signum})
        if why and self.running:
            notice(f"{why}; stopping the job")
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self.running:
            try:
                if not (event := self.fleet.next_event(deadline)):
                    return
                self.note(*event)
            except Stopped as stopped:
                if stopped.signum == signal.SIGINT:
                    return


def prepare(fleet: Fleet) -> Wiring:
    fleet.connect()
    if problems := fleet.problems():
        raise PacelineError(problems)
    fleet.show_login_output()
    agents = list(fleet.agents.values())
    if conflicts := version_conflicts(agents, fleet.job.version):
        raise InputError("\n".join(f"{agent.label}: {conflict}" for agent, conflict in conflicts.items()))
    wiring = wire(fleet, agents)
    if wiring.broken:
        raise PacelineError(
            "".join(f"{a.label}: {what}\n" for a, what in wiring.broken.items()) + LINK_ADVICE
        )
    return wiring


def run_job(job: Job, port: Port | None = None) -> int:
    """Run the job to its end. With `port`, someone else copies the folder and starts the agents."""
    if job.options.sync_dst_dir and not port:
        sync_folder(job)
    fleet = Fleet(job, LAUNCHERS[job.launcher](), port)
    with on_stop_signals(fleet.interrupt), fleet:
        wiring = prepare(fleet)
        attempt = Attempt(fleet, job.make_log_dir())
        workers, hosts = counted(len(job.roles()["worker"]), "worker"), counted(len(fleet.agents), "host")
        notice(f"starting {workers} on {hosts}, with logs in {job.log_dir}")
        attempt.start(wiring)
        try:
            failure = attempt.watch()
        except Stopped as stopped:
            attempt.stop(signal.SIGINT if stopped.signum == signal.SIGINT else signal.SIGTERM)
            raise
        attempt.stop(signal.SIGTERM, failure.headline if failure else None)
    if failure:
        error = PacelineError(failure.headline + failure.details)
        error.exit_status = failure.status
        raise error
    return 0
