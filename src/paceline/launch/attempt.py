"""One life of a job's processes, from their start to the last exit. The agents outlast it."""

import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import LostContact, Paused
from paceline.launch import keeper
from paceline.launch.agreement import Wiring
from paceline.launch.fleet import Agent, Fleet, Stopped
from paceline.launch.launchers.ssh import explain
from paceline.launch.link import Message
from paceline.launch.output import Transcript, notice
from paceline.launch.processes import Process, job_variables, list_processes, own_variables, start_request
from paceline.launch.supervise import describe_exit, exit_status

# How a process fails when the real trouble is at a peer.
LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|DistNetworkError|ncclRemoteError|remote process exited"
    r"|Connection was likely closed|Broken pipe|lost contact with another process|has died or can't be reached"
)
# A process that has raised closes its sockets well before it exits, so its peers may exit first.
WAIT_FOR_CAUSE_S = 3.0
KILL_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Failure:
    headline: str
    details: str
    status: int

    def is_consequence(self) -> bool:
        # A worker whose own device process was killed or has stalled has lost a peer too, but is the cause.
        is_cause = " was killed by " in self.details or " made no progress " in self.details
        return bool(LOST_A_PEER.search(self.details[-2000:])) and not is_cause


class Attempt:
    def __init__(self, fleet: Fleet, log_dir: Path) -> None:
        self.fleet, self.processes = fleet, list_processes(fleet)
        self.running: set[Process] = set()
        self.statuses: dict[Process, int] = {}
        # The last value of each kind of note, by process.
        self.notes: dict[str, dict[Process, Any]] = {"busy": {}, "stopping": {}, "progress": {}}
        self.leaving: set[Agent] = set()
        self._busy_at = 0.0
        self.transcripts = [
            Transcript(p.label, log_dir / f"{p.role}-{p.index}.log", self.reader_gone) for p in self.processes
        ]
        fleet.on_output = lambda m: self.transcripts[m["id"]].add(m["stream"], m["text"].encode("latin-1"))

    def reader_gone(self) -> None:
        self.fleet.interrupt(signal.SIGPIPE)

    def start(self, wiring: Wiring, restarts: int, deadline: float | None) -> None:
        job = self.fleet.job
        shared = job_variables(job, wiring) | {"PACELINE_RESTARTS": str(restarts)}
        # Hosts' clocks may differ, so each is told how long is left.
        left = {"seconds_left": deadline and deadline - time.time()}
        for agent, address in wiring.addresses.items():
            own = [process for process in self.processes if process.agent is agent]
            environments = [shared | own_variables(job, process, address) for process in own]
            agent.send(start_request(job, own, environments, self.fleet.key_to_send) | left)
        self.running = set(self.processes)

    @property
    def has_paused(self) -> bool:
        """Whether the workers have saved and stopped. One that did so shows that all got that far."""
        return Paused.exit_status in self.statuses.values() and any(self.notes.values())

    def note(self, agent: Agent, message: Message) -> Failure | None:
        if message["type"] == "lost":
            lost = [
                process for process in self.processes if process.agent is agent and process in self.running
            ]
            self.running -= set(lost)
            if lost:
                headline = f"lost {', '.join(map(str, lost))}: {agent.problem}"
                return Failure(headline, explain(agent.said), LostContact.exit_status)
        elif message["type"] == "leaving":
            self.leaving.add(agent)
        elif message["type"] == "note" and message["name"] in self.notes:
            self.notes[message["name"]][self.processes[message["id"]]] = message["value"]
            self._busy_at = time.monotonic()
        elif message["type"] == "frozen":
            seconds = self.fleet.job.options.heartbeat_timeout
            return Failure(
                f"{self.processes[message['id']]} has been frozen for {seconds:g} s",
                "",
                LostContact.exit_status,
            )
        elif message["type"] == "exit":
            process, returncode = self.processes[message["id"]], message["returncode"]
            self.running.discard(process)
            self.statuses[process] = returncode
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

    def stop(self, signum: int, why: str | None = None) -> Stopped | None:
        """Signal what still runs, and kill it after a grace that a save in progress prolongs.

        A further Ctrl-C ends the grace. Returns a signal that came meanwhile.
        """
        if why and self.running:
            notice(f"{why}; stopping the job")
        self._busy_at = time.monotonic()
        # Servers must outlive the workers' save.
        self._send({"type": "signal", "signum": signum, "role": "worker"})
        stopped = self._wait(lambda: self._busy_at + keeper.GRACE_S, "worker")
        return self.kill() or stopped

    def kill(self) -> Stopped | None:
        self._send({"type": "kill"})
        deadline = time.monotonic() + KILL_TIMEOUT_S
        stopped = self._wait(lambda: deadline)
        for process in self.running:
            process.agent.problem = process.agent.problem or "its processes could not be ended"
        return stopped

    def _send(self, message: Message) -> None:
        for agent in {process.agent for process in self.running}:
            agent.send(message)

    def _wait(self, deadline: Callable[[], float], role: str | None = None) -> Stopped | None:
        stopped = None
        while any(role in (None, process.role) for process in self.running):
            try:
                if not (event := self.fleet.next_event(deadline())):
                    break
                self.note(*event)
            except Stopped as signalled:
                stopped = signalled
                if stopped.signum == signal.SIGINT:
                    break
        return stopped
