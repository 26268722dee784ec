"""The scheduler's side of the agents: starting them, hearing from them, and noticing their loss."""

import collections
import contextlib
import functools
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO

from paceline.addresses import LOOPBACK
from paceline.errors import PacelineError
from paceline.launch import network
from paceline.launch.callback import Port, new_key
from paceline.launch.hosts import Host
from paceline.launch.job import Job
from paceline.launch.launchers.base import Launcher, Start
from paceline.launch.launchers.ssh import explain, was_too_busy
from paceline.launch.link import GREETING, Link, Message
from paceline.launch.output import emit
from paceline.launch.tether import Helpers, allow_open_files

TICK_S = 0.25
LOGIN_ATTEMPTS = 8
FILES_PER_HOST = 6
# After one host has failed to start, how long to wait for others that fail too.
GATHER_S = 1.0
FAREWELL_S = 3.0


class Stopped(PacelineError):
    def __init__(self, signum: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signum).name}")
        self.signum, self.exit_status = signum, 128 + signum


@dataclass(eq=False)
class Agent:
    host: Host
    label: str
    link: Link | None = None
    facts: Message = field(default_factory=dict)
    problem: str | None = None
    """Why the agent didn't start, or was lost."""
    said: collections.deque[str] = field(default_factory=collections.deque)
    """The last lines of the command that started it."""

    def send(self, message: Message | None) -> None:
        if self.link:
            self.link.send(message)


def open_port(job: Job, one_host: bool) -> Port:
    outward = (
        []
        if one_host
        else network.outward_addresses("this host", network.ranked_addresses(), job.options.interface)
    )
    return Port([*outward, LOOPBACK] if LOOPBACK not in outward else outward, job.options.port_range)


