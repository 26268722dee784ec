"""One per host: starts the host's processes for the scheduler, and ends them when it loses the scheduler.

Usage: python -m paceline.launch.agent HEARTBEAT_TIMEOUT [SLOT [detach]]

With a SLOT, which tells the scheduler which host this is, the agent calls back with the ticket in its
environment. Without one it talks over standard input and output. Its imports are kept light.
"""

import binascii
import contextlib
import os
import queue
import re
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO

from paceline.errors import PacelineError
from paceline.launch import keeper, machine, network
from paceline.launch.frost import Frost
from paceline.launch.link import GREETING, Link, Message
from paceline.launch.notes import Letterbox
from paceline.launch.supervise import Supervised, go_to_background, on_stop_signals

MAX_LINE_BYTES = 1 << 20
FETCH_BYTES = 8 << 20
TICK_S = 0.25


def resolve(command: list[str]) -> list[str]:
    """The words to execute. Paceline and its modules run in this interpreter; one word is shell code."""
    if command[0] == "paceline" or command[0].startswith("paceline."):
        return [sys.executable, "-P", "-m", *command]
    if len(command) == 1:
        if sys.platform == "win32":
            return ["cmd", "/c", *command]
        # Debian's bash would read ~/.bashrc again below sshd, and undo --env and --setup.
        return ["bash", "--norc", "-c", *command] if shutil.which("bash") else ["sh", "-c", *command]
    return ["env", *command] if re.match(r"\w+=", command[0]) else command


def host_environment(defaults: Mapping[str, str]) -> dict[str, str]:
    environment = {"PYTHONUNBUFFERED": "1", **defaults, **os.environ}
    # So that `python` and `paceline` in the command are this interpreter's, as in an activated environment.
    scripts, path = os.path.dirname(sys.executable), environment.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        environment["PATH"] = scripts + os.pathsep + path
    return environment


