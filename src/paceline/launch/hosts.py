"""Host lists as people and schedulers write them."""

import collections
import dataclasses
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.errors import InputError
from paceline.files import read_text
from paceline.launch.nodelist import check_count, expand_hosts

MAX_HOSTFILE_BYTES = 16 << 20
MAX_LINE_CHARACTERS = 1 << 16
MAX_MENTIONS_PER_HOST = 16
# No leading dash and nothing that a shell reads, so a name can't become an option or code.
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
LOGIN = re.compile(rf"(?:(?P<user>{NAME}(?:@{NAME})?)@)?(?P<name>{NAME})(?::(?P<port>[0-9]{{1,5}}))?")
COUNT = re.compile(r"[1-9][0-9]{0,5}")
GPUS = re.compile(r"(?:[0-9]+|(?:GPU|MIG)-[\w/-]+)(?:,(?:[0-9]+|(?:GPU|MIG)-[\w/-]+))*")


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None = None
    port: int | None = None
    slots: int = 1
    gpus: str | None = None

    @property
    def login(self) -> str:
        return f"{self.user + '@' if self.user else ''}{self.name}{f':{self.port}' if self.port else ''}"

    def is_named(self, name: str) -> bool:
        """Whether `name` is this host's, give or take a domain."""
        short, long = sorted((self.name.lower(), name.lower()), key=len)
        return short == long or long.startswith(short + ".")

    def is_this_machine(self) -> bool:
        return any(map(self.is_named, ("localhost", "127.0.0.1", socket.gethostname())))


def parse_login(text: str) -> Host:
    match = LOGIN.fullmatch(text)
    if not match:
        raise InputError(f"{text[:80]!r} is not a host: write name, user@name or name:port")
    if match["port"] and not 0 < int(match["port"]) < 65536:
        raise InputError(f"{match['port']} is not a port")
    if re.fullmatch(r"[0-9.]+", match["name"]):
        try:
            ipaddress.IPv4Address(match["name"])
        except ValueError:
            raise InputError(f"'{match['name']}' is not a whole IPv4 address") from None
    return Host(match["name"], match["user"], int(match["port"]) if match["port"] else None)


def parse_line(line: str) -> list[Host]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(f"it is longer than {MAX_LINE_CHARACTERS} characters, which is the limit")
    words = re.sub(r" ?([=,]) ?", r"\1", " ".join(line.partition("#")[0].split())).split()
    if not words:
        return []
    names, *settings = words
    if re.fullmatch(rf"{COUNT.pattern} [\w.-]+(@\S+|(@\S+)? [^\s=]+)", " ".join(settings)):
        # Grid Engine: after the host come its slots, queue and processor range.
        settings = [f"slots={settings[0]}"]
    slots, gpus = 1, None
    for setting in settings:
        key, _, value = setting.partition("=")
        key = key.lower().replace("-", "_")
        if key in ("slots", "max_slots") and COUNT.fullmatch(value):
            slots = int(value) if key == "slots" else slots
        elif key == "gpus" and GPUS.fullmatch(value):
            gpus = value
        else:
            raise InputError(
                f"{setting[:80]!r} is neither slots=N, with N above 0, nor a list such as gpus=0,1;"
                " put each host on a line of its own"
            )
    return [dataclasses.replace(parse_login(name), slots=slots, gpus=gpus) for name in expand_hosts(names)]


def parse_lines(lines: Sequence[str], source: str) -> list[Host]:
    """The distinct hosts in order of appearance. A host on several lines has the sum of their slots."""
    hosts: dict[str, Host] = {}
    mentions = 0
    # A node file repeats each line once per core.
    for line, repeats in collections.Counter(lines).items():
        try:
            for host in parse_line(line):
                known = hosts.get(host.login.lower(), dataclasses.replace(host, slots=0))
                if known.gpus != host.gpus:
                    raise InputError(f"{host.name} has other gpus= on an earlier line")
                hosts[host.login.lower()] = dataclasses.replace(
                    known, slots=known.slots + repeats * host.slots
                )
                mentions += 1
            check_count(max(len(hosts), mentions // MAX_MENTIONS_PER_HOST))
        except InputError as error:
            raise InputError(f"{source}, line {lines.index(line) + 1}: {error}") from None
    if not hosts:
        raise InputError(f"{source} names no host")
    return list(hosts.values())


def read_lines(path: str) -> list[str]:
    if os.path.isfile(path) and os.path.getsize(path) > MAX_HOSTFILE_BYTES:
        raise InputError(f"{path} is over {MAX_HOSTFILE_BYTES >> 20} MB, too large for a hostfile")
    return read_text(path, "hostfile").split("\n")


def read_hostfile(path: str) -> list[Host]:
    return parse_lines(read_lines(path), path)