class Fleet:
    """An agent on each of the job's hosts. Leaving the `with` block ends them, and all they started."""

    def __init__(self, job: Job, launcher: Launcher, port: Port | None = None) -> None:
        """With `port`, someone else has its ticket and starts the agents."""
        self.job, self._launcher, self._port = job, launcher, port
        hosts = job.busy_hosts()
        names = collections.Counter(host.name for host in hosts)
        self.agents = {
            host: Agent(host, host.name if names[host.name] == 1 else host.login) for host in hosts
        }
        self.on_output: Callable[[Message], object] = lambda message: None
        # (None, message) is a signal. SimpleQueue.put is safe in a signal handler.
        self._events: queue.SimpleQueue[tuple[Agent | None, Message]] = queue.SimpleQueue()
        self._cleanup = contextlib.ExitStack()
        self._seating = threading.Lock()
        self._commands: list[subprocess.Popen[bytes]] = []
        self._closing = threading.Event()
        self._listened_at = 0.0

    def __enter__(self) -> "Fleet":
        allow_open_files(FILES_PER_HOST * len(self.agents) + 256)
        self._helpers = self._cleanup.enter_context(Helpers())
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for agent in self.agents.values():
            agent.send(None)
        # srun, mpirun and YARN count the job as a success only if they see their agents leave.
        if all(agent.facts and not agent.problem for agent in self.agents.values()):
            deadline = time.monotonic() + FAREWELL_S
            for command in self._commands:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    command.wait(deadline - time.monotonic())
        self._cleanup.close()

    @functools.cached_property
    def key_to_send(self) -> str | None:
        """The servers' key for agents on pipes. Agents that call back derive it from their ticket."""
        return None if self._port else new_key()

    def interrupt(self, signum: int) -> None:
        self._events.put((None, {"type": "signal", "signum": signum}))

    def connect(self, patient: bool = False) -> None:
        """Start the agents, and wait until each has `facts` or a `problem`. Only `patient` outwaits a problem."""
        starts = [] if self._port else self._launcher.starts(self.job)
        ticket: Mapping[str, str] = {}
        if not self._port and not all(start.piped for start in starts):
            self._port = open_port(self.job, all(host.is_this_machine() for host in self.agents))
            ticket = self._launcher.deliver(self.job, self._port.ticket, self._cleanup)
        if self._port:
            self._cleanup.callback(self._port.close)
            self._port.serve(self.job.options.heartbeat_timeout, self._read)
        self._start(starts, ticket, patient)

    def add(self, job: Job) -> dict[Host, Agent]:
        """New agents on the hosts of `job`, over pipes. Each comes back with `facts` or a `problem`."""
        for host in self.agents.keys() & job.busy_hosts():
            self.agents[host].problem = "replaced"
            self.agents[host].send(None)
        added = {host: Agent(host, host.name) for host in job.busy_hosts()}
        self.agents |= added
        self._start(self._launcher.starts(job), {}, patient=True)
        return added

    def _start(self, starts: list[Start], ticket: Mapping[str, str], patient: bool) -> None:
        for start in starts:
            threading.Thread(target=self._run, args=(start, ticket), daemon=True).start()
        timeout_s = self.job.options.start_timeout or self._launcher.start_timeout_s
        deadline = time.monotonic() + timeout_s
        while waiting := [agent for agent in self.agents.values() if not agent.facts and not agent.problem]:
            event = self.next_event(deadline)
            if event and event[0].problem and not patient:
                deadline = min(deadline, time.monotonic() + GATHER_S)
            if event:
                continue
            if patient or not self.problems():
                for agent in waiting:
                    agent.problem = f"no answer within {timeout_s:g} s (--start-timeout){explain(agent.said)}"
            return

    def problems(self) -> str:
        """A paragraph per kind of trouble, with the hosts that have it."""
        hosts = collections.defaultdict(list)
        for agent in self.agents.values():
            if agent.problem:
                hosts[agent.problem].append(agent.label)
        return "\n".join(f"{', '.join(labels)}: {problem}" for problem, labels in hosts.items())

    def next_event(self, deadline: float | None = None) -> tuple[Agent, Message] | None:
        """The next message from an agent, or None at the deadline. An agent's loss is a message too."""
        while True:
            left = TICK_S if deadline is None else max(0, min(TICK_S, deadline - time.monotonic()))
            if time.monotonic() > self._listened_at + TICK_S:
                self._notice_silence()
            try:
                agent, message = self._events.get(timeout=left)
            except queue.Empty:
                if left < TICK_S and self._events.empty():
                    return None
                continue
            if agent is None:
                raise Stopped(message["signum"])
            if agent.problem:
                continue
            if message["type"] == "lost":
                agent.problem = message["reason"]
                agent.send(None)
            elif message["type"] == "hello":
                agent.facts = message
            return agent, message

    def _notice_silence(self) -> None:
        self._listened_at = time.monotonic()
        for agent in self.agents.values():
            if agent.link and not agent.problem and agent.link.is_silent():
                seconds = self.job.options.heartbeat_timeout
                self._lose(agent, f"silent for {seconds:g} s: it is down, frozen or cut off")

    def ask(self, requests: Mapping[Agent, Message]) -> dict[Agent, Message]:
        """Each agent's reply. The heartbeats are the deadline."""
        for agent, request in requests.items():
            agent.send(request)
        replies: dict[Agent, Message] = {}
        while len(replies) < len(requests):
            if lost := next((agent for agent in requests if agent.problem), None):
                raise PacelineError(f"{lost.label}: {lost.problem}")
            if (event := self.next_event()) and event[1]["type"] == "reply":
                replies[event[0]] = event[1]
        return replies

    def _lose(self, agent: Agent, reason: str) -> None:
        self._events.put((agent, {"type": "lost", "reason": reason}))

    def _run(self, start: Start, ticket: Mapping[str, str]) -> None:
        agents = [self.agents[host] for host in start.hosts]
        for attempt in range(LOGIN_ATTEMPTS):
            said: collections.deque[str] = collections.deque(maxlen=15)
            for agent in agents:
                agent.said = said
            try:
                status = self._run_once(start, ticket, agents)
            except PacelineError as error:
                reason = str(error)
                break
            reason = f"could not start ({start.command[0]} exited with status {status}){explain(said)}"
            if not start.piped or not was_too_busy(reason) or self._closing.wait(0.25 * (attempt + 1)):
                break
        for agent in agents:
            # The loss of an agent that has a link is noticed there, after its last messages.
            if not agent.link:
                self._lose(agent, reason)

    def _run_once(self, start: Start, ticket: Mapping[str, str], agents: list[Agent]) -> int:
        pipe = subprocess.PIPE
        errors = pipe if start.piped else subprocess.STDOUT
        command = self._helpers.start(
            start.command, {**start.environment, **ticket}, stdin=pipe, stdout=pipe, stderr=errors
        )
        self._commands.append(command)
        assert command.stdin and command.stdout
        with contextlib.suppress(OSError):
            command.stdin.write(start.script.encode(errors="surrogateescape"))
            command.stdin.flush() if start.piped else command.stdin.close()
        overhear = threading.Thread(
            target=self._overhear, args=(command.stderr or command.stdout, agents[0].said), daemon=True
        )
        overhear.start()
        # Anything before the greeting comes from the login's start-up files.
        if start.piped and GREETING in command.stdout:
            self._read(Link(command.stdout, command.stdin, self.job.options.heartbeat_timeout), agents[0])
        status = command.wait()
        overhear.join(TICK_S)
        return status

    def _overhear(self, pipe: IO[bytes], said: collections.deque[str]) -> None:
        for line in pipe:
            if text := line.decode(errors="replace").rstrip():
                said.append(text)
                self._launcher.overhear(text, self._cleanup)

    def _seat(self, hello: Message, link: Link) -> Agent | None:
        """The host that a caller stands for: by number, by name, or the next one if any will do."""
        with self._seating:
            for number, agent in enumerate(self.agents.values()):
                if not agent.link and hello["slot"] in (f"@{number}", agent.host.name, "@any"):
                    agent.link = link
                    agent.label = hello["hostname"] if hello["slot"] == "@any" else agent.label
                    return agent
        return None

    def _read(self, link: Link, agent: Agent | None = None) -> None:
        message = link.receive()
        if message and agent:
            agent.link = link
        elif message:
            agent = self._seat(message, link)
        if not message or not agent or self._closing.is_set():
            link.send(None)
            return
        while message:
            # Output is printed from here, so that a slow reader holds back the worker, not the scheduler.
            self.on_output(message) if message["type"] == "output" else self._events.put((agent, message))
            message = link.receive()
        self._lose(agent, "its agent died or the connection to it broke")

    def show_login_output(self) -> None:
        """Print what --setup and the logins said, which until now was kept in case they failed."""
        if self._launcher.quiet:
            shared = collections.Counter(id(agent.said) for agent in self.agents.values())
            for agent in {id(agent.said): agent for agent in self.agents.values()}.values():
                label = agent.label if shared[id(agent.said)] == 1 else self.job.launcher
                emit(2, "".join(f"[{label}] {line}\n" for line in list(agent.said)).encode())
                agent.said.clear()