class Agent:
    def __init__(self, link: Link, key: str | None) -> None:
        self.link, self.key = link, key
        self.beacon: network.Beacon | None = None
        self.processes: list[tuple[Supervised, threading.Thread]] = []
        self.specs: list[Message] = []
        self.letterbox = Letterbox(self.deliver)
        self.can_save = False
        self.frost: Frost | None = None
        self.inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def run(self, slot: str) -> None:
        addresses = network.ranked_addresses()
        facts = {
            "python": sys.executable,
            "hostname": socket.gethostname(),
            "identity": machine.identity(addresses),
            "addresses": addresses,
            "has_gpu_list": machine.GPU_VARIABLE in os.environ,
        }
        self.link.send({"type": "hello", "slot": slot, "versions": machine.versions(), **facts})
        threading.Thread(target=self.read, daemon=True).start()
        handlers = {
            "listen": self.listen,
            "probe": self.probe,
            "start": self.start,
            "signal": self.pass_signal,
            "kill": self.kill,
            "fetch": self.fetch,
        }
        with on_stop_signals(lambda signum: self.inbox.put({"type": "signalled", "signum": signum})):
            while not self.link.is_silent():
                self.look_around()
                try:
                    message = self.inbox.get(timeout=TICK_S)
                except queue.Empty:
                    continue
                if message is None or (message["type"] == "signalled" and not self.leave(message["signum"])):
                    break
                try:
                    if message["type"] in handlers:
                        handlers[message["type"]](message)
                except (PacelineError, OSError) as error:
                    self.link.send({"type": "lost", "reason": str(error)})
            for process, _ in self.processes:
                process.stop()
            for process, _ in self.processes:
                process.wait()
            for _, watcher in self.processes:
                watcher.join(TICK_S)
            self.link.send(None).wait(TICK_S)

    def read(self) -> None:
        while message := self.link.receive():
            self.inbox.put(message)
        self.inbox.put(None)

    def listen(self, request: Message) -> None:
        self.beacon = network.Beacon(request["addresses"], request["ports"])
        self.link.send({"type": "reply", "port": self.beacon.listening.port, "token": self.beacon.token})

    def probe(self, request: Message) -> None:
        self.link.send({"type": "reply", "sources": network.probe(request["targets"], request["patient"])})

    def start(self, request: Message) -> None:
        """Start processes of any role. Those of one `group`, a worker's ranks, share GPUs and cores."""
        if self.beacon:
            self.beacon.listening.close()
        base = host_environment(request["defaults"])
        groups, specs = request["groups"], request["processes"]
        self.processes, self.specs, self.can_save = [], specs, False
        self.frost = Frost(request["frozen_after_s"]) if request["frozen_after_s"] else None
        if request.get("seconds_left"):
            base["PACELINE_DEADLINE"] = str(time.time() + request["seconds_left"])
        for position, spec in enumerate(specs):
            environment = base | spec["environment"] | self.letterbox.admit(spec["id"])
            if len(specs) > 1:
                cores = len(machine.share(machine.count_cores(), len(specs), position))
                environment["PACELINE_CORES"] = str(cores)
                environment.setdefault("OMP_NUM_THREADS", str(cores))
            if groups > 1 and (gpus := machine.visible_gpus(environment)):
                mine = machine.share(len(gpus), groups, spec["group"])
                environment[machine.GPU_VARIABLE] = ",".join(gpus[index] for index in mine)
            secrets = {"PACELINE_KEY_FILE": self.key or request["key"]}
            process = Supervised(resolve(spec["command"]), environment, capture=True, secrets=secrets)
            watcher = threading.Thread(target=self.watch, args=(spec["id"], process), daemon=True)
            self.processes.append((process, watcher))
            watcher.start()

    def pass_signal(self, request: Message) -> None:
        for (process, _), spec in zip(self.processes, self.specs, strict=True):
            if spec["role"] == request["role"]:
                process.send_signal(request["signum"])

    def kill(self, _: Message) -> None:
        for process, _watcher in self.processes:
            process.kill()

    def leave(self, signum: int) -> bool:
        """This agent was signalled. Returns whether it stays until its workers have saved."""
        self.look_around()
        if not self.can_save:
            self.link.send({"type": "lost", "reason": f"its agent got {signal.Signals(signum).name}"})
            return False
        self.link.send({"type": "leaving"})
        self.pass_signal({"role": "worker", "signum": signal.SIGTERM})
        return True

    def deliver(self, process: int, name: str, value: object) -> None:
        self.can_save |= name == "saves"
        self.link.send({"type": "note", "id": process, "name": name, "value": value})

    def look_around(self) -> None:
        self.letterbox.empty()
        if self.frost:
            for position in self.frost.find([process.pid for process, _ in self.processes]):
                self.link.send({"type": "frozen", "id": self.specs[position]["id"]})

    def fetch(self, request: Message) -> None:
        """The files below a folder, or a piece of a file."""
        reply: Message = {"type": "reply"}
        try:
            if os.path.isdir(path := request["path"]):
                reply["names"] = [
                    os.path.relpath(os.path.join(folder, name), path).replace(os.sep, "/")
                    for folder, _, names in os.walk(path)
                    for name in names
                ]
            else:
                with open(path, "rb") as file:
                    file.seek(request["offset"])
                    reply["data"] = binascii.b2a_base64(file.read(FETCH_BYTES)).decode()
        except OSError as error:
            reply["error"] = str(error)
        self.link.send(reply)

    def watch(self, name: int, process: Supervised) -> None:
        streams = enumerate((process.stdout, process.stderr), 1)
        pumps = [threading.Thread(target=self.pump, args=(name, *stream), daemon=True) for stream in streams]
        for pump in pumps:
            pump.start()
        returncode = process.wait()
        # Only where the keeper couldn't do its work can a stray process still hold the pipes open.
        swept = sys.platform == "linux" and returncode != -signal.SIGKILL
        for pump in pumps:
            pump.join(None if swept else keeper.LEFTOVER_GRACE_S)
        self.letterbox.empty()
        self.link.send({"type": "exit", "id": name, "returncode": returncode})

    def pump(self, name: int, stream: int, pipe: IO[bytes]) -> None:
        """Pass on whole lines. Waiting for each batch to leave holds back a process that prints too fast."""
        pending, chunk = b"", b"."
        while chunk:
            chunk = os.read(pipe.fileno(), 1 << 16)
            pending += chunk
            # A progress bar ends its lines with \r alone, but a final \r may be half of \r\n.
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
            if not chunk or len(pending) - end > MAX_LINE_BYTES:
                end = len(pending)
            if end:
                text = pending[:end].decode("latin-1")
                self.link.send({"type": "output", "id": name, "stream": stream, "text": text}).wait()
                pending = pending[end:]


def main(timeout_s: str, slot: str | None = None, detach: str | None = None) -> None:
    if slot is None:
        os.write(1, b"\n" + GREETING)
        Agent(Link(sys.stdin.buffer, sys.stdout.buffer, float(timeout_s)), None).run("")
        return
    from paceline.launch import callback

    with go_to_background() if detach else contextlib.nullcontext():
        link, key = callback.call_back(os.environ.pop(callback.TICKET_VARIABLE), float(timeout_s))
    Agent(link, callback.servers_key(key)).run(slot)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except PacelineError as error:
        sys.exit(str(error))
    # Threads may be stuck on a cut link, and a normal exit would wait for their locks.
    os._exit(0)
