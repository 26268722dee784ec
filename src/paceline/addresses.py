"""This host's own network addresses. Nothing here sends a packet."""

import ipaddress
import socket

import psutil

LOOPBACK = "127.0.0.1"


def own_addresses() -> dict[str, str]:
    """The IPv4 addresses of the interfaces that are up, each with its interface's name."""
    stats = psutil.net_if_stats()
    return {
        entry.address: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (interface not in stats or stats[interface].isup)
    }


def address_towards(peer: str) -> str:
    """The own address that the routing table picks for reaching the IPv4 address `peer`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def free_port(address: str = LOOPBACK) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]
