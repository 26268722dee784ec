"""Slurm's compact lists: `gpu[01-03,7],login` for hosts and `2(x3),1` for counts."""

import itertools
import math
import re

from paceline.errors import InputError

MAX_HOSTS = 4096
ITEM = r"(?:[^\[\],]|\[[^\[\]]*\])+"


def expand_hosts(text: str) -> list[str]:
    if not re.fullmatch(rf"{ITEM}(?:,{ITEM})*,?", text):
        raise InputError(f"'{text[:80]}' is not a list of hosts such as node[01-04,07],other")
    hosts: list[str] = []
    for item in re.findall(ITEM, text):
        parts = re.split(r"\[(.*?)\]", item)
        choices = [expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        check_count(len(hosts) + math.prod(map(len, choices)))
        hosts += map("".join, itertools.product(*choices))
    return hosts


def expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"'{part[:80]}' in brackets is not a number or a rising range such as 01-04")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        check_count(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def expand_counts(text: str) -> list[int]:
    return [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
        for _ in range(int(repeats or 1))
    ]


def check_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise InputError(f"the list names more than {MAX_HOSTS} hosts, which is the limit")
